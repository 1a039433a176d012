"""Expand DSPy's media markers in a prompt, without letting its text name a file to attach.

DSPy writes an image into a prompt as JSON between two markers. A ticket, a retrieved document or a
model's reply can contain the same markers, with the path of any file on this machine.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import dspy
import pydantic
from dspy import lm15

from thinktwice.backends.dspy_internals import parse_message_parts


def parse_user_message(text: str, inputs: Any) -> tuple[lm15.Part, ...]:
    """Return the parts of `text`, or `text` alone if no `dspy.Type` in `inputs` has its files."""
    try:
        parts: tuple[lm15.Part, ...] = parse_message_parts(text)
    except ValueError, TypeError, KeyError:  # No `dspy.Type` wrote that marker.
        return (lm15.TextPart(text),)
    paths = set(_iterate_paths(parts))
    if paths:
        paths -= set(_iterate_paths([item.format() for item in _iterate_media(inputs)]))
    return (lm15.TextPart(text),) if paths else parts


def _iterate_media(value: Any) -> Iterator[dspy.Type]:
    """Yield each `dspy.Type`, such as an image, that `value` holds at any depth."""
    if isinstance(value, dspy.Type):
        yield value
    else:
        for child in _list_children(value):
            yield from _iterate_media(child)


def _iterate_paths(value: Any) -> Iterator[str]:
    """A part may hold other parts, as a tool result does."""
    if (path := getattr(value, "path", None)) is not None:
        yield str(path)
    url = getattr(value, "url", None)
    if url and not str(url).startswith(("http://", "https://", "data:")):  # such as file://
        yield str(url)
    for child in _list_children(value):
        yield from _iterate_paths(child)


def _list_children(value: Any) -> Collection[Any]:
    if isinstance(value, Mapping | dspy.Example):
        return value.values()
    if isinstance(value, pydantic.BaseModel):
        return vars(value).values()
    if is_dataclass(value):
        return [getattr(value, name, None) for name in value.__dataclass_fields__]
    return value if isinstance(value, list | tuple | set) else ()

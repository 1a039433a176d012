"""Whether the values of an answer were copied from the inputs, or selected from named labels.

Such values take no reasoning, and a text that is neither was often invented.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dspy
import regex

from thinktwice.core.chain import Chain, Details
from thinktwice.core.values import format_answer
from thinktwice.parsing import list_leaf_values
from thinktwice.signatures.annotations import get_choice_names, get_type_at
from thinktwice.signatures.task import Task

_QUESTION_NAMES = ("question", "query", "problem", "prompt", "puzzle", "riddle")
_NON_SOURCE_TYPES = (dspy.History, dspy.Image, dspy.Audio, dspy.File)
_UNINFORMATIVE_NAME = regex.compile(r"(?i)\W*(?:[a-z]|yes|no|true|false)\W*")
_NUMERAL = regex.compile(r"[\W\d]+")
# Scripts without spaces have no word boundaries to respect.
_WORD_CHARACTER = r"[\d\p{Latin}\p{Cyrillic}\p{Greek}]"


@dataclass(frozen=True)
class GroundingDetails(Details):
    """The dotted paths of an answer's values, by origin. Values that are None are in neither."""

    grounded_paths: tuple[str, ...]
    """Values that occur in an input, and named labels."""
    ungrounded_paths: tuple[str, ...]
    has_derived_value: bool
    """Whether an ungrounded value is other than text, such as a total or a yes or no."""

    def to_dict(self) -> dict[str, Any]:
        return {}


def has_named_labels(annotation: Any) -> bool:
    """Return whether `annotation` lists options with names, and not letters, numbers or yes/no."""
    return any(
        not (_UNINFORMATIVE_NAME.fullmatch(name) or _NUMERAL.fullmatch(name))
        for name in get_choice_names(annotation)
    )


def list_source_texts(task: Task, inputs: Mapping[str, Any]) -> list[str]:
    """Return the inputs that an answer could be copied from.

    A question is not one, since "Is Oslo or Rome larger?" also contains its answer. Neither is a
    history, which has earlier questions, or the encoding of an image.
    """
    values = (inputs.get(n) for n in task.signature.input_fields if n not in _QUESTION_NAMES)
    return [format_answer(value) for value in values if _is_source(value)]


def _is_source(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(item is not None and not isinstance(item, _NON_SOURCE_TYPES) for item in items)


def record_grounding(task: Task, inputs: Mapping[str, Any], chain: Chain) -> None:
    """Set the `GroundingDetails` of `chain`. It searches the inputs, which may take a while."""
    source = normalize_text("\n".join(list_source_texts(task, inputs)))
    grounded, ungrounded = [], {}
    for path, value in list_leaf_values({name: chain.outputs[name] for name in task.voted}):
        if value in (None, "", [], {}):
            continue
        if has_named_labels(get_type_at(task.outputs, path)) or contains_value(source, value):
            grounded.append(path)
        else:
            ungrounded[path] = value
    has_derived_value = not all(isinstance(value, str) for value in ungrounded.values())
    chain.set_details(GroundingDetails(tuple(grounded), tuple(ungrounded), has_derived_value))


def contains_value(source: str, value: Any) -> bool:
    """Return whether `value` is whole words of `source`, which `normalize_text` has returned."""
    text = normalize_text(format_answer(value)).removesuffix(".")
    if _UNINFORMATIVE_NAME.fullmatch(text) or text not in source:
        return False
    pattern = rf"(?<!{_WORD_CHARACTER}){regex.escape(text)}(?!{_WORD_CHARACTER})"
    return regex.search(pattern, source) is not None


def normalize_text(text: str) -> str:
    """Fold the case and collapse the whitespace of `text`."""
    return " ".join(text.casefold().split())

"""Parse JSON, lists and "name: value" lines in a reply, before any type is applied.

Valid JSON is never repaired, and no repair changes a value.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from thinktwice.parsing.answer_type import get_answer_type
from thinktwice.parsing.prose import Found, Span, strip_markup, trim_block

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_OPENER = re.compile(r"(?<![\\\w}^])[\[{]")
_BRACKET = re.compile(rf"{_STRING}?|[\[\]{{}}]|```", re.DOTALL)
_JSON_START = re.compile(r""".\s*+["'\[{]""")
_REPAIRABLE = re.compile(
    rf"""(?P<string>{_STRING}?) | '(?P<quoted>[^'"\\\n]*+)' | \b(?P<key>[^\W\d]\w*+)(?=\s*+:)
       | \b(?P<constant>True|False|None)\b | ,(?=\s*+[\]}}]) | (?<=\s)//[^\n]*+""",
    re.VERBOSE | re.DOTALL,
)
# These are valid escapes, but "\frac" is LaTeX and not a form feed, and "C:\temp" is a path.
_UNESCAPED_BACKSLASH = re.compile(
    r"""(?<!\\)(?:\\\\)*+\\(?: [bf][a-z]{2}|right|rho|rangle|times|text[a-z]*\{|theta|tfrac|ta[nu]\b
        |nabla|neq\b(?![ ]?[=(.]) | (?<="[CDcd]:\\)[nrt][a-z] )""",
    re.VERBOSE,
)
_BULLET = re.compile(r"^[ \t]*+(?:[-*•]|\d++[.)])[ \t]++(.+(?:\n[ \t]++[^\W\d].*)*+)", re.MULTILINE)
_BULLETS = re.compile(rf"(?:{_BULLET.pattern}(?:\n(?:[ ]*+\n)?)?)++", re.MULTILINE)
_SEPARATOR = re.compile(r"[,;]\s++(?:and\s)?|[;\n]|(?<!\d),|,(?!\d{3}(?!\d))")
_LABEL = re.compile(
    r"""(?:^|(?<=[,;][ ])) [-*•#> \t]{0,12} (?:\d\d?\.[ ])? [*`]{0,2}
    (\w[\w -]{0,60}+) [*`]{0,2} [ ]?[:=] (?:\*\*(?=\s))?""",
    re.VERBOSE | re.MULTILINE,
)


class JsonNumber(float):
    """A JSON number that is not an integer, with its source `text`."""

    def __init__(self, text: str) -> None:
        if not math.isfinite(self):
            raise ValueError(f"{text} is not a finite number")
        self.text = text


_DECODER = json.JSONDecoder(parse_float=JsonNumber, parse_constant=JsonNumber, strict=False)


def find_json_values(text: str) -> list[Found]:
    """Find each outermost array or object. One that is truncated or invalid has the value None."""
    spans: list[Span] = []
    openers: list[int] = []
    position = 0
    while token := (_BRACKET if openers else _OPENER).search(text, position):
        position = token.end()
        if token[0] in "[{":
            openers.append(token.start())
        elif token[0] == "```":
            position, openers = token.start(), []
        elif token[0] in "]}":
            start = openers.pop()
            while spans and spans[-1][0] > start:
                spans.pop()
            spans.append((start, position))
    cutoff = next((start for start in openers if _JSON_START.match(text, start)), len(text))
    matches = [Found(_parse_json(text[slice(*span)]), span) for span in spans if span[0] < cutoff]
    matches = [
        match
        for match in matches
        if match.value is not None or _JSON_START.match(text, match.span[0])
    ]
    return matches if cutoff == len(text) else [*matches, Found(None, (cutoff, len(text)))]


def _parse_json(source: str) -> Any:
    if not _UNESCAPED_BACKSLASH.search(source):
        for repair in (str, lambda text: _REPAIRABLE.sub(_repair_token, text)):
            with suppress(ValueError, RecursionError):
                return _DECODER.decode(repair(source))
    return None


def _repair_token(token: re.Match[str]) -> str:
    """Quote a key or a Python string, convert a Python constant, or drop a comma or a comment."""
    if token.lastgroup in ("quoted", "key"):
        return f'"{token[token.lastgroup]}"'
    return {"True": "true", "False": "false", "None": "null"}.get(token[0], token["string"] or "")


def find_bullet_lists(text: str) -> list[Found]:
    return [
        Found([strip_markup(item) for item in _BULLET.findall(block[0])], block.span())
        for block in _BULLETS.finditer(text)
    ]


def split_inline_list(text: str) -> list[str]:
    """Split "a, b and c" into items. The comma in 1,250 is not a separator."""
    text = strip_markup(text)
    if text.startswith("(") and text.endswith(")") and text.count("(") == 1:
        text = text[1:-1]
    *items, last = _SEPARATOR.split(text)
    items += [last] if ", and " in text else last.rsplit(" and ", 1)
    return [strip_markup(item) for item in items if item.strip()]


def parse_labelled_values(text: str, fields: Mapping[str, Any]) -> dict[str, str]:
    """Get the text after each "name:": all of it for a `str` field, else its first paragraph."""
    names = {normalize_field_name(name): name for name in fields}
    labels = [label for label in _LABEL.finditer(text) if normalize_field_name(label[1]) in names]
    ends = [label.start() for label in labels[1:]] + [len(text)]
    values = {}
    for label, end in zip(labels, ends, strict=False):
        name = names[normalize_field_name(label[1])]
        value = text[slice(*trim_block(text, label.end(), end))].rstrip(",")
        is_free_text = get_answer_type(fields[name]).is_free_text
        values[name] = value if is_free_text else re.split(r"\n *\n", value)[0]
    return values


def match_fields(record: Mapping[Any, Any], fields: Collection[str]) -> dict[Any, Any]:
    """Rename a key such as "Unit Price" to its field's name, unless that is a key already."""
    missing = {normalize_field_name(name): name for name in fields if name not in record}
    return {
        key if key in fields else missing.get(normalize_field_name(key), key): value
        for key, value in record.items()
    }


def normalize_field_name(name: Any) -> str:
    """Map "Unit price", "unit_price" and "unitPrice" to the same string."""
    return re.sub(r"[\W_]", "", str(name)).casefold()

"""Lists, dicts, records, dates and every other annotation that pydantic validates."""

import re
from bisect import bisect_right
from dataclasses import replace
from datetime import date, datetime
from enum import Enum
from typing import Any

from dateutil import parser

from thinktwice.core.values import get_mapping
from thinktwice.parsing.answer_type import AnswerType, get_answer_type, register_answer_type
from thinktwice.parsing.answer_types.number import convert_to_fraction
from thinktwice.parsing.answer_types.text import is_scalar_value
from thinktwice.parsing.conversion import convert_answer
from thinktwice.parsing.extraction import AnswerExtractor
from thinktwice.parsing.prose import Found, strip_markup, strip_non_answer_text, trim_span
from thinktwice.parsing.structures import find_bullet_lists, find_json_values, split_inline_list
from thinktwice.signatures import Math
from thinktwice.signatures.annotations import get_field_types, is_collection, unwrap_type
from thinktwice.signatures.prompts import describe_json_type

_MARKUP = re.compile(r"(?:json|[\W_])*+")
_LIST_PREFIX = re.compile(r".*(?:\n|[.:] | are | is )", re.DOTALL)


@register_answer_type
class StructuredType(AnswerType):
    """The fallback for an annotation that no scalar type supports. It is requested as JSON."""

    name = "structured"
    is_scalar = False

    @classmethod
    def supports_annotation(cls, annotation: Any) -> bool:
        return True

    def make_extractor(self, reply: str) -> StructureExtractor:
        return StructureExtractor(strip_non_answer_text(reply), self.annotation)

    def convert_scalar(self, value: Any) -> date:
        """Parse a date. Pydantic converts every other structured value."""
        if self.annotation is not date or not isinstance(value, str):
            raise ValueError(f"cannot convert a {type(value).__name__} to {self.annotation}")
        return _parse_date(strip_markup(value))

    def compare_values(self, a: Any, b: Any) -> bool:
        a, b = (convert_answer(value, unwrap_type(self.annotation)) for value in (a, b))
        return a is not None and b is not None and _is_same_structure(a, b)

    def describe_format(self) -> str:
        return describe_json_type(self.annotation)


def _parse_date(text: str) -> date:
    """Reject a date with a missing part, or an ambiguous one such as 03/04/2031."""
    dates = {
        parser.parse(text, default=default, dayfirst=day_first, ignoretz=True).date()
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
        for day_first in ([False] if text[:4].isdecimal() else [False, True])
    }
    if len(dates) > 1:
        raise ValueError(f"{text!r} matches {len(dates)} dates")
    return dates.pop()


def infer_annotation(a: Any, b: Any) -> Any:
    """Return the annotation by which to compare `a` and `b`: the more specific of their types."""
    classes = [type(a), type(b)]
    for base in (Math, Enum, bool):
        if subclasses := [cls for cls in classes if issubclass(cls, base)]:
            return subclasses[0]
    if convert_to_fraction(a) is not None or convert_to_fraction(b) is not None:
        return float
    if specific := [cls for cls in classes if not issubclass(cls, str | list | tuple | dict)]:
        return specific[0]
    if isinstance(a, str) and isinstance(b, str):
        return str
    return dict if isinstance(a, dict) or isinstance(b, dict) else list


def _is_same_structure(a: Any, b: Any) -> bool:
    if is_scalar_value(a) and is_scalar_value(b):
        return get_answer_type(infer_annotation(a, b)).compare_values(a, b)
    fields_a, fields_b = get_mapping(a), get_mapping(b)
    if fields_a is not None and fields_b is not None:
        return fields_a.keys() == fields_b.keys() and all(
            _is_same_structure(item, fields_b[key]) for key, item in fields_a.items()
        )
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_same_structure, a, b, strict=True))
    if isinstance(a, set | frozenset) and isinstance(b, set | frozenset):
        return _is_subset(a, b) and _is_subset(b, a)
    return bool(a == b)


def _is_subset(a: Any, b: Any) -> bool:
    return all(item in b or any(_is_same_structure(item, other) for other in b) for item in a)


class StructureExtractor(AnswerExtractor):
    """Extracts a JSON value, a bullet list, an inline list or "name: value" lines."""

    def __init__(self, text: str, annotation: Any) -> None:
        super().__init__(text, annotation)
        self._fields = get_field_types(annotation)
        self._json_values = find_json_values(text)
        if is_collection(annotation) or (self._fields and "answer" not in self._fields):
            self._json_values = [_strip_answer_key(match) for match in self._json_values]
        self._bullet_lists = find_bullet_lists(text) if is_collection(annotation) else []
        characters = list(text)
        for start, end in (match.span for match in self._json_values):
            characters[start:end] = "~" * (end - start)  # "answer:" inside JSON is no statement.
        self.prose = "".join(characters)

    def list_mentions(self) -> list[Found]:
        return self._json_values or self._bullet_lists

    def read_statement(self, start: int, end: int) -> Found | None:
        index = bisect_right(self.list_mentions(), start, key=lambda match: match.span[1])
        for match in self.list_mentions()[index : index + 1]:
            if _MARKUP.fullmatch(self.text, start, max(start, match.span[0])):
                return replace(match, stated=True)
        match = Found(self.text[start:end], trim_span(self.text, start, end), stated=True)
        return match if self._is_convertible(match) else None

    def read_conclusion(self, start: int) -> Found | None:
        text = self.text
        for match in reversed(self._json_values):
            is_citation = isinstance(match.value, list) and self._fields
            if match.span[0] >= start and not is_citation:
                remainder = text[: match.span[0]] + text[match.span[1] :]
                return replace(match, stated=bool(_MARKUP.fullmatch(remainder)))
        if self._fields:
            return Found(text[start:], trim_span(text, start, len(text)))
        if self._json_values or len(self._bullet_lists) > 1:
            return None
        if self._bullet_lists:
            return self._bullet_lists[0]
        if prefix := _LIST_PREFIX.match(text, start):  # "The primes are"
            start = prefix.end()
        is_list = len(split_inline_list(text[start:])) > 1 or len(text[start:].split()) == 1
        return Found(text[start:], trim_span(text, start, len(text))) if is_list else None

    def read_first(self) -> Found | None:
        first = next(filter(self._is_convertible, self.list_mentions()), None)
        return first or self.read_conclusion(0)

    def _is_convertible(self, match: Found) -> bool:
        return convert_answer(match.value, self.annotation) is not None


def _strip_answer_key(match: Found) -> Found:
    is_wrapped = isinstance(match.value, dict) and match.value.keys() == {"answer"}
    return replace(match, value=match.value["answer"]) if is_wrapped else match

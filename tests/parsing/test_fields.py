"""Valid JSON reaches pydantic unchanged, and a repair never changes a value."""

import json
from datetime import date
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, field_validator

from thinktwice.metrics import extract_answer, format_answer, read_fields


class Location(BaseModel):
    city: str | None = None


class Failure(BaseModel):
    reason: str


class Payment(BaseModel):
    total: Decimal
    code: str = ""
    extra: Any = None


class Discount(BaseModel):
    rate: float

    @field_validator("rate", mode="before")
    @classmethod
    def parse_percent(cls, text):
        return float(text.removesuffix("%")) / 100


class StrictEvent(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date


def read_value(source, annotation):
    fields = read_fields(f'{{"value": {source}}}', {"value": annotation})
    return fields and fields["value"]


@pytest.mark.parametrize(
    ("source", "annotation"),
    [
        ('{"reason": "blurred"}', Location | Failure),
        ('[{"reason": "blurred"}, {"city": "Oslo"}]', list[Location | Failure]),
        ('{"city": "None"}', Location),
        ('{"city": ""}', Location),
        (json.dumps("Option C:\nrefund it"), str),
        ('"XII"', Annotated[int, BeforeValidator({"XII": 12}.get)]),
        ('{"rate": "25%"}', Discount),
        ('{"day": "2031-03-09"}', StrictEvent),
        ('["5", 5, 5.5]', list[int | float | str]),
        (json.dumps('Use:\n```json\n{"a": [1,]}\n```\nQ: yes or no?'), str),
        (json.dumps({"city": "```json\n{}\n```"}), Location),
        (json.dumps({"city": "  padded. "}), Location),
        (json.dumps("\\frac{1}{2}\tC:\\temp"), str),
    ],
)
def test_read_fields_matches_pydantic_on_valid_json(source, annotation):
    expected = TypeAdapter(annotation).validate_json(source)
    assert repr(read_value(source, annotation)) == repr(expected)
    if source[0] != '"':
        assert extract_answer(f"Here it is:\n```json\n{source}\n```", annotation) == expected


@pytest.mark.parametrize(
    ("source", "annotation", "expected"),
    [
        ("1.234567890123456789", Decimal, Decimal("1.234567890123456789")),
        ("1.10", str, "1.10"),
        ("1.10", Literal["1.1", "1.10"], "1.10"),
        ("[0.1]", list[Fraction], [Fraction(1, 10)]),
        (
            '{"total": 1.234567890123456789, "code": 1.10, "extra": [1.5]}',
            Payment | Failure,
            Payment(total=Decimal("1.234567890123456789"), code="1.10", extra=[1.5]),
        ),
        ('{"a": [19.90]}', dict[str, list[Decimal]], {"a": [Decimal("19.90")]}),
    ],
)
def test_read_fields_preserves_json_number_digits(source, annotation, expected):
    assert repr(read_value(source, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('{"city": "a, ]",}', "a, ]"),
        ("{'city': 'True'}", "True"),
        ('{city: "b: None"}', "b: None"),
        ('{"city": None}', None),
        ('{"city": "http://x" // a comment\n}', "http://x"),
        ('{"city": "two\nlines"}', "two\nlines"),
    ],
)
def test_json_repair_preserves_values(source, expected):
    assert read_value(source, Location) == Location(city=expected)


@pytest.mark.parametrize(
    ("source", "annotation"),
    [
        (r'"\frac{1}{2}"', str),
        (r'"2 \times 3"', str),
        (r'"\sqrt{2}"', str),
        (r'"C:\temp"', str),
        (r'"\bword\b"', str),
        ('"say "hi" twice"', str),
        ("1,250", int),
        ("6 * 3", int),
        ("007", str),
        ("NaN", float),
        ("[1, 2, ...]", list[int]),
        ('"3 Millionen"', float),
        ('{"total": "3 Millionen"}', Payment),
        ('"8/10"', float),
        ('"Smith, Ann and Lee"', list[str]),
    ],
)
def test_read_fields_returns_none_for_ambiguous_value(source, annotation):
    assert read_value(source, annotation) is None


def test_read_fields_keeps_all_paragraphs_of_labelled_text():
    fields = read_fields("count: 2\nbody: Dear Ann,\n\nthanks.", {"count": int, "body": str})
    assert fields == {"count": 2, "body": "Dear Ann,\n\nthanks."}


class Record(BaseModel):
    note: str | None
    total: Decimal = Field(alias="Grand total")
    rate: float
    due: date
    tags: list[str]
    counts: dict[str, int]
    result: Location | Failure


FRAGMENTS = ["```json", "```", "None", "n/a", "\\frac", "\n", "  ", "1.10", "answer: ", "yes or no"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=6).map("".join)
RECORDS = st.builds(
    Record,
    note=st.none() | TEXTS,
    rate=st.floats(allow_nan=False, allow_infinity=False),
    tags=st.lists(TEXTS, max_size=3),
    counts=st.dictionaries(TEXTS, st.integers(), max_size=2),
    result=st.builds(Location, city=TEXTS) | st.builds(Failure, reason=TEXTS),
    **{"Grand total": st.decimals(allow_nan=False, allow_infinity=False)},
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(RECORDS, st.sampled_from(["{}", "```json\n{}\n```", "The answer is {}."]))
def test_valid_record_round_trips_through_formatting_and_parsing(record, template):
    for source in (format_answer(record), record.model_dump_json(by_alias=True, indent=2)):
        assert extract_answer(template.format(source), Record) == record
        assert read_fields(template.format(source), {"record": Record}) == {"record": record}


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(TEXTS)
def test_read_fields_round_trips_any_json_string(text):
    assert read_fields(json.dumps({"text": text}), {"text": str | None}) == {"text": text}


class Review(BaseModel):
    rating: float = Field(ge=0, le=5)


@pytest.mark.parametrize(
    ("text", "annotation", "expected"),
    [
        ('{"answer": {"city": "Oslo"}}', Location, Location(city="Oslo")),
        ('{"answer": [1, 2]}', list[int], [1, 2]),
        ('{"error": ["cannot read"]}', list[str], None),
        ('{"reason": "x"} I used the format {reason: string}.', Failure, Failure(reason="x")),
        ('Example: {"total": 0}\nReal: {"total": "lots"}', Payment, None),
        ('{"rating": "5/5"}', Review, Review(rating=5)),
        ("rating: 4/5", Review, Review(rating=4)),
        ("value: 4/5", float, None),
        ("1. Open it\n   by hand\n2. Done", list[str], ["Open it\n   by hand", "Done"]),
        ("- a\n- b\nAlso:\n- c", list[str], None),
        ("    a\n    b", str, "    a\n    b"),
    ],
)
def test_read_fields_returns_complete_single_field_or_none(text, annotation, expected):
    fields = read_fields(text, {"value": annotation})
    assert (fields and fields["value"]) == expected


class Line(BaseModel):
    name: str
    unit_price: int = Field(ge=0)


ORDER = {"total": int, "paid": bool, "note": str | None}
PAID = {"total": 1250, "paid": True, "note": None}


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ('Sure:\n```json\n{"total": "$1,250", "paid": "yes", "note": null}\n```', ORDER, PAID),
        ('```json\n{"Total": 1250, "paid": true\n```', ORDER, None),
        ("- **Total:** $1,250\n- **Paid:** Yes\n- **Note:** none", ORDER, PAID),
        ("total: 1,250, paid: yes", ORDER, PAID),
        ('{"total": 1250}', ORDER, None),
        ('{"total": 12.5, "paid": true}', ORDER, None),
        ('{"paid": true, "total": 12', ORDER, None),
        ("No idea.", {"a": int | None, "b": int | None}, None),
        (
            '{"lines": [{"name": "pen", "Unit price": "$1,250"}]}',
            {"lines": list[Line]},
            {"lines": [Line(name="pen", unit_price=1250)]},
        ),
        (
            '{"name": "pen", "unit_price": 3}',
            {"line": Line},
            {"line": Line(name="pen", unit_price=3)},
        ),
        ("[1, 2]", {"sizes": list[int]}, {"sizes": [1, 2]}),
        ("$18.", {"total": int}, {"total": 18}),
        ("It rained. We left.", {"summary": str}, {"summary": "It rained. We left."}),
    ],
)
def test_read_fields_parses_json_labelled_lines_and_bare_values(text, fields, expected):
    assert read_fields(text, fields) == expected

import json
import math
from decimal import Decimal
from enum import Enum
from fractions import Fraction

import pytest
from pydantic import BaseModel, Field
from pydantic_core import PydanticSerializationError

from thinktwice.core.values import convert_to_json
from thinktwice.metrics import format_answer


class Size(Enum):
    SMALL = "s"
    LARGE = "l"


class Line(BaseModel):
    name: str
    unit_price: int = Field(ge=0)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (18.0, "18"),
        (Fraction(3, 4), "3/4"),
        (Fraction(4, 2), "2"),
        (True, "Yes"),
        ("New York", "New York"),
        ("It rained. We left.", "It rained. We left."),
        (Size.SMALL, "s"),
        ([1.0, Size.LARGE, None, True], '[1, "l", null, true]'),
        (Line(name="펜", unit_price=3), '{"name": "펜", "unit_price": 3}'),
    ],
)
def test_format_answer_returns_expected_text(value, expected):
    assert format_answer(value) == expected


class Unknown:
    def __str__(self):
        return "unknown"


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("result", [2.0, 3, "Infinity", "a", {"Yes": "s"}, "unknown"]),
        ("canonical", [2, "3", float("inf"), "b'a'", {"Yes": "s"}, "unknown"]),
        ("example", [2.0, "3", float("inf"), "a", {"true": "s"}, "unknown"]),
        ("hash", [2.0, "3", float("inf"), "61", {"true": "s"}, "unknown"]),
    ],
)
def test_convert_to_json_keeps_the_stored_form_of_each_style(style, expected):
    value = (2.0, Decimal(3), float("inf"), b"a", {True: Size.SMALL}, Unknown())
    assert repr(convert_to_json(value, style)) == repr(expected)  # `==` would equate 2.0 and 2.


class Measurement(BaseModel):
    values: list[float]
    raw: bytes = b"ok"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (math.nan, "NaN"),
        ({math.inf: [-math.inf]}, {"inf": ["-Infinity"]}),
        (b"a\xff", "a\\xff"),
        (Measurement(values=[1.5, math.nan]), {"values": [1.5, "NaN"], "raw": "ok"}),
        (Measurement(values=[math.inf], raw=b"\xff"), {"values": ["Infinity"], "raw": "\\xff"}),
        (Enum("Marker", {"START": b"\xff"}).START, "\\xff"),
    ],
)
def test_result_style_is_always_valid_json(value, expected):
    assert json.loads(json.dumps(convert_to_json(value), allow_nan=False)) == expected


def test_convert_to_json_rejects_unknown_object_in_strict_style():
    with pytest.raises(PydanticSerializationError, match="Unknown"):
        convert_to_json([Unknown()], "strict")

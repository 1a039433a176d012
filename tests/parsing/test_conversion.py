from datetime import date
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from thinktwice.metrics import convert_answer


class Size(Enum):
    SMALL = "s"
    LARGE = "l"


class Line(BaseModel):
    name: str
    unit_price: int = Field(ge=0)


@pytest.mark.parametrize(
    ("value", "answer_type", "expected"),
    [
        (18.0, int, 18),
        (Fraction(36, 2), int, 18),
        (17.999999999999996, int, 18),
        ("$1,250", int, 1250),
        ("18 km", int, 18),
        ("18 apples", int, None),
        ("3 Millionen", float, None),
        ("2.400 €", float, None),
        ("3/5", float, 0.6),
        ("5/5", int, None),
        ("3 or 4", int, None),
        (2.5, int, None),
        (float("nan"), float, None),
        (True, int, None),
        (Decimal("1e999999999"), int, None),
        (1 / 3, Fraction, Fraction(1, 3)),
        (0.1, Decimal, Decimal("0.1")),
        (-1, Annotated[int, Field(ge=0)], None),
        ("FALSE", bool, False),
        (1, bool, True),
        (2.0, Literal[1, 2], 2),
        ("large", Size, Size.LARGE),
        (18.0, str, "18"),
        (None, str, None),
        (["1", "two"], tuple[int, int], (1, 2)),
        ("2024-02-29", date, date(2024, 2, 29)),
        ({"name": "pen", "unit_price": -1}, Line, None),
    ],
)
def test_convert_answer_returns_typed_value_or_none(value, answer_type, expected):
    converted = convert_answer(value, answer_type)
    assert (converted, type(converted)) == (expected, type(expected))

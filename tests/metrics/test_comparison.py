from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Literal

import pytest
from pydantic import BaseModel

from thinktwice.metrics import same_answer
from thinktwice.signatures import Math


class Line(BaseModel):
    name: str
    price: float
    note: str | None = None


class Level(Enum):
    LOW = 1


class Word(str):
    """Like NumPy's strings."""


SAME = [
    (True, 1, None),
    (Level.LOW, 1, None),
    (Word("Pen"), "pen", None),
    ("cafe\u0301", "café", str),
    ("it’s", "it's", str),
    ({1, 2}, [2, 1], None),
    (Line(name="Pen", price=3), {"name": "pen", "price": "3"}, None),
    ("$1,250.00", 1250, int),
    ("$1,250.00", 1250, None),
    (0.1 + 0.2, 0.3, None),
    (Fraction(1, 3), 1 / 3, None),
    (Decimal("0.50"), "1/2", Decimal),
    ("yes", True, None),
    ("(B)", "B", Literal["A", "B"]),
    ("(B)", "B", None),
    ("18", "18.", str),
    ('**"New  York".**', "new york", str),
    ([0.1 + 0.2, 2], "0.3 and 2", list[float]),
    ({"a": ["X", None]}, {"a": ["x", None]}, None),
    (Line(name="Pen", price=0.1 + 0.2), '{"name": "pen", "price": "$0.30"}', None),
    (r"$\frac{x}{2}$", Math(r"\frac{x}{2}"), None),
    (r"\frac{1}{2}", "0.5", Math),
]
DIFFERENT = [
    (None, None, None),
    (None, 0, int),
    (1_000_000.0, 1_000_001.0, float),
    (1e-9, 2e-9, float),
    (10**30, 10**30 + 1, None),
    (str(10**30), 10**30 + 1, float),
    (float("nan"), float("nan"), float),
    (2.5, 2, int),
    (True, 1, int),
    ("no idea", "no idea", int),
    ("no", True, bool),
    ("-5", "5", str),
    ("1.5", "15", str),
    ("A", "B", str),
    ("1 23", "12 3", str),
    (True, 2, None),
    ("C", "C++", str),
    ("007", "7", str),
    ("18", "18.0", str),
    ("18", "$18", None),
    ([1, 2], [2, 1], None),
    ([1, 2], [1, 2, 3], None),
    ({"a": 1}, {"a": 1, "b": 2}, None),
    (Line(name="pen", price=1), Line(name="pen", price=1, note="red"), Line),
]


@pytest.mark.parametrize(("a", "b", "answer_type"), SAME)
def test_same_answer_is_true_for_equivalent_values(a, b, answer_type):
    assert same_answer(a, b, answer_type) is same_answer(b, a, answer_type) is True


@pytest.mark.parametrize(("a", "b", "answer_type"), DIFFERENT)
def test_same_answer_is_false_for_different_values(a, b, answer_type):
    assert same_answer(a, b, answer_type) is same_answer(b, a, answer_type) is False

"""Equivalence of two mathematical answers. Each rule is symmetric."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import sympy
from math_verify import verify
from sympy.core.relational import Relational

from thinktwice.sandbox.math.notation import Collection, NamedValue, Quantity, parse_math

MIN_ROUNDED_DIGITS = 6  # a decimal with this many digits equals any number that rounds to it
_UNIT_SCALES = {"%": sympy.Rational(1, 100), "°": sympy.pi / 180}


def is_equivalent(a: str, b: str) -> bool:
    """Return whether the answers `a` and `b`, in LaTeX or plain text, are equivalent."""
    if (word := _parse_word(a)) and word == _parse_word(b):  # `odd` alone would parse as a product
        return True
    try:
        return _is_equal(parse_math(a), parse_math(b))
    except Exception:  # the LaTeX parser raises nothing more specific
        return "".join(a.split()).strip("$") == "".join(b.split()).strip("$")


def _parse_word(text: str) -> str | None:
    word = re.fullmatch(r"(?:\\text[a-z]*\{)?\s*([A-Za-z][a-z]{2,})\s*\}?", text)
    return word[1].casefold() if word else None


def _is_equal(a: Any, b: Any) -> bool:
    match a, b:
        case NamedValue(), NamedValue():
            if a.name == b.name:
                return _is_equal(a.value, b.value)
            return _is_equal_relation(_convert_to_equation(a), _convert_to_equation(b))
        case Quantity(), Quantity():
            return a.unit == b.unit and _is_equal(a.value, b.value)
        case Collection(), Collection() if a.brackets == b.brackets:
            return _has_equal_items(a.items, b.items, ordered=bool(a.brackets))
        case (NamedValue() as named_value, other) | (other, NamedValue() as named_value):
            if isinstance(other, sympy.Eq):
                return _is_equal_relation(_convert_to_equation(named_value), other)
            return _is_equal(named_value.value, other)
        case (Quantity(value, unit), other) | (other, Quantity(value, unit)):
            scale = _UNIT_SCALES.get(unit)
            return _is_equal(value, other) or (
                scale is not None and _is_equal(_evaluate_exactly(value) * scale, other)
            )
        case (str(), _) | (_, str()):
            return str(a).casefold() == str(b).casefold()
        case (Collection(), _) | (_, Collection()):
            return (
                _has_equal_coordinates(a, b)
                or _has_equal_coordinates(b, a)
                or _is_equal_real_set(a, b)
            )
        case sympy.MatrixBase(), sympy.MatrixBase():
            return a.shape == b.shape and _has_equal_items(list(a), list(b), ordered=True)
        case sympy.Expr(), sympy.Expr():
            return _is_equal_expression(a, b)
        case Relational(), Relational():
            return _is_equal_relation(a, b) or _is_equal_real_set(a, b)
        case (sympy.Expr(), _) | (_, sympy.Expr()):
            return False
    # Math-Verify is lenient towards its second argument, so check both orders.
    return _is_equal_real_set(a, b) or all(
        verify(*pair, timeout_seconds=None) for pair in ((a, b), (b, a))
    )


def _has_equal_items(a: Sequence[Any], b: Sequence[Any], ordered: bool) -> bool:
    if len(a) != len(b):
        return False
    if ordered:
        return all(map(_is_equal, a, b, strict=True))
    unmatched = list(b)
    for item in a:
        match = next(
            (index for index, other in enumerate(unmatched) if _is_equal(item, other)), None
        )
        if match is None:
            return False
        del unmatched[match]
    return True


def _has_equal_coordinates(point: Any, other: Any) -> bool:
    """Compare a `point` such as `(1, 2)` with a column vector, or with `x = 1, y = 2`."""
    if not isinstance(point, Collection) or point.brackets != "()":
        return False
    if isinstance(other, sympy.MatrixBase):
        return 1 in other.shape and _has_equal_items(point.items, list(other), ordered=True)
    items = other.items if isinstance(other, Collection) else []
    names = {item.name for item in items if isinstance(item, NamedValue)}
    return len(names) == len(items) and _has_equal_items(point.items, items, ordered=True)


def _is_equal_expression(a: sympy.Expr, b: sympy.Expr) -> bool:
    if _is_rounding(a, b) or _is_rounding(b, a):
        return True
    a, b = (_evaluate_exactly(operand).xreplace({sympy.Symbol("i"): sympy.I}) for operand in (a, b))
    if any(operand.has(sympy.zoo, sympy.nan) for operand in (a, b)):
        return False
    difference = a - b
    if a == b or difference == 0:
        return True
    if difference.is_Rational:
        return False
    return sympy.simplify(difference) == 0 or difference.equals(0) is True


def _is_rounding(decimal: sympy.Expr, number: sympy.Expr) -> bool:
    if not decimal.doit().is_Float or number.atoms(sympy.Float) or not number.is_real:
        return False
    literal = Decimal(str(decimal.doit())).normalize()
    _, digits, exponent = literal.as_tuple()
    is_long = len(digits) >= MIN_ROUNDED_DIGITS and int(exponent) < 0
    return is_long and bool(
        2 * abs(_evaluate_exactly(decimal) - number) < sympy.Integer(10) ** exponent
    )


def _is_equal_relation(a: Relational, b: Relational) -> bool:
    """Whether one is a multiple of the other, and a positive multiple if they are inequalities."""
    a, b = (operand.reversed if operand.rel_op in (">", ">=") else operand for operand in (a, b))
    if a.rel_op != b.rel_op:
        return False
    ratio = sympy.simplify(_evaluate_exactly(a.lhs - a.rhs) / _evaluate_exactly(b.lhs - b.rhs))
    either_sign = a.rel_op in ("==", "!=")
    return bool(ratio.is_number and (ratio.is_positive or (either_sign and ratio.is_negative)))


def _is_equal_real_set(a: Any, b: Any) -> bool:
    """Compare intervals, their unions and inequalities in one variable as sets of reals."""
    with suppress(TypeError, ValueError, AttributeError, NotImplementedError):
        variables = [
            operand.free_symbols
            for operand in (a, b)
            if isinstance(operand, Relational | sympy.And)
        ]
        if len(set().union(*variables)) <= 1:
            return _convert_to_set(a).symmetric_difference(_convert_to_set(b)) == sympy.EmptySet
    return False


def _convert_to_set(value: Any) -> sympy.Set:
    match value:
        case Collection([low, high], "()" | "(]" | "[)" | "[]" as brackets) if low < high:
            return sympy.Interval(
                _evaluate_exactly(low),
                _evaluate_exactly(high),
                brackets[0] == "(",
                brackets[1] == ")",
            )
        case Collection(items, ""):
            return sympy.Union(*map(_convert_to_set, items))
        case NamedValue(_, item):
            return _convert_to_set(item)
        case sympy.Expr():
            return sympy.FiniteSet(_evaluate_exactly(value))
        case sympy.Set():
            return _evaluate_exactly(value)
        case sympy.And():
            return sympy.Intersection(*map(_convert_to_set, value.args))
    return _evaluate_exactly(value).as_set()


def _convert_to_equation(named_value: NamedValue) -> sympy.Eq:
    return sympy.Eq(parse_math(named_value.name), named_value.value, evaluate=False)


def _evaluate_exactly(value: Any) -> Any:
    """Evaluate `value`, with each decimal converted to its exact fraction."""
    fractions = {decimal: sympy.Rational(str(decimal)) for decimal in value.atoms(sympy.Float)}
    return value.xreplace(fractions).doit()

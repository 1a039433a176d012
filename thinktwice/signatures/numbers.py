"""Inspect numeric annotations: their bounds, and the numbers that a `Literal` lists."""

import math
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Annotated, Any, Union, get_args, get_origin

from thinktwice.signatures.annotations import get_choices, unwrap_type

NUMBER_CLASSES = (int, float, Decimal, Fraction)


def get_bounds(annotation: Any) -> tuple[Fraction, Fraction] | None:
    """Return the minimum and the maximum of a numeric type, or None if it lacks either."""
    lower = upper = list_numeric_choices(annotation)
    if not lower:
        lower, upper = _list_limits(annotation, "ge", "gt"), _list_limits(annotation, "le", "lt")
        lower, upper = sorted(lower)[-1:], sorted(upper)[:1]
    return (Fraction(str(min(lower))), Fraction(str(max(upper)))) if lower and upper else None


def list_numeric_choices(annotation: Any) -> list[Any]:
    """Return the values of a `Literal` or an `Enum` of numbers, without None; [] for others."""
    values = [c.value if isinstance(c, Enum) else c for c in get_choices(annotation)]
    values = [value for value in values if value is not None]
    return values if all(type(value) in NUMBER_CLASSES for value in values) else []


def is_numeric_type(annotation: Any) -> bool:
    return unwrap_type(annotation) in NUMBER_CLASSES or bool(list_numeric_choices(annotation))


def _list_limits(annotation: Any, *constraint_names: str) -> list[Any]:
    """Return the finite values of the named constraints, at any depth of `annotation`."""
    is_wrapper = get_origin(annotation) in (Annotated, Union)
    children = get_args(annotation) if is_wrapper else getattr(annotation, "metadata", ())
    limits: list[Any] = [getattr(annotation, name, None) for name in constraint_names]
    limits = [limit for limit in limits if type(limit) in NUMBER_CLASSES and abs(limit) < math.inf]
    return limits + [x for child in children for x in _list_limits(child, *constraint_names)]

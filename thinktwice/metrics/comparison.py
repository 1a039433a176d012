"""Compare answers by value. Saved programs refer to `same_answer` in this module."""

from collections.abc import Hashable
from typing import Any

from thinktwice.core.values import format_answer
from thinktwice.parsing import convert_to_fraction, get_answer_type, get_text_key, infer_annotation
from thinktwice.signatures.annotations import unwrap_decision


def same_answer(a: Any, b: Any, type: Any = None) -> bool:
    """Compare two answers by value.

    Args:
        a: A typed value, or a text such as "$1,250.00".
        b: The value or text to compare it with.
        type: The type to compare them as. By default, it is inferred from the values.

    Returns:
        Whether they are the same answer. None equals nothing, not even None.
    """
    a, b = unwrap_decision(a), unwrap_decision(b)
    if a is None or b is None:
        return False
    return get_answer_type(infer_annotation(a, b) if type is None else type).compare_values(a, b)


def get_value_key(value: Any) -> Hashable:
    """Return a key for looking up equal values: the number in `value`, or its normalized text."""
    number = convert_to_fraction(value)
    return get_text_key(format_answer(value)) if number is None else number

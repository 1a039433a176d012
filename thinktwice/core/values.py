"""Convert any answer to text, to JSON data or to a mapping of its fields."""

import dataclasses
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from thinktwice.core.limits import INTEGER_BOUND, MAX_DIGITS

type JsonStyle = Literal["result", "canonical", "example", "hash", "strict"]

_PYDANTIC_OPTIONS: dict[JsonStyle, dict[str, Any]] = {
    "example": {"fallback": str},
    "hash": {"fallback": str, "bytes_mode": "hex"},
    "strict": {},
}


def get_mapping(value: Any) -> Mapping[Any, Any] | None:
    """Return the fields of a model or a dataclass, or a mapping itself; None for other values."""
    if isinstance(value, BaseModel):
        return dict(BaseModel.__iter__(value))  # A subclass may override `__iter__` or `keys`.
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def format_answer(value: Any) -> str:
    """Format an answer as a model would write it.

    Args:
        value: An answer of any type.

    Returns:
        "18" for 18.0, "Yes" for True, the value of an Enum member, and JSON for a structure.
    """
    if type(value) is str:
        return value
    if value is None:
        return "None"
    if isinstance(value, Enum):
        return format_answer(value.value)
    if isinstance(value, bool):
        return "Yes" if value else "No"
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, int):
        return str(Decimal(value))  # str() rejects very long integers.
    if isinstance(value, Fraction):
        return "/".join(map(format_answer, value.as_integer_ratio())).removesuffix("/1")
    data = convert_to_json(value, "canonical")
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def convert_to_json(value: Any, style: JsonStyle = "result") -> Any:
    """Convert any value to JSON data. Prompts, saved files and digests depend on each style.

    Args:
        value: The value to convert.
        style: The rules for values that have no single JSON form.
            "result", for callers: always valid JSON. A number with no exact JSON form is a string,
            such as "1/3" or "NaN", and bytes that are not UTF-8 are backslash escapes.
            "canonical", for `format_answer`: equal values convert alike, so sets are sorted
            and 2.0 is 2.
            "example", for demos and datasets: pydantic's form, which it can validate again, and
            `str` of an unknown object.
            "hash": as "example", but bytes are hexadecimal, so they need not be UTF-8.
            "strict", for saved programs: pydantic's form. An unknown object raises its error.
    """
    if style not in ("result", "canonical"):
        return to_jsonable_python(value, **_PYDANTIC_OPTIONS[style])
    if type(value) is str:  # Pydantic rejects a string with a lone surrogate.
        return value
    if style == "canonical":
        value = _normalize_value(value)
    elif isinstance(value, Fraction | Decimal) or type(value) is int:
        return int(value) if _is_json_integer(value) else format_answer(value)
    if isinstance(value, Mapping):
        return {format_answer(key): convert_to_json(item, style) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [convert_to_json(item, style) for item in value]
    if style == "canonical":
        return value if value is None or isinstance(value, int | float) else str(value)
    if value is None or type(value) in (bool, float):
        return _quote_non_finite(value)
    import dspy  # `thinktwice.metrics` imports this module, and must not load DSPy.

    if isinstance(value, dspy.Reasoning):
        return str(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if hasattr(value, "to_json"):
        return _quote_non_finite(value.to_json())
    if dataclasses.is_dataclass(value):
        return convert_to_json(get_mapping(value))
    try:
        return _quote_non_finite(to_jsonable_python(value, fallback=str))
    except UnicodeError, PydanticSerializationError:  # It has bytes that are not UTF-8.
        if isinstance(value, BaseModel):
            return convert_to_json(value.model_dump(by_alias=True))
        return convert_to_json(value.value) if isinstance(value, Enum) else str(value)


def _quote_non_finite(data: Any) -> Any:
    """Replace each NaN or infinity in `data` with its name, which `float` can parse again."""
    if isinstance(data, dict):
        return {key: _quote_non_finite(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_quote_non_finite(item) for item in data]
    return json.dumps(data) if isinstance(data, float) and not math.isfinite(data) else data


def _normalize_value(value: Any) -> Any:
    """Return the canonical equivalent of an Enum member, a record, a set or an integral float."""
    if isinstance(value, Enum):
        return _normalize_value(value.value)
    if (mapping := get_mapping(value)) is not None:
        return mapping
    if isinstance(value, set | frozenset):
        return sorted(value, key=format_answer)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return int(value)
    return value


def _is_json_integer(number: int | Fraction | Decimal) -> bool:
    if isinstance(number, Decimal):  # int() would take minutes on an exponent such as 1e9999999
        return number.is_finite() and number.adjusted() < MAX_DIGITS and number == int(number)
    return number.is_integer() and abs(number) < INTEGER_BOUND

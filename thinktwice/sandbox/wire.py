"""The messages between caller and worker: plain data of bounded size as JSON, never pickle."""

import json
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from thinktwice.core.errors import ThinkTwiceError
from thinktwice.core.limits import INTEGER_BOUND, MAX_DIGITS

MAX_DEPTH = 100


class SandboxError(ThinkTwiceError):
    """Model-written code, SQL or maths was rejected, failed or exceeded a limit."""


def encode_message(value: Any) -> bytes:
    """Serialize `value` to one line, or raise `SandboxError` if it is not plain data."""
    return json.dumps(_encode_value(value), separators=(",", ":")).encode() + b"\n"


def decode_message(line: bytes) -> Any:
    """Deserialize `line`, or raise `SandboxError` if it is malformed."""
    try:
        return _decode_value(json.loads(line))
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise SandboxError(f"the worker's reply is not plain data: {error}") from None


def _encode_value(value: Any) -> Any:
    """JSON's own scalars stay as they are, and anything else becomes `[tag, *parts]`."""
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):  # Python refuses to write or read long integers in base ten
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if isinstance(value, Fraction):
        return ["fraction", _encode_value(value.numerator), _encode_value(value.denominator)]
    if isinstance(value, Decimal):
        return ["decimal", str(value)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    for container_type in (list, tuple, set, frozenset, dict):
        if isinstance(value, container_type):
            items = value.items() if isinstance(value, dict) else value
            return [container_type.__name__, *map(_encode_value, items)]
    raise SandboxError(f"the result is not plain data: it contains a {type(value).__name__}")


def _decode_value(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    tag, *parts = data
    return _DECODERS[tag]([_decode_value(part) for part in parts])


_DECODERS: dict[str, Callable[[list[Any]], Any]] = {
    "int": lambda parts: int(parts[0], 16),
    "fraction": lambda parts: Fraction(parts[0], parts[1]),
    "decimal": lambda parts: Decimal(parts[0]),
    "bytes": lambda parts: bytes.fromhex(parts[0]),
    **{
        container_type.__name__: container_type
        for container_type in (list, tuple, set, frozenset, dict)
    },
}


def encode_result(value: Any, max_bytes: int) -> bytes:
    """Return the reply line for `value`, or raise `SandboxError` if it exceeds a limit."""
    line = encode_message((True, value))
    if len(line) > max_bytes:
        raise SandboxError(
            f"the output limit was exceeded: the result takes {len(line):,} bytes, "
            f"and the limit is {max_bytes:,}"
        )
    # Validate the decoded copy, since a program's subclass of int can override comparisons.
    _validate_value(decode_message(line)[1], depth=0)
    return line


def _validate_value(value: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise SandboxError(f"the result is nested too deeply: the limit is {MAX_DEPTH} levels")
    if _has_too_many_digits(value):
        raise SandboxError(f"the result has too many digits: the limit is {MAX_DIGITS:,}")
    if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        raise SandboxError("the result has a lone surrogate, which UTF-8 cannot encode")
    if isinstance(value, list | tuple | set | frozenset | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _validate_value(item, depth + 1)


def _has_too_many_digits(value: Any) -> bool:
    if isinstance(value, Decimal) and value.is_finite():
        _, digits, exponent = value.as_tuple()
        return len(digits) + abs(int(exponent)) > MAX_DIGITS
    if isinstance(value, int | Fraction):
        return max(abs(value.numerator), value.denominator) >= INTEGER_BOUND
    return False

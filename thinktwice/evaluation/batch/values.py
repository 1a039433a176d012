"""Tell which values and types survive a round trip through JSON."""

from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import PydanticUserError

from thinktwice.serialization.types import get_json_schema

SCALAR_TYPES = (str, int, float, bool)


def is_json_data(value: Any) -> bool:
    """Return whether `value` consists only of the types that `json.loads` returns."""
    if type(value) is dict:
        return all(type(key) is str and is_json_data(item) for key, item in value.items())
    if type(value) is list:
        return all(map(is_json_data, value))
    return value is None or type(value) in SCALAR_TYPES


@cache
def has_json_schema(annotation: Any) -> bool:
    """Return whether pydantic can convert JSON data to the type `annotation`."""
    with suppress(PydanticUserError):
        return bool(get_json_schema(annotation))
    return False

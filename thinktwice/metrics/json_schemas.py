"""Validate a reply against an untrusted JSON schema."""

import json
from contextlib import suppress
from functools import cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from thinktwice.core.errors import ConfigError
from thinktwice.parsing import find_json_values


def _skip_keyword(*args: Any) -> None:
    return None


@cache
def _make_lenient_validator(dialect: Any) -> Any:
    """Skip regular expressions, which may not terminate, and `multipleOf`, inexact in floats."""
    skipped = dict.fromkeys(("pattern", "patternProperties", "multipleOf"), _skip_keyword)
    # Without their patterns, several branches of a oneOf may match.
    return validators.extend(dialect, {**skipped, "oneOf": dialect.VALIDATORS.get("anyOf")})


def _get_dialect(schema: Any) -> Any:
    return validators.validator_for(schema, Draft202012Validator)


def validate_schema(schema: Any) -> None:
    """Raise `ConfigError` unless `schema` is a valid JSON schema."""
    try:
        _get_dialect(schema).check_schema(schema, format_checker=None)
    except (SchemaError, RecursionError, TypeError, AttributeError) as error:
        raise ConfigError(f"The schema is not valid: {getattr(error, 'message', error)}.") from None


def matches_schema(value: Any, schema: Any) -> bool:
    """Return whether `value` is valid under `schema`."""
    try:
        # With an empty registry, no reference is ever fetched.
        return bool(
            _make_lenient_validator(_get_dialect(schema))(schema, registry=Registry()).is_valid(
                value
            )
        )
    except Unresolvable, RecursionError:
        raise ConfigError(
            "The schema has an external or circular $ref. Inline its target."
        ) from None


def find_matching_json(text: str, schema: Any) -> Any:
    """Return the last JSON value in `text` that is valid under `schema`, or None."""
    try:
        values = [json.loads(text)]
    except ValueError:
        values = [match.value for match in reversed(find_json_values(text))]
    return next(
        (value for value in values if _is_json(value) and matches_schema(value, schema)), None
    )


def _is_json(value: Any) -> bool:
    with suppress(ValueError, TypeError):
        return bool(json.dumps(value, allow_nan=False))
    return False

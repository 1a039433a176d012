"""Convert a value to a type. Scalars in a structure are coerced only if pydantic rejects it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from types import NoneType
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from thinktwice.parsing.answer_type import get_answer_type
from thinktwice.parsing.numerals import SCORE, parse_quantity
from thinktwice.parsing.prose import is_null_text
from thinktwice.parsing.structures import (
    JsonNumber,
    find_bullet_lists,
    find_json_values,
    match_fields,
    parse_labelled_values,
    split_inline_list,
)
from thinktwice.signatures.annotations import (
    allows_none,
    get_field_types,
    get_type_arguments,
    has_validator,
    is_collection,
    is_subtype,
    list_members,
    unwrap_decision,
    unwrap_type,
)

CONVERSION_ERRORS = (ValueError, ArithmeticError, RecursionError)
_get_cached_adapter = lru_cache(maxsize=256)(TypeAdapter)


def convert_answer(value: Any, type: Any) -> Any:
    """Convert a program's result, a JSON value or a dataset cell to a type.

    Args:
        value: A Python value, or text that holds only the value.
        type: The annotation to convert to.

    Returns:
        The converted value, or None if `value` is not valid for `type`.
    """
    with suppress(*CONVERSION_ERRORS):
        return convert_value(value, type)
    is_quotient = isinstance(value, str) and unwrap_type(type) in (float, Decimal)  # such as 3/5
    return convert_answer(parse_quantity(value), type) if is_quotient else None


def convert_value(value: Any, annotation: Any) -> Any:
    """Like `convert_data`, but a string is prose, which may spell a structure or None."""
    if not isinstance(value, str):
        return convert_data(value, annotation)
    answer_type, fields = get_answer_type(annotation), get_field_types(annotation)
    if not answer_type.is_label and allows_none(annotation) and is_null_text(value):
        return None
    if fields and not value.lstrip("`json \n").startswith("{"):
        texts = parse_labelled_values(value, fields)
        record = {name: convert_value(text, fields[name]) for name, text in texts.items()}
        return convert_data(record or value, annotation)  # dspy.Code accepts the text itself.
    try:
        return convert_data(value, annotation)
    except CONVERSION_ERRORS:
        if answer_type.is_scalar:
            raise
        matches = find_json_values(value) or find_bullet_lists(value)
        if matches and matches[-1].value is not None:
            return convert_data(matches[-1].value, annotation)
        is_inline_list = is_collection(annotation) and not matches and "[" not in value
        if is_inline_list and (items := split_inline_list(value)):
            return convert_data(items, annotation)
        raise


def convert_data(value: Any, annotation: Any) -> Any:
    """Convert a JSON value or a Python object. Raises one of `CONVERSION_ERRORS`."""
    if not get_answer_type(annotation).is_scalar or has_validator(annotation):
        with suppress(ValidationError):
            return _validate_value(_prepare_value(value, [annotation], coerce=False), annotation)
        return _validate_value(_prepare_value(value, [annotation], coerce=True), annotation)
    value = _coerce_scalar(value, [annotation])
    return value if annotation is unwrap_type(annotation) else _validate_value(value, annotation)


def _validate_value(value: Any, annotation: Any) -> Any:
    try:
        adapter = _get_cached_adapter(annotation)
    except TypeError:  # The metadata is unhashable.
        adapter = TypeAdapter(annotation)
    try:
        return adapter.validate_python(value, by_name=True)
    except ValidationError:
        with suppress(TypeError, ValueError):  # A strict model takes a date as text only in JSON.
            return adapter.validate_json(json.dumps(value), by_name=True)
        raise


def _prepare_value(value: Any, annotations: list[Any], *, coerce: bool) -> Any:
    """Copy `value` for validation as one of `annotations`, with exact numbers for exact types."""
    members = list_members(*annotations)
    if coerce and isinstance(value, BaseModel) and type(value) not in members:
        value = dict(value)  # `load` builds new copies of a saved program's record classes.
    if isinstance(value, dict):
        return _prepare_record(value, members, coerce=coerce)
    if type(value) in (list, tuple, set, frozenset):
        item_types = list(filter(None, map(get_type_arguments, filter(is_collection, members))))
        return type(value)(
            _prepare_value(item, [types[index % len(types)] for types in item_types], coerce=coerce)
            for index, item in enumerate(value)
        )
    if coerce:
        with suppress(*CONVERSION_ERRORS):
            return _coerce_scalar(value, annotations)
    if isinstance(value, JsonNumber):
        is_exact = float not in members and (Decimal in members or Fraction in members)
        return Decimal(value.text) if is_exact else float(value)
    return value


def _prepare_record(value: dict[Any, Any], members: list[Any], *, coerce: bool) -> dict[Any, Any]:
    records = [
        get_field_types(member) | get_field_types(member, by_alias=False) for member in members
    ]
    mappings = [get_type_arguments(member) for member in members if is_subtype(member, Mapping)]
    key_types = [arguments[0] for arguments in mappings if len(arguments) == 2]
    value_types = [arguments[1] for arguments in mappings if len(arguments) == 2]
    prepared = {}
    for key, item in match_fields(value, [name for fields in records for name in fields]).items():
        types = [fields[key] for fields in records if key in fields] + value_types
        if coerce and item is None and not all(map(allows_none, filter(is_collection, types))):
            continue  # A null collection takes the field's default.
        key = _prepare_value(key, key_types, coerce=coerce)
        prepared[key] = _prepare_value(item, types, coerce=coerce)
    return prepared


def _coerce_scalar(value: Any, annotations: list[Any]) -> Any:
    """Convert to the first union member that accepts `value`, trying its own type first."""
    value = unwrap_decision(value)
    score = isinstance(value, str) and SCORE.fullmatch(value.strip())
    if score and any(_is_maximum(int(score["scale"]), annotation) for annotation in annotations):
        value = score["score"]
    members = list_members(*annotations)
    members.sort(key=lambda member: not (type(member) is type and isinstance(value, member)))
    for member in members:
        with suppress(*CONVERSION_ERRORS):
            return get_answer_type(member).convert_scalar(value)
    is_null_string = isinstance(value, str) and (is_null_text(value) or not value.strip())
    if (value is None or is_null_string) and NoneType in members:
        return None
    raise ValueError(f"cannot convert a {type(value).__name__} to any of {members}")


def _is_maximum(number: int, annotation: Any) -> bool:
    is_valid = (convert_answer(value, annotation) is not None for value in (number, number + 1))
    return get_answer_type(annotation).is_numeric and list(is_valid) == [True, False]

"""Select the voted fields of a record, and get or replace its values by dotted path."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from thinktwice.core.errors import ConfigError
from thinktwice.core.values import get_mapping

NON_VOTED_FIELDS = ("confidence", "explanation", "justification", "rationale", "reasoning")
"""Outputs that comment on the answer. They are neither voted on nor graded."""


def list_voted_fields(names: Iterable[str]) -> list[str]:
    """Return `names` without `NON_VOTED_FIELDS`, or all of them if none would remain."""
    names = list(names)
    return [name for name in names if name not in NON_VOTED_FIELDS] or names


def get_field_defaults(record: Any) -> dict[str, Any]:
    """Return the declared default of each field of a pydantic model; {} for other records."""
    fields = getattr(type(record), "model_fields", {})
    return {name: field.default for name, field in fields.items()}


def is_path_within(path: str, parent_path: str) -> bool:
    """Return whether the dotted `path` is `parent_path` or one of its descendants."""
    return f"{path}.".startswith(f"{parent_path}.")


def get_value_at(record: Any, path: str) -> Any:
    """Return the value at `path`. None if a parent is None, or a nested dict lacks the key."""
    for depth, name in enumerate(path.split(".")):
        if record is None:
            return None
        fields = get_mapping(record)
        if fields is None or (name not in fields and not (depth and isinstance(record, Mapping))):
            reason = f"this {type(record).__name__} has no field '{name}'"
            hint = f"choose from {', '.join(fields)}" if fields else reason
            raise ConfigError(f"Cannot vote on '{path}': {hint}.")
        record = fields.get(name)
    return record


def replace_value_at(record: Any, path: str, value: Any) -> Any:
    """Return a copy of `record` with `value` at `path`. Raises ValueError if that is invalid."""
    name, _, subpath = path.partition(".")
    if (fields := get_mapping(record)) is None:
        if value is None:
            return record
        raise ValueError(f"Cannot set '{path}': a {type(record).__name__} has no fields.")
    child = replace_value_at(fields.get(name), subpath, value) if subpath else value
    return rebuild_record(record, {**fields, name: child})


def rebuild_record(template: Any, fields: dict[Any, Any]) -> Any:
    """Build a record of `template`'s class from `fields`.

    Raises ValueError if the class's validators reject or modify a value.
    """
    if fields == get_mapping(template):
        return template
    if isinstance(template, Mapping):
        return fields
    if isinstance(template, BaseModel):
        record = type(template).model_validate(fields, by_alias=False, by_name=True)
    else:
        names = [field.name for field in dataclasses.fields(template) if field.init]
        record = type(template)(**{name: fields[name] for name in names})
    if get_mapping(record) != fields:
        raise ValueError(f"A validator of {type(template).__name__} modified the merged record.")
    return record

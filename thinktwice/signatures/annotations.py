"""Inspect type annotations: unions, constraints, choices, collections and record fields."""

import dataclasses
import inspect
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from types import NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import BaseModel, RootModel


def unwrap_type(annotation: Any) -> Any:
    """Return the type inside `Annotated[...]` and `... | None`. `int | float` becomes `float`."""
    if type(annotation) is type:
        return annotation
    origin = get_origin(annotation)
    if origin is Annotated:
        return unwrap_type(get_args(annotation)[0])
    if origin is Union:
        members = [member for member in get_args(annotation) if member is not NoneType]
        if len(members) == 1:
            return unwrap_type(members[0])
        if {*members} == {int, float}:
            return float
    return annotation


def allows_none(annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return allows_none(arguments[0])
    if origin is Literal:
        return None in arguments
    return origin is Union and NoneType in arguments


def has_validator(annotation: Any) -> bool:
    """Check whether `annotation` is `Annotated` with a pydantic validator function."""
    return any(hasattr(item, "func") for item in getattr(annotation, "__metadata__", ()))


def list_members(*annotations: Any) -> list[Any]:
    """Flatten unions, aliases and root models into a list of types without constraints."""
    members = []
    for annotation in annotations:
        if get_origin(annotation) is Union:
            members += list_members(*get_args(annotation))
        elif get_origin(annotation) is Annotated:
            members += list_members(get_args(annotation)[0])
        elif isinstance(annotation, TypeAliasType):
            members += list_members(annotation.__value__)
        elif is_subtype(annotation, RootModel):
            members += list_members(get_field_types(annotation)["root"])
        else:
            members.append(annotation)
    return members


def get_choices(annotation: Any) -> tuple[Any, ...]:
    """Return the values of a `Literal` or the members of an `Enum`; () for any other type."""
    annotation = unwrap_type(annotation)
    if isinstance(annotation, type):
        return tuple(annotation) if issubclass(annotation, Enum) else ()
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def get_choice_names(annotation: Any) -> list[str]:
    choices = get_choices(annotation)
    return [str(choice.value if isinstance(choice, Enum) else choice) for choice in choices]


def is_collection(annotation: Any) -> bool:
    return is_subtype(annotation, Collection) and not is_subtype(annotation, (Mapping, str, bytes))


def is_subtype(annotation: Any, base: Any) -> bool:
    origin = get_origin(unwrap_type(annotation)) or unwrap_type(annotation)
    return isinstance(origin, type) and issubclass(origin, base)


def get_type_arguments(annotation: Any) -> list[Any]:
    """Return the arguments of a generic type, such as [int] for `tuple[int, ...] | None`."""
    return [argument for argument in get_args(unwrap_type(annotation)) if argument is not ...]


def get_field_types(annotation: Any, *, by_alias: bool = True) -> dict[str, Any]:
    """Return the field types of a pydantic model, a dataclass or a TypedDict; {} for other types.

    A dict of annotations, such as a task's outputs, is returned unchanged.
    """
    if isinstance(annotation, dict):
        return annotation
    model = unwrap_type(annotation)
    if isinstance(model, type) and issubclass(model, BaseModel):
        return {
            (by_alias and _get_alias(field)) or name: field.rebuild_annotation()
            for name, field in model.model_fields.items()
        }
    has_fields = dataclasses.is_dataclass(model) or hasattr(model, "__required_keys__")
    return get_type_hints(model) if has_fields else {}


def _get_alias(field: Any) -> str | None:
    return field.validation_alias if isinstance(field.validation_alias, str) else field.alias


def get_type_at(annotation: Any, path: str) -> Any:
    """Return the type at a dotted `path` of a record type or a dict of types; None if unknown."""
    if isinstance(annotation, dict) and path in annotation:
        return annotation[path]
    for name in path.split("."):
        fields = get_field_types(annotation, by_alias=False)
        arguments = get_type_arguments(annotation)
        annotation = fields.get(name) if fields else next(reversed(arguments), None)
    return annotation


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function`, whose annotations may be unresolvable at run time."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def unwrap_decision(value: Any) -> Any:
    """Return the `value` of DSPy's `Choice`, `Score` or `Noul`, and any other object unchanged."""
    # `thinktwice.metrics` imports this module, and must not load DSPy.
    is_decision = isinstance(value, BaseModel) and hasattr(type(value), "_criteria_json")
    return value.value if is_decision else value

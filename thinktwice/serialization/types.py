"""Convert signatures and their types to JSON-compatible data, and back, with no code."""

import dataclasses
import json
import operator
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from fractions import Fraction
from functools import reduce
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from uuid import UUID

import dspy
import pydantic
from dspy.experimental import Choice, Noul, Score
from pydantic.fields import FieldInfo

from thinktwice.core.errors import ConfigError
from thinktwice.core.values import convert_to_json
from thinktwice.signatures import Math
from thinktwice.signatures.decisions import DECISION_CLASSES, is_decision_class

_SCALAR_TYPES = (
    str,
    int,
    float,
    bool,
    Decimal,
    Fraction,
    Math,
    date,
    datetime,
    time,
    UUID,
    NoneType,
    Any,
)
_ENUM_BASES = {str: StrEnum, int: IntEnum}
_CONTAINER_TYPES = (list, set, frozenset, tuple, dict)
_TYPES_BY_NAME = {cls.__name__: cls for cls in (*_SCALAR_TYPES, *_CONTAINER_TYPES)}
_DSPY_TYPE_NAMES = ("History", "Image", "Audio", "Reasoning", "ToolCalls")
_CONSTRAINT_NAMES = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")
_VALIDATOR_KINDS = ("validators", "field_validators", "root_validators", "model_validators")


class NeedsCodeError(ConfigError):
    """A part of a program has no saved form, so the caller has to provide it."""


def dump_signature(signature: type[dspy.Signature]) -> dict[str, Any]:
    """Return the saved form of `signature`, or raise `NeedsCodeError` if it has none."""

    def dump_fields(infos: dict[str, FieldInfo]) -> dict[str, Any]:
        return {name: _dump_field(info, ()) for name, info in infos.items()}

    return {
        "instructions": signature.instructions,
        "inputs": dump_fields(signature.input_fields),
        "outputs": dump_fields(signature.output_fields),
    }


def _dump_field(info: FieldInfo, ancestors: tuple[type, ...]) -> dict[str, Any]:
    extra = info.json_schema_extra if isinstance(info.json_schema_extra, dict) else {}
    field = {"type": _dump_type(info.annotation, ancestors), **_dump_constraints(info.metadata)}
    field |= {"description": extra.get("desc", info.description), "alias": info.alias}
    field |= {"title": info.title, "examples": convert_to_json(info.examples, "strict")}
    field = {name: value for name, value in field.items() if value is not None}
    if not info.is_required():
        field["default"] = convert_to_json(info.get_default(call_default_factory=True), "strict")
    if info.default_factory in _CONTAINER_TYPES:
        field["default_factory"] = info.default_factory.__name__
    return field


def _dump_constraints(metadata: Iterable[Any]) -> dict[str, Any]:
    constraints: dict[str, Any] = {}
    for item in metadata:
        if isinstance(item, FieldInfo):
            constraints |= _dump_constraints(item.metadata)
            continue
        item_constraints = {name: getattr(item, name, None) for name in _CONSTRAINT_NAMES}
        item_constraints = {
            name: value for name, value in item_constraints.items() if value is not None
        }
        if not item_constraints or not all(
            isinstance(value, int | float | str) for value in item_constraints.values()
        ):
            raise NeedsCodeError(f"the constraint {item!r} is code")
        constraints |= item_constraints
    return constraints


def _dump_type(annotation: Any, ancestors: tuple[type, ...]) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is ...:
        return "..."
    if annotation in (
        *_SCALAR_TYPES,
        *_CONTAINER_TYPES,
        *(getattr(dspy, name) for name in _DSPY_TYPE_NAMES),
    ):
        return annotation.__name__
    if is_decision_class(annotation):
        return _dump_decision(annotation)
    if origin is Literal and all(type(item) in (str, int, bool, NoneType) for item in arguments):
        return {"one_of": list(arguments)}
    if origin is Annotated:
        return {"limited": _dump_type(arguments[0], ancestors), **_dump_constraints(arguments[1:])}
    if origin in (Union, *_CONTAINER_TYPES):
        name = origin.__name__ if origin in _CONTAINER_TYPES else "union"
        return {name: [_dump_type(argument, ancestors) for argument in arguments]}
    if not isinstance(annotation, type):
        raise NeedsCodeError(f"the type {annotation} has no saved form")
    with suppress(NeedsCodeError, ValueError, TypeError):
        description = {"class": annotation.__name__, **_dump_class(annotation, ancestors)}
        if get_json_schema(TypeLoader(()).load_type(description)) == get_json_schema(annotation):
            return json.loads(json.dumps(description))
    return {"class": annotation.__name__}


def _dump_decision(cls: Any) -> dict[str, Any]:
    """Return the base class of a `Choice`, a `Score` or a `Noul`, and its subscript."""
    if cls not in DECISION_CLASSES and cls.__base__ not in DECISION_CLASSES:
        return {"class": cls.__name__}
    options = cls.criteria()
    if options and issubclass(cls, Choice):
        values = get_args(cls.model_fields["value"].annotation)
        options = [[value, options[str(value)]] for value in values]
    elif options and issubclass(cls, Noul):
        options = [[label == "true", description] for label, description in options.items()]
    base = next(base for base in DECISION_CLASSES if issubclass(cls, base))
    return {"decision": base.__name__, "options": options}


def _dump_class(cls: type, ancestors: tuple[type, ...]) -> dict[str, Any]:
    doc = {"doc": get_json_schema(cls).get("description")}
    if issubclass(cls, Enum):
        base = next((base for base in _ENUM_BASES if issubclass(cls, base)), None)
        mixin = {"mixin": base.__name__} if base else {}
        return {**doc, **mixin, "members": {member.name: member.value for member in cls}}
    if not issubclass(cls, pydantic.BaseModel) or cls in ancestors or cls.model_config:
        raise NeedsCodeError
    decorators = dataclasses.asdict(cls.__pydantic_decorators__)
    if cls.__pydantic_post_init__ or any(decorators[name] for name in _VALIDATOR_KINDS):
        raise NeedsCodeError
    fields = {name: _dump_field(info, (*ancestors, cls)) for name, info in cls.model_fields.items()}
    return {**doc, "fields": fields}


def get_json_schema(annotation: Any) -> dict[str, Any]:
    """Return the JSON schema of the type `annotation`."""
    return pydantic.TypeAdapter(annotation).json_schema()


def _equals_original_member(member: Enum, other: object) -> bool:
    """Make a loaded copy's member equal to that of the user's class, so that `==` works."""
    if not isinstance(other, Enum) or type(other).__name__ != type(member).__name__:
        return False
    return (other.name, other.value) == (member.name, member.value)


class TypeLoader:
    """Builds signatures from their saved form.

    Args:
        classes: The user's records and enums, which replace saved ones of the same name.
    """

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes: dict[str, Any] = {cls.__name__: cls for cls in classes}

    def load_signature(self, saved: dict[str, Any]) -> type[dspy.Signature]:
        """Return the signature for which `dump_signature` returned `saved`."""
        field_factories = {"inputs": dspy.InputField, "outputs": dspy.OutputField}
        fields = {
            name: self._load_field(field, make_field)
            for section, make_field in field_factories.items()
            for name, field in saved[section].items()
        }
        return dspy.Signature(fields, saved["instructions"])

    def _load_field(self, saved: dict[str, Any], make_field: Any) -> tuple[Any, Any]:
        annotation = self.load_type(saved["type"])
        options = {
            name: saved[name]
            for name in (*_CONSTRAINT_NAMES, "description", "alias", "title", "examples")
            if name in saved
        }
        if "default_factory" in saved:
            options["default_factory"] = self.load_type(saved["default_factory"])
        elif saved.get("default") is not None:
            options["default"] = pydantic.TypeAdapter(annotation).validate_python(saved["default"])
        elif "default" in saved:
            options["default"] = None
        return annotation, make_field(**options)

    def load_type(self, saved: Any) -> Any:
        """Return the annotation that `saved` describes."""
        match saved:
            case "...":
                return ...
            case str():
                return getattr(dspy, saved) if saved in _DSPY_TYPE_NAMES else _TYPES_BY_NAME[saved]
            case {"one_of": options}:
                return Literal[tuple(options)]
            case {"decision": name, "options": options}:
                base: Any = {cls.__name__: cls for cls in DECISION_CLASSES}[name]
                if not options:
                    return base
                return base[tuple(options if base is Score else map(tuple, options))]
            case {"limited": inner}:
                constraints = {name: saved[name] for name in saved.keys() & _CONSTRAINT_NAMES}
                return Annotated[self.load_type(inner), pydantic.Field(**constraints)]
            case {"union": members}:
                return reduce(operator.or_, map(self.load_type, members))
            case {"class": name}:
                if name not in self._classes:
                    self._classes[name] = self._load_class(name, saved)
                return self._classes[name]
        [(container, members)] = saved.items()
        return _TYPES_BY_NAME[container][tuple(map(self.load_type, members))]  # type: ignore[index]

    def _load_class(self, name: str, saved: dict[str, Any]) -> Any:
        if "members" in saved:
            base: Any = _ENUM_BASES[self.load_type(saved["mixin"])] if "mixin" in saved else Enum
            cls = base(name, saved["members"])
            if base is Enum:
                cls.__eq__ = _equals_original_member
            cls.__doc__ = saved["doc"]
            return cls
        if "fields" not in saved:
            raise NeedsCodeError(
                f"Only code can describe the class {name}. Pass it, as in types=[{name}]."
            )
        fields: Any = {
            key: self._load_field(field, pydantic.Field) for key, field in saved["fields"].items()
        }
        return pydantic.create_model(name, __doc__=saved["doc"], **fields)

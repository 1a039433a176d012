"""Rewrite a JSON schema into the subset that a provider's constrained decoding accepts.

The result permits every value of the original. A constraint outside the subset moves into the
description, and is still enforced when the reply is parsed.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

_DEFINITIONS_PREFIX = "#/$defs/"
_PRESERVED_KEYWORDS = frozenset({"type", "enum", "const", "title", "description", "$ref"})
_CONSTRAINT_KEYWORDS = frozenset(
    [
        "default",
        "examples",
        "format",
        "pattern",
        "minLength",
        "maxLength",
        "minimum",
        "maximum",
        "exclusiveMinimum",
        "exclusiveMaximum",
        "multipleOf",
        "minItems",
        "maxItems",
        "uniqueItems",
    ]
)
_IGNORED_KEYWORDS = frozenset({"discriminator", "deprecated", "readOnly", "writeOnly", "$schema"})
_STRING_FORMATS = [
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
]


class _InexpressibleSchemaError(Exception):
    """The subset cannot express the schema without excluding some of its values."""


@dataclass(frozen=True)
class SchemaDialect:
    """The subset of JSON Schema that one provider enforces."""

    constraints: frozenset[str] = frozenset()
    """The constraint keywords that it accepts, besides the common values of `format`."""
    requires_all_properties: bool = False
    allows_recursion: bool = False
    allows_non_strict: bool = False
    """Whether it accepts any other schema as a hint."""

    def adapt_format(self, response_format: dict[str, Any]) -> dict[str, Any] | None:
        """Return the strictest form of `response_format` that the provider accepts, or None."""
        schema = response_format.get("schema", {})
        try:
            strict_schema = self._convert_schema(schema)
            if "properties" not in strict_schema:
                raise _InexpressibleSchemaError
            if not self.allows_recursion:
                definitions = strict_schema.get("$defs", {}).items()
                graph = {name: set(_iterate_references(child)) for name, child in definitions}
                TopologicalSorter(graph).prepare()
        except _InexpressibleSchemaError, CycleError:
            return response_format if self.allows_non_strict else None
        return {**response_format, "schema": strict_schema, "strict": True}

    def _convert_schema(self, schema: Any) -> dict[str, Any]:
        if not isinstance(schema, dict) or not _is_closed(schema):
            raise _InexpressibleSchemaError
        converted: dict[str, Any] = {}
        notes = []
        for keyword, value in schema.items():
            if keyword in ("$defs", "properties"):
                converted[keyword] = {name: self._convert_schema(value[name]) for name in value}
            elif keyword in ("anyOf", "oneOf"):
                converted["anyOf"] = [self._convert_schema(member) for member in value]
            elif keyword == "items":
                converted[keyword] = self._convert_schema(value)
            elif keyword in _PRESERVED_KEYWORDS | self.constraints | {"required"} or (
                keyword == "format" and value in _STRING_FORMATS
            ):
                converted[keyword] = value
            elif keyword in _CONSTRAINT_KEYWORDS:
                notes.append(f"{keyword}: {json.dumps(value, ensure_ascii=False)}")
            elif keyword not in _IGNORED_KEYWORDS | {"additionalProperties"}:
                raise _InexpressibleSchemaError
        if notes:
            description = f"{converted.get('description', '')} ({', '.join(notes)})"
            converted["description"] = description.lstrip()
        if "properties" in converted:
            converted["additionalProperties"] = False
            if self.requires_all_properties:
                converted["required"] = _require_all_properties(schema)
        if "$ref" in converted and len(converted) > 1:  # A `$ref` may have no siblings.
            converted["anyOf"] = [{"$ref": converted.pop("$ref")}]
        return converted


def _is_closed(schema: dict[str, Any]) -> bool:
    """Return False for a schema that permits any value, any key or any item."""
    if "$ref" in schema:
        return str(schema["$ref"]).startswith(_DEFINITIONS_PREFIX)
    types = schema.get("type", ())
    if "object" in types:
        return "properties" in schema and schema.get("additionalProperties", False) is False
    if "array" in types:
        return "items" in schema
    return bool(schema.keys() & {"type", "anyOf", "oneOf"})


def _require_all_properties(schema: dict[str, Any]) -> list[str]:
    """Return every property name, provided that the model can write each default instead."""
    for name, child in schema["properties"].items():
        if name in schema.get("required", ()):
            continue
        is_nullable = {"type": "null"} in child.get("anyOf", ())
        if "default" not in child or (child["default"] is None and not is_nullable):
            raise _InexpressibleSchemaError  # such as a `default_factory` or a `NotRequired` key
    return list(schema["properties"])


def _iterate_references(schema: dict[str, Any]) -> Iterator[str]:
    if "$ref" in schema:
        yield schema["$ref"].removeprefix(_DEFINITIONS_PREFIX)
    items = [schema["items"]] if "items" in schema else []
    for child in (*schema.get("properties", {}).values(), *schema.get("anyOf", ()), *items):
        yield from _iterate_references(child)

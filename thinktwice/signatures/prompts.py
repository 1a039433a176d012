"""Shared prompt text, and descriptions of output types for a model."""

import json
from typing import Any

import pydantic

from thinktwice.signatures.annotations import allows_none

STEP_BY_STEP = "Let's think step by step."
REASON_IF_NEEDED = "If this takes reasoning, work step by step and end with your final answer."

_JSON_TYPES = {"string": "text", "integer": "whole number", "boolean": "true or false"}
_SCHEMA_NOTES = (
    *("description", "format", "pattern", "minimum", "maximum", "exclusiveMinimum"),
    *("exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"),
)


def make_text_request(name: str, annotation: Any) -> str:
    null_note = " If there is none, write None." if allows_none(annotation) else ""
    return (
        f"Give only the final {name}, with no reasoning. If a word or a short phrase is enough, "
        f"write just that. Otherwise write it out in full.{null_note}"
    )


def make_json_schema(outputs: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of an object with `outputs`, which maps names to annotations."""
    # Pydantic reserves some names, such as `json`, so each output's name is an alias.
    fields: dict[str, Any] = {
        f"field_{index}": (annotation, pydantic.Field(alias=name))
        for index, (name, annotation) in enumerate(outputs.items())
    }
    return pydantic.create_model("Answer", **fields).model_json_schema()


def describe_json_type(annotation: Any) -> str:
    """Describe `annotation` in words, since a small model copies a raw schema into its reply."""
    schema = pydantic.TypeAdapter(annotation).json_schema()
    return _describe_schema(schema, schema.get("$defs", {}))


def _describe_schema(schema: Any, definitions: dict[str, Any]) -> str:
    if not isinstance(schema, dict):
        return "any value"
    if schema.get("format") == "date":
        schema = {**schema, "format": "YYYY-MM-DD"}
    notes = [
        str(schema[name]).partition("\n\n")[0]
        if name == "description"
        else f"{name} {schema[name]}"
        for name in _SCHEMA_NOTES
        if name in schema
    ]
    return _describe_shape(schema, definitions) + (f" ({'; '.join(notes)})" if notes else "")


def _describe_shape(schema: dict[str, Any], definitions: dict[str, Any]) -> str:
    def describe_child(child: Any) -> str:
        return _describe_schema(child, definitions)

    match schema:
        case {"$ref": reference}:
            name, remaining = reference.rpartition("/")[2], dict(definitions)
            target, recursive = remaining.pop(name, None), f"another {name}, of the same form"
            return _describe_schema(target, remaining) if target else recursive
        case {"anyOf": members} | {"oneOf": members}:
            return " or ".join(map(describe_child, members))
        case {"enum": values}:
            return f"one of {', '.join(json.dumps(value, ensure_ascii=False) for value in values)}"
        case {"const": value}:
            return json.dumps(value, ensure_ascii=False)
        case {"prefixItems": items}:
            return f"[{', '.join(map(describe_child, items))}]"
        case {"type": "array"}:
            return f"a list, each item {describe_child(schema.get('items'))}"
        case {"properties": properties}:
            keys = ", ".join(
                f'"{name}": {describe_child(child)}' for name, child in properties.items()
            )
            has_optional_keys = len(schema.get("required", ())) < len(properties)
            return f"{{{keys}}}" + ", with only the keys that have a value" * has_optional_keys
        case {"type": "object"}:
            value_description = describe_child(schema.get("additionalProperties"))
            return f"an object whose values are each {value_description}"
        case {"type": str(json_type)}:
            return _JSON_TYPES.get(json_type, json_type)
    return "any value"

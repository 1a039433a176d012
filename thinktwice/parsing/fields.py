"""Request several output fields as one JSON object, and parse them from the reply."""

import re
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from thinktwice.parsing.answer_type import get_answer_type
from thinktwice.parsing.conversion import CONVERSION_ERRORS, convert_data, convert_value
from thinktwice.parsing.extraction import find_answer
from thinktwice.parsing.prose import is_null_text, mask_thinking, strip_block
from thinktwice.parsing.structures import find_json_values, match_fields, parse_labelled_values
from thinktwice.signatures.annotations import get_field_types, get_type_arguments

MAX_LEAD_IN_LENGTH = 40
_ANSWER_LEAD_IN = re.compile(r"(?i)(?:\A|[\n:]|\banswer is)(?:json|[\s*`])*+\Z")
_CLOSING_MARKUP = re.compile(r"[\s*`.]*+")
_JSON_PREFIX = re.compile(r"""\s*+(?:```json|\{\s*+(?:["']|\w++\s*+:))""")


class FieldError(ValueError):
    """A missing or invalid field. The message is sent to the model in the retry request."""

    def __init__(self, name: str, value: Any, cause: Exception) -> None:
        if isinstance(cause, ValidationError):
            error = cause.errors()[0]
            name = ".".join(map(str, (name, *error["loc"])))
            value = None if error["type"] == "missing" else error["input"]
        mismatch = f"Its {name}, {reprlib.repr(value)}, does not fit that field's type."
        super().__init__(f"It gives no {name}." if value is None else mismatch)


def make_json_request(fields: Mapping[str, Any]) -> str:
    """Return the request for a JSON object with `fields`, which maps names to annotations."""
    keys = "\n".join(
        f'- "{name}": {get_answer_type(annotation).describe_format()}'
        for name, annotation in fields.items()
    )
    return f"Give the final answer as one JSON object with these keys, and nothing else.\n{keys}"


def read_fields(text: str, fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Parse typed fields from a JSON object or from "name: value" lines.

    JSON numbers keep their digits, so `1.10` is exact as a `Decimal` or a `str`, and a string stays
    a string if the type accepts one. A key that differs from a missing field only in case or
    spacing supplies that field. An unescaped backslash that forms a valid escape, as in a LaTeX
    fraction or a Windows path, makes the JSON invalid.

    Args:
        text: The reply. If there is only one field, its name may be omitted.
        fields: The annotation of each field, by name.

    Returns:
        The value of each field, or None if a required field is missing or invalid.
    """
    with suppress(FieldError):
        return parse_fields(text, fields) or None
    return None


def parse_fields(
    text: str, fields: Mapping[str, Any], may_be_absent: Collection[str] = ()
) -> dict[str, Any]:
    """Like `read_fields`, but raise `FieldError`, and return {} if `text` has no fields.

    A field that is named in `may_be_absent` is None if it is missing, empty or null.
    """
    text = mask_thinking(text, padding="\n")
    json_values = [match.value for match in find_json_values(text)]
    if json_values[-1:] in ([], [None]) and _JSON_PREFIX.match(text):
        return {}  # Invalid JSON must not be parsed as labelled lines or as prose.
    records = [match_fields(value, fields) for value in json_values if isinstance(value, dict)]
    records = [record for record in records if record.keys() & fields.keys()]
    values = records[-1] if records else parse_labelled_values(text, fields)
    convert = convert_data if records else convert_value

    def convert_field(name: str, value: Any) -> Any:
        try:
            return convert(value, fields[name])
        except CONVERSION_ERRORS as error:
            if name in may_be_absent and (value in (None, "") or is_null_text(str(value))):
                return None
            raise FieldError(name, value, error) from None

    error = None
    if values:
        try:
            return {name: convert_field(name, values.get(name)) for name in fields}
        except FieldError as field_error:
            error = field_error
    if len(fields) == 1 and text.strip():  # The field's name may be omitted.
        [(name, annotation)] = fields.items()
        answer_type = get_answer_type(annotation)
        if answer_type.is_free_text and not values:
            return {name: convert_field(name, strip_block(text))}
        if not (answer_type.is_scalar and values) and (match := find_answer(text, annotation)):
            return {name: convert_field(name, None) if match.value is None else match.value}
    if error:
        raise error
    return {}


def read_final_json(text: str, fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the typed `fields` if the reasoning `text` ends with them as its only JSON value.

    Any text after the value may correct it, and another value may be a draft or a part of it. In
    both cases the result is None, so that the model is asked.
    """
    matches = find_json_values(text)
    if not matches or any(match.value != matches[-1].value for match in matches):
        return None
    value, (start, end) = matches[-1].value, matches[-1].span
    lead_in = text[max(0, start - MAX_LEAD_IN_LENGTH) : start]
    if not (value and _ANSWER_LEAD_IN.search(lead_in) and _CLOSING_MARKUP.fullmatch(text, end)):
        return None
    if isinstance(value, list):
        if "answer" not in lead_in.lower():
            return None  # A list has no keys to show that it is the answer, as in "Source: [1]".
    elif len(fields) > 1 and fields.keys() - match_fields(value, fields):
        return None  # The prose may state the optional output that is missing.
    json_text = text[start:end]
    return None if has_misnamed_keys(json_text, fields) else read_fields(json_text, fields)


def has_misnamed_keys(text: str, fields: Mapping[str, Any]) -> bool:
    """Check the last JSON value for a key such as `due_date` in place of the field `due`."""
    matches = find_json_values(text)
    value = matches[-1].value if matches else None
    if len(fields) == 1 and not (isinstance(value, dict) and value.keys() & fields):
        return _has_unknown_keys(value, *fields.values())  # The field's name is omitted.
    return _has_unknown_keys(value, dict(fields))


def _has_unknown_keys(value: Any, annotation: Any) -> bool:
    if isinstance(value, list):
        item_types = get_type_arguments(annotation)
        return bool(item_types) and any(_has_unknown_keys(item, item_types[0]) for item in value)
    fields = get_field_types(annotation)
    if not (fields and isinstance(value, Mapping)):
        return False
    record = match_fields(value, fields)
    if fields.keys() - record and any(record[key] for key in record.keys() - fields):
        return True
    return any(_has_unknown_keys(record[name], fields[name]) for name in record.keys() & fields)

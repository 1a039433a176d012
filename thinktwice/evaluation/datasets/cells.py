"""Look up, validate and format the cells of a raw record."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from thinktwice.core.errors import ConfigError
from thinktwice.parsing import normalize_field_name

type Cells = dict[str, Any]  # {column: value}
type LocatedRecord = tuple[str, Any]  # ("line 7", {column: value})
type Conversation = list[dict[str, Any]]  # [{"role": ..., "content": ...}]

_MAX_DEPTH = 32
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_START = re.compile(r'\s*(\[\s*["{]|\{\s*")')


def enumerate_records(records: Iterable[Any]) -> Iterator[LocatedRecord]:
    """Pair each record with its location for error messages, such as "record 1"."""
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def flatten_record(record: Any, requested_paths: Iterable[str]) -> Cells:
    """Return the record's cells, those of its nested objects, and each of `requested_paths`.

    A path such as `outer.0.inner` may contain list indexes. One that is absent is omitted.
    """
    if not hasattr(record, "items"):
        raise ConfigError(
            'each record must be an object, like {"question": ..., "answer": ...}, '
            f"not {type(record).__name__}."
        )
    cells = _flatten_object(record, _MAX_DEPTH)
    for path in requested_paths:
        column, *keys = path.split(".")
        value = cells.get(column)
        for key in keys:
            value = next((child for name, child in _list_children(value) if name == key), None)
        if value is not None:
            cells.setdefault(path, value)
    return cells


def _flatten_object(record: Any, remaining_depth: int) -> Cells:
    # pandas stores a list as a NumPy array.
    cells = {
        str(name): value.tolist() if hasattr(value, "tolist") else value
        for name, value in record.items()
    }
    for name, value in list(cells.items()):
        if isinstance(value, dict) and remaining_depth:
            nested_cells = _flatten_object(value, remaining_depth - 1)
            cells |= {f"{name}.{path}": cell for path, cell in nested_cells.items()}
    return cells


def _list_children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(str(key), child) for key, child in value.items()]
    return [(str(index), child) for index, child in enumerate(value)] if type(value) is list else []


def find_text_path(path: str, value: Any) -> str:
    """Return the path of the longest string among the fields or first items of `value`."""

    def list_texts(prefix: str, parent: Any) -> Iterator[tuple[str, str]]:
        for key, child in _list_children(parent[:1] if isinstance(parent, list) else parent):
            if isinstance(child, str) and key not in ("from", "role"):
                yield f"{prefix}.{key}", child
            yield from list_texts(f"{prefix}.{key}", child)

    return max(list_texts(path, value), key=lambda item: len(item[1]), default=("NAME",))[0]


def is_subpath(path: str, parent: str) -> bool:
    """Return whether `path` is `parent` or is nested in it."""
    return f"{path}.".startswith(f"{parent}.")


def get_cell(record: Mapping[str, Any], column: str) -> Any:
    """Return the cell of `column`, or None. `Answer` and `answer` are the same column."""
    if column in record:
        return record[column]
    key = normalize_field_name(column)
    return next(
        (value for name, value in record.items() if normalize_field_name(name) == key), None
    )


def is_blank(value: Any) -> bool:
    """Return whether `value` is None, NaN, pandas.NA or whitespace."""
    if isinstance(value, int | list | dict):  # str() raises on very long or deeply nested values.
        return False
    try:
        return value is None or bool(value != value) or not str(value).strip()  # NaN != NaN
    except TypeError:  # A comparison with pandas.NA has no truth value.
        return True


def validate_cell(value: Any, column: str, depth: int = 0) -> None:
    """Raise `ConfigError` if `value` cannot be encoded as UTF-8 JSON."""
    if depth > _MAX_DEPTH:
        raise ConfigError(
            f"{column!r} is nested over {_MAX_DEPTH} levels deep. Flatten it or delete the row."
        )
    if isinstance(value, str) and (surrogate := _SURROGATE.search(value)):
        raise ConfigError(
            f"{column!r} contains {surrogate[0]!r}, an unpaired surrogate such as half an emoji, "
            "which cannot be encoded as UTF-8. Delete that character."
        )
    if isinstance(value, bytes):
        raise ConfigError(f"{column!r} contains bytes. Store that column as text.")
    if isinstance(value, list | tuple | dict):
        for child in [*value, *value.values()] if isinstance(value, dict) else value:
            validate_cell(child, column, depth + 1)


def decode_json_cell(value: Any) -> Any:
    """Decode a string that is a JSON list or object, and return any other value unchanged."""
    if isinstance(value, str) and _JSON_START.match(value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def format_cell(value: Any) -> str:
    """Format a list or dict as JSON, and any other value as a stripped string."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value).strip().replace("\r\n", "\n")


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a non-empty list of chat messages."""
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(message, dict) and "role" in message for message in value)


def ends_with_reply(value: Any) -> bool:
    """Return whether `value` is a conversation whose last message is the assistant's."""
    return is_conversation(value) and value[-1]["role"] == "assistant"

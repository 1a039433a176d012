"""Save a job's rows to a file atomically, without replacing a file that the job did not write."""

import hashlib
import os
from collections.abc import Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from thinktwice.core.errors import ConfigError, validate_option
from thinktwice.core.values import convert_to_json
from thinktwice.evaluation.batch.records import MISSING
from thinktwice.evaluation.batch.store import JobStore
from thinktwice.evaluation.batch.writers import (
    WRITERS,
    Column,
    Table,
    make_unique_names,
    validate_table_size,
    write_table,
)
from thinktwice.serialization.files import stage_files
from thinktwice.signatures.annotations import (
    get_choices,
    get_field_types,
    get_type_arguments,
    is_collection,
    unwrap_type,
)

if TYPE_CHECKING:
    from thinktwice.evaluation.batch.result import BatchResult

_DIGESTS_FILE = "outputs.sha256"
_MAX_TYPE_DEPTH = 8  # A record type may be recursive.
_SCALAR_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_ANSWER_COLUMNS = {
    "confidence": pa.float64(),
    "accepted": pa.bool_(),
    "model": pa.string(),
    "error": pa.string(),
}
_REVIEW_COLUMN = "fields_to_review"


def save_result(result: BatchResult, path: str | Path, *, overwrite: bool = False) -> list[str]:
    """Write every row of `result` to `path`. Return notes on renamed columns and special cells."""
    path = Path(path)
    validate_output_path(path, result.input_path, result.directory, overwrite=overwrite)
    validate_output_size(path, result)
    table, notes = _build_table(result)
    target = path.resolve()  # Replace the file that a symbolic link points to, not the link.
    with stage_files(target.parent) as staging_directory:
        staged_path = staging_directory / path.name
        notes += write_table(table, staged_path)
        with staged_path.open("rb+") as file:
            os.fsync(file.fileno())
        validate_output_path(path, result.input_path, result.directory, overwrite=overwrite)
        if target.exists():
            staged_path.chmod(target.stat().st_mode)
        if result.directory:  # Recorded first, so that a crash cannot leave an unrecorded output.
            with (result.directory / _DIGESTS_FILE).open("a") as file:
                file.write(f"{_hash_file(staged_path)}\n")
        staged_path.rename(staging_directory / target.name)
    return notes


def validate_output_path(
    path: Path, input_path: Path | None, job_directory: Path | None, *, overwrite: bool
) -> None:
    """Raise `ConfigError` unless the job in `job_directory` can and may write to `path`."""
    validate_option(f"The suffix of the output {path}", path.suffix.lower(), WRITERS)
    validate_writable(path)
    if job_directory and path.resolve() == (job_directory / JobStore.RESULTS_NAME).resolve():
        raise ConfigError(f"The output {path} is where the job stores answers. Use another path.")
    if not path.exists():
        return
    if input_path and input_path.exists() and path.samefile(input_path):
        raise ConfigError(f"The output {path} is the input file {input_path}. Use another path.")
    digests_path = job_directory / _DIGESTS_FILE if job_directory else None
    digests = digests_path.read_text().split() if digests_path and digests_path.exists() else []
    if not overwrite and _hash_file(path) not in digests:
        raise ConfigError(
            f"The output {path} exists, and this job did not write it or it was edited since. "
            "Use another path, or pass --overwrite (overwrite=True in Python)."
        )


def validate_writable(path: Path) -> None:
    """Raise `ConfigError` unless a regular file can be created or replaced at `path`."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"Cannot write {path}: it is not a regular file. Use another path.")
    try:
        TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ConfigError(
            f"Cannot write {path}: {error.strerror}. Create its directory, or use another path."
        ) from error


def validate_output_size(path: Path, result: BatchResult) -> None:
    """Raise `ConfigError` if the rows or columns of `result` exceed what `path`'s format allows."""
    added_names = [*result.output_types, *_ANSWER_COLUMNS, _REVIEW_COLUMN]
    validate_table_size(path, result.row_count, len(result.input_columns) + len(added_names))


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _build_table(result: BatchResult) -> tuple[Table, list[str]]:
    """Return the table of `result`, and a note on each column that had to be renamed."""
    added_types = [
        *((name, _get_arrow_type(annotation)) for name, annotation in result.output_types.items()),
        *_ANSWER_COLUMNS.items(),
    ]
    if has_review_column := _REVIEW_COLUMN in result.detail_names:
        added_types.append((_REVIEW_COLUMN, pa.list_(pa.string())))
    input_types = {field.name: field.type for field in result.input_schema or ()}
    input_names = make_unique_names(result.input_columns, normalize=str)
    added_names = make_unique_names([name for name, _ in added_types], input_names)
    typed_names = [*((name, input_types.get(name)) for name in result.input_columns), *added_types]
    columns: list[Column] = []
    notes = []
    for (name, arrow_type), unique_name in zip(
        typed_names, [*input_names, *added_names], strict=True
    ):
        origin = "input" if len(columns) < len(input_names) else "added"
        if unique_name != name:
            notes.append(f"The {origin} column {name!r} is {unique_name!r}, as its name is in use.")
        columns.append(Column(unique_name, arrow_type))

    def read_rows() -> Iterator[list[Any]]:
        for row in result.iterate_rows():
            answer = row.answer
            error = answer.error or (None if answer.status == "answered" else answer.status)
            values = list(map(_convert_cell, row.cells))
            values += (_convert_output(answer.outputs.get(name)) for name in result.output_types)
            values += (answer.confidence, answer.accepted, answer.model, error)
            if has_review_column:
                values.append(answer.details.get(_REVIEW_COLUMN))
            yield values

    return Table(columns, read_rows), notes


def _convert_cell(cell: Any) -> Any:
    """Return None for a missing cell, and the Python equivalent of a NumPy or pandas value."""
    if cell is MISSING or type(cell).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if hasattr(cell, "to_pydatetime"):
        return cell.isoformat() if cell.nanosecond else cell.to_pydatetime()
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _convert_output(value: Any) -> Any:
    """Return `value` as JSON data, unless some format has a type of its own for it."""
    is_native = isinstance(value, float | Decimal | date | time | timedelta)
    return value if value is None or is_native else convert_to_json(value)


def _get_arrow_type(annotation: Any, depth: int = 0) -> pa.DataType | None:
    """Return the Parquet type of an output, or None if only its values can tell."""
    if depth > _MAX_TYPE_DEPTH:
        return None
    if choices := get_choices(annotation):
        classes = {type(convert_to_json(choice)) for choice in choices if choice is not None}
        return _SCALAR_TYPES.get(classes.pop()) if len(classes) == 1 else pa.string()
    if fields := get_field_types(unwrap_type(annotation)):
        types = {name: _get_arrow_type(item, depth + 1) for name, item in fields.items()}
        return pa.struct({name: item or pa.string() for name, item in types.items()})
    if is_collection(annotation) and (arguments := get_type_arguments(annotation)):
        item_type = _get_arrow_type(arguments[0], depth + 1)
        return pa.list_(item_type or pa.string())
    return _SCALAR_TYPES.get(unwrap_type(annotation))

"""Read the rows of a job into a temporary database, with each cell unchanged."""

import hashlib
import json
import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError

from thinktwice.core.errors import ConfigError, validate_option
from thinktwice.core.values import convert_to_json, format_answer
from thinktwice.evaluation.batch.records import MISSING, DistinctInput
from thinktwice.evaluation.batch.values import is_json_data
from thinktwice.evaluation.datasets.cells import (
    enumerate_records,
    flatten_record,
    get_cell,
    is_blank,
)
from thinktwice.evaluation.datasets.columns import HEAD_ROW_COUNT, ColumnSelector, Layout, Role
from thinktwice.evaluation.datasets.files import FileReader, RawRow
from thinktwice.evaluation.datasets.loading import Fields, Source, prefix_errors
from thinktwice.evaluation.datasets.record_parser import parse_record
from thinktwice.parsing import DecimalMark

_SCHEMA = """
CREATE TABLE records (row_index INTEGER PRIMARY KEY, location TEXT, cells BLOB, error TEXT);
CREATE TABLE row_keys (row_index INTEGER PRIMARY KEY, key TEXT, error TEXT);
CREATE TABLE inputs (
    first_row_index INTEGER PRIMARY KEY, key TEXT UNIQUE, row_count INTEGER, cells TEXT
);
"""


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `load_data` that also apply to unlabelled rows."""

    columns: Mapping[Role, str | None]
    decimal: DecimalMark | None
    sheet: str | None
    encoding: str


class _ParsedInputs(NamedTuple):
    """The inputs of a row as JSON data, and the column of each that is passed as an object."""

    row_index: int
    cells: dict[str, Any]
    object_columns: dict[str, str]


class InputTable:
    """The rows of `source`, which is read once. A bad row is kept, with its error.

    Attributes:
        columns: The exact header, or the keys of all records in order of first appearance.
        path: The file, if `source` is one.
        schema: The Arrow schema, if `source` is a Parquet file.
        notes: What was decided while reading.
    """

    def __init__(
        self, source: Source, fields: Fields, options: ReadOptions, database: sqlite3.Connection
    ) -> None:
        validate_option("decimal", options.decimal, (None, "point", "comma"))
        self.path = Path(source) if isinstance(source, str | Path) else None
        self.columns: list[str] = []
        self.schema: Any = None
        self.notes: list[str] = []
        self.row_count = self.invalid_row_count = self.distinct_count = 0
        self._fields, self._database = fields, database
        self._decimal_marks: dict[str, DecimalMark] = {}
        self._unpicklable_rows: dict[int, list[Any]] = {}
        self._selector = ColumnSelector(
            requested={role: column for role, column in options.columns.items() if column},
            inputs=tuple(fields.inputs),
            outputs=tuple(fields.outputs),
            optional_inputs=fields.optional_inputs,
            reads_golds=False,
        )
        if self.path and not self.path.is_file():
            raise ConfigError(f"inputs is {str(source)!r}, which is not a file.")
        database.executescript(_SCHEMA)
        delimiter: str | None = ","
        if isinstance(source, str | Path):
            reader = FileReader(
                Path(source), self._selector, options.sheet, options.encoding, self.notes, True
            )
            with prefix_errors(reader.path.name):
                sample_indexes = self._store_records(reader)
            self.columns[: len(reader.header)] = reader.header
            self.schema, delimiter = reader.schema, reader.delimiter
        else:
            sample_indexes = self._store_records(enumerate_records(source))
        if self.row_count:
            with prefix_errors(self.path.name if self.path else "inputs"):
                layout = self._infer_layout(sample_indexes)
                self._infer_decimal_marks(layout, options.decimal, delimiter)
            self._store_inputs(layout)

    def iterate_inputs(self) -> Iterator[DistinctInput]:
        """Return an iterator of the distinct inputs, in the order of their first rows."""
        query = "SELECT key, row_count, first_row_index FROM inputs ORDER BY first_row_index"
        return map(DistinctInput._make, self._database.execute(query))

    def get_inputs(self, key: str) -> dict[str, Any]:
        """Return the typed inputs of the rows that have `key`."""
        [cells] = self._database.execute("SELECT cells FROM inputs WHERE key = ?", [key]).fetchone()
        return self.decode_inputs(cells)

    def decode_inputs(self, cells: str) -> dict[str, Any]:
        """Return the typed inputs for a value of the database's `inputs.cells`."""
        return self._convert_inputs(_ParsedInputs(*json.loads(cells)))

    def _convert_inputs(self, parsed: _ParsedInputs) -> dict[str, Any]:
        cells = {k: cell for k, cell in parsed.cells.items() if k not in parsed.object_columns}
        inputs = self._fields.convert_inputs(cells, self._decimal_marks)
        if parsed.object_columns:
            query = "SELECT cells FROM records WHERE row_index = ?"
            [data] = self._database.execute(query, [parsed.row_index]).fetchone()
            record = self._flatten_cells(parsed.row_index, data)
            inputs |= {k: get_cell(record, column) for k, column in parsed.object_columns.items()}
        return inputs

    def decode_cells(self, row_index: int, data: bytes | None) -> list[Any]:
        """Return a cell for each of `columns`, from a value of the database's `records.cells`."""
        cells = self._unpicklable_rows[row_index] if data is None else pickle.loads(data)
        return cells + [MISSING] * (len(self.columns) - len(cells))

    def _store_records(self, records: Iterable[tuple[str, Any]]) -> list[int]:
        """Store the cells. Return the first rows, and each later row that has a new column."""
        column_indexes: dict[str, int] = {}
        sample_indexes: list[int] = []
        width = 0
        for row_index, (location, record) in enumerate(records):
            row = _align_cells(record, location, column_indexes)
            if not row.error and (len(sample_indexes) < HEAD_ROW_COUNT or len(row.cells) > width):
                sample_indexes.append(row_index)
            width = max(width, len(row.cells))
            try:
                data = pickle.dumps(row.cells)
            except Exception:  # Such as an open file, in a column that the program does not read.
                data, self._unpicklable_rows[row_index] = None, row.cells
            self._database.execute(
                "INSERT INTO records VALUES (?, ?, ?, ?)", (row_index, location, data, row.error)
            )
            self.row_count += 1
        self.columns = [*column_indexes, *[""] * (width - len(column_indexes))]
        return sample_indexes

    def _infer_layout(self, sample_indexes: list[int]) -> Layout:
        query = "SELECT cells, error FROM records WHERE row_index = ?"
        if not sample_indexes:
            raise ConfigError(self._database.execute(query, [0]).fetchone()[1])
        rows = [
            self._flatten_cells(index, self._database.execute(query, [index]).fetchone()[0])
            for index in sample_indexes
        ]
        rows[0] = dict.fromkeys(name.strip() for name in self.columns) | rows[0]
        is_text_question = self._fields.inputs[self._selector.primary_input] is str
        layout = self._selector.infer_layout(rows, is_text_question=is_text_question)
        self.notes.append(layout.describe_columns(rows[0]))
        return layout

    def _flatten_cells(self, row_index: int, data: bytes | None) -> dict[str, Any]:
        cells = zip(self.columns, self.decode_cells(row_index, data), strict=True)
        record = {name.strip(): cell for name, cell in cells if cell is not MISSING}
        return flatten_record(record, self._selector.requested.values())

    def _parse_records(self, layout: Layout) -> Iterator[tuple[int, str, _ParsedInputs | str]]:
        """Yield each row's index and location, with its inputs or else its error."""
        for index, location, data, error in self._database.execute("SELECT * FROM records"):
            try:
                parsed = error or self._parse_inputs(index, data, layout)
            except ValueError as invalid:
                parsed = f"{location}: {invalid}"
            yield index, location, parsed

    def _parse_inputs(self, row_index: int, data: bytes | None, layout: Layout) -> _ParsedInputs:
        record, fields = self._flatten_cells(row_index, data), self._fields
        cells = parse_record(record, layout, fields.inputs, fields.outputs).inputs
        object_columns = {}
        for name, column in layout.inputs.items():
            cell, annotation = get_cell(record, column), fields.inputs[name]
            is_object = not (is_json_data(cell) or is_blank(cell))  # Such as a dspy.Image
            if is_object and annotation in (Any, type(cell)):
                try:
                    cells[name] = [type(cell).__name__, convert_to_json(cell, "strict")]
                except PydanticSerializationError:
                    raise ConfigError(
                        f"{column!r} is a {type(cell).__name__}, which has no JSON form to "
                        "identify the row by. Use JSON data, a dataclass or a pydantic model."
                    ) from None
                object_columns[name] = column
        return _ParsedInputs(row_index, cells, object_columns)

    def _infer_decimal_marks(
        self, layout: Layout, decimal_mark: DecimalMark | None, delimiter: str | None
    ) -> None:
        profiles = self._fields.make_number_profiles()
        for _, location, parsed in self._parse_records(layout) if profiles else ():
            for name, profile in profiles.items():
                if not isinstance(parsed, str) and isinstance(cell := parsed.cells.get(name), str):
                    profile.add_value(cell, location)
        self._decimal_marks = {
            name: decimal_mark or profile.infer_decimal_mark(delimiter, self.notes)
            for name, profile in profiles.items()
        }

    def _store_inputs(self, layout: Layout) -> None:
        for index, location, parsed in self._parse_records(layout):
            key, error = None, parsed if isinstance(parsed, str) else None
            if not isinstance(parsed, str):
                try:
                    key = self._compute_key(parsed)
                except ValueError as invalid:
                    error = f"{location}: {invalid}"
            self._database.execute("INSERT INTO row_keys VALUES (?, ?, ?)", (index, key, error))
            if key:
                self._database.execute(
                    "INSERT INTO inputs VALUES (?, ?, 1, ?) "
                    "ON CONFLICT (key) DO UPDATE SET row_count = row_count + 1",
                    (index, key, json.dumps(parsed)),
                )
            else:
                self.invalid_row_count += 1
        [self.distinct_count] = self._database.execute("SELECT count(*) FROM inputs").fetchone()

    def _compute_key(self, parsed: _ParsedInputs) -> str:
        """Hash the inputs. Stored jobs depend on this value."""
        cells, inputs = parsed.cells, self._convert_inputs(parsed)
        # The value of a numeric cell depends on the decimal mark, which other rows determine.
        numbers = {name: format_answer(inputs[name]) for name in self._decimal_marks.keys() & cells}
        return hashlib.sha256(json.dumps(cells | numbers, sort_keys=True).encode()).hexdigest()[:32]


def _align_cells(record: Any, location: str, column_indexes: dict[str, int]) -> RawRow:
    """Return the values of `record` in column order. New keys are added to `column_indexes`."""
    if isinstance(record, RawRow):
        return record
    if not hasattr(record, "items"):
        return RawRow([], f"{location} must be an object or a dict, not {type(record).__name__}.")
    values = {str(name): value for name, value in record.items()}
    for name in values:
        column_indexes.setdefault(name, len(column_indexes))
    return RawRow([values.get(name, MISSING) for name in column_indexes])

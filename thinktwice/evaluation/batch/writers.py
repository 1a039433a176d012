"""Stream a table to a CSV, JSON Lines, Parquet or xlsx file, without changing its text silently."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from itertools import batched, chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import xlsxwriter
from pyarrow.parquet import ParquetWriter
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.utility import xl_col_to_name, xl_rowcol_to_cell

from thinktwice.core.errors import ConfigError
from thinktwice.core.values import convert_to_json, format_answer
from thinktwice.evaluation.spreadsheet_text import is_formula

MAX_XLSX_ROWS = 1_048_575  # below the header
MAX_XLSX_COLUMNS = 16_384
_MAX_XLSX_CELL_UNITS = 32_767  # UTF-16 code units
_PARQUET_BATCH_ROWS = 5000

_LOSSY_DIGITS = re.compile(r"0\d+|\d{16,}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ARROW_TYPES = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({bytes}): pa.binary(),
    frozenset({date}): pa.date32(),
    frozenset({time}): pa.time64("us"),
    frozenset({datetime}): pa.timestamp("us"),
    frozenset({timedelta}): pa.duration("us"),
}
_XLSX_DATE_PATTERNS = {
    date: "yyyy-mm-dd",
    datetime: "yyyy-mm-dd hh:mm:ss",
    time: "hh:mm:ss",
    timedelta: "[h]:mm:ss",
}

# Each note follows "N cell(s) of COLUMN".
_FORMULA_NOTE = "got a leading apostrophe, so that a spreadsheet does not run them as formulas"
_DIGITS_NOTE = "have leading zeros or over 15 digits, which Excel drops from CSV but not from .xlsx"
_OVERFLOW_NOTE = f"exceed {_MAX_XLSX_CELL_UNITS:,} characters, and continue on the sheet 'Overflow'"
_SURROGATE_NOTE = r"have an unpaired surrogate, which is written as an escape such as \ud83d"


@dataclass(frozen=True)
class Column:
    """A column of a table.

    Args:
        name: Its heading, which is unique in the table.
        arrow_type: Its type in Parquet if every value fits. None infers it from all values.
        choices: The values of its drop-down list in xlsx.
    """

    name: str
    arrow_type: pa.DataType | None = None
    choices: Sequence[str] = ()


@dataclass
class Table:
    """The content of a file.

    Args:
        columns: The columns, in order.
        read_rows: Returns each row's values in that order. Parquet calls it twice.
        note_counts: The number of cells to which a note applies, by column name and note.
    """

    columns: Sequence[Column]
    read_rows: Callable[[], Iterable[Sequence[Any]]]
    note_counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def read_lines(self) -> Iterator[Iterable[tuple[Column, Any]]]:
        """Yield the header and then each row, as pairs of a column and a value."""
        for row in chain([[column.name for column in self.columns]], self.read_rows()):
            yield zip(self.columns, row, strict=True)

    def add_note(self, column: Column, note: str) -> None:
        self.note_counts[column.name, note] += 1

    def format_text(self, column: Column, value: Any) -> str:
        """Return `value` as text that UTF-8 can encode. A list or a record is JSON."""
        data = str(value) if isinstance(value, str) else _convert_cell_to_json(value)
        text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
        if not text.isascii() and _SURROGATE.search(text):
            self.add_note(column, _SURROGATE_NOTE)
            return text.encode(errors="backslashreplace").decode()
        return text


def write_table(table: Table, path: Path) -> list[str]:
    """Write `table` in the format of `path`'s suffix. Return notes on its special cells."""
    WRITERS[path.suffix.lower()](table, path)
    return [
        f"{count:,} cell(s) of {name!r} {note}."
        for (name, note), count in table.note_counts.items()
    ]


def validate_table_size(path: Path, row_count: int, column_count: int) -> None:
    """Raise `ConfigError` if the format of `path` cannot hold that many rows and columns."""
    is_too_large = row_count > MAX_XLSX_ROWS or column_count > MAX_XLSX_COLUMNS
    if is_too_large and path.suffix.lower() == ".xlsx":
        raise ConfigError(
            f"{path.name} would have {row_count:,} rows and {column_count:,} columns, but xlsx "
            f"allows {MAX_XLSX_ROWS:,} and {MAX_XLSX_COLUMNS:,}. Write .csv, .jsonl or .parquet."
        )


def make_unique_names(
    names: Iterable[str],
    reserved_names: Iterable[str] = (),
    normalize: Callable[[str], str] = str.casefold,
) -> list[str]:
    """Append `_2`, `_3`... to each name that, once normalized, is a reserved or earlier one."""
    names, unique_names = list(names), []
    used_names = {normalize(name) for name in reserved_names}
    requested_names = {normalize(name) for name in names}
    for name in names:
        unique_name, number = name, 1
        while (key := normalize(unique_name)) in used_names or (
            number > 1 and key in requested_names
        ):
            number += 1
            unique_name = f"{name}_{number}"
        used_names.add(key)
        unique_names.append(unique_name)
    return unique_names


def _convert_cell_to_json(value: Any) -> Any:
    """Return JSON data in which every `Decimal` is a string, so that 3.00 is typed like 1.50."""
    if isinstance(value, dict):
        return {format_answer(key): _convert_cell_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_cell_to_json, value))
    return str(value) if isinstance(value, Decimal) else convert_to_json(value)


def _write_csv(table: Table, path: Path) -> None:
    def format_cell(column: Column, value: Any) -> str:
        text = "" if value is None else table.format_text(column, value)
        if _LOSSY_DIGITS.fullmatch(text):
            table.add_note(column, _DIGITS_NOTE)
        elif is_formula(text):
            table.add_note(column, _FORMULA_NOTE)
            return f"'{text}"
        return text

    # Excel needs the byte-order mark to read UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            [format_cell(*cell) for cell in line] for line in table.read_lines()
        )


def _write_json_lines(table: Table, path: Path) -> None:
    names = [column.name for column in table.columns]
    # The backslash escape of an unpaired surrogate is also its JSON escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for row in table.read_rows():
            record = dict(zip(names, map(_convert_cell_to_json, row), strict=True))
            line = json.dumps(record, ensure_ascii=False)
            for separator in "\x85\u2028\u2029":  # Some readers split lines at these.
                line = line.replace(separator, f"\\u{ord(separator):04x}")
            file.write(line + "\n")


def _write_parquet(table: Table, path: Path) -> None:
    def make_array(column: Column, arrow_type: pa.DataType, values: list[Any]) -> pa.Array:
        if arrow_type == pa.string():
            values = [
                None if value is None else table.format_text(column, value) for value in values
            ]
        elif _is_nanosecond_timestamp(arrow_type):
            values = [pa.scalar(value).cast(arrow_type) for value in values]
        return pa.array(values, arrow_type)

    types = _resolve_arrow_types(table)
    names = [table.format_text(column, column.name) for column in table.columns]
    schema = pa.schema(zip(names, types, strict=True))
    with ParquetWriter(path, schema) as writer:
        for batch in _read_column_batches(table):
            arrays = list(map(make_array, table.columns, types, batch, strict=True))
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _read_column_batches(table: Table) -> Iterator[list[list[Any]]]:
    for rows in batched(table.read_rows(), _PARQUET_BATCH_ROWS, strict=False):
        yield list(map(list, zip(*rows, strict=True)))


def _resolve_arrow_types(table: Table) -> list[pa.DataType]:
    """Return for each column a type that holds all of its values exactly, or else string."""
    classes: list[frozenset[type]] = [frozenset()] * len(table.columns)
    candidates = [
        {column.arrow_type} if column.arrow_type else {*_ARROW_TYPES.values()}
        for column in table.columns
    ]
    for batch in _read_column_batches(table):
        for index, values in enumerate(batch):
            classes[index] |= {type(value) for value in values if value is not None}
            if classes[index] and not table.columns[index].arrow_type:
                candidates[index] &= {
                    arrow_type for key, arrow_type in _ARROW_TYPES.items() if classes[index] <= key
                }
            candidates[index] = {item for item in candidates[index] if _is_lossless(values, item)}
    preferred_types = (
        column.arrow_type or _ARROW_TYPES.get(key)
        for column, key in zip(table.columns, classes, strict=True)
    )
    return [
        preferred if preferred in valid_types else pa.string()
        for preferred, valid_types in zip(preferred_types, candidates, strict=True)
    ]


def _is_nanosecond_timestamp(arrow_type: pa.DataType) -> bool:
    """Only a Parquet input has this type. Its values are `datetime`s, or else ISO text."""
    return pa.types.is_timestamp(arrow_type) and arrow_type.unit == "ns"


def _is_lossless(values: list[Any], arrow_type: pa.DataType) -> bool:
    if _is_nanosecond_timestamp(arrow_type):
        return True
    try:
        restored = pa.array(values, arrow_type).to_pylist()
    except pa.ArrowException, OverflowError, TypeError, ValueError:
        return False
    return restored == values or format_answer(restored) == format_answer(values)  # NaN != NaN


def _write_workbook(table: Table, path: Path) -> None:
    workbook = xlsxwriter.Workbook(
        path, {"constant_memory": True, "tmpdir": str(path.parent), "use_zip64": True}
    )
    sheet = workbook.add_worksheet("Rows")
    sheet.freeze_panes(1, 0)
    # The text format also keeps Excel from converting what is typed, such as 007 or 1/2.
    sheet.set_column(0, len(table.columns) - 1, 20, workbook.add_format({"num_format": "@"}))
    number_format = workbook.add_format({"num_format": "General"})
    get_date_format = cache(lambda pattern: workbook.add_format({"num_format": pattern}))
    _add_drop_down_lists(workbook, sheet, table.columns)
    overflow_count = 0
    for row_index, line in enumerate(table.read_lines()):
        for column_index, (column, value) in enumerate(line):
            if isinstance(value, bool):
                sheet.write_boolean(row_index, column_index, value, number_format)
            elif _is_xlsx_number(value):
                sheet.write_number(row_index, column_index, value, number_format)
            elif pattern := _get_xlsx_date_pattern(value):
                sheet.write_datetime(row_index, column_index, value, get_date_format(pattern))
            elif value is not None:
                first_part, *other_parts = _split_cell_text(table.format_text(column, value))
                sheet.write_string(row_index, column_index, first_part)
                if other_parts:
                    table.add_note(column, _OVERFLOW_NOTE)
                    overflow_sheet = _open_sheet(workbook, "Overflow")
                    address = xl_rowcol_to_cell(row_index, column_index)
                    for index, text in enumerate([address, *other_parts]):
                        overflow_sheet.write_string(overflow_count, index, text)
                    overflow_count += 1
    try:
        workbook.close()
    except FileCreateError as error:  # It wraps an OSError, such as a full disk.
        raise error.args[0] from None


def _open_sheet(workbook: xlsxwriter.Workbook, name: str) -> Any:
    return workbook.get_worksheet_by_name(name) or workbook.add_worksheet(name)


def _add_drop_down_lists(
    workbook: xlsxwriter.Workbook, sheet: Any, columns: Sequence[Column]
) -> None:
    """List each column's choices in a row of their own sheet, as an inline list is too short."""
    columns_with_choices = [item for item in enumerate(columns) if item[1].choices]
    for row_number, (column_index, column) in enumerate(columns_with_choices, 1):
        for index, choice in enumerate(column.choices):
            _open_sheet(workbook, "Choices").write_string(row_number - 1, index, choice)
        last_column = xl_col_to_name(len(column.choices) - 1)
        source = f"=Choices!$A${row_number}:${last_column}${row_number}"
        rule = {"validate": "list", "source": source}
        sheet.data_validation(1, column_index, MAX_XLSX_ROWS, column_index, rule)


def _is_xlsx_number(value: Any) -> bool:
    """Return whether `value` is a finite float, or an exact number within Excel's 15 digits."""
    if isinstance(value, float):
        return math.isfinite(value)
    if not isinstance(value, int | Decimal) or not (number := Decimal(value)).is_finite():
        return False
    return len(number.as_tuple().digits) <= 15 and abs(number.adjusted()) < 300


def _get_xlsx_date_pattern(value: Any) -> str | None:
    """Return the number format of a date, a time or a duration, if Excel can store it exactly."""
    if not (pattern := _XLSX_DATE_PATTERNS.get(type(value))):
        return None
    is_duration = isinstance(value, timedelta)
    microseconds = value.microseconds if is_duration else getattr(value, "microsecond", 0)
    is_in_range = value.days >= 0 if is_duration else getattr(value, "year", math.inf) > 1900
    if not is_in_range or microseconds % 1000 or getattr(value, "tzinfo", None):
        return None
    return f"{pattern}.000" if microseconds else pattern


def _split_cell_text(text: str) -> list[str]:
    """Split `text` into the fewest parts that each fit in a cell."""
    parts: list[str] = []
    while text or not parts:
        encoded = text[:_MAX_XLSX_CELL_UNITS].encode("utf-16-le")[: 2 * _MAX_XLSX_CELL_UNITS]
        parts.append(encoded.decode("utf-16-le", "ignore"))  # It may end in half of a pair.
        text = text[len(parts[-1]) :]
    return parts


WRITERS: dict[str, Callable[[Table, Path], None]] = {
    ".csv": _write_csv,
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}

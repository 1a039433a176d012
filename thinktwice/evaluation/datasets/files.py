"""Stream the records of a delimited, JSON, Parquet or xlsx file, each with its location."""

import csv
import json
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import merge
from itertools import chain, islice, zip_longest
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any, TextIO

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.datasets.cells import LocatedRecord, enumerate_records, is_blank
from thinktwice.evaluation.datasets.columns import MAX_HEADER_SCORE, ColumnSelector

type Line = tuple[int, list[Any]]  # (line number, cells)

_HEADER_SEARCH_LINES = 50
_ANSWER_HEADING = re.compile(r"(?i)\b(answer|correct|expected|label)")
_JSON_DOCUMENT_START = re.compile(r"\s*(\[|\{$)")
_CONSECUTIVE_OBJECTS = re.compile(r"\}[ \t]*\n\s*\{")


@dataclass
class RawRow:
    """A row as a lossless reader yields it: its exact cells, and the reason if it is malformed."""

    cells: list[Any]
    error: str | None = None


class _MalformedCells(list[str]):
    """The cells of a line that is not valid under CSV quoting, split at every delimiter."""

    error: str


@dataclass
class FileReader:
    """An iterable of a file's records.

    Args:
        path: The file. Its suffix selects the format.
        selector: Scores the candidates for the header row, the delimiter and the sheet.
        sheet: The worksheet, or None for the only one that has questions.
        encoding: The encoding of a text file without a UTF-16 byte-order mark.
        notes: Receives a sentence for each decision that the user should know.
        is_lossless: Yield a `RawRow` for each row of a table and for each malformed line, instead
            of dropping cells or raising. A JSON record is still a dict.
        delimiter: The delimiter that iteration detected, or None for other formats.
        header: The exact header of a table, which iteration sets.
        schema: The Arrow schema of a Parquet file, which iteration sets.
    """

    path: Path
    selector: ColumnSelector
    sheet: str | None
    encoding: str
    notes: list[str]
    is_lossless: bool = False
    delimiter: str | None = None
    header: list[str] = field(default_factory=list)
    schema: Any = None

    def __iter__(self) -> Iterator[LocatedRecord]:
        readers = {
            ".csv": self._read_delimited,
            ".tsv": self._read_delimited,
            ".txt": self._read_delimited,
            ".json": self._read_json,
            ".jsonl": self._read_json_lines,
            ".ndjson": self._read_json_lines,
            ".parquet": self._read_parquet,
            ".xlsx": self._read_workbook,
        }
        if self.path.suffix.lower() not in readers:
            raise ConfigError(
                f"the suffix {self.path.suffix!r} is not supported. "
                f"Save the file as one of {', '.join(readers)}."
            )
        try:
            with self.path.open("rb") as file:
                if file.read(2) in (BOM_UTF16_LE, BOM_UTF16_BE):  # Excel's "Unicode text"
                    self.encoding = "utf-16"
            yield from readers[self.path.suffix.lower()]()
        except UnicodeError as error:
            raise ConfigError(
                f"the file is not {self.encoding.removesuffix('-sig')} text. Save it as UTF-8, or "
                "pass its encoding, such as --encoding cp1252 or --encoding utf-16."
            ) from error
        except ConfigError:
            raise
        except Exception as error:  # The zip, XML and Arrow parsers raise many unrelated classes.
            raise ConfigError(
                f"the file cannot be read as {self.path.suffix} ({type(error).__name__}: {error}). "
                "If it is corrupt or in another format, export it again."
            ) from error

    def _read_delimited(self) -> Iterator[LocatedRecord]:
        csv.field_size_limit(2**31 - 1)
        with self.path.open(encoding=self.encoding, newline="") as file:
            head = list(islice(file, _HEADER_SEARCH_LINES))

            def score_delimiter(delimiter: str) -> tuple[int, bool]:
                rows = list(
                    filter(None, csv.reader(head, delimiter=delimiter, skipinitialspace=True))
                )
                is_rectangular = len({len(row) for row in rows[:5]}) == 1 and len(rows[0]) > 1
                return max(map(self.selector.score_header, rows), default=0), is_rectangular

            candidates = ",;\t|" if self.path.suffix.lower() == ".csv" else "\t,;|"
            self.delimiter = max(candidates, key=score_delimiter)
            skips_spaces = True
            if self.is_lossless:  # A space after a delimiter is data, unless the header has one.
                rows = csv.reader(head, delimiter=self.delimiter)
                header = max(rows, key=self.selector.score_header, default=[])
                skips_spaces = len(header) > 1 and all(cell[:1] == " " for cell in header[1:])
            lines = _split_rows(file, self.delimiter, skips_spaces, self.is_lossless)
            yield from self._read_table(lines)

    def _read_workbook(self) -> Iterator[LocatedRecord]:
        from thinktwice.evaluation.datasets.workbook import WorkbookReader

        def has_questions(name: str) -> bool:
            head = islice(workbook.read_lines(name), _HEADER_SEARCH_LINES)
            return any(self.selector.score_header(cells) for _, cells in head)

        with self.path.open("rb") as file:
            workbook = WorkbookReader(file)
            names = workbook.sheet_names
            matches = [self.sheet] if self.sheet else list(filter(has_questions, names))
            matches = matches or names[:1]
            if len(matches) > 1 or matches[0] not in names:
                raise ConfigError(f"select one worksheet with --sheet: {', '.join(names)}.")
            if len(names) > 1:
                self.notes.append(f"Read the sheet {matches[0]!r}.")
            yield from self._read_table(workbook.read_lines(matches[0]), "row")
            if address := workbook.uncomputed_cells.get(matches[0]):
                self.notes.append(
                    f"Formulas with no stored value, such as {address}, were read as empty cells. "
                    "To compute them, open the file in a spreadsheet program and save it."
                )

    def _read_table(self, lines: Iterator[Line], unit: str = "line") -> Iterator[LocatedRecord]:
        head: list[Line] = []
        empty_lines: list[Line] = []
        for line in lines:
            (empty_lines if all(map(is_blank, line[1])) else head).append(line)
            if len(head) == _HEADER_SEARCH_LINES:
                break
        if not head:
            return
        scores = [self.selector.score_header(cells) for _, cells in head]
        if self.is_lossless:  # The header needs no gold column, so a row must not win by one.
            scores = [min(score, MAX_HEADER_SCORE - 1) for score in scores]
        header_index = scores.index(max(scores))
        header_number, header_cells = head[header_index]
        header = ["" if cell is None else str(cell).strip() for cell in header_cells]
        while not header[-1]:
            header.pop()
        header_score = self.selector.score_header(header)
        if default_header := self._infer_missing_header([cells for _, cells in head], header_score):
            header, header_cells, header_number = default_header, default_header, 0
            self.notes.append(
                f"There is no header, so the columns are read as {', '.join(header)}."
            )
        elif header_index:
            self._validate_skipped_rows(head[:header_index], head[header_index], unit)
            self.notes.append(f"The header is {unit} {header_number}; earlier ones were skipped.")
        self.selector.resolve_columns(header).validate_distinct_names(
            [(name, index) for index, name in enumerate(header)]
        )
        names = header_cells if self.delimiter else header_cells[: len(header)]
        self.header = ["" if cell is None else str(cell) for cell in names]
        if self.is_lossless:
            header = [name.strip() for name in self.header]
        keeps_empty_rows = self.is_lossless and self.delimiter
        for number, cells in chain(merge(head, empty_lines), lines):
            is_skipped = not cells if keeps_empty_rows else all(map(is_blank, cells))
            if is_skipped or number <= header_number:
                continue
            if len(header) > 1 and [str(cell).strip("\ufeff ") for cell in cells] == header:
                continue  # Concatenated files repeat their header.
            yield f"{unit} {number}", self._make_record(header, cells, f"{unit} {number}")

    def _make_record(self, header: list[str], cells: list[Any], location: str) -> Any:
        error = cells.error if isinstance(cells, _MalformedCells) else None
        while len(cells) > len(header) and is_blank(cells[-1]):
            cells.pop()
        if self.delimiter and len(cells) > len(header):
            error = error or (
                f"{location} has more cells than the header. "
                f'Put "quotes" around a cell that contains {self.delimiter!r}.'
            )
        if self.is_lossless:
            return RawRow(cells, error)
        if error:
            raise ConfigError(error)
        return dict(zip_longest(header, cells[: len(header)]))

    def _validate_skipped_rows(self, skipped: list[Line], header: Line, unit: str) -> None:
        """Reject a header that may be a data row with a cell such as "problem"."""
        header_number, header_cells = header
        if self.selector.score_header(header_cells) == MAX_HEADER_SCORE:
            return
        for number, cells in skipped:
            if _count_nonblank_cells(cells) >= _count_nonblank_cells(header_cells) > 1:
                raise ConfigError(
                    f"{unit} {header_number} may be the header, but {unit} {number} has as many "
                    f"cells. If {unit} {header_number} is the header, delete what is above it. "
                    "Otherwise name the question's column with --question-column, or add a header."
                )

    def _infer_missing_header(self, rows: list[list[Any]], header_score: int) -> list[str]:
        """Return default column names if the first row is a question, any options and an answer."""
        first_row = rows[0]
        if header_score == MAX_HEADER_SCORE or len(first_row) < 2 or any(map(is_blank, first_row)):
            return []
        question, *options, answer = (str(cell).strip() for cell in first_row)
        is_question = "?" in question or len(question.split()) > 3 or _is_number(answer)
        other_answers = [str(row[-1]).strip() for row in rows[1:]]
        if not (is_question and _is_column_value(answer, other_answers)):
            return []
        if header_score and not options:
            return []
        if options and not (len(options) > 1 and answer in [*LETTERS[: len(options)]]):
            return []
        return [self.selector.primary_input, *LETTERS[: len(options)], self.selector.outputs[0]]

    def _read_json_lines(self) -> Iterator[LocatedRecord]:
        with self.path.open(encoding=self.encoding) as file:
            lines = ((number, line.rstrip()) for number, line in enumerate(file, 1) if line.strip())
            for index, (number, line) in enumerate(lines):
                if index == 0 and _JSON_DOCUMENT_START.match(line):
                    raise ConfigError(
                        "the file starts with a JSON array or an indented object, but JSON Lines "
                        "has one object per line. If it is one JSON document, rename it to .json."
                    )
                try:
                    yield f"line {number}", _parse_json(line, number)
                except ConfigError as error:
                    if not self.is_lossless:
                        raise
                    yield f"line {number}", RawRow([], str(error))

    def _read_json(self) -> Iterator[LocatedRecord]:
        text = self.path.read_text(self.encoding)
        if _CONSECUTIVE_OBJECTS.search(text):  # `datasets` and pandas write JSON Lines as .json.
            yield from self._read_json_lines()
            return
        records = _parse_json(text, 1)
        if isinstance(records, dict):
            lists = [value for value in records.values() if _is_record_list(value)]
            texts = [name for name, value in records.items() if isinstance(value, str)]
            scalars = [key for key, value in records.items() if not isinstance(value, list | dict)]
            # One labelled record may have a list of objects too, such as its options.
            is_labelled_record = self.selector.score_header(scalars) == MAX_HEADER_SCORE
            if len(lists) == 1 and not is_labelled_record:
                [records] = lists
            elif len(lists) > 1 or not self.selector.score_header(texts):
                raise ConfigError(
                    'the file must contain one list of records, like [{"question": ..., '
                    '"answer": ...}]. From pandas, save it with orient="records".'
                )
        yield from enumerate_records(
            _flatten_squad(records if isinstance(records, list) else [records])
        )

    def _read_parquet(self) -> Iterator[LocatedRecord]:
        from pyarrow.parquet import ParquetFile

        with ParquetFile(self.path) as file:
            self.schema = file.schema_arrow
            self.header = self.schema.names
            rows = (
                list(cells)
                for batch in file.iter_batches(batch_size=1000)
                for cells in zip(*map(_list_arrow_values, batch.columns), strict=True)
            )
            for location, cells in enumerate_records(rows):
                yield location, self._make_record(self.header, cells, location)


def _is_column_value(answer: str, column_values: list[str]) -> bool:
    """Return whether `answer` could be one of `column_values`, and not their heading."""
    if answer in column_values or _is_number(answer):
        return True
    are_labels = len(set(column_values)) <= len(column_values) / 2 and len(answer) > 1
    is_outlier = column_values and (are_labels or all(map(_is_number, column_values)))
    return not is_outlier and not _ANSWER_HEADING.search(answer)


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"\W*\d[\d\W]*", text))


def _flatten_squad(records: list[Any]) -> Iterator[Any]:
    """Yield each record, or for a SQuAD article, each question of its paragraphs."""
    for record in records:
        match record:
            case {"paragraphs": [{"qas": _}, *_] as paragraphs}:
                for paragraph in paragraphs:
                    for question in paragraph["qas"]:
                        yield {"context": paragraph["context"], **question}
            case _:
                yield record


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _count_nonblank_cells(cells: list[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ConfigError(f"line {line} is not valid JSON: {error.msg}.") from error
    except RecursionError as error:
        raise ConfigError(
            f"the JSON that starts on line {first_line} is nested too deeply. Flatten it."
        ) from error
    except ValueError as error:
        raise ConfigError(
            f"line {first_line} has a number with too many digits. Delete the row."
        ) from error


def _list_arrow_values(column: Any) -> list[Any]:
    """Return Python values. A timestamp with nanoseconds, which `datetime` lacks, is ISO text."""
    import pyarrow as pa

    if not (pa.types.is_timestamp(column.type) and column.type.unit == "ns"):
        return list(column.to_pylist())
    truncated = column.cast(pa.timestamp("us", column.type.tz), safe=False).to_pylist()
    return [
        cell.cast(pa.string()).as_py().replace(" ", "T") if value and cell.value % 1000 else value
        for cell, value in zip(column, truncated, strict=True)
    ]


def _split_rows(
    file: TextIO, delimiter: str, skips_spaces: bool, keeps_malformed: bool
) -> Iterator[Line]:
    """Split delimited text. Tab-separated text may use CSV quoting or none, which is detected."""
    if delimiter == "\t":
        try:
            for line_number, cells in _parse_quoted(file, delimiter, skips_spaces, False):
                _validate_multiline_row(line_number, cells)
        except _QuotingError:
            if _is_unquoted_table(file):
                return _parse_unquoted(file)
            if not keeps_malformed:
                raise
    return _parse_quoted(file, delimiter, skips_spaces, keeps_malformed)


class _QuotingError(ConfigError):
    """The text is not valid under CSV quoting."""


def _parse_quoted(
    file: TextIO, delimiter: str, skips_spaces: bool, keeps_malformed: bool
) -> Iterator[Line]:
    """With `keeps_malformed`, a stray quote affects only the line on which its row starts."""
    file.seek(0)
    row_lines: list[str] = []
    unread_lines: deque[str] = deque()

    def read_line() -> str:
        if line := unread_lines.popleft() if unread_lines else file.readline():
            row_lines.append(line)
        return line

    line_number = 1
    while True:
        lines = iter(read_line, "")
        try:
            for cells in csv.reader(
                lines, delimiter=delimiter, skipinitialspace=skips_spaces, strict=True
            ):
                yield line_number, cells
                line_number += len(row_lines)
                row_lines.clear()
            return
        except csv.Error as error:
            malformed_cells = _MalformedCells(row_lines[0].rstrip("\r\n").split(delimiter))
            malformed_cells.error = (
                f"line {line_number} has a stray quote ({error}). "
                'Quote the whole cell, and write " as "".'
            )
            if not keeps_malformed:
                raise _QuotingError(malformed_cells.error) from error
        yield line_number, malformed_cells
        line_number += 1
        unread_lines.extendleft(reversed(row_lines[1:]))
        row_lines.clear()


def _parse_unquoted(file: TextIO) -> Iterator[Line]:
    file.seek(0)
    return enumerate(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE), 1)


def _is_unquoted_table(file: TextIO) -> bool:
    """Return whether, below any title lines, the header is unquoted and all rows have its width."""
    header: list[str] = []
    for _, cells in _parse_unquoted(file):
        if len(header) < 2 and len(cells) > len(header):
            header = cells
        elif cells and len(cells) != len(header):
            return False
    return not any(name.startswith('"') for name in header)


def _validate_multiline_row(line_number: int, cells: list[str]) -> None:
    """Reject a row that may be several unquoted rows, joined by two literal quotes."""
    lines = "\t".join(cells).split("\n")
    if len(lines) < 2 or any("\t" not in line.strip() for line in lines):
        return
    tab_counts = {line.count("\t") for line in lines}
    if len(tab_counts) == 1 and min(tab_counts) >= len(cells) - 1:
        raise ConfigError(
            f"lines {line_number} to {line_number + len(lines) - 1} may be one row with a quoted "
            f"cell, or {len(lines)} rows with literal quotes. Save the data as CSV or JSON Lines."
        )

"""A person as the oracle: write rows to a spreadsheet, and read the answers that are filled in."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dspy

from thinktwice.core.errors import ConfigError, validate_option
from thinktwice.evaluation.batch.output_file import validate_writable
from thinktwice.evaluation.batch.records import Answer
from thinktwice.evaluation.batch.writers import (
    Column,
    Table,
    make_unique_names,
    validate_table_size,
    write_table,
)
from thinktwice.evaluation.datasets.cells import get_cell, is_blank
from thinktwice.evaluation.datasets.columns import ColumnSelector
from thinktwice.evaluation.datasets.files import FileReader
from thinktwice.evaluation.datasets.targets import convert_gold, format_type_name
from thinktwice.parsing import DecimalMark
from thinktwice.serialization.files import stage_files
from thinktwice.signatures.annotations import allows_none, get_choice_names, unwrap_type
from thinktwice.signatures.task import get_own_instructions

if TYPE_CHECKING:
    from thinktwice.evaluation.batch.job import Job

REVIEW_SUFFIXES = (".xlsx", ".csv")
UNKNOWN_ANSWER = "?"
_ID_COLUMN = "review_id"
_ID_PREFIX = "r"  # Excel would convert a key that looks like a number.
_ID_PATTERN = re.compile(rf"{_ID_PREFIX}[0-9a-f]{{32}}")
_MAX_LISTED_PROBLEMS = 20


class ReviewFile:
    """An oracle that is a person, who fills in a spreadsheet that has no model's answers.

    No existing file is ever modified. Later rounds go to `review-2.xlsx`, `review-3.xlsx` and so
    on, and any round may come back as either .xlsx or .csv.

    Args:
        path: The first round's file, such as "review.xlsx".

    Attributes:
        open_row_counts: After a job has run, the number of unanswered rows in each file.

    Example:
        ```python
        run_batch(program, "tickets.csv", ReviewFile("review.xlsx"), 0.05, output_directory="job")
        ```
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.open_row_counts: dict[Path, int] = {}
        validate_option(f"The suffix of {path}", self.path.suffix.lower(), REVIEW_SUFFIXES)
        validate_writable(self.path)

    def answer_inputs(self, job: Job, keys: Iterable[str]) -> bool:
        """Store the answers so far in `job`. Return False if any of `keys` has none yet."""
        answers, path_by_key = self.read_answers(job.output_types)
        open_keys = set(keys)
        for key, outputs in answers.items():
            stored = job.get_answer("oracle", key)
            if key in open_keys or (stored and stored.outputs != outputs):  # or a correction
                job.add_answer("oracle", key, _make_answer(outputs))
        open_keys -= answers.keys()
        # Keys are hashes, so their order reveals nothing of the model's confidence.
        if new_keys := sorted(open_keys - path_by_key.keys()):
            path_by_key |= dict.fromkeys(new_keys, self._write_round(job, new_keys))
        self.open_row_counts = dict(Counter(path_by_key[key] for key in sorted(open_keys)))
        return not open_keys

    def is_round_path(self, path: Path) -> bool:
        """Return whether `path` is, or could become, the file of a round."""
        is_same_directory = path.parent.resolve() == self.path.parent.resolve()
        is_same_stem = re.fullmatch(rf"{re.escape(self.path.stem)}(-\d{{1,3}})?", path.stem)
        return bool(is_same_directory and is_same_stem) and path.suffix.lower() in REVIEW_SUFFIXES

    def read_answers(
        self, output_types: dict[str, Any]
    ) -> tuple[dict[str, dict[str, Any]], dict[str, Path]]:
        """Return by key the outputs of each complete row, and the file of every row.

        Raises:
            ConfigError: Some rows are invalid or contradict each other. It names them.
        """
        answers: dict[str, dict[str, Any]] = {}
        path_by_key: dict[str, Path] = {}
        location_by_key: dict[str, str] = {}
        problems = []
        for path in self._list_round_paths():
            for location, record, reader in _read_rows(path, list(output_types)):
                try:
                    key, outputs = _parse_row(record, output_types, reader)
                except ConfigError as error:
                    problems.append(f"{location}: {error}")
                    continue
                if key:
                    path_by_key[key] = path
                if outputs is None:
                    continue
                if answers.setdefault(key, outputs) != outputs:
                    problems.append(f"{location}: the answer differs from {location_by_key[key]}.")
                location_by_key.setdefault(key, location)
        if problems:
            heading = f"Correct {len(problems):,} row(s), and run the job again:"
            raise ConfigError("\n  ".join([heading, *problems[:_MAX_LISTED_PROBLEMS]]))
        return answers, path_by_key

    def _list_round_paths(self) -> list[Path]:
        return sorted(filter(self.is_round_path, self.path.parent.iterdir()))

    def _write_round(self, job: Job, keys: list[str]) -> Path:
        used_stems = {path.stem for path in self._list_round_paths()}
        stems = (f"{self.path.stem}-{n}" if n > 1 else self.path.stem for n in count(1))
        path = self.path.with_stem(next(stem for stem in stems if stem not in used_stems))
        input_names = list(dict.fromkeys(name for key in keys for name in job.get_inputs(key)))
        columns = [
            Column(_ID_COLUMN),
            *map(Column, make_unique_names(input_names, [_ID_COLUMN, *job.output_types])),
            *(Column(name, choices=_list_choices(item)) for name, item in job.output_types.items()),
        ]
        # Repeated in every row, so that they survive sorting, filtering and conversion to CSV.
        instructions = _describe_task(job.signature) if job.signature else ""
        if instructions:
            [name] = make_unique_names(["instructions"], [column.name for column in columns])
            columns.append(Column(name))

        def read_rows() -> Iterator[list[Any]]:
            for key in keys:
                inputs = map(job.get_inputs(key).get, input_names)
                cells = [_ID_PREFIX + key, *inputs, *[None] * len(job.output_types)]
                yield [*cells, instructions] if instructions else cells

        validate_table_size(path, len(keys), len(columns))
        with stage_files(path.parent) as staging_directory:
            write_table(Table(columns, read_rows), staging_directory / path.name)
        return path


def _describe_task(signature: type[dspy.Signature]) -> str:
    """Return the instructions and field descriptions that the user wrote, one on each line."""
    lines = [get_own_instructions(signature)]
    for name, field in signature.fields.items():
        if (description := field.json_schema_extra.get("desc")) and description != f"${{{name}}}":
            lines.append(f"{name}: {description}")
    return "\n".join(filter(None, lines))


def _make_answer(outputs: dict[str, Any]) -> Answer:
    if outputs:
        return Answer("answered", outputs, model="person")
    return Answer("no_answer", model="person", error=f"The person answered {UNKNOWN_ANSWER!r}.")


def _list_choices(annotation: Any) -> list[str]:
    choices = ["yes", "no"] if unwrap_type(annotation) is bool else get_choice_names(annotation)
    return choices and [*choices, *["none"] * allows_none(annotation), UNKNOWN_ANSWER]


def _read_rows(path: Path, output_names: list[str]) -> list[tuple[str, Any, FileReader]]:
    """Return each row's location and cells, with the reader that detected the file's dialect."""
    selector = ColumnSelector({"question": _ID_COLUMN}, (_ID_COLUMN,), tuple(output_names), ())
    try:
        path.read_text("utf-8")
        encoding = "utf-8-sig"
    except UnicodeError:  # Excel's plain "CSV" is in the system's code page, which is not recorded.
        encoding = "latin-1"
    reader = FileReader(path, selector, None, encoding, [])
    try:
        rows = [(f"{path}, {location}", record, reader) for location, record in reader]
    except ConfigError as error:
        raise ConfigError(f"Cannot read {path} as a review file: {error}") from error
    for name in output_names:
        if rows and get_cell(dict.fromkeys(rows[0][1], True), name) is None:
            raise ConfigError(f"{path} has no column {name!r}. Restore that heading.")
    return rows


def _parse_row(
    record: dict[str, Any], output_types: dict[str, Any], reader: FileReader
) -> tuple[str, dict[str, Any] | None]:
    """Return a row's key, or "" if it has none, and its outputs.

    The outputs are None if any is blank, and empty if any is `UNKNOWN_ANSWER`.
    """
    cells = {name: cell for name in output_types if not is_blank(cell := get_cell(record, name))}
    row_id = str(get_cell(record, _ID_COLUMN) or "").strip()
    if not _ID_PATTERN.fullmatch(row_id):
        if cells:
            raise ConfigError(f"{_ID_COLUMN} is {row_id!r}. Restore it, or delete the row.")
        return "", None
    key = row_id.removeprefix(_ID_PREFIX)
    if any(
        str(cell).strip() == UNKNOWN_ANSWER not in get_choice_names(output_types[name])
        for name, cell in cells.items()
    ):
        return key, {}
    outputs = {
        name: _parse_cell(cell, name, output_types[name], reader) for name, cell in cells.items()
    }
    return key, outputs if len(outputs) == len(output_types) else None


def _parse_cell(cell: Any, name: str, annotation: Any, reader: FileReader) -> Any:
    text, choices = str(cell).strip(), get_choice_names(annotation)
    if (
        reader.delimiter
        and reader.encoding == "latin-1"
        and not (text.isascii() or text in choices)
    ):
        raise ConfigError(f'{name} is {text!r}, which is not UTF-8. Save the file as "CSV UTF-8".')
    if allows_none(annotation) and text.casefold() == "none" and text not in choices:
        return None
    # Spreadsheets delimit with semicolons in the locales that have a decimal comma.
    decimal_mark: DecimalMark = "comma" if reader.delimiter == ";" else "point"
    try:
        return convert_gold(text if isinstance(cell, str) else cell, annotation, decimal_mark)
    except ConfigError:
        if matches := get_close_matches(text, choices, n=1):
            raise ConfigError(f"{name} is {text!r}. Did you mean {matches[0]!r}?") from None
        raise ConfigError(
            f"{name} is {text!r}, which does not match its type ({format_type_name(annotation)})."
        ) from None

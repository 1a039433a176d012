"""The result of a batch job: every input row, joined with its answer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import dspy

from thinktwice.evaluation.batch.oracle_bound import Bound
from thinktwice.evaluation.batch.output_file import save_result
from thinktwice.evaluation.batch.records import Answer, OutputRow, Role, Status
from thinktwice.evaluation.totals import Total

if TYPE_CHECKING:
    from thinktwice.evaluation.batch.job import Job

_PENDING = Answer("pending", error="The job stopped before this row. Run it again to resume.")
_ROWS_QUERY = """
SELECT row_index, cells, row_keys.key, row_keys.error, program.line, oracle.line
FROM records JOIN row_keys USING (row_index)
LEFT JOIN answers AS program ON program.role = 'program' AND program.key = row_keys.key
LEFT JOIN answers AS oracle ON oracle.role = 'oracle' AND oracle.key = row_keys.key
WHERE row_index >= ? AND row_index < ? ORDER BY row_index
"""


class BatchResult:
    """What `run_batch` returns. It reads rows on demand, from a temporary file of its own.

    Attributes:
        predictions: A sequence with a `dspy.Prediction` for each row of `inputs`, in their order.
            Each has the outputs, which are None unless `status` is "answered", and `confidence`,
            `accepted`, `model`, `error`, `status` and `details`. An output shadows a field.
        bound: What the oracle established, or None if there is no oracle.
        stopped: None if the job is complete, and otherwise "max_cost", "review" or "error".
        cost: The US dollars of all calls, including those of earlier runs, or None if unknown.
        row_count: The number of input rows.
        distinct_count: The number of distinct inputs among the valid rows.
        input_columns: The exact names of the input columns, which may be empty or repeated.
        input_path: The file that was read, or None for an iterable.
        input_schema: The Arrow schema of a Parquet input, or None.
        output_types: The type of each output.
        detail_names: The keys that the `details` of any answer has.
        notes: What was decided while reading, such as the columns that the program receives.
        directory: The `output_directory`.
    """

    def __init__(self, job: Job, bound: Bound | None = None) -> None:
        self._job, self.bound = job, bound
        self.stopped, self.cost, self.directory = job.stopped, job.cost, job.directory
        self.row_count, self.distinct_count = job.row_count, job.distinct_count
        self.input_columns, self.output_types = job.input_columns, job.output_types
        self.input_path, self.input_schema = job.table.path, job.table.schema
        self.notes, self.detail_names = job.table.notes, job.detail_names

    def __repr__(self) -> str:
        return f"BatchResult({self.row_count} rows, stopped={self.stopped!r}, cost={self.cost})"

    @property
    def predictions(self) -> Sequence[dspy.Prediction]:
        return _Predictions(self)

    @cached_property
    def status_counts(self) -> Counter[Status]:
        """The number of rows with each status."""
        return Counter(row.answer.status for row in self.iterate_rows())

    @cached_property
    def totals(self) -> dict[Role, Total]:
        """The usage of the program and of the oracle, including earlier runs."""
        return {"program": self._job.get_total("program"), "oracle": self._job.get_total("oracle")}

    def save(self, path: str | Path, *, overwrite: bool = False) -> list[str]:
        """Write every input row with its answer to a file, which appears whole or not at all.

        A program that is calibrated by field adds the column `fields_to_review`. A duplicate column
        name gets a suffix, as in `queue_2`. Blank lines and repeated headers are not rows.

        - CSV is UTF-8 with a byte-order mark, for Excel. Lists and records are JSON. Text that
          would run as a formula, such as `+44 20`, gets a leading apostrophe. Excel shows `007` as
          7.
        - xlsx holds up to 1,048,575 rows. Values that Excel would change, such as 16-digit integers
          or dates with a time zone, are text. A cell over 32,767 characters continues on the sheet
          `Overflow`.
        - In JSON Lines, a decimal is a string, and a key that an input record lacks is null.
        - Parquet keeps the types of the signature and of a Parquet input. Other columns get the
          scalar type that fits every row, or else are text or JSON.

        From an xlsx input, only the values of one sheet are copied. A formula becomes its stored
        value, or is empty if it has none. A percentage or a zero-padded number becomes the text
        that Excel shows. The literal text `_x000D_` may be read as a carriage return. From Parquet,
        a time, a duration or a nested timestamp may lose its nanoseconds, and needs pandas if it
        has any.

        Args:
            path: A .csv, .jsonl, .parquet or .xlsx file, other than the input.
            overwrite: Whether to replace a file that this job did not write, or that was edited.

        Returns:
            Notes on the columns that were renamed, and on the cells that were escaped or split.
        """
        return save_result(self, path, overwrite=overwrite)

    def iterate_rows(self, start: int = 0, stop: int | None = None) -> Iterator[OutputRow]:
        """Yield the input rows from index `start` up to `stop`, each with its answer."""
        job, indexes = self._job, (start, self.row_count if stop is None else stop)
        for index, data, key, error, line, oracle_line in job.database.execute(
            _ROWS_QUERY, indexes
        ):
            cells = job.table.decode_cells(index, data)
            if key is None:
                yield OutputRow(index, cells, Answer("invalid", error=error), None, None)
                continue
            role: Role = "program"
            answer = job.decode_answer(line)
            if self.bound:
                role, answer = self.bound.select_answer(key, answer, job.decode_answer(oracle_line))
            yield OutputRow(index, cells, answer or _PENDING, role if answer else None, key)


class _Predictions(Sequence[dspy.Prediction]):
    def __init__(self, result: BatchResult) -> None:
        self._result = result

    def __len__(self) -> int:
        return self._result.row_count

    def __repr__(self) -> str:
        return f"<{len(self)} predictions>"

    def __iter__(self) -> Iterator[dspy.Prediction]:
        return map(self._make_prediction, self._result.iterate_rows())

    @overload
    def __getitem__(self, index: int) -> dspy.Prediction: ...
    @overload
    def __getitem__(self, index: slice) -> list[dspy.Prediction]: ...
    def __getitem__(self, index: int | slice) -> Any:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return [self[row_index] for row_index in selection]
        [row] = self._result.iterate_rows(selection, selection + 1)
        return self._make_prediction(row)

    def _make_prediction(self, row: OutputRow) -> dspy.Prediction:
        names = ("confidence", "accepted", "model", "error", "status", "details")
        outputs = dict.fromkeys(self._result.output_types) | row.answer.outputs
        fields = {name: getattr(row.answer, name) for name in names if name not in outputs}
        return dspy.Prediction(outputs | fields)

"""Count a finished or paused job's rows, and write them to its summary.json."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from thinktwice.evaluation.batch.job import Job
from thinktwice.evaluation.batch.records import Answer, OutputRow
from thinktwice.evaluation.batch.result import BatchResult
from thinktwice.evaluation.records import StoredFieldCounts
from thinktwice.evaluation.reports.advice import describe_total
from thinktwice.evaluation.reports.job_summary import (
    SUMMARY_FILE_NAME,
    ErrorCounts,
    JobSummary,
    SourceCounts,
)
from thinktwice.metrics.calibrations import FittedCalibration
from thinktwice.metrics.field_calibration import OTHER_FIELDS, FieldCalibration
from thinktwice.metrics.field_grading import grade_fields, iterate_fields
from thinktwice.programs import Calibrated
from thinktwice.serialization.files import stage_files
from thinktwice.signatures.records import list_voted_fields

MAX_FIELD_PATTERNS = 200
MAX_ERROR_MESSAGES = 50
MAX_MESSAGE_LENGTH = 500
BIN_COUNT = 20
_ROW_PREFIX = re.compile(r"^[^:]*\d: ")
_UNANSWERED_LABELS = {
    "no_answer": "No valid answer in the reply",
    "failed": "Failed",
    "invalid": "Invalid input",
    "pending": "Not run yet",
}


def write_job_summary(directory: Path, job: Job, result: BatchResult, program: object) -> None:
    """Summarize the `result` of running `program` in one pass over its rows."""
    calibration = program.calibration if isinstance(program, Calibrated) else None
    counter = _RowCounter(job, result)
    for row in result.iterate_rows():
        counter.add_row(row)
    by_field, bound = counter.by_field, result.bound
    costs = [
        describe_total(total, role.title()) for role, total in result.totals.items() if total.rows
    ]
    if bound:
        has_bound, statement = bound.is_claimed, str(bound)
        costs.append(bound.format_cost())
    else:
        has_bound = bool(calibration and calibration.accepted and not calibration.outdated)
        statement = _describe_calibration(calibration)
        if isinstance(calibration, FieldCalibration):
            for pattern in (by_field.keys() & calibration.by_field.keys()) - {OTHER_FIELDS}:
                tested = calibration.by_field[pattern]
                by_field[pattern].update({"checked": tested.accepted, "wrong": tested.wrong})
    is_record = len(by_field) > 1 or any("." in pattern for pattern in by_field)
    summary = JobSummary(
        name=(result.input_path or directory.resolve()).name,
        row_count=result.row_count,
        distinct_count=result.distinct_count,
        stopped=result.stopped,
        accepted_count=counter.accepted_counts.total() if counter.has_acceptance else None,
        has_bound=has_bound,
        bound=statement,
        sources=[
            SourceCounts(label=label, total=total, accepted=counter.accepted_counts[label])
            for label, total in counter.source_counts.most_common()
        ],
        confidence_histograms=dict(sorted(counter.histograms.items())),
        by_field=dict(sorted(by_field.items())) if is_record else {},
        field_error_heading=(
            "Differs from the oracle, in its sample" if bound else "Wrong in the calibration's test"
        ),
        costs=costs,
        errors=sorted(counter.errors.values(), key=lambda error: -error["row_count"]),
    )
    with stage_files(directory) as staging_directory:
        (staging_directory / SUMMARY_FILE_NAME).write_text(json.dumps(summary) + "\n", "utf-8")


def _describe_calibration(calibration: FittedCalibration | None) -> str:
    if calibration is None:
        return "The job has no error bound. Add an oracle, or run a calibrated program."
    return f"The program is calibrated for data like its labelled examples. {calibration}"


class _RowCounter:
    """Counts whose size is limited, even if every row has its own keys and its own error."""

    def __init__(self, job: Job, result: BatchResult) -> None:
        self._job, self._bound = job, result.bound
        self._output_names = list_voted_fields(result.output_types)
        self.has_acceptance = False
        self.source_counts, self.accepted_counts = Counter[str](), Counter[str]()
        self.histograms: dict[str, list[int]] = defaultdict(lambda: [0] * BIN_COUNT)
        self.by_field: dict[str, StoredFieldCounts] = {}
        self.errors: dict[str, ErrorCounts] = {}

    def add_row(self, row: OutputRow) -> None:
        answer = row.answer
        label = _UNANSWERED_LABELS.get(answer.status) or ": ".join(
            filter(None, ["Oracle" if row.role == "oracle" else "Program", answer.model])
        )
        self.source_counts[label] += 1
        self.accepted_counts[label] += bool(answer.accepted)
        self.has_acceptance |= answer.accepted is not None
        if answer.error and answer.status != "pending":
            self._add_error(answer.error, row)
        if answer.status == "answered" and answer.accepted is not None:
            self._add_fields(answer)
        program_answer: Answer | None = answer
        if self._bound and row.role == "oracle" and row.key:
            program_answer = self._job.get_answer("program", row.key)
            if program_answer and program_answer.error and not answer.error:
                self._add_error(f"The oracle answered after: {program_answer.error}", row)
            _, unchecked = self._bound.select_answer(row.key, program_answer, None)
            if unchecked and unchecked.accepted and answer.status == "answered":
                self._compare_fields(unchecked, answer)
        if program_answer and program_answer.confidence is not None:
            index = min(max(int(program_answer.confidence * BIN_COUNT), 0), BIN_COUNT - 1)
            self.histograms[_get_outcome_label(row)][index] += 1

    def _add_error(self, message: str, row: OutputRow) -> None:
        if row.answer.status == "invalid":
            message = _ROW_PREFIX.sub("", message)
        message = _limit_key(message[:MAX_MESSAGE_LENGTH], self.errors, MAX_ERROR_MESSAGES)
        default = ErrorCounts(message=message, row_count=0, first_row=row.index + 1)
        self.errors.setdefault(message, default)["row_count"] += 1

    def _add_fields(self, answer: Answer) -> None:
        # An oracle accepts whole rows, whatever the program's calibration says of their fields.
        review_paths = None if self._bound else answer.details.get("fields_to_review")
        for path, counts in self._iterate_field_counts(answer):
            counts["total"] += 1
            counts["accepted"] += (
                path not in review_paths if review_paths else bool(answer.accepted)
            )

    def _compare_fields(self, program_answer: Answer, oracle_answer: Answer) -> None:
        """Count the differences in a sampled row, which is like the rows that are not checked."""
        golds = {name: [oracle_answer.outputs.get(name)] for name in self._output_names}
        grades = grade_fields(program_answer.outputs, golds, self._job.output_types)
        for path, counts in self._iterate_field_counts(program_answer):
            counts["checked"] = counts.get("checked", 0) + 1
            counts["wrong"] = counts.get("wrong", 0) + (not grades.get(path))

    def _iterate_field_counts(self, answer: Answer) -> Iterator[tuple[str, StoredFieldCounts]]:
        for field in iterate_fields(
            {name: answer.outputs.get(name) for name in self._output_names}
        ):
            pattern = _limit_key(field.pattern, self.by_field, MAX_FIELD_PATTERNS)
            yield field.path, self.by_field.setdefault(pattern, {"total": 0, "accepted": 0})


def _limit_key(key: str, counts: Mapping[str, object], max_size: int) -> str:
    """Return `key`, or the key for all others if `counts` already has `max_size` different ones."""
    return key if key in counts or len(counts) < max_size else OTHER_FIELDS


def _get_outcome_label(row: OutputRow) -> str:
    if row.role == "oracle":
        return "Sent to the oracle"
    if row.answer.accepted is None:
        return "Answered"
    return "Accepted from the program" if row.answer.accepted else "Not accepted"

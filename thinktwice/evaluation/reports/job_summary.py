"""The summary.json of a batch job, from which its report is made without the input file."""

import json
from pathlib import Path
from typing import TypedDict

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.records import StoredFieldCounts
from thinktwice.evaluation.reports.advice import format_share

SUMMARY_FILE_NAME = "summary.json"


class SourceCounts(TypedDict):
    """The rows that one model answered in one role, or that have no answer for one reason."""

    label: str
    total: int
    accepted: int


class ErrorCounts(TypedDict):
    """The rows with one error message. `first_row` counts data rows from 1."""

    message: str
    row_count: int
    first_row: int


class JobSummary(TypedDict):
    """The content of summary.json. `accepted_count` is None if no row has an `accepted` value."""

    name: str
    row_count: int
    distinct_count: int
    stopped: str | None
    accepted_count: int | None
    has_bound: bool
    bound: str
    sources: list[SourceCounts]
    confidence_histograms: dict[str, list[int]]
    by_field: dict[str, StoredFieldCounts]
    field_error_heading: str
    costs: list[str]
    errors: list[ErrorCounts]


def read_job_summary(directory: Path) -> JobSummary:
    """Return the summary of the last run of the job in `directory`."""
    try:
        summary: JobSummary = json.loads((directory / SUMMARY_FILE_NAME).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise ConfigError(
            f"{directory} has no valid {SUMMARY_FILE_NAME}: its job is still running, or was "
            "interrupted. Wait for it, or run it again to resume."
        ) from error
    return summary


def describe_acceptance(summary: JobSummary) -> str:
    """Return the accepted share of the rows, and the bound or the reason that there is none."""
    sentences = ["The job is incomplete."] if summary["stopped"] else []
    if (count := summary["accepted_count"]) is not None:
        total = summary["row_count"]
        sentences.append(f"Accepted {count:,} of {total:,} rows ({format_share(count, total)}).")
    return " ".join([*sentences, summary["bound"]])

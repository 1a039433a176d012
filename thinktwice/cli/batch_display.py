"""The terminal output of `thinktwice run`: its preview, progress and summary."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from itertools import islice
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any

import typer

from thinktwice.cli.display import print_status
from thinktwice.core.terminal_text import sanitize_terminal_text

if TYPE_CHECKING:
    from thinktwice.evaluation.batch.records import Progress
    from thinktwice.evaluation.batch.result import BatchResult

_LOG_INTERVAL_SECONDS = 30
_MAX_LISTED_ERRORS = 3
_STATUS_LABELS = {
    "answered": "answered",
    "no_answer": "with no valid answer",
    "failed": "failed",
    "invalid": "invalid",
    "pending": "not run",
}


def print_job_start(result: BatchResult) -> None:
    """Print how the input was read, before any request is sent."""
    from thinktwice.evaluation.datasets.targets import format_type_name

    outputs = (f"{name} ({format_type_name(item)})" for name, item in result.output_types.items())
    print_status(
        f"{result.input_path}: {result.row_count:,} rows, "
        f"{result.distinct_count:,} distinct inputs.",
        *result.notes,
        f"Outputs: {shorten(', '.join(outputs), 300) or 'whatever the program returns'}",
        f"Answers are stored in {result.directory}",
    )


def format_progress(progress: Progress) -> str:
    """Return a line such as "Oracle: 40 of 200, 1 failed, $0.0312 spent, 0:01:05 left"."""
    parts = [f"{progress.role.title()}: {progress.finished_count:,} of {progress.total_count:,}"]
    if progress.failed_count:
        parts.append(f"{progress.failed_count:,} failed")
    if progress.cost:
        parts.append(f"${progress.cost:,.4f} spent")
    elif progress.token_count:
        parts.append(f"{progress.token_count:,} tokens")
    if progress.remaining_seconds is not None and progress.finished_count < progress.total_count:
        parts.append(f"{timedelta(seconds=round(progress.remaining_seconds))} left")
    return ", ".join(parts)


@contextmanager
def show_job_progress() -> Iterator[Callable[[Progress], None]]:
    """Yield a callback that updates a progress bar, or logs lines if there is no terminal."""
    from rich import progress as rich_progress
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        yield _ProgressLogger().log_progress
        return
    bar = rich_progress.Progress(
        rich_progress.BarColumn(20), "{task.description}", console=console, transient=True
    )
    task = bar.add_task("")

    def update_bar(progress: Progress) -> None:
        completed, total = progress.finished_count, progress.total_count
        bar.update(task, completed=completed, total=total, description=format_progress(progress))
        bar.start()  # Not earlier: a model's download has a progress bar of its own.

    try:
        yield update_bar
    finally:
        bar.stop()


class _ProgressLogger:
    """Logs a line at each tenth of a stage, and otherwise every `_LOG_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        self._last_step: tuple[str, int, int] | None = None
        self._last_time = 0.0

    def log_progress(self, progress: Progress) -> None:
        if not (total := progress.total_count):
            return
        step, now = (progress.role, total, progress.finished_count * 10 // total), time.monotonic()
        if step != self._last_step or now - self._last_time >= _LOG_INTERVAL_SECONDS:
            self._last_step, self._last_time = step, now
            print_status(format_progress(progress))


def print_job_summary(
    result: BatchResult,
    output_path: Path | None,
    notes: list[str],
    open_row_counts: dict[Path, int],
    *,
    as_json: bool,
) -> None:
    """Print the outcome of a job. If `as_json`, the text goes to standard error beside the JSON.

    Args:
        result: The job's result.
        output_path: The file that was written, if any.
        notes: The notes from writing it.
        open_row_counts: The number of rows that await a person's answers, by file.
        as_json: Whether standard output gets one JSON object.
    """
    lines = list(_describe_rows(result, output_path)) if output_path else []
    lines += [*notes, *_describe_cost_and_bound(result)]
    if result.stopped == "max_cost":
        lines.append("Stopped at --max-cost. Run the command with a higher limit to continue.")
    outputs = ", ".join(result.output_types)
    lines += (
        f"Fill in {outputs} for {count:,} row(s) of {path}, and run the same command again."
        for path, count in open_row_counts.items()
    )
    typer.echo(sanitize_terminal_text("\n".join(lines)), err=as_json)
    if as_json:
        summary = {
            "output": output_path and str(output_path),
            "notes": notes,
            "awaiting_review": {str(path): count for path, count in open_row_counts.items()},
        }
        typer.echo(json.dumps(summary | _convert_result(result), indent=2))


def _describe_rows(result: BatchResult, output_path: Path) -> Iterator[str]:
    counts = {status: count for status, count in result.status_counts.items() if count}
    parts = (f"{counts[key]:,} {label}" for key, label in _STATUS_LABELS.items() if key in counts)
    yield f"Wrote {result.row_count:,} rows to {output_path}: {', '.join(parts) or 'no data'}."
    error_count = sum(counts.values()) - counts.get("answered", 0) - counts.get("pending", 0)
    error_rows = (
        row for row in result.iterate_rows() if row.answer.status not in ("answered", "pending")
    )
    for row in islice(error_rows, min(error_count, _MAX_LISTED_ERRORS)):
        # The error of an invalid row starts with its line in the file.
        location = "" if row.answer.status == "invalid" else f"data row {row.index + 1:,}: "
        yield f"  {location}{' '.join(str(row.answer.error).split())[:300]}"
    if "failed" in counts:
        yield "Run the same command again to retry the failed rows."


def _describe_cost_and_bound(result: BatchResult) -> Iterator[str]:
    from thinktwice.evaluation.reports.advice import describe_total

    for role, total in result.totals.items():
        if total.rows:
            yield describe_total(total, role.title())
    if result.bound:
        yield result.bound.format_cost()
        yield str(result.bound)


def _convert_result(result: BatchResult) -> dict[str, Any]:
    bound = result.bound
    return {
        "row_count": result.row_count,
        "status_counts": result.status_counts,
        "stopped": result.stopped,
        "cost": result.cost,
        "totals": {role: asdict(total) for role, total in result.totals.items()},
        "bound": bound
        and {
            "statement": str(bound),
            "is_claimed": bound.is_claimed,
            "max_error": bound.max_error,
            "oracle_row_count": bound.oracle_row_count,
            "failed_row_count": bound.failed_row_count,
            "oracle_only_cost": bound.oracle_only_cost,
        },
    }

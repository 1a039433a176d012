"""Read a stored run: its rows, its statistics, and the reports that are made from them."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from thinktwice.core.errors import validate_option
from thinktwice.evaluation.records import Row, get_held_out_ids
from thinktwice.evaluation.reports import plots
from thinktwice.evaluation.reports.advice import format_recommendation
from thinktwice.evaluation.reports.csv_export import write_csv
from thinktwice.evaluation.reports.page import write_page
from thinktwice.evaluation.reports.summary import (
    Comparison,
    RowAccumulator,
    Summary,
    accumulate_rows,
    compare_configurations,
)
from thinktwice.evaluation.store import RunStore
from thinktwice.evaluation.totals import Total
from thinktwice.metrics.statistics import Coverage, coverage_curve

DEFAULT_TARGET = 0.95


class Run:
    """The results in a run directory.

    Args:
        directory: The `out` of `evaluate` or `thinktwice eval`.
        target: The accuracy that the thresholds in `summaries` and in reports must reach.

    Attributes:
        folder: `directory` as a path, under the name that it has in `to_json()`.
        settings: The content of run.json.
        reached_limit: Whether a spending limit stopped the `evaluate` call that returned this.
        estimate: From `evaluate(dry_run=True)`, the expected `total` of the whole run.

    Example:
        ```python
        Run("runs/tickets").summaries
        ```
    """

    def __init__(self, directory: str | Path, target: float = DEFAULT_TARGET) -> None:
        self.folder, self.target = Path(directory), target
        self._store = RunStore(directory)
        self.settings = self._store.read_settings()
        self.reached_limit = False
        self.estimate: Total | None = None

    def rows(self, method: str | None = None, model: str | None = None) -> Iterator[Row]:
        """Return an iterator of the latest row for each question and configuration, by question id.

        Args:
            method: The label of the only method to include.
            model: The label of the only model to include.
        """
        entries = self.settings["methods"]
        if method is not None:
            validate_option("method", method, dict.fromkeys(entry["method"] for entry in entries))
        if model is not None:
            validate_option("model", model, dict.fromkeys(entry["model"] for entry in entries))
        rows = chain.from_iterable(self._store.read_rows_by_question())
        return (
            row for row in rows if method in (None, row["method"]) and model in (None, row["model"])
        )

    @cached_property
    def summaries(self) -> list[Summary]:
        """The statistics of each method on each model."""
        return [accumulator.summarize_rows(self.target) for accumulator in self._accumulators]

    @cached_property
    def total(self) -> Total:
        """The cost and the tokens of every row in the directory."""
        return Total.from_usages((row["spent"], 1) for row in self._store.read_all_rows())

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The paired difference in accuracy between every two configurations."""
        return compare_configurations(self._accumulators)

    @property
    def recommendation(self) -> str:
        """Which configuration to use and why, in a few sentences."""
        return format_recommendation(self.summaries, self.comparisons)

    def compute_coverage_curve(self, label: str) -> list[Coverage]:
        """Return the accuracy and the coverage at each confidence threshold.

        Args:
            label: The `label` of one of `summaries`.
        """
        return coverage_curve(self._get_accumulator(label).iterate_scored_answers())

    def threshold(self, label: str, accuracy: float) -> Coverage | None:
        """Find the lowest confidence whose answers reach `accuracy` on new data, at 90% certainty.

        A repeated question counts once, and a failed one counts as accepted and incorrect.

        Args:
            label: The `label` of one of `summaries`.
            accuracy: The required accuracy, from 0 to 1.

        Returns:
            The threshold with its coverage and measured accuracy, or None if there is none.
        """
        return self._get_accumulator(label).find_threshold(accuracy)

    def to_json(self) -> dict[str, Any]:
        """Return the summaries, comparisons and recommendation, as `--json` prints them."""
        return {
            "folder": str(self.folder),
            "data": self.settings["data"],
            "methods": [asdict(summary) for summary in self.summaries],
            "comparisons": [asdict(comparison) for comparison in self.comparisons],
            "held_out": sorted(get_held_out_ids(self.settings["methods"])),
            "recommendation": self.recommendation,
            "total": asdict(self.total),
            "estimate": self.estimate and asdict(self.estimate),
            "saved": self.settings.get("saved"),
        }

    def save_plot(self, path: str | Path, against: plots.UsageMeasure = "tokens") -> None:
        """Plot each configuration's accuracy against its usage per question.

        Args:
            path: The image file. Its suffix selects the format: .png, .svg or .pdf.
            against: The x axis: "tokens", "completion_tokens", "cost" or "seconds".
        """
        plots.save_plot(plots.plot_accuracy(self.summaries, against), path)

    def save_html(self, path: str | Path, limit: int = 1000) -> None:
        """Write the report as one self-contained page.

        Args:
            path: The HTML file.
            limit: The maximum number of questions to list. The statistics cover all of them.
        """
        labels = [summary.label for summary in self.summaries]
        write_page(
            Path(path),
            settings=self.settings,
            summaries=self.summaries,
            comparisons=self.comparisons,
            curves={label: self.compute_coverage_curve(label) for label in labels},
            target=self.target,
            read_rows_by_question=self._store.read_rows_by_question,
            limit=limit,
        )

    def save_csv(self, path: str | Path) -> None:
        """Write `rows()` as a table for spreadsheets.

        Text that a spreadsheet would run as a formula gets a leading apostrophe, and control
        characters are replaced.

        Args:
            path: The CSV file.
        """
        write_csv(self.rows(), Path(path))

    @cached_property
    def _accumulators(self) -> list[RowAccumulator]:
        return accumulate_rows(self.settings, self.rows())

    def _get_accumulator(self, label: str) -> RowAccumulator:
        by_label = {accumulator.label: accumulator for accumulator in self._accumulators}
        validate_option("label", label, by_label)
        return by_label[label]

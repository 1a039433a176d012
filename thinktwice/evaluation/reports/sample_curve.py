"""Aggregate the `correct_by_samples` of a vote's rows into accuracy by number of samples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from thinktwice.evaluation.records import Row
from thinktwice.metrics.statistics import accuracy_interval


@dataclass(frozen=True)
class SamplePoint:
    """The result of a vote among the first `samples` chains of every scored question.

    Args:
        samples: The number of chains.
        accuracy: The fraction of the questions that this vote answers correctly.
        low: The lower bound of the 95% interval of `accuracy`.
        high: The upper bound of that interval.
        f1: The mean F1, for text, lists and records.
    """

    samples: int
    accuracy: float
    low: float
    high: float
    f1: float | None


class SampleCurveAccumulator:
    """Sums the change in grade at each sample index, so every point covers the same questions.

    A vote that a budget ended keeps its last grade. A row without an answer is never correct.
    """

    def __init__(self) -> None:
        self._row_count, self._is_complete = 0, True
        self._correct_changes: defaultdict[int, float] = defaultdict(float)
        self._f1_changes: defaultdict[int, float] = defaultdict(float)

    def add_row(self, row: Row) -> None:
        """Add a scored row. One that has an answer but no `correct_by_samples` voids the curve."""
        self._row_count += 1
        self._is_complete &= "correct_by_samples" in row or row["answer"] is None
        _add_changes(self._correct_changes, row.get("correct_by_samples", ()))
        _add_changes(self._f1_changes, row.get("f1_by_samples", ()))

    def compute_points(self) -> list[SamplePoint]:
        """Return a point for each number of samples, or none if the curve would omit rows."""
        points = []
        f1_sums = list(accumulate(self._f1_changes.values()))
        correct_counts = accumulate(self._correct_changes.values()) if self._is_complete else ()
        for index, correct_count in enumerate(correct_counts):
            estimate = accuracy_interval(int(correct_count), self._row_count)
            f1 = f1_sums[index] / self._row_count if f1_sums else None
            points.append(SamplePoint(index + 1, estimate.value, estimate.low, estimate.high, f1))
        return points


def _add_changes(totals: defaultdict[int, float], grades: Sequence[float]) -> None:
    for index, (previous, grade) in enumerate(pairwise([0, *grades])):
        totals[index] += grade - previous

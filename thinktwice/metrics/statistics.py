"""Interval estimates and tests for accuracies, their differences, and confidence scores.

SciPy is imported on first use, because it takes longer to load than the rest of the package.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from thinktwice.core.errors import ConfigError

Z_95, Z_80 = 1.959963984540054, 0.8416212335729143

ScoredAnswer = tuple[float | None, bool]
"""An answer's confidence, or None if it has none, and whether it is correct."""


@dataclass(frozen=True)
class Estimate:
    """A `value` and its 95% interval, from `low` to `high`."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Difference(Estimate):
    """The first method's accuracy minus the second's, on the `examples` that both answered.

    `only_first` and `only_second` count the examples that only that method answered correctly.
    """

    examples: int
    only_first: int
    only_second: int
    p_value: float


@dataclass(frozen=True)
class Bin:
    """The mean `confidence` and the `accuracy` of `examples` answers with similar confidence."""

    confidence: float
    accuracy: Estimate
    examples: int


@dataclass(frozen=True)
class Calibration:
    """The non-empty `bins`, the expected calibration `error`, and the `brier` score."""

    bins: list[Bin]
    error: float
    brier: float


@dataclass(frozen=True)
class Coverage:
    """The fraction (`coverage`) and the `accuracy` of answers with `confidence >= threshold`."""

    threshold: float
    coverage: float
    accuracy: Estimate


class AcceptedCounts(NamedTuple):
    """The number of answers that a threshold accepts, and how many of them are incorrect."""

    total: int
    incorrect: int


def accuracy_interval(correct: int, total: int) -> Estimate:
    """Estimate an accuracy with Wilson's interval, which holds for small samples and near 0 or 1.

    Args:
        correct: The number of correct answers.
        total: The number of questions, at least 1.

    Returns:
        `correct / total` and its 95% interval.
    """
    if total < 1 or not 0 <= correct <= total:
        raise ConfigError(
            f"An accuracy requires total >= 1 and 0 <= correct <= total; got correct={correct}, "
            f"total={total}."
        )
    # `scipy.stats.binomtest` is too slow for this, which runs for every point of a coverage curve.
    center = (correct + Z_95**2 / 2) / (total + Z_95**2)
    margin = Z_95 * math.sqrt(correct * (total - correct) / total + Z_95**2 / 4) / (total + Z_95**2)
    return Estimate(
        correct / total,
        center - margin if correct else 0.0,
        center + margin if correct < total else 1.0,
    )


def paired_difference(pairs: Iterable[tuple[bool, bool]]) -> Difference | None:
    """Compare the accuracies of two methods on the same questions.

    Args:
        pairs: For each question, whether the first and the second method were correct.

    Returns:
        The difference, with the interval of Bonett and Price (2012) and the p-value of McNemar's
        exact test, or None if `pairs` is empty.
    """
    from scipy.special import bdtr as binomial_cdf

    counts = Counter((bool(first), bool(second)) for first, second in pairs)
    total, first, second = counts.total(), counts[True, False], counts[False, True]
    if not total:
        return None
    gain, loss = (first + 1) / (total + 2), (second + 1) / (total + 2)
    margin = Z_95 * math.sqrt((gain + loss - (gain - loss) ** 2) / (total + 2))
    low, high = max(-1.0, gain - loss - margin), min(1.0, gain - loss + margin)
    p_value = min(1.0, 2 * float(binomial_cdf(min(first, second), first + second, 0.5)))
    return Difference((first - second) / total, low, high, total, first, second, p_value)


def significant(p_values: Sequence[float], level: float = 0.05) -> list[bool]:
    """Apply Holm's correction for multiple comparisons.

    Args:
        p_values: The p-value of each test.
        level: The maximum probability of any false positive.

    Returns:
        Whether each test is significant, in the order of `p_values`.
    """
    is_significant = [False] * len(p_values)
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > level / (len(p_values) - rank):
            break
        is_significant[index] = True
    return is_significant


def calibration(answers: Iterable[ScoredAnswer], bins: int = 10) -> Calibration | None:
    """Measure how well confidence matches accuracy.

    Args:
        answers: (confidence, is correct) pairs. Those whose confidence is None are ignored.
        bins: The number of equally wide confidence bins.

    Returns:
        The bins and their errors, or None if no answer has a confidence.
    """
    if bins < 1:
        raise ConfigError(f"bins must be at least 1; got {bins}.")
    levels = _count_by_confidence(answers)
    if not levels:
        return None
    for confidence, _, _ in levels:
        if not 0 <= confidence <= 1:
            raise ConfigError(f"confidence must be from 0 to 1, or None; got {confidence}.")
    table = []
    for _, group in groupby(levels, key=lambda level: min(int(level[0] * bins), bins - 1)):
        weighted = ((confidence * count, correct, count) for confidence, correct, count in group)
        confidence_sum, correct, count = map(sum, zip(*weighted, strict=True))
        table.append(Bin(confidence_sum / count, accuracy_interval(correct, count), count))
    total = sum(row.examples for row in table)
    error = sum(abs(row.confidence - row.accuracy.value) * row.examples for row in table)
    brier = sum(correct * (1 - p) ** 2 + (count - correct) * p**2 for p, correct, count in levels)
    return Calibration(table, error / total, brier / total)


def coverage_curve(answers: Iterable[ScoredAnswer]) -> list[Coverage]:
    """Compute the coverage and the accuracy at each confidence threshold.

    Args:
        answers: (confidence, is correct) pairs. One whose confidence is None is never accepted.

    Returns:
        One point for each distinct confidence, the highest first.
    """
    answers = list(answers)
    return [
        compute_coverage(threshold, counts, len(answers))
        for threshold, counts in count_accepted_by_threshold(answers).items()
    ]


def auroc(answers: Iterable[ScoredAnswer]) -> float | None:
    """Compute the area under the ROC curve of the confidence.

    Args:
        answers: (confidence, is correct) pairs. Those whose confidence is None are ignored.

    Returns:
        The probability that a correct answer has a higher confidence than an incorrect one, with
        ties counted as half, or None unless there are answers of both kinds.
    """
    from scipy.stats import mannwhitneyu

    correct: list[float] = []
    incorrect: list[float] = []
    for confidence, is_correct in answers:
        if confidence is not None:
            (correct if is_correct else incorrect).append(float(confidence))
    if not (correct and incorrect):
        return None
    pair_count = mannwhitneyu(correct, incorrect, method="asymptotic").statistic
    return float(pair_count) / (len(correct) * len(incorrect))


def estimate_additional_questions(difference: Difference) -> int | None:
    """Return how many more questions would detect `difference` with 80% power; None if it is 0."""
    effect = abs(difference.value)
    if not effect:
        return None
    discordance = (difference.only_first + difference.only_second) / difference.examples
    required = ((Z_95 * discordance**0.5 + Z_80 * (discordance - effect**2) ** 0.5) / effect) ** 2
    return max(math.ceil(required) - difference.examples, 5)


def count_accepted_by_threshold(answers: Iterable[ScoredAnswer]) -> dict[float, AcceptedCounts]:
    """Return the counts at each distinct confidence in `answers`, the highest first."""
    counts_by_threshold, total, incorrect = {}, 0, 0
    for threshold, correct, count in reversed(_count_by_confidence(answers)):
        total, incorrect = total + count, incorrect + count - correct
        counts_by_threshold[threshold] = AcceptedCounts(total, incorrect)
    return counts_by_threshold


def compute_coverage(threshold: float, counts: AcceptedCounts, answer_count: int) -> Coverage:
    """Return the point at which `threshold` accepts `counts` out of `answer_count` answers."""
    accuracy = accuracy_interval(counts.total - counts.incorrect, counts.total)
    return Coverage(threshold, counts.total / answer_count, accuracy)


def _count_by_confidence(answers: Iterable[ScoredAnswer]) -> list[tuple[float, int, int]]:
    """Return (confidence, correct count, count) for each distinct confidence, ascending."""
    counts = Counter((confidence, bool(is_correct)) for confidence, is_correct in answers)
    confidences = sorted({confidence for confidence, _ in counts if confidence is not None})
    return [(p, counts[p, True], counts[p, True] + counts[p, False]) for p in confidences]

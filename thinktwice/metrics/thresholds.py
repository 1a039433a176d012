"""Find a confidence threshold whose accepted answers stay within an error bound on new data.

The default guarantee is Learn-then-Test (Angelopoulos et al., 2110.01052): thresholds are tested in
a fixed order, from high to low, each with an exact binomial test, until one fails. The weaker
guarantee, on the expected error rate, is proved in `find_expectation_threshold`.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from thinktwice.core.errors import ConfigError
from thinktwice.metrics.statistics import (
    AcceptedCounts,
    Coverage,
    ScoredAnswer,
    compute_coverage,
    count_accepted_by_threshold,
)

CONFIDENCE_LEVEL = 0.9
START_FRACTIONS = (0.13, 0.35)
"""The coverages at which a sequence of tests starts. Higher thresholds accept too few answers to
pass. Two sequences, each with half of the significance level, tolerate a failure of the first."""

THRESHOLD_MARGIN = 1e-12
"""The distance of a threshold above a rejected score. It exceeds the rounding error of a score."""

Guarantee = Literal["probability", "expectation"]
"""How `max_error` bounds the error rate: with probability `CONFIDENCE_LEVEL`, or in expectation."""
DEFAULT_GUARANTEE: Guarantee = "probability"

CountsByThreshold = Mapping[float, AcceptedCounts]
"""The result of `count_accepted_by_threshold`."""


def threshold_for(
    answers: Iterable[ScoredAnswer], accuracy: float, certainty: float = CONFIDENCE_LEVEL
) -> Coverage | None:
    """Find the lowest threshold whose accepted answers reach `accuracy` on new data.

    Args:
        answers: (confidence, is correct) pairs. One whose confidence is None is never accepted.
        accuracy: The target accuracy, above 0 and at most 1.
        certainty: The confidence level of the test.

    Returns:
        The threshold with its coverage and accuracy on `answers`, or None if none passes.
    """
    if not 0 < accuracy <= 1:
        raise ConfigError(f"accuracy must be above 0 and at most 1, such as 0.95; got {accuracy}.")
    if accuracy == 1:
        return None
    answers = list(answers)
    candidates = count_accepted_by_threshold(answers)
    threshold = find_lowest_valid_threshold(candidates, 1 - accuracy, certainty)
    if threshold is None:
        return None
    return compute_coverage(threshold, candidates[threshold], len(answers))


def add_failures(candidates: CountsByThreshold, failed_count: int) -> dict[float, AcceptedCounts]:
    """Return `candidates` with `failed_count` more incorrect answers at every threshold."""
    return {
        threshold: AcceptedCounts(counts.total + failed_count, counts.incorrect + failed_count)
        for threshold, counts in candidates.items()
    }


def find_lowest_valid_threshold(
    candidates: CountsByThreshold, max_error: float, certainty: float
) -> float | None:
    """Return the lowest of `candidates` within `max_error` at confidence level `certainty`."""
    from scipy.special import bdtr as binomial_cdf

    max_total, alpha = max((c.total for c in candidates.values()), default=0), 1 - certainty
    min_count = _compute_min_accepted_count(max_error, 1 - alpha / 2)
    starts = [max(fraction * max_total, min_count) for fraction in START_FRACTIONS]
    if starts[1] < 2 * starts[0]:
        min_count = _compute_min_accepted_count(max_error, certainty)
        starts = [max(START_FRACTIONS[1] * max_total, min_count)]
    alpha_per_start, current_alpha, lowest_valid = alpha / len(starts), 0.0, None
    for threshold, (total, incorrect) in candidates.items():
        while starts and total >= starts[0]:
            current_alpha += alpha_per_start
            del starts[0]
        if current_alpha and binomial_cdf(incorrect, total, max_error) <= current_alpha:
            lowest_valid = threshold
        else:
            current_alpha = 0
    return lowest_valid


def find_expectation_threshold(candidates: CountsByThreshold, max_error: float) -> float | None:
    """Return the lowest threshold at which (incorrect + 1) / (accepted + 1) <= `max_error`.

    Let R(t) = P(incorrect | score >= t) on new data. For i.i.d. labels, the result T satisfies
    E[R(T)] <= `max_error`. The expectation is over the labels, and R is 0 if the result is None:
    it is the false discovery rate of an unlimited batch. R need not be monotone; scores may tie.

    The pooled rate, E[incorrect and accepted] / E[accepted], is not bounded. If the scores are
    independent of correctness, it equals the program's error rate under any rule that can accept.

    Proof, by the optional stopping argument of Barber and Candès's knockoff filter. Let W(t) and
    C(t) count the incorrect and correct labels with score >= t, let O = R / (1 - R), and let
    M = O * C / (W + 1).

    1. For multinomial counts, E[C / (W + 1)] <= 1 / O. So E[M(0)] <= 1.
    2. Raising t keeps each incorrect label with some probability a, and each correct one with b,
       independently. That multiplies O by a / b and E[C] by b, and for W' ~ Binomial(W, a),
       E[1 / (W' + 1)] <= 1 / (a * (W + 1)). So M is a supermartingale in t.
    3. T depends only on the counts and on the scores below T, so it is a stopping time, and
       E[M(T)] <= 1. That is why T lies just above the highest rejected score: the lowest accepted
       score is not a stopping time.
    4. At T, (W + 1) / C <= odds(max_error), so E[O(T)] <= odds(max_error) * E[M(T)]. R is concave
       and increasing in O, so Jensen's inequality gives E[R(T)] <= max_error.
    """
    threshold = 0.0
    for score, counts in reversed(list(candidates.items())):
        if score >= threshold:
            if _is_within_expectation(counts.incorrect, counts.total, max_error):
                return threshold
            threshold = score + THRESHOLD_MARGIN
    return None


def find_expectation_index(
    accepted: np.ndarray, incorrect: np.ndarray, max_count: int, max_error: float
) -> int | None:
    """Apply `find_expectation_threshold` to documents, whose fields may be correlated.

    Each document has `max_count` slots, for its incorrect fields from the start and its correct
    fields from the end. One random slot per document is an i.i.d. label, whose R(t) is the error
    rate among all accepted fields, so the same proof applies. The counts seed the slots, since a
    constant seed would give every set of documents the same slots, and the same bias. A threshold
    whose observed error rate exceeds `max_error` is rejected, which can only lower the expectation.

    Args:
        accepted: The number of accepted fields, with a row per document and a column per threshold.
            The thresholds descend and do not depend on these documents, and each accepts a
            superset of the previous one's fields.
        incorrect: The number of incorrect fields among `accepted`.
        max_count: The upper limit of `accepted`, which does not depend on these documents.
        max_error: The bound on the expected error rate.

    Returns:
        The column index of the lowest threshold that passes, or None.
    """
    generator = np.random.default_rng(np.append(accepted, incorrect).astype(np.uint32))
    slots = generator.integers(max(max_count, 1), size=(len(accepted), 1))
    incorrect_counts = (slots < incorrect).sum(axis=0)
    totals = incorrect_counts + (slots >= max_count - (accepted - incorrect)).sum(axis=0)
    indexes = np.flatnonzero(_is_within_expectation(incorrect_counts, totals, max_error))
    is_observed_within_bound = incorrect.sum(axis=0) <= max_error * accepted.sum(axis=0)
    return int(indexes[-1]) if len(indexes) and is_observed_within_bound[indexes[-1]] else None


def _is_within_expectation(
    incorrect: int | np.ndarray, total: int | np.ndarray, max_error: float
) -> bool | np.ndarray:
    return (incorrect + 1) / (total + 1) <= max_error


def get_accepted_counts(candidates: CountsByThreshold, threshold: float | None) -> AcceptedCounts:
    """Return the counts at `threshold`, which need not be a key of `candidates`."""
    if threshold is None:
        return AcceptedCounts(0, 0)
    return candidates[min(score for score in candidates if score >= threshold)]


def estimate_required_labels(
    candidates: CountsByThreshold,
    label_count: int,
    max_error: float,
    certainty: float = CONFIDENCE_LEVEL,
    guarantee: Guarantee = DEFAULT_GUARANTEE,
) -> int | None:
    """Estimate how many labels would let a threshold pass, at the observed error rates.

    Args:
        candidates: The observed counts at each threshold.
        label_count: The number of labels that they come from.
        max_error: The bound on the error rate.
        certainty: The confidence level of the test.
        guarantee: The test that the threshold must pass.

    Returns:
        The number of labels, or None if more labels would not help.
    """
    from scipy.special import bdtr as binomial_cdf

    min_count = START_FRACTIONS[0] * max((c.total for c in candidates.values()), default=0)
    within_bound = [
        counts
        for counts in candidates.values()
        if counts.incorrect < max_error * counts.total and counts.total >= min_count
    ]
    for step in range(1, 50):
        scale = 1.15**step
        for counts in within_bound[:: -max(1, len(within_bound) // 20)]:
            incorrect, total = math.ceil(counts.incorrect * scale), round(counts.total * scale)
            if (
                _is_within_expectation(incorrect, total, max_error)
                if guarantee == "expectation"
                else binomial_cdf(incorrect, total, max_error) <= (1 - certainty) / 2
            ):
                return math.ceil(label_count * scale)
    return None


def _compute_min_accepted_count(max_error: float, certainty: float) -> int:
    """Return the number of accepted answers that passes the test if all are correct."""
    return math.ceil(math.log(1 - certainty) / math.log(1 - max_error))

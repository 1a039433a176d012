"""The expected error rate of accepted answers, on distributions whose true error rate is known."""

import numpy as np
import pytest

from thinktwice.metrics.statistics import AcceptedCounts
from thinktwice.metrics.thresholds import find_expectation_index, find_expectation_threshold

MAX_ERROR, FIT_COUNT = 0.1, 1500
LEVELS = np.linspace(1, 0, 50)
DISTRIBUTIONS = {  # The weight and the error rate of each score, from the highest score down.
    "calibrated": (np.ones(50), (1 - LEVELS) / 2),
    "one tie above the bound": ([1], [0.13]),
    "independent of the score": (np.ones(50), np.full(50, 0.12)),
    "confidently wrong": ([1, 12, 6], [0.9, 0.02, 0.3]),
    "step": (np.ones(50), np.where(LEVELS > 0.5, 0, 1.0)),
    "alternating": (np.ones(50), np.tile([0, 0, 0, 0, 0.6], 10)),
    "rare errors between ties": ([20, 1] * 5, [0.06, 1] * 5),
}


def assert_mean_within_bound(errors):
    assert 0 < np.mean(errors) <= MAX_ERROR + 2 * np.std(errors) / len(errors) ** 0.5


@pytest.mark.parametrize("label_count", [30, 100])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_expected_error_is_within_bound(name, label_count):
    weights, error_rates = map(np.array, DISTRIBUTIONS[name])
    scores, generator = np.linspace(1, 0, len(weights)), np.random.default_rng(0)
    errors = []
    for counts in generator.multinomial(label_count, weights / weights.sum(), FIT_COUNT):
        totals, incorrect = counts.cumsum(), generator.binomial(counts, error_rates).cumsum()
        candidates = {
            scores[index]: AcceptedCounts(totals[index], incorrect[index])
            for index in np.flatnonzero(counts)
        }
        threshold = find_expectation_threshold(candidates, MAX_ERROR)
        if threshold is None:
            errors.append(0)
        else:
            errors.append(np.average(error_rates, weights=weights * (scores >= threshold)))
    assert_mean_within_bound(errors)


@pytest.mark.parametrize("sizes", [[8], [1, 1, 1, 8]])
def test_expected_error_is_within_bound_if_fields_of_a_document_fail_together(sizes):
    """Larger documents fail more often. Each document's fields have one score."""
    generator, thresholds = np.random.default_rng(0), np.arange(10)
    kind_levels, kind_sizes = (grid.ravel() for grid in np.meshgrid(thresholds, sizes))
    error_rates = kind_levels / 20 * kind_sizes / 8
    accepted = kind_sizes[:, None] * (kind_levels[:, None] <= thresholds)
    true_errors = error_rates @ accepted / accepted.sum(axis=0)
    errors = []
    for kinds in generator.integers(len(error_rates), size=(FIT_COUNT, 150)):
        has_failed = generator.random(len(kinds)) < error_rates[kinds]
        incorrect = accepted[kinds] * has_failed[:, None]
        index = find_expectation_index(accepted[kinds], incorrect, 8, MAX_ERROR)
        errors.append(0 if index is None else true_errors[index])
    assert_mean_within_bound(errors)


def test_identical_documents_above_the_bound_never_pass():
    for count in range(1, 200):
        assert find_expectation_index(np.full((count, 1), 4), np.ones((count, 1)), 4, 0.2) is None


def test_slots_differ_between_sets_of_documents():
    """One of 10 documents has a wrong field, in one of 4 slots. The fit fails if that is drawn."""
    indexes = [
        find_expectation_index(np.full((10, 51), 4), np.outer(np.eye(10)[0], is_wrong), 4, 0.1)
        for is_wrong in np.triu(np.ones((51, 51)))
    ]
    assert 0.6 < indexes.count(50) / len(indexes) < 0.9


def test_expectation_threshold_is_just_above_the_highest_rejected_score():
    counts = {0.9: AcceptedCounts(5, 1), 0.7: AcceptedCounts(19, 1), 0.4: AcceptedCounts(28, 2)}
    threshold = find_expectation_threshold(counts, MAX_ERROR)
    assert np.nextafter(0.4, 1) < threshold < 0.400001


@pytest.mark.parametrize(("count", "expected"), [(8, None), (9, 0)])
def test_expectation_needs_nine_correct_answers_for_ten_percent(count, expected):
    assert find_expectation_threshold({0.9: AcceptedCounts(count, 0)}, MAX_ERROR) == expected

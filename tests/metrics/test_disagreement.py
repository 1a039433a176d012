"""Simulate the bound on disagreement with an oracle."""

from random import Random
from statistics import fmean

import pytest
from scipy.stats import nbinom

from thinktwice.metrics.disagreement import draw_input, get_rank, plan_sample

MAX_ERROR, SEED_COUNT = 0.05, 1000


def make_inputs(confidences, row_counts):
    """Return (key, row count, confidence, disagrees) tuples. A quarter of them disagree."""
    random = Random(0)
    return [
        (f"{index:03}", random.choice(row_counts), random.choice(confidences), index % 4 == 0)
        for index in range(300)
    ]


def compute_violation_rate(inputs):
    row_count = sum(count for _, count, _, _ in inputs)
    plan = plan_sample(row_count, MAX_ERROR)
    errors = [(key, count, get_rank(conf, key)) for key, count, conf, differs in inputs if differs]

    def is_violated(seed):
        sampled = {rank for key, count, rank in errors if draw_input(seed, key, count) < plan.rate}
        cutoff = plan.find_cutoff(sampled)
        missed = sum(count for _, count, rank in errors if rank < cutoff and rank not in sampled)
        return missed > MAX_ERROR * row_count

    return fmean(map(is_violated, range(SEED_COUNT)))


@pytest.mark.parametrize(
    "confidences", [[index / 999 for index in range(1000)], [1.0], [None], [None, 0.5, 1.0]]
)
def test_violation_rate_is_near_the_significance_level(confidences):
    assert 0.05 < compute_violation_rate(make_inputs(confidences, [1])) <= 0.1


@pytest.mark.parametrize("row_counts", [[2], [1, 1, 1, 10], [1] * 30 + [40]])
def test_bound_holds_over_duplicated_rows(row_counts):
    assert compute_violation_rate(make_inputs([0.5, 1.0], row_counts)) <= 0.1


@pytest.mark.parametrize("row_count", [16, 300])
def test_bound_holds_if_one_confident_input_exceeds_it_alone(row_count):
    inputs = [(key, 1, 0.5, False) for key, *_ in make_inputs([0.5], [1])]
    assert compute_violation_rate([*inputs, ("repeated", row_count, 1.0, True)]) <= 0.1


@pytest.mark.parametrize("row_count", [1, 3, 19, 20, 40])
def test_bound_holds_for_a_tiny_file_of_disagreements(row_count):
    assert compute_violation_rate([(str(i), 1, 1.0, True) for i in range(row_count)]) <= 0.1


@pytest.mark.parametrize(
    ("row_count", "max_error", "allowed_count"),
    [(1, 0.05, 0), (100, 0.29, 29), (10**6, 0.01, 10**4)],
)
def test_repeated_tests_share_the_significance_level(row_count, max_error, allowed_count):
    plans = [plan_sample(row_count, max_error, index) for index in range(50)]
    alphas = [nbinom.sf(allowed_count, plan.cutoff_count, plan.rate) for plan in plans]
    assert alphas[:2] == pytest.approx([0.08, 0.01])
    assert sum(alphas) < 0.1


def test_missing_confidence_ranks_last():
    assert get_rank(1.0, "c") < get_rank(0.0, "b") < get_rank(None, "a")

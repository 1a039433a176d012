from math import comb
from random import Random

import pytest

from thinktwice.core.errors import ConfigError
from thinktwice.metrics import (
    accuracy_interval,
    auroc,
    calibration,
    coverage_curve,
    paired_difference,
    significant,
    threshold_for,
)

ANSWERS = [(1.0, True), (1.0, True), (0.8, True), (0.8, False), (0.3, False), (None, True)]


def make_pairs(both=0, first=0, second=0, neither=0):
    counts = {(1, 1): both, (1, 0): first, (0, 1): second, (0, 0): neither}
    return [(bool(a), bool(b)) for (a, b), count in counts.items() for _ in range(count)]


@pytest.mark.parametrize(
    ("correct", "total", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718), (20, 20, 0.8389, 1)],
)
def test_accuracy_interval_matches_wilsons_interval(correct, total, low, high):
    estimate = accuracy_interval(correct, total)
    assert estimate.value == correct / total
    assert (estimate.low, estimate.high) == pytest.approx((low, high), abs=1e-4)


def test_empty_sample_has_no_accuracy_or_difference():
    with pytest.raises(ConfigError, match="correct=0, total=0"):
        accuracy_interval(0, 0)
    assert paired_difference([]) is None


@pytest.mark.parametrize(("first", "second"), [(0, 0), (5, 0), (6, 0), (3, 12), (1100, 1000)])
def test_paired_difference_has_an_exact_p_value(first, second):
    tail = sum(comb(first + second, heads) for heads in range(min(first, second) + 1))
    difference = paired_difference(make_pairs(30, first, second, 10))
    assert difference.p_value == pytest.approx(min(1, 2 * tail / 2 ** (first + second)))
    assert difference.value == (first - second) / (40 + first + second)


def test_paired_difference_interval_has_nominal_coverage():
    random, covered_count = Random(0), 0
    for _ in range(1000):
        sample = random.choices(make_pairs(both=12, first=3, second=1, neither=4), k=40)
        difference = paired_difference(sample)
        covered_count += difference.low <= 0.1 <= difference.high
    assert 940 <= covered_count <= 990


def test_paired_difference_of_identical_results_has_a_nonempty_interval():
    difference = paired_difference(make_pairs(both=10))
    assert difference.low < 0 < difference.high


def test_significant_applies_holms_correction():
    assert significant([0.04]) == [True]
    assert significant([0.04, 0.001, 0.03]) == [False, True, False]


def test_calibration_ignores_answers_without_confidence():
    result = calibration(ANSWERS)
    assert [(row.examples, row.accuracy.value) for row in result.bins] == [
        (1, 0),
        (2, 0.5),
        (2, 1),
    ]
    assert result.error == pytest.approx((0.3 + 2 * 0.3) / 5)
    assert result.brier == pytest.approx((0.04 + 0.64 + 0.09) / 5)
    assert calibration([(None, True)]) is None


@pytest.mark.parametrize("confidence", [95, -0.1, float("nan")])
def test_calibration_rejects_a_confidence_outside_the_unit_interval(confidence):
    with pytest.raises(ConfigError, match="confidence must be from 0 to 1"):
        calibration([(confidence, True)])


def test_calibration_rejects_zero_bins():
    with pytest.raises(ConfigError, match="bins"):
        calibration(ANSWERS, bins=0)


def test_statistics_accept_lists_and_treat_none_as_incorrect():
    assert paired_difference([[1.0, None], [1, 0]]).only_first == 2
    assert coverage_curve([[0.9, None], [0.9, 1.0]])[0].accuracy.value == 0.5


def test_coverage_curve_groups_ties_and_counts_every_question():
    curve = [(p.threshold, p.coverage, p.accuracy.value) for p in coverage_curve(ANSWERS)]
    assert curve == [(1.0, 2 / 6, 1.0), (0.8, 4 / 6, 0.75), (0.3, 5 / 6, 0.6)]


def test_auroc_counts_ties_as_half():
    assert auroc(ANSWERS) == 5.5 / 6
    assert auroc([(0.5, True)]) is None


def test_threshold_for_requires_enough_answers():
    assert threshold_for(ANSWERS, 0.7) is None
    assert threshold_for(ANSWERS * 10, 0.7).threshold == 1.0
    assert [bool(threshold_for([(0.8, True)] * n, 0.9)) for n in (21, 22)] == [False, True]
    with pytest.raises(ConfigError, match=r"such as 0\.95"):
        threshold_for(ANSWERS, 95)


@pytest.mark.parametrize("label_count", [30, 300])
def test_threshold_for_rarely_passes_an_unreachable_target(label_count):
    random = Random(0)
    datasets = (
        [(random.random(), random.random() < 0.895) for _ in range(label_count)] for _ in range(300)
    )
    assert sum(bool(threshold_for(answers, 0.9)) for answers in datasets) <= 30

"""Grading the fields of a record, and the validity of the bound when they fail together."""

from itertools import permutations

import numpy as np
import pydantic
import pytest

from thinktwice.metrics import threshold_for
from thinktwice.metrics.betting import has_negative_mean
from thinktwice.metrics.calibrations import Observation
from thinktwice.metrics.field_calibration import Document, FieldObservation, fit_field_calibration
from thinktwice.metrics.field_grading import grade_fields


class Line(pydantic.BaseModel):
    item: str
    count: int = 1


@pytest.mark.parametrize(
    ("actual", "gold", "expected"),
    [
        (["jam", "x", "the Tea"], ["tea", "jam", "ham"], {"0": True, "1": False, "2": True}),
        (["a", "a"], ["a"], {"0": True, "1": False}),
        ([1, 0, 2], [0, 1, 2], {"0": False, "1": False, "2": True}),
        (["O", "B", "O"], ["B", "O", "O"], {"0": False, "1": False, "2": True}),
        (("a", "b"), ("b", "a"), {"0": False, "1": False}),
        ({"a"}, ["b", "a"], {"0": True}),
        (["a"], None, {"0": False}),
        (
            {"a": None, "b": [], "c": ""},
            {"b": ["x"], "c": None},
            {"a": True, "b": False, "c": True},
        ),
        ({"a": 0, "b": False}, {}, {"a": False, "b": False}),
        ({"a": {"b": "1,000"}, "x": "y"}, {"a": {"b": 1000}}, {"a.b": True, "x": False}),
        (Line(item="tea"), '{"item": "tea"}', {"item": True, "count": True}),
        (
            [
                {"item": "tea", "count": 3},
                {"item": "jam", "count": 2},
                {"item": "x", "count": None},
            ],
            [{"item": "jam", "count": 2}, {"item": "tea", "count": 2}],
            {"0.item": True, "0.count": False, "1.item": True, "1.count": True}
            | {"2.item": False, "2.count": False},
        ),
    ],
)
def test_fields_are_graded_against_gold(actual, gold, expected):
    grades = grade_fields({"answer": actual, "unlabelled": 1}, {"answer": [gold]}, {})
    assert grades == {f"answer.{path}": is_correct for path, is_correct in expected.items()}


def test_closest_accepted_answer_grades_fields():
    assert grade_fields({"a": ["x", "y"]}, {"a": [["x"], ["y", "x"]]}, {}) == {"a.0": 1, "a.1": 1}


@pytest.mark.parametrize("error_rate", [0.02, 0.1, 0.5])
def test_betting_test_rarely_passes_at_mean_zero(error_rate):
    is_wrong = np.random.default_rng(0).random((200, 4000)) < error_rate
    losses = (is_wrong - error_rate) / (1 - error_rate)
    assert 0.05 < has_negative_mean(losses, np.zeros(4000), 0.1).mean() < 0.11


def test_betting_test_is_about_as_powerful_as_exact_binomial_test():
    is_wrong = np.random.default_rng(0).random((160, 2000)) < 0.06
    exact_power = (is_wrong.sum(axis=0) <= 10).mean()  # P(at most 10 of 160 | 0.1) is 0.07.
    assert (
        has_negative_mean((is_wrong - 0.1) / 0.9, np.zeros(2000), 0.1).mean() > exact_power - 0.05
    )


def make_document(score, is_correct, field_count=8, empty_count=0):
    filled = FieldObservation("answer.*", False, {"confidence": score}, is_correct)
    empty = FieldObservation("answer.note", True, {"empty": 1.0}, True)
    return Document(Observation({}, is_correct), [filled] * field_count + [empty] * empty_count)


def simulate_fit(seed, min_error, slope):
    """Return whether each test violates 10%, and our coverage, if all fields share one outcome."""
    generator = np.random.default_rng(seed)
    scores = np.linspace(0, 1, 10)
    error_rates = min_error + slope * (1 - scores) ** 4
    levels = generator.integers(10, size=240)
    is_correct = generator.random(240) > error_rates[levels]
    pairs = list(zip(scores[levels].tolist(), is_correct.tolist(), strict=True))
    fit = fit_field_calibration([make_document(*pair) for pair in pairs], 0.1)
    ours = np.array(
        [bool(fit.list_accepted_indexes(make_document(s, True).fields)) for s in scores]
    )
    coverage = threshold_for(pairs * 8, accuracy=0.9)
    by_field = scores >= (coverage.threshold if coverage else 2)
    violations = [mask.any() and error_rates[mask].mean() > 0.1 for mask in (ours, by_field)]
    return *violations, ours.mean()


def test_bound_holds_with_correlated_fields_where_counting_fields_does_not():
    ours, counting_fields, _ = np.mean([simulate_fit(s, 0.105, 0.1) for s in range(100)], axis=0)
    assert ours <= 0.1 and counting_fields >= 0.25
    ours, _, coverage = np.mean([simulate_fit(s, 0.01, 0.8) for s in range(20)], axis=0)
    assert ours <= 0.1 and coverage > 0.55


def test_correct_empty_fields_do_not_hide_wrong_values():
    documents = [make_document(1, index % 3 > 0, 1, empty_count=20) for index in range(150)]
    fit = fit_field_calibration(documents, 0.1)
    assert fit.list_accepted_indexes(documents[1].fields) == list(range(1, 21))
    assert str(fit).endswith("It accepts only empty fields.")


def test_fit_that_accepts_only_empty_fields_estimates_documents_for_filled_ones():
    documents = [make_document(1, index % 20 > 0, 1, empty_count=2) for index in range(60)]
    fit = fit_field_calibration(documents, 0.1)
    assert str(fit).endswith(f"would take about {fit.labels_needed} labelled documents.")


def test_statement_says_that_filled_and_empty_fields_have_separate_tests():
    fit = fit_field_calibration([make_document(1, True, empty_count=1)] * 60, 0.1)
    assert str(fit).endswith("tested separately for filled and for empty fields.")


def test_document_larger_than_tested_ones_is_accepted_only_up_to_limit():
    fit = fit_field_calibration([make_document(1, True, 3)] * 60, 0.1)
    assert fit.list_accepted_indexes(make_document(1, True, 50).fields) == [0, 1, 2]


def test_failed_documents_count_as_wrong():
    documents = [make_document(1, True)] * 60
    assert fit_field_calibration(documents, 0.1, failed_count=20).accepted == 0


@pytest.mark.parametrize(("guarantee", "max_count"), [("probability", 60), ("expectation", 25)])
@pytest.mark.parametrize("count", [1, 2, 10])
def test_too_few_documents_accept_nothing(count, guarantee, max_count):
    fit = fit_field_calibration([make_document(1, True)] * count, 0.1, guarantee=guarantee)
    assert (fit.accepted, fit.tested) == (0, 8 * count)
    assert f"{count} labelled documents do not show" in str(fit) and fit.labels_needed <= max_count
    required = [make_document(1, True)] * fit.labels_needed
    assert fit_field_calibration(required, 0.1, guarantee=guarantee).coverage == 1


def test_correct_documents_get_an_estimate_in_any_order():
    for scores in permutations([0.2, 0.5, 0.9]):
        documents = [make_document(score, True) for score in (*scores, 0.1)]
        assert fit_field_calibration(documents, 0.1).labels_needed

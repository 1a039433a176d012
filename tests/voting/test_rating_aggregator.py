"""`aggregate="mean"` and `"median"`."""

import math
import random
import statistics
from decimal import Decimal
from enum import IntEnum
from fractions import Fraction
from typing import Annotated, Literal

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import Recorded, cycle_answers, make_signature

STARS = Literal[1, 2, 3, 4, 5]
BOUNDED_FLOAT = Annotated[float, pydantic.Field(ge=1, le=5)]
Level = IntEnum("Level", {"LOW": 1, "MEDIUM": 2, "HIGH": 3})


def aggregate_samples(*samples, annotation=None, aggregate="mean", stop="never", **options):
    solver = Recorded(*samples)
    if annotation:
        solver.predict = dspy.Predict(make_signature(annotation))
    vote = tt.SelfConsistency(solver, len(samples), aggregate=aggregate, stop=stop, **options)
    return vote(question="?")


@pytest.mark.parametrize(("aggregate", "expected"), [("mean", 3), ("median", 4)])
def test_split_ratings_do_not_give_the_mode(aggregate, expected):
    p = aggregate_samples(1, 1, 1, 4, 4, 5, 5, annotation=STARS, aggregate=aggregate)
    assert (p.answer, p.mean, p.median, p.votes) == (expected, 3, 4, {1: 3, 4: 2, 5: 2})


@pytest.mark.parametrize(
    ("annotation", "samples", "answer", "mean"),
    [
        (STARS, [3, 4, 4, 3], 3, 3.5),
        (STARS, [2, 4, 4, 4], 4, 3.5),
        (int, [3, 4, 4, 4], 4, 3.75),
        (None, [-3, 0, 0, -2], -1, -1.25),
        (None, [1, 2.0], 1.5, 1.5),
        (float, [0.1, 0.2], 0.15, 0.15),
        (float, [0.0, 0.0], 0.0, 0.0),
        (Literal[1, 2, 3, 5, 8], [5, 8, 8, 8], 8, 7.25),
        (Literal[0, 0.5, 1], [0, 1], 0.5, 0.5),
        (Level, [Level.LOW, Level.HIGH], Level.MEDIUM, 2.0),
        (Annotated[int, pydantic.Field(multiple_of=10)], [10, 20, 20, 20], 20, 17.5),
        (Decimal, [Decimal("0.10"), Decimal("0.21")], Decimal("0.155"), Decimal("0.155")),
        (Fraction, [Fraction(1, 3), Fraction(1, 2)], Fraction(5, 12), Fraction(5, 12)),
        (int, [10**400, 10**400 + 2], 10**400 + 1, Fraction(10**400 + 1)),
        (float, [1.7e308, 1.5e308], 1.6e308, 1.6e308),
        (str, [1.0, 2.0], 1.5, 1.5),  # The module converts its predictor's text.
        (STARS, [0.25, 0.5], 0.375, 0.375),  # The module rescales its predictor's rating.
        (BOUNDED_FLOAT, [0.25, 0.5], 0.375, 0.375),
    ],
)
def test_output_keeps_its_type_and_mean_is_not_rounded(annotation, samples, answer, mean):
    p = aggregate_samples(*samples, annotation=annotation)
    assert (p.answer, type(p.answer)) == (answer, type(answer))
    assert (p.mean, type(p.mean)) == (mean, type(mean))
    assert p.interval[0] <= mean <= p.interval[1]


@pytest.mark.parametrize("aggregate", ["mean", "median"])
@pytest.mark.parametrize("annotation", [STARS, None])
def test_confidence_falls_with_the_distance_between_ratings(aggregate, annotation):
    equal, near, far = (
        aggregate_samples(*[low, 5] * 3, annotation=annotation, aggregate=aggregate).confidence
        for low in (5, 4, 1)
    )
    assert (equal, near, far) == (7 / 8, pytest.approx(0.7, abs=0.02), pytest.approx(1 / 8))


def test_mean_interval_is_students():
    p = aggregate_samples(10.5, 12.5, 14.5)
    assert p.interval == pytest.approx((12.5 - 4.9683, 12.5 + 4.9683), abs=1e-4)


def test_equal_ratings_have_an_interval_within_the_scale():
    lower, upper = aggregate_samples(5, 5, 5, annotation=STARS).interval
    assert 4 < lower < upper == 5


def test_median_and_its_interval_ignore_an_outlier():
    p = aggregate_samples(10**9, *range(96, 104), aggregate="median")
    assert (p.answer, p.interval) == (100, (97, 103))
    assert p.confidence > 0.7


def test_one_sample_has_no_interval_or_confidence():
    p = aggregate_samples(4)
    assert (p.answer, p.interval, p.confidence) == (4, None, None)


@pytest.mark.parametrize("aggregate", ["mean", "median"])
@pytest.mark.parametrize("value", [4, 0, -7, 0.5, 1])
@pytest.mark.parametrize(("stop", "sample_count"), [("lead", 3), (30, 30), ("never", 40)])
def test_stop_sets_the_minimum_sample_count(aggregate, value, stop, sample_count):
    p = aggregate_samples(*[value] * 40, aggregate=aggregate, stop=stop)
    assert len(p.chains) == sample_count


def test_sampling_continues_until_the_interval_is_narrow():
    default, narrow, unreachable = (
        aggregate_samples(*[4, 5] * 20, annotation=STARS, stop="lead", interval_width=width)
        for width in (None, 0.5, 0.01)
    )
    assert 3 < len(default.chains) < len(narrow.chains) < len(unreachable.chains) == 40
    assert default.interval[1] - default.interval[0] <= 1
    assert narrow.interval[1] - narrow.interval[0] <= 0.5
    assert (narrow.stopped, unreachable.stopped) == ("settled", "ceiling")


@pytest.mark.parametrize(
    ("samples", "expected"),
    [([None, None, 4], None), ([None, None], None), ([None, 2, 4], 3), ([None, 2], 2)],
)
def test_none_wins_only_with_a_majority(samples, expected):
    p = aggregate_samples(*samples, annotation=int | None)
    assert (p.answer, p.mean) == (expected, expected)


def test_failed_and_non_finite_samples_are_not_averaged():
    p = aggregate_samples(2.0, math.nan, ValueError("x"), 4.0, math.inf, 3.0)
    assert (p.answer, p.lost) == (3, 1)
    assert aggregate_samples(math.nan, math.inf, 2.0).answer == 2


def test_judge_has_two_means_and_the_text_of_the_nearest_sample():
    rows = [("low", 1, 2.0), ("middle", 3, 4.0), ("high", 4, 4.5)]
    p = aggregate_samples(
        *({"explanation": t, "feedback": t, "style": a, "accuracy": b} for t, a, b in rows)
    )
    assert (p.explanation, p.feedback, p.style, p.accuracy) == ("middle", "middle", 3, 3.5)
    assert p.mean == {"style": pytest.approx(8 / 3), "accuracy": 3.5}
    assert p.interval.keys() == p.field_confidence.keys() == {"style", "accuracy"}
    assert p.toDict()["evidence"]["winner"] is not None


def test_stated_confidence_is_not_averaged():
    assert aggregate_samples(*({"score": x, "confidence": 0.9} for x in (1, 2))).mean == 1.5


def test_label_beside_a_score_is_voted():
    rows = [(False, 3), (True, 1), (True, 5)]
    p = aggregate_samples(*({"passed": passed, "score": score} for passed, score in rows))
    assert (p.passed, p.score) == (True, 3)


class Range(pydantic.BaseModel):
    low: int
    high: int


def test_numbers_inside_a_record_are_averaged():
    p = aggregate_samples(Range(low=1, high=4), Range(low=3, high=8), annotation=Range)
    assert (p.answer, p.mean) == (Range(low=2, high=6), {"answer.low": 2, "answer.high": 6})


def test_fields_selects_the_numbers():
    p = aggregate_samples({"score": 1, "year": 2020}, {"score": 3, "year": 2030}, fields="score")
    assert (p.score, p.year, p.mean) == (2, 2020, 2)


def test_verifier_excludes_samples_and_its_answer_is_a_checked_sample():
    p = aggregate_samples(99.0, 1.0, 2.0, 6.0, verifier=lambda inputs, p: p.answer < 10)
    assert (p.answer, p.mean, p.verified) == (2, 3, True)


@pytest.mark.parametrize(("ratings", "expected"), [((1, 4, 5, 5), ["4"]), ((1, 1, 5, 5), [])])
def test_only_a_chain_near_the_result_enters_the_trace(server, ratings, expected):
    server.script, trace = cycle_answers(*ratings), []
    with dspy.context(trace=trace):
        tt.SelfConsistency(make_signature(STARS), 4, aggregate="mean", stop="never")(question="?")
    assert [str(outputs.answer) for _, _, outputs in trace] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "delta"}, "Remove weight="),
        ({"same": tt.Judge()}, "Remove same="),
        ({"key": lambda inputs, p: 1}, "Remove key="),
        ({"aggregate": "mode"}, "aggregate"),
        ({"interval_width": -1}, "interval_width"),
        ({"aggregate": "vote", "interval_width": 1}, "interval_width=1.* requires"),
    ],
)
def test_conflicting_option_is_rejected(options, message):
    with pytest.raises(tt.ConfigError, match=message):
        tt.SelfConsistency(make_signature(STARS), **{"aggregate": "mean"} | options)


def test_output_without_a_number_is_rejected():
    with pytest.raises(tt.ConfigError, match="requires a numeric output, but got answer"):
        tt.SelfConsistency("question -> answer", aggregate="mean")
    with pytest.raises(tt.ConfigError, match="requires a numeric output, but got answer"):
        aggregate_samples("4", "5")


def test_saved_and_calibrated_program_keeps_the_aggregate(server, tmp_path):
    server.script = cycle_answers(4, 5)
    vote = tt.SelfConsistency(
        make_signature(STARS), 2, aggregate="mean", stop="never", interval_width=0.5
    )
    trainset = [dspy.Example(question=f"{n}?", answer=4).with_inputs("question") for n in range(10)]
    tt.Calibrate(max_error=0.5).compile(vote, trainset=trainset).save(tmp_path / "judge.json")
    assert tt.load(tmp_path / "judge.json")(question="?").mean == 4.5


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("aggregate", ["mean", "median"])
def test_statistics_hold_for_random_ratings_in_any_order(seed, aggregate):
    generator = random.Random(seed)
    ratings = generator.choices(range(1, 6), k=generator.randint(2, 12))
    p, shuffled = (
        aggregate_samples(*samples, annotation=STARS, aggregate=aggregate)
        for samples in (ratings, generator.sample(ratings, len(ratings)))
    )
    expected = getattr(statistics, aggregate)(ratings)
    assert p[aggregate] == pytest.approx(expected)
    assert type(p.answer) is int and abs(p.answer - expected) <= 0.5
    assert 1 <= p.interval[0] <= p[aggregate] <= p.interval[1] <= 5
    assert 0 < p.confidence < 1
    assert (p.interval, p.confidence) == (shuffled.interval, shuffled.confidence)


def test_rejected_samples_still_have_statistics():
    p = aggregate_samples(1.0, 2.0, 6.0, verifier=lambda inputs, p: False)
    assert (p.answer, p.mean, p.verified) == (2, 3, False)

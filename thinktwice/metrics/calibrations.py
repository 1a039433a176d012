"""Fit a calibration to labelled answers, in three steps.

1. A logistic regression for each stage predicts the probability that an answer is correct.
2. For a cascade, the cheapest route through the stages that keeps its accuracy is selected.
3. The threshold for accepting an answer is tested on labels that neither step has used.

Saved programs contain the field names of `LogisticCalibrator`, `Route` and `FittedCalibration`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from random import Random
from typing import Any, ClassVar, Literal, NamedTuple, SupportsIndex

import numpy as np

from thinktwice.metrics.statistics import count_accepted_by_threshold
from thinktwice.metrics.thresholds import (
    CONFIDENCE_LEVEL,
    DEFAULT_GUARANTEE,
    Guarantee,
    add_failures,
    estimate_required_labels,
    find_expectation_threshold,
    find_lowest_valid_threshold,
    get_accepted_counts,
)

MIN_LABELS_FOR_EXTRA_FEATURES = 200
"""Fitting more than one feature takes half of the labels away from the test."""
MAX_ACCURACY_LOSS = 0.01
"""The accuracy that a cascade may lose, relative to its last stage alone."""
MAX_COVERAGE_LOSS = 0.1
"""The fraction of its accepted answers that a cascade may lose for a lower cost."""
MAX_EARLY_STAGES = 2
Z_90 = 1.2816
_EXPECTATION_CAVEAT = (
    " That is the weaker guarantee: it bounds the average over sets of labels, so this "
    "calibration's own error may be higher."
)
_EPSILON = 1e-6

ConfidenceFeatures = dict[str, float]
"""An answer's features by name, such as its `confidence`. Each is from 0 to 1."""


class Observation(NamedTuple):
    """The outcome of one stage on one labelled question. `features` is None without an answer."""

    features: ConfidenceFeatures | None
    is_correct: bool
    cost: float = 0.0


@dataclass(frozen=True)
class LogisticCalibrator:
    """A logistic regression on the log-odds of the features, with `weights` by feature name."""

    intercept: float
    weights: dict[str, float]

    def __call__(self, features: ConfidenceFeatures) -> float:
        """Return the probability that an answer with `features` is correct."""
        terms = (weight * _get_log_odds(features, name) for name, weight in self.weights.items())
        return (1 + math.tanh((self.intercept + sum(terms)) / 2)) / 2

    @classmethod
    def fit(cls, observations: Sequence[Observation], names: Sequence[str]) -> LogisticCalibrator:
        """Return a calibrator for the features in `names`, fitted to `observations`."""
        rows = [(row.features, row.is_correct) for row in observations if row.features is not None]
        if not rows:
            return cls(0.0, {})

        from sklearn.linear_model import LogisticRegression

        table = np.array([[_get_log_odds(features, n) for n in names] for features, _ in rows])
        # One correct and one incorrect row at the mean keep probabilities away from 0 and 1.
        table = np.vstack([table, table.mean(axis=0), table.mean(axis=0)])
        labels = [*(is_correct for _, is_correct in rows), True, False]
        model = LogisticRegression().fit(table, labels)
        weights = dict(zip(names, model.coef_[0].tolist(), strict=True))
        return cls(float(model.intercept_[0]), weights)


@dataclass(frozen=True)
class Route:
    """The indexes of the `stages` to run, until an answer's probability reaches `stop_at`."""

    stages: tuple[int, ...]
    stop_at: float


@dataclass(frozen=True)
class OutcomeTable:
    """Arrays with a row per question and a column per stage. No answer has `probability` -1."""

    probability: np.ndarray
    is_correct: np.ndarray
    cost: np.ndarray

    @classmethod
    def from_observations(
        cls, questions: Sequence[Sequence[Observation]], models: Sequence[LogisticCalibrator]
    ) -> OutcomeTable:
        """Return the table of `questions`, with the probabilities that `models` predict."""
        rows = [
            [
                (-1 if features is None else model(features), is_correct, cost)
                for model, (features, is_correct, cost) in zip(models, question, strict=True)
            ]
            for question in questions
        ]
        table = np.array(rows, dtype=float)
        return cls(table[..., 0], table[..., 1].astype(bool), table[..., 2])

    def select_rows(self, indexes: list[int]) -> OutcomeTable:
        """Return the table of the questions at `indexes`."""
        return OutcomeTable(self.probability[indexes], self.is_correct[indexes], self.cost[indexes])

    def apply_route(self, route: Route) -> OutcomeTable:
        """Return each question's most probable answer among the stages that `route` runs."""
        stages = list(route.stages)
        probability = self.probability[:, stages]
        has_stopped = np.logical_or.accumulate(probability >= route.stop_at, axis=1)
        has_run = np.hstack([np.ones_like(has_stopped[:, :1]), ~has_stopped[:, :-1]])
        selected = np.arange(len(probability)), np.where(has_run, probability, -1).argmax(axis=1)
        cost = (self.cost[:, stages] * has_run).sum(axis=1)
        return OutcomeTable(probability[selected], self.is_correct[:, stages][selected], cost)


@dataclass(frozen=True)
class FittedCalibration:
    """The result of `fit_calibration`.

    Attributes:
        models: The calibrator of each stage.
        route: The stages to run, and the probability at which to stop.
        max_error: The bound on the error rate of accepted answers, or None for no bound.
        threshold: The minimum score of an accepted answer, or None if no threshold passed.
        threshold_on: Whether that score is the raw confidence or the calibrated probability.
        labels: The number of labelled questions.
        tested: How many of them tested the threshold.
        accepted: How many of the tested answers the threshold accepts.
        wrong: How many of the accepted answers are incorrect.
        labels_needed: If no threshold passed, an estimate of the labels that one would require.
        outdated: The methods, such as "Direct/number", that have changed since it was fitted.
        guarantee: Whether `max_error` holds with high probability, or only in expectation.
    """

    models: list[LogisticCalibrator]
    route: Route
    max_error: float | None
    threshold: float | None
    threshold_on: Literal["confidence", "chance"]
    labels: int
    tested: int
    accepted: int
    wrong: int
    labels_needed: int | None
    outdated: tuple[str, ...] = ()
    guarantee: Guarantee = DEFAULT_GUARANTEE
    unit: ClassVar[str] = "questions"
    """What `tested`, `accepted` and `wrong` count."""
    label_unit: ClassVar[str] = "labels"
    """What `labels` and `labels_needed` count."""

    def __post_init__(self) -> None:
        if self.guarantee == DEFAULT_GUARANTEE:
            del vars(self)["guarantee"]  # Stored run digests cover the instance attributes.

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle a weaker guarantee as an argument, so that a release without it cannot load it."""
        if self.guarantee == DEFAULT_GUARANTEE:
            return super().__reduce_ex__(protocol)
        return partial(type(self), **vars(self)), ()

    @property
    def coverage(self) -> float:
        """The fraction of the tested answers that are accepted."""
        return self.accepted / self.tested

    def accepts(self, features: ConfidenceFeatures, probability: float) -> bool | None:
        """Return whether `features` or `probability` meet the threshold; None without a bound."""
        if self.max_error is None:
            return None
        score = probability if self.threshold_on == "chance" else features.get("confidence", -1)
        return not self.outdated and self.threshold is not None and score >= self.threshold

    def __str__(self) -> str:
        if self.outdated:
            return (
                "The calibration accepts nothing, since another release of thinktwice fitted it "
                f"with other prompts or algorithms ({', '.join(self.outdated)}). Fit it again: "
                "pass the program to Calibrate.compile, or repeat `eval --save` with a new --out."
            )
        labels = f"{self.labels:,} {self.label_unit}"
        if self.max_error is None:
            return f"Calibrated on {labels}, with no bound on the error."
        bound, caveat = f"an error of at most {self.max_error * 100:g}%", ""
        if self.guarantee == "expectation":
            bound, caveat = bound.replace("an error", "an expected error"), _EXPECTATION_CAVEAT
        if self.accepted or self.threshold is not None:
            return (
                f"It accepts {self.coverage:.0%} of the {self.unit}, with {bound} "
                f"({self.wrong:,} wrong of {self.accepted:,} in the test).{caveat}"
            )
        advice = "The observed error is too high even at its highest confidences."
        if self.labels_needed:
            advice = f"It would take about {self.labels_needed:,}."
        return f"It accepts nothing: {labels} do not show {bound}. {advice}"


def fit_calibration(
    questions: Sequence[Sequence[Observation]],
    max_error: float | None,
    *,
    may_skip: bool = True,
    certainty: float = CONFIDENCE_LEVEL,
    failed_count: int = 0,
    guarantee: Guarantee = DEFAULT_GUARANTEE,
) -> FittedCalibration:
    """Fit the calibrators and the route, and test a threshold on held-out questions.

    A threshold on a single stage's raw confidence depends on no fit, so all questions test it.

    Args:
        questions: For each question, one observation per stage.
        max_error: The bound on the error rate of accepted answers, or None for no threshold.
        may_skip: Whether the stages' costs are comparable, so that the route may omit stages.
        certainty: The confidence level of the test.
        failed_count: The number of further questions whose result is unknown. The test counts
            them as accepted and incorrect.
        guarantee: With "expectation", bound the expected error rate, and ignore `certainty`.

    Returns:
        The calibration, whose `threshold` is None if no threshold passed.
    """
    stage_count, feature_names = len(questions[0]), _select_features(questions)
    uses_probability = stage_count > 1 or len(feature_names) > 1
    train_rows = test_rows = list(range(len(questions)))
    if uses_probability and max_error is not None and len(questions) > 1:
        order = Random(0).sample(range(count := len(questions) + failed_count), count)
        train_rows, test_rows = ([r for r in order[n::2] if r < len(questions)] for n in (0, 1))
        failed_count = len(order[1::2]) - len(test_rows)

    models = [
        LogisticCalibrator.fit([questions[row][stage] for row in train_rows], feature_names)
        for stage in range(stage_count)
    ]
    outcomes = OutcomeTable.from_observations(questions, models)
    route = _find_cheapest_route(outcomes.select_rows(train_rows), max_error, may_skip=may_skip)
    routed = outcomes.select_rows(test_rows).apply_route(route)
    if uses_probability:
        scores = [score if score >= 0 else None for score in routed.probability.tolist()]
    else:
        scores = [(question[0].features or {}).get("confidence") for question in questions]
    candidates = count_accepted_by_threshold(zip(scores, routed.is_correct.tolist(), strict=True))
    threshold = required_labels = None
    if max_error is not None:
        worst_case = add_failures(candidates, failed_count)
        if guarantee == "expectation":
            threshold = find_expectation_threshold(worst_case, max_error)
        else:
            threshold = find_lowest_valid_threshold(worst_case, max_error, certainty)
        if threshold is None:
            required_labels = estimate_required_labels(
                candidates, len(questions), max_error, certainty, guarantee
            )
    return FittedCalibration(
        models,
        route,
        max_error,
        threshold,
        "chance" if uses_probability else "confidence",
        len(questions),
        len(test_rows),
        *get_accepted_counts(candidates, threshold),
        labels_needed=required_labels,
        guarantee=guarantee,
    )


def _select_features(questions: Sequence[Sequence[Observation]]) -> list[str]:
    """Return the names of the features that vary. The labels do not affect this choice."""
    if len(questions) < MIN_LABELS_FOR_EXTRA_FEATURES:
        return ["confidence"]
    rows = [stage.features for question in questions for stage in question if stage.features]
    names = sorted({name for features in rows for name in features} - {"confidence"})
    return ["confidence", *(name for name in names if len({row.get(name) for row in rows}) > 1)]


def _get_log_odds(features: ConfidenceFeatures, name: str) -> float:
    """Return the log-odds of the feature `name`, or 0 if it is missing."""
    probability = min(max(features.get(name, 0.5), _EPSILON), 1 - _EPSILON)
    return math.log(probability / (1 - probability))


def _find_cheapest_route(
    outcomes: OutcomeTable, max_error: float | None, *, may_skip: bool
) -> Route:
    """Find the cheapest route within `MAX_ACCURACY_LOSS` of the last stage, at 90% confidence.

    With `max_error`, its coverage must also be within `MAX_COVERAGE_LOSS` of the best such route.
    """
    last = outcomes.probability.shape[1] - 1
    sizes = range(MAX_EARLY_STAGES + 1) if may_skip else [last]
    default = Route((last,) if may_skip else tuple(range(last + 1)), 1.0)
    if last == 0:
        return default
    results = {default: outcomes.apply_route(default)}
    for early_stages in (stages for size in sizes for stages in combinations(range(last), size)):
        for percent in range(30, 100, 2):
            routed = outcomes.apply_route(route := Route((*early_stages, last), percent / 100))
            if _compute_min_accuracy_gain(routed, outcomes) >= -MAX_ACCURACY_LOSS:
                results[route] = routed
    routes = list(results)
    if max_error is not None:
        coverage = {route: _estimate_coverage(results[route], max_error) for route in routes}
        min_coverage = (1 - MAX_COVERAGE_LOSS) * max(coverage.values())
        routes = [route for route in routes if coverage[route] >= min_coverage]
    return min(routes, key=lambda route: results[route].cost.mean())


def _estimate_coverage(routed: OutcomeTable, max_error: float) -> float:
    """Estimate the fraction of answers that a threshold for `max_error` accepts.

    Labels are noisy and predicted probabilities are optimistic, so an answer's error is the mean
    of the two. Half of the estimate includes the test's margin. The other half does not, so that
    routes still differ when there are too few labels to pass the test.
    """
    order = np.argsort(-routed.probability, kind="stable")
    probability, is_correct = routed.probability[order], routed.is_correct[order]
    counts = np.arange(1, len(order) + 1)
    slack = max_error * counts - np.cumsum(1 - (probability + is_correct) / 2)
    is_threshold = (np.diff(probability, append=-1) < 0) & (probability >= 0)
    margins = (0, Z_90 * np.sqrt(counts * max_error * (1 - max_error)))
    accepted = [counts[is_threshold & (slack >= margin)].max(initial=0) for margin in margins]
    return float(np.mean(accepted) / len(order))


def _compute_min_accuracy_gain(routed: OutcomeTable, outcomes: OutcomeTable) -> float:
    """Bound the gain over the last stage from below, from the mean of labels and probabilities."""
    observed = routed.is_correct.astype(float) - outcomes.is_correct[:, -1]
    expected = routed.probability.clip(0) - outcomes.probability[:, -1].clip(0)
    return float((observed + expected).mean() / 2 - Z_90 * observed.std() / len(observed) ** 0.5)

"""Fit a probability for each field of a record, and test which fields can be accepted.

The fields of one document fail together, so the test has one observation for each document: its
wrong accepted fields, minus `max_error` times its accepted fields. The mean of that is at most 0
exactly when the error rate, pooled over documents, is at most `max_error`. No test can exclude a
rare document with very many wrong fields, so the accepted fields of a document are limited.

Saved programs contain the field names of the dataclasses here.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import ClassVar, NamedTuple

import numpy as np

from thinktwice.metrics.betting import estimate_growth_rates, has_negative_mean
from thinktwice.metrics.calibrations import FittedCalibration, Observation, fit_calibration
from thinktwice.metrics.thresholds import (
    CONFIDENCE_LEVEL,
    DEFAULT_GUARANTEE,
    Guarantee,
    find_expectation_index,
)

TRAIN_FRACTION = 1 / 3
"""A document gives the regression many labels, and the test only one."""
MAX_THRESHOLDS = 50
MAX_COUNT_QUANTILE = 0.95
"""The fraction of documents whose accepted fields the limit should not reduce."""
PATTERN_SCALES = (0.0, 0.5, 1.0, 2.0)
"""The prior standard deviations of a field's own log-odds, among which cross-validation selects."""
OTHER_FIELDS = "(other)"
"""The entry of `by_field` for patterns that occur in only one document."""


class FieldObservation(NamedTuple):
    """One field of one answer. `pattern` is its path with `*` for each index of a list."""

    pattern: str
    is_empty: bool
    features: dict[str, float]
    is_correct: bool = False


class Document(NamedTuple):
    """The outcome on one labelled example: of the whole answer, and of each graded field."""

    answer: Observation
    fields: Sequence[FieldObservation]


@dataclass(frozen=True)
class FieldCalibrator:
    """A logistic regression, with `weights` by feature and an offset for each known pattern."""

    intercept: float
    weights: dict[str, float]
    offsets: dict[str, float]

    def __call__(self, field: FieldObservation) -> float:
        """Return the probability that `field` is correct."""
        terms = (self.weights.get(name, 0) * value for name, value in field.features.items())
        log_odds = self.intercept + sum(terms) + self.offsets.get(_get_offset_key(field), 0)
        return (1 + math.tanh(log_odds / 2)) / 2

    @classmethod
    def fit(cls, documents: Sequence[Document]) -> FieldCalibrator:
        """Fit it, with offsets only as large as predicts the fields of other documents best."""
        fold_count = min(5, len(documents))

        def compute_log_likelihood(scale: float) -> float:
            total = 0.0
            for fold in range(fold_count):
                others = [d for index, d in enumerate(documents) if index % fold_count != fold]
                model = cls._fit_with_scale(others, scale)
                for field in _list_fields(documents[fold::fold_count]):
                    total += math.log(abs(model(field) - (not field.is_correct)) + 1e-9)
            return total

        has_choice = len(set(map(_get_offset_key, _list_fields(documents)))) > 1
        scale = max(PATTERN_SCALES, key=compute_log_likelihood) if has_choice else 0
        return cls._fit_with_scale(documents, scale)

    @classmethod
    def _fit_with_scale(cls, documents: Sequence[Document], scale: float) -> FieldCalibrator:
        from sklearn.feature_extraction import DictVectorizer
        from sklearn.linear_model import LogisticRegression

        if not (fields := _list_fields(documents)):
            return cls(0.0, {}, {})
        # A key that occurs in only one document is data, as in a dict with open keys.
        counts = Counter(key for d in documents for key in set(map(_get_offset_key, d.fields)))
        rows = [
            {f"w{name}": value for name, value in field.features.items()}
            | ({f"o{key}": scale} if scale and counts[key := _get_offset_key(field)] > 1 else {})
            for field in fields
        ]
        # One correct and one incorrect row at the mean keep probabilities away from 0 and 1.
        mean_row: dict[str, float] = defaultdict(float)
        for row in rows:
            for name, value in row.items():
                mean_row[name] += value / len(rows)
        vectorizer = DictVectorizer()
        table = vectorizer.fit_transform([*rows, mean_row, mean_row])
        labels = [*(field.is_correct for field in fields), True, False]
        model = LogisticRegression(max_iter=1000).fit(table, labels)
        weights = dict(zip(vectorizer.feature_names_, model.coef_[0].tolist(), strict=True))
        return cls(
            float(model.intercept_[0]),
            {name[1:]: weight for name, weight in weights.items() if name[0] == "w"},
            {name[1:]: weight * scale for name, weight in weights.items() if name[0] == "o"},
        )


@dataclass(frozen=True)
class AcceptanceRule:
    """Accepts a document's most probable fields: at most `max_count`, down to `threshold`."""

    threshold: float
    max_count: int


@dataclass(frozen=True)
class FieldCounts:
    """The tested fields with one pattern: all, the accepted ones, and the wrong accepted ones."""

    total: int
    accepted: int
    wrong: int


@dataclass(frozen=True, kw_only=True)
class FieldCalibration(FittedCalibration):
    """The result of `fit_field_calibration`.

    `models` calibrates the whole answer. `tested`, `accepted` and `wrong` count fields.

    Attributes:
        field_model: The calibrator of the fields.
        outputs: The outputs that every example labels. The fields of any other are never accepted.
        filled_rule: The rule for fields that have a value, or None if none passed the test.
        empty_rule: The rule for empty fields. They are tested separately, since many correct
            ones would hide the errors among the others.
        by_field: The counts of the test, by pattern.
    """

    field_model: FieldCalibrator
    outputs: list[str]
    filled_rule: AcceptanceRule | None
    empty_rule: AcceptanceRule | None
    by_field: dict[str, FieldCounts]
    unit: ClassVar[str] = "fields"
    label_unit: ClassVar[str] = "labelled documents"

    def list_accepted_indexes(self, fields: Sequence[FieldObservation]) -> list[int]:
        """Return the indexes of those of one document's `fields` that are within the bound."""
        rules = (None, None) if self.outdated else (self.filled_rule, self.empty_rule)
        return _apply_rules(rules, self.field_model, fields)

    def __str__(self) -> str:
        text = super().__str__()
        if self.outdated or not self.empty_rule:
            return text
        if self.filled_rule:
            return f"{text} The bound is tested separately for filled and for empty fields."
        text += " It accepts only empty fields."
        if self.labels_needed:
            text += f" Filled ones would take about {self.labels_needed:,} {self.label_unit}."
        return text


def fit_field_calibration(
    documents: Sequence[Document],
    max_error: float | None,
    *,
    certainty: float = CONFIDENCE_LEVEL,
    failed_count: int = 0,
    guarantee: Guarantee = DEFAULT_GUARANTEE,
) -> FieldCalibration:
    """Fit the calibrator on some of the `documents`, and test its thresholds on the others.

    Args:
        documents: The outcome of each labelled example.
        max_error: The bound on the error rate of accepted fields, or None for no threshold.
        certainty: The confidence level of each of the two tests.
        failed_count: The number of further documents whose result is unknown. The test counts
            each as the maximum number of accepted fields, all wrong.
        guarantee: With "expectation", bound the expected error rate, and ignore `certainty`.

    Returns:
        The calibration. If it accepts nothing, its calibrator is fitted on all `documents`.
    """
    shuffled: list[Document | None] = [*documents, *[None] * failed_count]
    Random(0).shuffle(shuffled)
    train_count = math.ceil(TRAIN_FRACTION * len(shuffled))
    train_set, test_set = list(filter(None, shuffled[:train_count])), shuffled[train_count:]
    filled_rule = empty_rule = required_labels = None
    if max_error is not None:
        model = FieldCalibrator.fit(train_set)
        test = _ThresholdTest(model, train_set, test_set, max_error, 1 - certainty, guarantee)
        filled_rule, required_labels = test.find_rule(is_empty=False)
        empty_rule, _ = test.find_rule(is_empty=True)
    if not (filled_rule or empty_rule):
        model, test_set = FieldCalibrator.fit(documents), list(documents)

    totals, accepted, wrong = Counter[str](), Counter[str](), Counter[str]()
    document_counts = Counter(p for d in documents for p in {field.pattern for field in d.fields})
    for _, fields in filter(None, test_set):
        names = [f.pattern if document_counts[f.pattern] > 1 else OTHER_FIELDS for f in fields]
        totals.update(names)
        for index in _apply_rules((filled_rule, empty_rule), model, fields):
            accepted[names[index]] += 1
            wrong[names[index]] += not fields[index].is_correct
    answer_fit = fit_calibration([[document.answer] for document in documents], None)
    return FieldCalibration(
        answer_fit.models,
        answer_fit.route,
        max_error,
        filled_rule.threshold if filled_rule else None,
        "chance",
        len(documents),
        totals.total(),
        accepted.total(),
        wrong.total(),
        required_labels,
        guarantee=guarantee,
        field_model=model,
        outputs=sorted({field.pattern.partition(".")[0] for field in _list_fields(documents)}),
        filled_rule=filled_rule,
        empty_rule=empty_rule,
        by_field={k: FieldCounts(totals[k], accepted[k], wrong[k]) for k in sorted(totals)},
    )


@dataclass(frozen=True)
class _ThresholdTest:
    """Learn-then-Test. `train_set` alone selects the thresholds, their order and the limit."""

    model: FieldCalibrator
    train_set: Sequence[Document]
    test_set: Sequence[Document | None]
    max_error: float
    alpha: float
    guarantee: Guarantee

    def find_rule(self, *, is_empty: bool) -> tuple[AcceptanceRule | None, int | None]:
        """Return the rule that accepts the most, or else an estimate of the labels it requires."""
        train_rows = [self._score_fields(document, is_empty) for document in self.train_set]
        if not (probabilities := [p for row in train_rows for p, _ in row]):
            return None, None
        levels = np.linspace(0, 1, MAX_THRESHOLDS)
        thresholds = np.unique(np.quantile(probabilities, levels, method="lower"))[::-1]
        # Labels are noisy and predictions are optimistic, so an error is the mean of the two.
        smoothed_rows = [[(p, (1 - p + error) / 2) for p, error in row] for row in train_rows]
        max_count = self._select_max_count(smoothed_rows, thresholds)

        failed_row = [(1.0, 1.0)] * max_count
        test_rows = [self._score_fields(d, is_empty) if d else failed_row for d in self.test_set]
        losses = self._compute_losses(test_rows, thresholds, max_count)
        if self.guarantee == "expectation":
            counts = _count_accepted(test_rows, thresholds, max_count)
            index = find_expectation_index(*counts, max_count, self.max_error)
        else:
            train_losses = self._compute_losses(smoothed_rows, thresholds, max_count)
            index = self._test_in_sequence(train_losses, losses)
        if index is not None:
            return AcceptanceRule(float(thresholds[index]), max_count), None
        if not losses.any():  # No threshold accepts a field of `test_set`.
            losses = self._compute_losses(train_rows, thresholds, max_count)
        return None, self._estimate_required_documents(losses)

    def _estimate_required_documents(self, losses: np.ndarray) -> int | None:
        """Return how many documents with these `losses` would pass, or None if none would."""
        if self.guarantee == "expectation":  # It passes once the slots' losses sum to -1.
            target, rate = 1.0, -losses.mean(axis=0).min()
        else:
            target, rate = -math.log(self.alpha), estimate_growth_rates(losses).max()
        if rate <= 0:
            return None
        # The factor allows for noise, and for bets that are not the best in hindsight.
        return math.ceil(1.5 * max(target / rate, len(losses)) / (1 - TRAIN_FRACTION))

    def _test_in_sequence(self, train_losses: np.ndarray, losses: np.ndarray) -> int | None:
        """Return the last column that passes, starting from the one that is most likely to."""
        start = int(estimate_growth_rates(train_losses).argmax())
        passed = has_negative_mean(losses, (train_losses**2).mean(axis=0), self.alpha)
        passed_count = int(np.logical_and.accumulate(passed[start:]).sum())
        return start + passed_count - 1 if passed_count else None

    def _score_fields(self, document: Document, is_empty: bool) -> list[tuple[float, float]]:
        """Return the probability and the error of each field, the most probable first."""
        ranking = _rank_fields(self.model, document.fields, is_empty)
        return [(p, not document.fields[index].is_correct) for index, p in ranking]

    def _select_max_count(
        self, rows: list[list[tuple[float, float]]], thresholds: np.ndarray
    ) -> int:
        """Return a limit that few documents exceed, at the threshold that is expected to pass."""
        accepted, wrong = _count_accepted(rows, thresholds, None)
        is_within_bound = wrong.sum(axis=0) <= self.max_error * accepted.sum(axis=0)
        counts = accepted[:, np.flatnonzero(is_within_bound).max(initial=0)]
        return int(np.quantile(counts[counts > 0], MAX_COUNT_QUANTILE, method="higher"))

    def _compute_losses(
        self, rows: list[list[tuple[float, float]]], thresholds: np.ndarray, max_count: int
    ) -> np.ndarray:
        """Return the wrong minus the allowed fields, scaled so that the maximum is 1."""
        accepted, wrong = _count_accepted(rows, thresholds, max_count)
        return (wrong - self.max_error * accepted) / ((1 - self.max_error) * max_count)


def _count_accepted(
    rows: list[list[tuple[float, float]]], thresholds: np.ndarray, max_count: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Count the accepted and the wrong accepted fields, by document and threshold."""
    accepted, wrong = np.zeros((2, len(rows), len(thresholds)))
    for index, row in enumerate(rows):
        probabilities, errors = np.reshape(row[:max_count], (-1, 2)).T
        is_accepted = probabilities[:, None] >= thresholds
        accepted[index], wrong[index] = is_accepted.sum(axis=0), errors @ is_accepted
    return accepted, wrong


def _apply_rules(
    rules: tuple[AcceptanceRule | None, AcceptanceRule | None],
    model: FieldCalibrator,
    fields: Sequence[FieldObservation],
) -> list[int]:
    return [
        index
        for is_empty, rule in zip((False, True), rules, strict=True)
        if rule
        for index, probability in _rank_fields(model, fields, is_empty)[: rule.max_count]
        if probability >= rule.threshold
    ]


def _rank_fields(
    model: FieldCalibrator, fields: Sequence[FieldObservation], is_empty: bool
) -> list[tuple[int, float]]:
    """Return the index and probability of each empty or filled field, the most probable first."""
    pairs = [(index, model(f)) for index, f in enumerate(fields) if f.is_empty == is_empty]
    return sorted(pairs, key=lambda pair: -pair[1])


def _list_fields(documents: Sequence[Document]) -> list[FieldObservation]:
    return [field for document in documents for field in document.fields]


def _get_offset_key(field: FieldObservation) -> str:
    return f"{field.pattern} (empty)" if field.is_empty else field.pattern

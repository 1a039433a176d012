"""Aggregate a run's rows into statistics per configuration, and paired differences."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import combinations
from math import isnan, nan
from typing import Any

from thinktwice.evaluation.records import (
    USAGE_AMOUNT_KEYS,
    ConfigurationKey,
    MethodEntry,
    Row,
    RunSettings,
    StoredEvidence,
    format_configuration_key,
    get_configuration_key,
    get_held_out_ids,
)
from thinktwice.evaluation.reports.sample_curve import SampleCurveAccumulator, SamplePoint
from thinktwice.metrics import statistics, thresholds
from thinktwice.metrics.statistics import Calibration, Coverage, Difference, ScoredAnswer
from thinktwice.serialization.migrations import LEGACY_TRUNCATION_ERRORS

_UNSCORED, _WRONG, _CORRECT = -1, 0, 1


@dataclass(frozen=True)
class ThresholdCounts:
    """The effect of a confidence threshold on a run's questions.

    Args:
        question_count: The number of distinct questions.
        accepted_count: Those whose confidence is at least the threshold.
        wrong_count: Those of `accepted_count` that are not correct.
    """

    question_count: int
    accepted_count: int
    wrong_count: int


@dataclass(frozen=True)
class Summary:
    """The statistics of one method on one model. A value that was not measured is None.

    Accuracy and scores count a failed question as not correct. Usage is the mean over `examples`.

    Args:
        label: `method`, or "METHOD on MODEL" if the run has several models.
        method: The method's label.
        model: The model's label.
        examples: The number of questions that did not fail.
        accuracy: The fraction of scored questions that are correct.
        low: The lower bound of the 95% interval of `accuracy`.
        high: The upper bound of that interval.
        correct: The number of correct answers.
        wrong: The number of wrong answers.
        no_answer: The number of questions without an answer of the required type.
        failed: The number of questions on which the backend or the program raised.
        pending: The number of requested questions that have not run.
        cached: The number of questions that used a cached reply.
        samples: The mean number of completions.
        requests: The mean number of requests.
        prompt_tokens: The mean number of prompt tokens.
        completion_tokens: The mean number of generated tokens.
        cost: The mean cost in US dollars.
        seconds: The mean duration of the `timed` questions.
        tokens: The sum of `prompt_tokens` and `completion_tokens`.
        calibration: The accuracy by confidence bin, if the method has a confidence.
        threshold: The lowest confidence that reaches the run's target accuracy.
        threshold_counts: The questions that `threshold` accepts.
        labels_needed: Without a `threshold`, about how many questions would establish one.
        f1: The mean F1, for text, lists and records.
        score: The mean of the user's metric.
        fields: The accuracy of each field of a record, by dotted path.
        timed: The number of questions that neither failed nor used the cache.
        cut_off_chains: The number of chains that were truncated at `max_tokens`.
        lost_chains: The number of chains that failed.
        accepted_of: The number of questions that a calibrated program accepted or rejected.
        accepted: The number that it accepted.
        accepted_wrong: The number that it accepted and that are not correct.
        sample_curve: For a vote with `stop="never"`, its accuracy after each number of samples.
    """

    label: str
    method: str
    model: str
    examples: int
    accuracy: float | None
    low: float | None
    high: float | None
    correct: int
    wrong: int
    no_answer: int
    failed: int
    pending: int
    cached: int
    samples: float | None
    requests: float | None
    prompt_tokens: float | None
    completion_tokens: float | None
    cost: float | None
    seconds: float | None
    tokens: float | None
    calibration: Calibration | None
    threshold: Coverage | None
    threshold_counts: ThresholdCounts | None
    labels_needed: int | None
    f1: float | None
    score: float | None
    fields: dict[str, float]
    timed: int
    cut_off_chains: int
    lost_chains: int
    accepted_of: int
    accepted: int
    accepted_wrong: int
    sample_curve: list[SamplePoint] = field(default_factory=list)

    @property
    def key(self) -> ConfigurationKey:
        """`(method, model)`."""
        return self.method, self.model

    @property
    def attempted_count(self) -> int:
        """The number of questions that have run, including those that failed."""
        return self.examples + self.failed


@dataclass(frozen=True)
class Comparison(Difference):
    """The `Difference` in accuracy between two configurations, on the questions that both ran.

    Args:
        first: The label of the more accurate one.
        second: The label of the other one.
        clear: Whether the difference is significant after Holm's correction over all pairs.
    """

    first: str
    second: str
    clear: bool


class RowAccumulator:
    """Accumulates the rows of one configuration, in 17 bytes per question."""

    def __init__(
        self, entry: MethodEntry, label: str, question_count: int, held_out_count: int
    ) -> None:
        self.label = label
        self.grades = array("b", [_UNSCORED]) * question_count
        self._confidences = array("d", [nan]) * question_count
        self._question_hashes = array("q", [0]) * question_count
        self._entry = entry
        self._requested_count = min(entry["asked"], question_count - held_out_count)
        self._sample_curve = SampleCurveAccumulator()
        self._outcomes: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()  # by the name of a `Summary` field
        self._sums: Counter[str] = Counter()
        self._measurement_counts: Counter[str] = Counter()
        self._field_grades: defaultdict[str, Counter[bool]] = defaultdict(Counter)

    @property
    def finished_count(self) -> int:
        return self._outcomes.total() - self._outcomes["failed"]

    def add_row(self, row: Row) -> None:
        outcome, index, accepted = row["outcome"], row["id"] - 1, row.get("accepted")
        self._outcomes[outcome] += 1
        self._question_hashes[index] = hash(row["question"])
        if row["gold"] is not None or "score" in row:
            self.grades[index] = _CORRECT if outcome == "correct" else _WRONG
            self._sample_curve.add_row(row)
        if row["confidence"] is not None:
            self._confidences[index] = row["confidence"]
        for path, is_correct in row.get("fields", {}).items():
            self._field_grades[path][is_correct] += 1
        self._counts.update(
            cut_off_chains=_count_truncated_chains(row["evidence"]),
            lost_chains=row["evidence"].get("lost") or 0,
            accepted_of=int(accepted is not None),
            accepted=int(bool(accepted)),
            accepted_wrong=int(bool(accepted) and outcome in ("wrong", "no_answer")),
        )
        values: dict[str, Any] = {"f1": row.get("f1"), "score": row.get("score")}
        if outcome != "failed":  # An incomplete call would lower the mean usage.
            values |= {key: row["spent"][key] for key in USAGE_AMOUNT_KEYS}
            if row["spent"]["cached"]:
                self._counts["cached"] += 1
                del values["seconds"]  # It measures the cache, not the method.
        measurements = {name: value for name, value in values.items() if value is not None}
        self._sums.update(measurements)
        self._measurement_counts.update(measurements.keys())

    def iterate_scored_answers(self) -> Iterator[ScoredAnswer]:
        """Yield one answer per distinct question, as duplicates are not independent."""
        seen_hashes = set()
        columns = zip(self.grades, self._confidences, self._question_hashes, strict=True)
        for grade, confidence, question_hash in columns:
            if grade != _UNSCORED and question_hash not in seen_hashes:
                seen_hashes.add(question_hash)
                yield None if isnan(confidence) else confidence, grade == _CORRECT

    def find_threshold(self, target: float) -> Coverage | None:
        """Find the threshold for the accuracy `target`. A failure counts as accepted and wrong."""
        threshold = thresholds.threshold_for(self.iterate_scored_answers(), target)
        if not (threshold and self._outcomes["failed"]):
            return threshold
        candidates = thresholds.add_failures(self._count_by_threshold(), self._outcomes["failed"])
        confidence = thresholds.find_lowest_valid_threshold(
            candidates, 1 - target, thresholds.CONFIDENCE_LEVEL
        )
        curve = statistics.coverage_curve(self.iterate_scored_answers())
        return next((point for point in curve if point.threshold == confidence), None)

    def summarize_rows(self, target: float) -> Summary:
        """Return the statistics, with the threshold for the accuracy `target`."""
        outcomes = self._outcomes
        scored_count = len(self.grades) - self.grades.count(_UNSCORED)
        estimate = None
        if scored_count and self.finished_count:
            estimate = statistics.accuracy_interval(outcomes["correct"], scored_count)
        means: dict[str, Any] = dict.fromkeys((*USAGE_AMOUNT_KEYS, "f1", "score"))
        means |= {
            name: self._sums[name] / count for name, count in self._measurement_counts.items()
        }
        token_means = means["prompt_tokens"], means["completion_tokens"]
        threshold = self.find_threshold(target)
        needs_labels = not threshold and not outcomes["failed"]
        return Summary(
            label=self.label,
            method=self._entry["method"],
            model=self._entry["model"],
            examples=self.finished_count,
            accuracy=estimate.value if estimate else None,
            low=estimate.low if estimate else None,
            high=estimate.high if estimate else None,
            correct=outcomes["correct"],
            wrong=outcomes["wrong"],
            no_answer=outcomes["no_answer"],
            failed=outcomes["failed"],
            pending=max(0, self._requested_count - outcomes.total()),
            cached=self._counts["cached"],
            tokens=None if None in token_means else sum(token_means),
            calibration=statistics.calibration(self.iterate_scored_answers()),
            threshold=threshold,
            threshold_counts=self._count_accepted_answers(threshold) if threshold else None,
            labels_needed=self._estimate_required_labels(target) if needs_labels else None,
            fields={
                path: grades[True] / grades.total()
                for path, grades in sorted(self._field_grades.items())
            },
            timed=self._measurement_counts["seconds"],
            cut_off_chains=self._counts["cut_off_chains"],
            lost_chains=self._counts["lost_chains"],
            accepted_of=self._counts["accepted_of"],
            accepted=self._counts["accepted"],
            accepted_wrong=self._counts["accepted_wrong"],
            sample_curve=self._sample_curve.compute_points(),
            **means,
        )

    def _count_accepted_answers(self, point: Coverage) -> ThresholdCounts:
        counts = self._count_by_threshold()[point.threshold]
        return ThresholdCounts(self._count_distinct_questions(), *counts)

    def _estimate_required_labels(self, target: float) -> int | None:
        candidates = self._count_by_threshold()
        return thresholds.estimate_required_labels(
            candidates, self._count_distinct_questions(), 1 - target
        )

    def _count_by_threshold(self) -> dict[float, statistics.AcceptedCounts]:
        return statistics.count_accepted_by_threshold(self.iterate_scored_answers())

    def _count_distinct_questions(self) -> int:
        return sum(1 for _ in self.iterate_scored_answers())


def accumulate_rows(settings: RunSettings, rows: Iterable[Row]) -> list[RowAccumulator]:
    """Return an accumulator for each configuration in `settings`, filled with its `rows`."""
    has_several_models = len({entry["model"] for entry in settings["methods"]}) > 1
    question_count = settings["data"]["questions"]
    held_out_count = len(get_held_out_ids(settings["methods"]))
    accumulators = {}
    for entry in settings["methods"]:
        key = get_configuration_key(entry)
        label = format_configuration_key(key) if has_several_models else entry["method"]
        accumulators[key] = RowAccumulator(entry, label, question_count, held_out_count)
    for row in rows:
        accumulators[get_configuration_key(row)].add_row(row)
    return list(accumulators.values())


def compare_configurations(accumulators: list[RowAccumulator]) -> list[Comparison]:
    """Compare every two configurations that have scored questions in common."""
    pairs = []
    for first, second in combinations((item for item in accumulators if item.finished_count), 2):
        difference = _compute_difference(first, second)
        if difference and difference.value < 0:
            first, second, difference = second, first, _compute_difference(second, first)
        if difference:
            pairs.append((first.label, second.label, difference))
    significance = statistics.significant([difference.p_value for *_, difference in pairs])
    return [
        Comparison(**asdict(difference), first=first, second=second, clear=is_significant)
        for (first, second, difference), is_significant in zip(pairs, significance, strict=True)
    ]


def _compute_difference(first: RowAccumulator, second: RowAccumulator) -> Difference | None:
    return statistics.paired_difference(
        (first_grade == _CORRECT, second_grade == _CORRECT)
        for first_grade, second_grade in zip(first.grades, second.grades, strict=True)
        if _UNSCORED not in (first_grade, second_grade)
    )


def _count_truncated_chains(evidence: StoredEvidence) -> int:
    """Count those in `chains`, or use `truncated_count`, which includes rStar's unlisted chains."""
    listed_count = sum(
        bool(chain.get("truncated")) or chain.get("error") in LEGACY_TRUNCATION_ERRORS
        for chain in evidence.get("chains") or ()
    )
    return max(listed_count, evidence.get("truncated_count", 0))

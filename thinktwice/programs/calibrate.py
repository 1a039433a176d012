"""Fit a calibration to labelled examples. `eval --save` shares the public functions."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

import dspy

from thinktwice.backends import format_error, track_usage
from thinktwice.core.context import update_run_context
from thinktwice.core.errors import ConfigError, ThinkTwiceError, validate_option
from thinktwice.core.event_loop import gather_or_cancel, run_on_background_loop
from thinktwice.core.module_tree import list_predictors
from thinktwice.core.result import MethodResult
from thinktwice.core.threads import run_in_thread
from thinktwice.core.usage import Usage
from thinktwice.core.values import convert_to_json
from thinktwice.metrics import answer_match
from thinktwice.metrics.calibrations import (
    MIN_LABELS_FOR_EXTRA_FEATURES,
    FittedCalibration,
    Observation,
    fit_calibration,
)
from thinktwice.metrics.field_calibration import Document, FieldObservation, fit_field_calibration
from thinktwice.metrics.grading import parse_score
from thinktwice.metrics.thresholds import CONFIDENCE_LEVEL, DEFAULT_GUARANTEE, Guarantee
from thinktwice.programs.auto import Auto
from thinktwice.programs.calibrate_fields import (
    observe_labelled_fields,
    remove_partly_labelled_outputs,
)
from thinktwice.programs.calibrated import (
    Calibrated,
    ProgramFingerprint,
    compute_confidence_features,
    list_fitted_stages,
    track_call,
)
from thinktwice.programs.cascade import Stage
from thinktwice.programs.program_fields import get_signature
from thinktwice.reasoning import PositiveInt, validate_config, validate_modules
from thinktwice.serialization.identity import compute_digest

logger = logging.getLogger(__name__)

MAX_FAILED_FRACTION = 0.1
INTERRUPTED = "A failed request, Budget(seconds=, cost=) or an enclosing budget interrupted it."


class _ExampleResult(NamedTuple):
    """One example's observation and usage for each stage."""

    observations: list[Observation]
    usages: list[Usage]
    is_limited: bool
    """Whether a budget that the stages share may have limited one of them."""
    fields: list[FieldObservation]
    """With `per_field`, the labelled fields of the only stage's answer."""

    def list_costed_observations(self, is_priced: bool) -> list[Observation]:
        return [
            observation._replace(cost=_compute_cost(usage, is_priced))
            for observation, usage in zip(self.observations, self.usages, strict=True)
        ]


@validate_config
class Calibrate(dspy.teleprompt.Teleprompter):
    """Learn the probability that a program's answer is correct, and which answers to accept.

    Args:
        metric: A DSPy metric. An answer is correct if it scores 1, or True.
        max_error: The maximum error rate among accepted answers. It holds with 90% confidence, on
            data distributed like the examples. With None, `accepted` is None.
        per_field: Also calibrate each field and list item, and bound the error among accepted
            fields instead of whole answers, separately for filled and for empty ones. Predictions
            then have `fields_to_review`.
        guarantee: "expectation" needs fewer labels and is weaker: `max_error` then bounds the
            error rate on average over sets of examples, so one fit may exceed it.
        concurrency: The number of examples to run at once.

    Example:
        ```python
        fitted = Calibrate(answer_match, max_error=0.05).compile(program, trainset=labelled)
        fitted(ticket=text).accepted
        ```
    """

    def __init__(
        self,
        metric: Callable[..., Any] = answer_match,
        max_error: float | None = None,
        *,
        per_field: bool = False,
        guarantee: Guarantee = DEFAULT_GUARANTEE,
        concurrency: PositiveInt = 8,
    ) -> None:
        validate_max_error(max_error, guarantee)
        self.guarantee = guarantee
        self.metric, self.max_error, self.concurrency = metric, max_error, concurrency
        self.per_field = per_field

    def compile(self, student: dspy.Module, *, trainset: Iterable[dspy.Example]) -> Calibrated:
        """Run `student` on each example, and fit the calibration.

        Args:
            student: A module whose prediction has a `confidence`. It is not modified.
            trainset: Labelled examples, each marked with `with_inputs`.

        Returns:
            A copy of `student` with the calibration.
        """
        validate_modules("Calibrate", [student])
        program = (student.program if isinstance(student, Calibrated) else student).deepcopy()
        validate_output_names(program)
        name, fingerprint = type(program).__name__, ProgramFingerprint.from_program(program)
        examples = list(select_examples(program, _validate_trainset(trainset), dspy.Example.inputs))
        results, errors = run_on_background_loop(self._run_examples(program, examples))
        costs = [usage.cost for result in results for usage in result.usages]
        is_priced = any(costs) and None not in costs  # An unknown cost is not zero.
        rows = [result.list_costed_observations(is_priced) for result in results]
        if not any("confidence" in (features or ()) for row in rows for features, *_ in row):
            raise ConfigError(
                f"{name} returned no confidence from 0 to 1 to calibrate. Use a "
                "vote, such as Auto or SelfConsistency, or Direct on a server with logprobs."
            )
        # The tokens of different models are not comparable. Skipping a stage that shares a limiting
        # budget would give the later stages more of it than they were tested with.
        has_comparable_costs = is_priced or len(fingerprint.models) < 2
        may_skip = has_comparable_costs and not any(result.is_limited for result in results)
        may_skip &= type(program) is not Auto  # Its vote includes its direct answer.
        fields = [result.fields for result in results] if self.per_field else None
        fit = fit_program(
            name,
            rows,
            errors,
            self.max_error,
            fields=fields,
            may_skip=may_skip,
            guarantee=self.guarantee,
        )
        if errors:
            logger.warning("%d example(s) failed, and count as wrong answers.", len(errors))
        if self.max_error is not None and fit.threshold is None:
            logger.warning("%s", fit)
        return Calibrated(program, fit, fingerprint)

    async def _run_examples(
        self, program: dspy.Module, examples: Sequence[dspy.Example]
    ) -> tuple[list[_ExampleResult], list[str]]:
        """Return the results of uninterrupted examples, and the others' error messages."""
        semaphore = asyncio.Semaphore(self.concurrency)
        errors: list[str] = []
        stages = list_fitted_stages(program, is_split=await self._should_split(program, examples))

        async def run_and_record_error(example: dspy.Example) -> _ExampleResult | None:
            async with semaphore:
                result = await self._run_example(program, stages, example)
            if isinstance(result, _ExampleResult):
                return result
            errors.append(result)
            _validate_failure_count(type(program).__name__, errors, len(examples))
            return None

        with dspy.context(trace=None):
            results = await gather_or_cancel(map(run_and_record_error, examples))
        return [result for result in results if result], errors

    async def _should_split(self, program: dspy.Module, examples: Sequence[dspy.Example]) -> bool:
        """Fitting `Auto`'s threshold takes half of the labels from the test of `max_error`."""
        if self.per_field:  # A route is selected by whole answers, which may all be wrong.
            return False
        if type(program) is not Auto:
            return True
        has_labels = self.max_error is None or len(examples) >= MIN_LABELS_FOR_EXTRA_FEATURES
        return has_labels and await program.can_answer_directly()

    async def _run_example(
        self, program: dspy.Module, stages: Sequence[Stage], example: dspy.Example
    ) -> _ExampleResult | str:
        """Run every stage on one example. Return an error message if that was interrupted."""
        stage_results, usages = [], []
        with track_call(program) as tracker:
            inputs = dict(example.inputs().items())
            result = None
            for stage in stages:
                with track_usage() as stage_tracker:
                    result = await stage.compute_result(inputs, result)
                stage_results.append(result)
                usages.append(stage_tracker.spent)
        if failure := next(iter(tracker.failures), None):
            return f"{type(failure).__name__}: {format_error(failure)}"
        if tracker.is_interrupted:
            return INTERRUPTED
        observations, fields = [], []
        for result in stage_results:
            observation, metric_result = await self._score_result(result, example)
            observations.append(observation)
            if self.per_field:
                fields = await run_in_thread(
                    observe_labelled_fields,
                    program,
                    inputs,
                    result,
                    _get_golds(example),
                    metric_result,
                )
        is_limited = bool(tracker.budgeted_trackers and tracker.reached_limits)
        return _ExampleResult(observations, usages, is_limited, fields)

    async def _score_result(
        self, result: MethodResult, example: dspy.Example
    ) -> tuple[Observation, Any]:
        """Return the observation of `result`, and what the metric returned for it."""
        if result.winner is None:
            return Observation(None, False), None
        _validate_no_accepted_output(result.winner.outputs)
        prediction = dspy.Prediction(**result.get_outputs())
        with update_run_context(budget_tracker=None):
            metric_result = await run_in_thread(self.metric, example, prediction)
        features = await run_in_thread(compute_confidence_features, result)
        return Observation(features, parse_score(metric_result) == 1), metric_result


def select_examples[T](
    program: dspy.Module, examples: Iterable[T], get_inputs: Callable[[T], Mapping[str, Any]]
) -> Iterator[T]:
    """Yield the first example with each input, unless a demo of the program has that input.

    Demos are matched by value, since a module may pass an input to a predictor under another name.

    Args:
        program: The program to calibrate.
        examples: The labelled examples, of any type.
        get_inputs: Returns an example's inputs by name.
    """
    demo_hashes = [
        {
            _hash_value(value)
            for name, value in demo.items()
            if name not in predictor.signature.output_fields
        }
        for predictor in list_predictors(program)
        for demo in predictor.demos
    ]
    signature = get_signature(program)
    seen_digests: set[str] = set()
    for example in examples:
        input_hashes = {
            name: _hash_value(value)
            for name, value in get_inputs(example).items()
            if value is not None and (signature is None or name in signature.input_fields)
        }
        is_demo = any(hashes.issuperset(input_hashes.values()) for hashes in demo_hashes)
        if not is_demo and (digest := compute_digest(input_hashes)) not in seen_digests:
            seen_digests.add(digest)
            yield example
    if not seen_digests:
        raise ConfigError(
            f"Every example is one of the demos of {type(program).__name__}. "
            "Calibrate on other examples."
        )


def fit_program(
    name: str,
    rows: Sequence[Sequence[Observation]],
    errors: Sequence[str],
    max_error: float | None,
    *,
    fields: Sequence[Sequence[FieldObservation]] | None = None,
    may_skip: bool = True,
    certainty: float = CONFIDENCE_LEVEL,
    guarantee: Guarantee = DEFAULT_GUARANTEE,
) -> FittedCalibration:
    """Fit a calibration, or raise `ThinkTwiceError` if failed examples have to be retried first.

    Failures are more frequent on hard inputs, so the bound is tested as if they were all wrong.

    Args:
        name: The program's name, for messages.
        rows: For each example that ran uninterrupted, one observation for each stage.
        errors: The error message of each other example.
        max_error: The maximum error rate among accepted answers, or None for no bound.
        fields: To calibrate by field, the labelled fields of each of `rows`, which have one stage.
        may_skip: Whether the route may omit a stage that is not worth its cost.
        certainty: The confidence level of the bound.
        guarantee: Whether the bound holds at that level, or in expectation.

    Returns:
        The fitted calibration.
    """
    example_count = len(rows) + len(errors)
    _validate_failure_count(name, errors, example_count)
    fit: Callable[..., FittedCalibration]
    if fields is None:
        fit = partial(fit_calibration, rows, may_skip=may_skip)
    elif any(fields := remove_partly_labelled_outputs(fields)):
        documents = [Document(row[0], graded) for row, graded in zip(rows, fields, strict=True)]
        fit = partial(fit_field_calibration, documents)
    else:
        raise ConfigError(
            f"per_field=True found no labelled field in the answers of {name}. Name each gold "
            "answer after its output, or return `field_scores` from the metric."
        )
    fit = partial(fit, max_error, certainty=certainty, guarantee=guarantee)
    calibration = fit(failed_count=len(errors))
    if errors and calibration.threshold is None and fit().threshold is not None:
        raise _make_retry_error(name, errors, example_count)
    return calibration


def validate_max_error(max_error: Any, guarantee: Any = DEFAULT_GUARANTEE) -> None:
    """Raise `ConfigError` unless `max_error` is in (0, 1), or None with the default `guarantee`."""
    validate_option("guarantee", guarantee, get_args(Guarantee))
    if max_error is None and guarantee != DEFAULT_GUARANTEE:
        raise ConfigError(f"guarantee={guarantee!r} needs max_error, such as 0.05; got None.")
    if max_error is not None and not (isinstance(max_error, float) and 0 < max_error < 1):
        raise ConfigError(
            f"max_error must be a fraction between 0 and 1, such as 0.05; got {max_error!r}."
        )


def validate_output_names(program: dspy.Module) -> None:
    """Raise `ConfigError` if a predictor of `program` has an output named `accepted`."""
    for predictor in list_predictors(program):
        _validate_no_accepted_output(predictor.signature.output_fields)


def _validate_no_accepted_output(output_names: Iterable[str]) -> None:
    if "accepted" in output_names:
        raise ConfigError("A calibration sets `accepted`. Give your output another name.")


def _validate_trainset(trainset: Iterable[dspy.Example]) -> list[dspy.Example]:
    examples = list(trainset)
    invalid = [example for example in examples if not getattr(example, "_input_keys", None)]
    if invalid or not examples:
        problem = f"has a {type(invalid[0]).__name__} with no inputs" if invalid else "is empty"
        raise ConfigError(
            f'trainset {problem}. Pass a list of dspy.Example(...).with_inputs("question").'
        )
    return examples


def _validate_failure_count(name: str, errors: Sequence[str], example_count: int) -> None:
    if len(errors) > MAX_FAILED_FRACTION * example_count:
        raise _make_retry_error(name, errors, example_count)


def _make_retry_error(name: str, errors: Sequence[str], example_count: int) -> ThinkTwiceError:
    return ThinkTwiceError(
        f"Cannot calibrate {name}: {len(errors):,} of {example_count:,} examples failed or were "
        "interrupted, and the error rate of the others does not hold for them. Run again to retry "
        "them. If that recurs, raise the timeout or Budget(seconds=, cost=), or remove inputs that "
        f"can never be answered. The last error: {errors[-1]}"
    )


def _get_golds(example: dspy.Example) -> dict[str, Sequence[Any]]:
    labels = {name: [value] for name, value in example.labels().items()}
    return {**labels, **example.get("accepted_answers", {})}


def _hash_value(value: Any) -> str:
    value = " ".join(value.split()) if isinstance(value, str) else value
    return compute_digest(convert_to_json(value, "hash"))


def _compute_cost(usage: Usage, is_priced: bool) -> float:
    """Return dollars if `is_priced`, and otherwise tokens, or samples if no tokens are reported."""
    if is_priced:
        return usage.cost or 0
    return (usage.prompt_tokens or 0) + (usage.completion_tokens or 0) or max(usage.samples, 1)

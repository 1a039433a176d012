"""Compute the features and the grades of an answer's fields, and apply a `FieldCalibration`."""

import logging
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import dspy

from thinktwice.core.chain import Chain, Details
from thinktwice.core.errors import ConfigError
from thinktwice.core.module_tree import list_predictors
from thinktwice.core.result import MethodResult, get_result
from thinktwice.metrics.comparison import get_value_key
from thinktwice.metrics.field_calibration import FieldCalibration, FieldObservation
from thinktwice.metrics.field_grading import Field, grade_fields, is_empty_value, iterate_fields
from thinktwice.metrics.grading import parse_score
from thinktwice.programs.cascade import StageDetails
from thinktwice.reasoning import (
    FieldDetails,
    contains_value,
    convert_to_chain,
    get_output_types,
    normalize_text,
)
from thinktwice.voting import VerdictDetails, compute_laplace_confidence

logger = logging.getLogger(__name__)

FIELD_OUTPUT_NAMES = ("field_confidence", "fields_to_review")
"""What a calibration by field adds to a prediction."""
_EPSILON = 1e-4


@dataclass(frozen=True)
class ReviewDetails(Details):
    """The dotted paths of the fields that are not within the error bound. None without a bound."""

    fields_to_review: list[str] | None


def observe_fields(
    program: dspy.Module, inputs: Mapping[str, Any], result: MethodResult
) -> dict[str, FieldObservation]:
    """Return the features of each field of `result`, by dotted path.

    Args:
        program: The module that returned `result`.
        inputs: Its inputs, which are searched for each value. That may take a while.
        result: Its result, whose winner is from `convert_to_chain`.
    """
    if result.winner is None:
        return {}
    names, source = result.winner.voted, _get_source_text(program, inputs)
    chains = [chain for chain in result.chains if chain.answered]
    vote_counts = Counter(key for c in chains for key in set(map(_get_key, _list_fields(c, names))))
    # The details of a vote's winner describe one sample, whose lists have other indexes.
    details = result.get_details(FieldDetails)
    if len(result.chains) == 1:
        details = result.winner.get_details(FieldDetails) or details
    confidences = details.field_confidence if details else {}
    default = result.confidence
    if default is None:  # A user's module reports its confidence as an output.
        default = parse_confidence(result.winner.outputs.get("confidence"))
    # A confidence has another meaning in each stage, and in a vote than in a single sample.
    stage = result.get_details(StageDetails)
    origin = f"{'vote' if len(chains) > 1 else 'sample'} {stage.stage if stage else 0}"
    verdict = result.get_details(VerdictDetails)

    observations = {}
    for field in _list_fields(result.winner, names):
        is_empty = is_empty_value(field.value)
        features = {origin: 1.0, "empty": float(is_empty)}
        features["grounded"] = float(not is_empty and contains_value(source, field.value))
        if (confidence := _find_confidence(confidences, field.path, default)) is not None:
            features["confidence"] = features[f"{origin} confidence"] = _get_log_odds(confidence)
        if len(chains) > 1:
            share = compute_laplace_confidence(vote_counts[_get_key(field)], len(chains))
            features["share"] = _get_log_odds(share)
        if verdict:
            features["verified"] = float(verdict.verified)
        observations[field.path] = FieldObservation(field.pattern, is_empty, features)
    return observations


def observe_labelled_fields(
    program: dspy.Module,
    inputs: Mapping[str, Any],
    result: MethodResult,
    golds: Mapping[str, Sequence[Any]],
    metric_result: Any = None,
) -> list[FieldObservation]:
    """Return the fields of `result` that have a label, with their features and grades.

    Args:
        program: The module that returned `result`.
        inputs: Its inputs.
        result: Its result, as for `observe_fields`.
        golds: The accepted answers of each labelled output, which are compared by value.
        metric_result: What the user's metric returned. Its `field_scores` replace those grades.
    """
    if result.winner is None:
        return []
    validate_no_field_outputs(result.winner.outputs)
    observations = observe_fields(program, inputs, result)
    outputs = {name: result.winner.outputs[name] for name in result.winner.voted}
    grades = grade_fields(outputs, golds, get_output_types(list_predictors(program)))
    for path, score in getattr(metric_result, "field_scores", {}).items():
        if path not in observations:
            raise ConfigError(
                f"The metric's field_scores has {path!r}, which is not a field of the answer. "
                f"Use the dotted paths {list(observations)}."
            )
        grades[path] = parse_score(score) == 1
    # Any field of a graded output can be accepted, so one that has no grade counts as wrong.
    graded_outputs = set(map(_get_output_name, grades))
    return [
        field._replace(is_correct=grades.get(path, False))
        for path, field in observations.items()
        if _get_output_name(path) in graded_outputs
    ]


def observe_prediction_fields(
    program: dspy.Module,
    inputs: Mapping[str, Any],
    prediction: dspy.Prediction,
    golds: Mapping[str, Sequence[Any]],
    metric_result: Any = None,
) -> list[FieldObservation]:
    """Like `observe_labelled_fields`, for a `prediction`. A single output may have any name."""
    winner = convert_to_chain(prediction, {})
    result = replace(get_result(prediction) or MethodResult(None, [winner]), winner=winner)
    if len(golds) == len(winner.voted) == 1:
        golds = dict(zip(winner.voted, golds.values(), strict=True))
    return observe_labelled_fields(program, inputs, result, golds, metric_result)


def remove_partly_labelled_outputs(
    documents: Sequence[Sequence[FieldObservation]],
) -> list[list[FieldObservation]]:
    """Return the fields of the outputs that have a label in each of `documents` that has any.

    The test would give any other output less weight in the pooled error than it has in use.
    """
    output_sets = [{_get_output_name(f.pattern) for f in fields} for fields in documents if fields]
    counts = Counter(name for names in output_sets for name in names)
    removed_names = sorted(name for name, count in counts.items() if count < len(output_sets))
    for name in removed_names:
        logger.warning(
            "Only %d of %d examples label the output %r, so its fields are always to review. "
            "Label it in every example; None is a label.",
            counts[name],
            len(output_sets),
            name,
        )
    return [
        [field for field in fields if _get_output_name(field.pattern) not in removed_names]
        for fields in documents
    ]


def apply_field_calibration(
    calibration: FieldCalibration, fields: Mapping[str, FieldObservation]
) -> tuple[FieldDetails, ReviewDetails]:
    """Return the probability of each of `fields`, and those that `calibration` does not accept."""
    paths = [path for path in fields if _get_output_name(path) in calibration.outputs]
    probabilities = {path: calibration.field_model(fields[path]) for path in paths}
    accepted = {paths[i] for i in calibration.list_accepted_indexes([fields[p] for p in paths])}
    rejected = [path for path in fields if path not in accepted]
    return (
        FieldDetails({path: probabilities.get(path) for path in fields}),
        ReviewDetails(None if calibration.max_error is None else rejected),
    )


def validate_no_field_outputs(output_names: Iterable[str]) -> None:
    """Raise `ConfigError` if one of `output_names` would shadow what `per_field=True` sets."""
    if names := [name for name in output_names if name in FIELD_OUTPUT_NAMES]:
        raise ConfigError(f"per_field=True sets `{names[0]}`. Give your output another name.")


def parse_confidence(value: Any) -> float | None:
    """Return `value` as a float if it is a number from 0 to 1, and otherwise None."""
    return float(value) if isinstance(value, Real) and 0 <= float(value) <= 1 else None


def _list_fields(chain: Chain, output_names: Iterable[str]) -> list[Field]:
    return [f for name in output_names for f in iterate_fields(chain.outputs.get(name), name, name)]


def _get_output_name(path: str) -> str:
    return path.partition(".")[0]


def _get_key(field: Field) -> Hashable:
    return field.pattern, None if is_empty_value(field.value) else get_value_key(field.value)


def _get_source_text(program: dspy.Module, inputs: Mapping[str, Any]) -> str:
    """Join the texts in the inputs that a predictor declares, or in all if it renames them."""
    names = {name for p in list_predictors(program) for name in p.signature.input_fields}
    inputs = {name: value for name, value in inputs.items() if name in names} or inputs
    texts = (field.value for field in iterate_fields(inputs) if isinstance(field.value, str))
    return normalize_text("\n".join(texts))


def _find_confidence(
    confidences: Mapping[str, float | None], path: str, default: float | None
) -> float | None:
    """Return the confidence of `path`, or else of its closest ancestor that has an entry."""
    while path and path not in confidences:
        path = path.rpartition(".")[0]
    return confidences.get(path, default)


def _get_log_odds(probability: float) -> float:
    return math.log((probability + _EPSILON) / (1 - probability + _EPSILON))

"""Convert a prediction to an `Answer`, and an `Answer` to and from a line of answers.jsonl."""

import sys
from collections import defaultdict
from functools import reduce
from typing import Any

import dspy

from thinktwice.core.module_tree import list_predictors
from thinktwice.core.result import get_result
from thinktwice.core.usage import Usage
from thinktwice.core.values import convert_to_json
from thinktwice.evaluation.batch.programs import JobProgram
from thinktwice.evaluation.batch.records import Answer
from thinktwice.evaluation.batch.values import SCALAR_TYPES, has_json_schema, is_json_data
from thinktwice.evaluation.calls import (
    convert_outputs,
    list_output_names,
    select_outputs,
    validate_prediction,
)
from thinktwice.evaluation.datasets.loading import Fields
from thinktwice.parsing import convert_answer
from thinktwice.programs import parse_confidence
from thinktwice.reasoning import get_output_types
from thinktwice.signatures.task import Task

_DETAIL_NAMES = ("field_confidence", "fields_to_review", "verified", "probabilities")


class AnswerCodec:
    """Keeps outputs typed. With no signature, the outputs are whatever `program` returns."""

    def __init__(self, fields: Fields, program: JobProgram) -> None:
        self._voted_names = list(fields.outputs)
        self._has_fixed_outputs = bool(fields.signature) or fields.outputs != {"answer": Any}
        self._types: dict[str, Any] = {}
        if self._has_fixed_outputs:
            self._types = (
                Task(fields.signature).outputs if fields.signature else {}
            ) | fields.outputs
        self._predictor_types = get_output_types(list_predictors(program.module))
        self._observed_types: defaultdict[str, set[Any]] = defaultdict(set)
        self._classes: dict[str, type] = {}

    @property
    def output_types(self) -> dict[str, Any]:
        """The declared type of each output, or else the one type that all of its values have."""
        observed = {name: [*types] for name, types in self._observed_types.items()}
        return {
            name: observed[name][0] if len(observed.get(name, ())) == 1 else annotation
            for name, annotation in self._types.items()
        }

    def convert_prediction(self, prediction: Any, program: JobProgram) -> Answer:
        """Return the answer in `prediction`, or raise `ConfigError` if it has other outputs."""
        validate_prediction(prediction)
        result = get_result(prediction)
        extras = result.get_prediction_fields() if result else prediction
        confidence = parse_confidence(extras.get("confidence"))
        if confidence is None:  # A signature may have an output of that name.
            confidence = parse_confidence(prediction.get("confidence"))
        answer = Answer(
            "answered",
            self._select_outputs(prediction),
            confidence,
            extras.get("accepted") if result else None,
            program.get_model_name(extras.get("stage", 0) if result else 0),
            details={
                name: convert_to_json(extras[name])
                for name in _DETAIL_NAMES
                if result and extras.get(name) is not None
            },
        )
        for name, value in answer.outputs.items():
            if not _is_stored_as_is(value, self._types.get(name, Any)):
                converted, error = convert_outputs({name: value}, self._types)
                if error and name in self._voted_names:
                    return Answer("no_answer", model=answer.model, error=error)
                answer.outputs[name] = converted[name]
        return answer

    def _select_outputs(self, prediction: dspy.Prediction) -> dict[str, Any]:
        if self._has_fixed_outputs:
            voted = select_outputs(prediction, self._voted_names)
            return {name: voted.get(name, prediction.get(name)) for name in self._types}
        names = list_output_names(prediction)
        outputs = [name for name in names if name not in ("reasoning", "confidence")]
        return {name: prediction[name] for name in outputs or names}

    def encode_answer(self, answer: Answer) -> dict[str, Any]:
        """Return `answer` as JSON data, without the fields that are empty."""
        classes = {}
        for name, value in answer.outputs.items():
            if self._types.get(name, Any) is Any and not is_json_data(value):
                classes[name] = f"{type(value).__module__}:{type(value).__qualname__}"
                self._classes[classes[name]] = type(value)
        data = {
            "status": answer.status,
            "outputs": convert_to_json(answer.outputs),
            "classes": classes,
            "confidence": answer.confidence,
            "accepted": answer.accepted,
            "model": answer.model,
            "error": answer.error,
            "details": answer.details,
            "spent": vars(answer.spent),
        }
        return {name: value for name, value in data.items() if value not in (None, {})}

    def register_outputs(self, data: dict[str, Any]) -> None:
        """Add the undeclared outputs of a stored answer to `output_types`."""
        for name, value in data.get("outputs", {}).items():
            if self._types.setdefault(name, Any) is Any and value is not None:
                plain_type = type(value) if type(value) in SCALAR_TYPES else Any
                self._observed_types[name].add(self._find_type(name, data) or plain_type)

    def decode_answer(self, data: dict[str, Any]) -> Answer:
        """Return the answer that `encode_answer` turned into `data`."""
        outputs = {}
        for name, value in data.get("outputs", {}).items():
            if not _is_stored_as_is(value, self._types[name]):
                value = convert_answer(value, self._types[name])
            elif annotation := self._find_type(name, data):
                converted = convert_answer(value, annotation)
                value = value if converted is None else converted
            outputs[name] = value
        return Answer(
            data["status"],
            outputs,
            data.get("confidence"),
            data.get("accepted"),
            data.get("model"),
            data.get("error"),
            data.get("details", {}),
            Usage(**data["spent"]),
        )

    def _find_type(self, name: str, data: dict[str, Any]) -> Any:
        """Return the type of an undeclared output that is not JSON data. It imports nothing."""
        if not (path := data.get("classes", {}).get(name)):
            return None
        if self._predictor_types.get(name, str) is not str:
            return self._predictor_types[name]
        module_name, _, qualified_name = path.partition(":")
        candidate = self._classes.get(path) or reduce(
            lambda parent, part: getattr(parent, part, None),
            qualified_name.split("."),
            sys.modules.get(module_name),
        )
        return candidate if isinstance(candidate, type) and has_json_schema(candidate) else None


def _is_stored_as_is(value: Any, annotation: Any) -> bool:
    return annotation is Any or (annotation in (str, int, bool) and type(value) is annotation)

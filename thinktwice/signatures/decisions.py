"""Translate DSPy's `Choice`, `Score` and `Noul` outputs to a `Literal`, a float and a bool.

`dspy.Predict` asks the model to write these types' probabilities, which a plain-text prompt does
not do.
"""

import copy
from typing import Any

import dspy
import pydantic
from dspy.experimental import Choice, Noul, Score

from thinktwice.core.values import format_answer

DECISION_CLASSES = (Choice, Score, Noul)


def is_decision_class(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, DECISION_CLASSES)


def get_decision_outputs(signature: type[dspy.Signature]) -> dict[str, Any]:
    """Return the class of each output that is declared as a decision, by name."""
    fields = signature.output_fields.items()
    return {name: f.annotation for name, f in fields if is_decision_class(f.annotation)}


def replace_decision_outputs(signature: type[dspy.Signature]) -> type[dspy.Signature]:
    """Return `signature` with plain types for its decisions, and their criteria in `desc`."""
    replaced = {
        name: _make_plain_field(name, field, decision)
        for name, field in signature.output_fields.items()
        for decision in filter(is_decision_class, (field.annotation, *field.metadata))
    }
    if not replaced:
        return signature
    return dspy.Signature(signature.fields | replaced, signature.instructions)


def _make_plain_field(name: str, field: Any, decision: Any) -> Any:
    field, criteria = copy.deepcopy(field), decision.criteria() or {}
    field.metadata = [item for item in field.metadata if not is_decision_class(item)]
    if field.annotation is decision:
        field.annotation = decision.model_fields["value"].annotation
        if isinstance(field.default, decision):
            field.default = field.default.value
    parts = [field.json_schema_extra["desc"].removeprefix(f"${{{name}}}")]
    if issubclass(decision, Score) and criteria:
        field.metadata += pydantic.Field(ge=0, le=len(criteria) - 1).metadata
        criteria = dict(enumerate(criteria))
    parts += [f"{label}: {format_answer(text)}" for label, text in criteria.items() if text]
    field.json_schema_extra["desc"] = "; ".join(filter(None, parts))
    return field

"""Return outputs as DSPy's `Choice`, `Score` and `Noul`. Chains hold only their `value`."""

from dataclasses import dataclass
from typing import Any

from dspy.experimental import Choice, Score

from thinktwice.core.chain import Details


@dataclass(frozen=True)
class DecisionDetails(Details):
    """The class of each decision output, or the instance that a stock DSPy module returned."""

    decisions: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return {}

    def wrap_outputs(self, outputs: dict[str, Any], evidence: dict[str, Any]) -> dict[str, Any]:
        """Return `outputs` with each decision's value in its class.

        Args:
            outputs: The plain value of each output.
            evidence: The result's prediction fields, such as `confidence`.
        """
        return outputs | {
            name: _make_decision(decision, name, outputs[name], evidence)
            for name, decision in self.decisions.items()
            if name in outputs
        }


def _make_decision(decision: Any, name: str, value: Any, evidence: dict[str, Any]) -> Any:
    confidence = evidence.get("field_confidence", {}).get(name) or evidence["confidence"]
    if not isinstance(decision, type):
        if decision.value == value:  # It keeps the `level` from its predictor's own cuts.
            return decision.model_copy(update={"confidence": confidence or decision.confidence})
        decision = type(decision)
    if value is None and not issubclass(decision, Choice):
        return None
    fields = {"value": value, "confidence": confidence}
    probabilities = evidence.get("probabilities")
    if issubclass(decision, Score):
        fields["level"] = int(value + 0.5)  # DSPy's default cuts are halfway between the levels.
    elif probabilities and issubclass(decision, Choice):
        fields["probabilities"] = {str(label): p for label, p in probabilities.items()}
    elif probabilities:
        fields["probability"] = probabilities.get(True)
    # Validation would reject `confidence=None`, which means that the method does not measure it.
    return decision.model_construct(**fields)

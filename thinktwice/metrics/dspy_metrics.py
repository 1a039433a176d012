"""Comparison by value as a metric for `dspy.Evaluate` and DSPy's optimizers."""

from typing import Any

from thinktwice.core.errors import ConfigError
from thinktwice.core.values import format_answer
from thinktwice.metrics.grading import is_correct_answer
from thinktwice.signatures.annotations import unwrap_decision
from thinktwice.signatures.records import list_voted_fields

_REASONING_FIELDS = ("reasoning", "rationale")


class AnswerMatch:
    """A DSPy metric that compares every labelled output with its gold answer by value.

    Commentary fields, such as `explanation`, are ignored.
    An example may list several accepted answers, as in
    `accepted_answers={"answer": ["NYC", "New York"]}`.

    Args:
        signature: Its output types decide how values are compared. By default, the values' types.

    Example:
        ```python
        dspy.Evaluate(devset=examples, metric=AnswerMatch("question -> answer: int"))
        ```
    """

    def __init__(self, signature: Any = None) -> None:
        self.types: dict[str, Any] = {}
        if signature is not None:
            import dspy

            from thinktwice.signatures.decisions import replace_decision_outputs

            outputs = replace_decision_outputs(dspy.ensure_signature(signature)).output_fields
            self.types = {name: field.annotation for name, field in outputs.items()}

    def __call__(
        self,
        gold: Any,
        pred: Any,
        trace: Any = None,
        pred_name: str | None = None,
        pred_trace: Any = None,
    ) -> Any:
        """Score a prediction.

        Args:
            gold: The labelled `dspy.Example`.
            pred: The program's prediction.
            trace: Unused; DSPy's optimizers pass it.
            pred_name: The predictor for which GEPA requests feedback.
            pred_trace: Unused; GEPA passes it.

        Returns:
            1.0 if all labelled outputs are correct, else 0.0. With `pred_name`, a prediction with
            that `score` and `feedback` that states the correct answer.
        """
        mistakes = [
            _format_mistake(name, pred.get(name), gold[name])
            for name in self._list_labelled_outputs(gold, pred)
            if not any(
                is_correct_answer(pred.get(name), expected, self.types.get(name))
                for expected in gold.get("accepted_answers", {}).get(name, [gold[name]])
            )
        ]
        score = float(not mistakes)
        if pred_name is None:  # A Prediction is truthy, so BootstrapFewShot would keep mistakes.
            return score

        import dspy

        solutions = [
            f"A correct solution: {gold[name]}" for name in _REASONING_FIELDS if gold.get(name)
        ]
        feedback = " ".join(mistakes + solutions) if mistakes else "The answer is correct."
        return dspy.Prediction(score=score, feedback=feedback)

    def _list_labelled_outputs(self, gold: Any, pred: Any) -> list[str]:
        # Fall back to the example's keys, so that an empty prediction is incorrect.
        outputs = list(self.types or _list_output_names(pred) or gold.keys())
        skipped = {*_REASONING_FIELDS, *(getattr(gold, "_input_keys", None) or ())}
        names = list_voted_fields(name for name in outputs if name in gold and name not in skipped)
        if all(gold[name] is None for name in names) and not (self.types and names):
            raise ConfigError(
                f"The example labels none of the outputs {outputs}; it has {gold.keys()}. "
                "Name its gold answer after the signature's output field."
            )
        return names


def _list_output_names(pred: Any) -> list[str]:
    """Exclude the fields that methods add, such as `evidence`, which an example may also have."""
    result = getattr(pred, "_evidence", None)
    added_fields = result.get_added_fields() if result else ()
    return [name for name in pred.keys() if name not in added_fields]  # noqa: SIM118


def _format_mistake(name: str, actual: Any, expected: Any) -> str:
    actual, expected = unwrap_decision(actual), unwrap_decision(expected)
    actual_text = "missing" if actual is None else format_answer(actual)
    return f"The {name} was {actual_text}, but it should be {format_answer(expected)}."


answer_match = AnswerMatch()
"""The `AnswerMatch` metric with no signature: the values' types decide how they are compared."""

"""What a method's `solve` returns, and the prediction that a call builds from it."""

from collections import UserDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

import dspy

from thinktwice.core.chain import Chain, DetailsContainer
from thinktwice.core.decisions import DecisionDetails
from thinktwice.core.usage import Usage
from thinktwice.core.values import convert_to_json, format_answer

StopReason = Literal["settled", "ceiling", "budget", "failures", "undecided"]
_COMMON_FIELDS = ("reasoning", "confidence", "votes", "chains", "stopped", "lost", "spent")


@dataclass(repr=False)
class MethodResult(DetailsContainer):
    """The chains of one call and the choice among them. A prediction holds it as `evidence`.

    Args:
        winner: The chain whose outputs the prediction has, or None if no chain answered.
        chains: Every chain that was generated.
        votes: Each answer's score, highest first.
        confidence: From 0 to 1, or None if the method does not measure it.
        stopped: Why sampling stopped. None for a user's module, which does not report it.
        spent: The usage of the call. `Method` sets it after `solve` returns.
        tree: The root node of the search tree, if the method builds one.
        lost: The number of chains that failed, here or in a nested method. `Method` sets it.
        details: The method's own values for the call as a whole.
    """

    winner: Chain | None
    chains: list[Chain]
    votes: dict[Any, float] = field(default_factory=dict)
    confidence: float | None = None
    stopped: StopReason | None = "ceiling"
    spent: Usage = field(default_factory=Usage)
    tree: Any = None
    lost: int = 0

    @classmethod
    def from_chain(cls, chain: Chain) -> MethodResult:
        """Return the result of a method whose only chain is `chain`."""
        if not chain.answered:
            return cls(None, [chain])
        return cls(chain, [chain], {get_vote_key(chain.answer): 1})

    @property
    def reasoning(self) -> str:
        """The winner's reasoning."""
        return self.winner.reasoning if self.winner else ""

    def get_outputs(self) -> dict[str, Any]:
        """Return the winner's outputs in their declared types, such as DSPy's `Choice`."""
        if not self.winner:
            return {}
        details, outputs = self.winner.get_details(DecisionDetails), dict(self.winner.outputs)
        return details.wrap_outputs(outputs, self.get_prediction_fields()) if details else outputs

    def __repr__(self) -> str:
        return f"Evidence(votes={self.votes}, confidence={self.confidence})"

    def get_prediction_fields(self) -> dict[str, Any]:
        """Return the values that a prediction holds in addition to the signature's outputs."""
        values = self.winner.get_extra_fields() if self.winner else {}
        values |= self.flatten_details()
        if self.tree is not None:
            values["tree"] = self.tree
        values |= {name: getattr(self, name) for name in _COMMON_FIELDS}
        for name in ("votes", "probabilities"):  # dspy.Refine dumps a dict's keys as JSON.
            if not all(isinstance(key, str | int | float | None) for key in values.get(name, ())):
                values[name] = UserDict(values[name])
        return values | {"evidence": self}

    def get_added_fields(self) -> dict[str, Any]:
        """Return the prediction fields that no output of the same name shadows."""
        outputs = self.winner.outputs if self.winner else {}
        values = self.get_prediction_fields()
        return {name: value for name, value in values.items() if name not in outputs}

    def to_json(self) -> dict[str, Any]:
        """Return it as JSON-compatible data, in which `winner` is an index into `chains`."""
        values = {name: getattr(self, name) for name in (*_COMMON_FIELDS, "tree")}
        return convert_to_json(
            {**self.flatten_details(), **values, "winner": self._find_winner_index()}
        )

    def _find_winner_index(self) -> int | None:
        if self.winner is None:
            return None
        if self.winner in self.chains:
            return self.chains.index(self.winner)
        texts = [chain.text for chain in self.chains]  # The winner may be a copy of a chain.
        return texts.index(self.winner.text) if self.winner.text in texts else None


class Prediction(dspy.Prediction):
    """What a call returns: the signature's outputs, the method's details, and these fields.

    An output that has the name of one of these fields takes precedence over it.

    Attributes:
        reasoning: The winning chain's reasoning.
        confidence: From 0 to 1, or None if the method does not measure it.
        votes: Each answer's score, highest first. A list or several fields appear as JSON text.
        chains: Every chain that was generated.
        stopped: Why sampling stopped. If a calibrated program wraps a module of yours that does
            not return a method's prediction, this is None, and `votes` and `chains` are empty.
        lost: The number of chains that failed, and so had no vote.
        spent: The usage of the call.
        evidence: The `MethodResult`, which has all of the above and `to_json()`.
        field_confidence: The confidence in each field of a record, by dotted path.
        probabilities: Each option's probability, if a label was answered with no reasoning.
        mean: With `aggregate`, the exact mean of the samples.
        median: With `aggregate`, their exact median.
        interval: With `aggregate`, the 95% interval of the statistic.
        verified: Whether the answer passed a check. Only a method with one sets it.
        accepted: Whether the answer is within the error bound. Only a calibrated program sets it.
        fields_to_review: The dotted paths of the fields that are not within the error bound. Only
            a program that was calibrated with `per_field=True` sets it.
    """

    # These are annotations only: `dspy.Prediction` stores the values, and resolves them by name.
    reasoning: str
    confidence: float | None
    votes: dict[Any, float]
    chains: list[Chain]
    stopped: StopReason | None
    lost: int
    spent: Usage
    evidence: MethodResult
    field_confidence: dict[str, float | None]
    probabilities: dict[Any, float]
    mean: Any
    median: Any
    interval: Any
    verified: bool
    accepted: bool
    fields_to_review: list[str]

    @classmethod
    def from_result(cls, result: MethodResult) -> Prediction:
        """Return the prediction that has the winner's outputs and the fields of `result`."""
        prediction = cls(**result.get_outputs(), **result.get_added_fields())
        prediction._evidence = result
        return prediction

    def toDict(self) -> dict[str, Any]:
        """Return all fields as JSON-compatible data."""
        values: dict[str, Any] = convert_to_json(dict(self.items()))
        return values


def get_result(prediction: dspy.Prediction) -> MethodResult | None:
    """Return the result behind `prediction`, even if an output is named `evidence`."""
    # A copy of a prediction has only the public field.
    result = vars(prediction).get("_evidence") or prediction.get("evidence")
    return result if isinstance(result, MethodResult) else None


def get_vote_key(answer: Any) -> Hashable:
    """Return the key of `answer` in `votes`: itself if it is hashable, and otherwise its text."""
    try:
        hash(answer)
    except TypeError:
        return format_answer(answer)
    return answer

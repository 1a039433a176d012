"""One sampled solution: its text, its typed answer, its status and its method's details."""

import math
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from statistics import fmean
from typing import TYPE_CHECKING, Any

import dspy

from thinktwice.core.values import convert_to_json

if TYPE_CHECKING:
    from thinktwice.backends import Completion

TraceEntry = tuple[dspy.Predict, dict[str, Any], dspy.Prediction]


@dataclass(frozen=True, slots=True)
class Token:
    """A token at `start:end` of a text. `margin` is the gap between the top two probabilities."""

    start: int
    end: int
    logprob: float
    margin: float | None

    def shift_offsets(self, offset: int) -> Token:
        return replace(self, start=self.start + offset, end=self.end + offset)


@dataclass(frozen=True)
class Details:
    """The base class of the values that one method adds to a chain or to a result.

    A method declares a frozen dataclass that inherits from it. Its fields appear on the
    prediction and in the JSON, and are readable as attributes of the chain, as in `chain.code`.
    """

    def to_dict(self) -> dict[str, Any]:
        """Return the public values by name. Override it to omit a field."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}


@dataclass(eq=False, repr=False, kw_only=True)
class DetailsContainer:
    """Holds one `Details` of each class, since methods nest and each adds its own."""

    details: tuple[Details, ...] = ()

    def get_details[T: Details](self, details_class: type[T]) -> T | None:
        """Return the instance of `details_class`, or None if no method has set one."""
        return next((item for item in self.details if isinstance(item, details_class)), None)

    def set_details(self, details: Details) -> None:
        """Add `details`, or replace the instance of its class. Copies are not affected."""
        by_class = {type(item): item for item in (*self.details, details)}
        self.details = tuple(by_class.values())

    def flatten_details(self) -> dict[str, Any]:
        """Return the values of all details by name."""
        return {name: value for item in self.details for name, value in item.to_dict().items()}


class ChainStatus(StrEnum):
    """The outcome of a chain."""

    ANSWERED = "answered"
    """It has an answer, which may be None if the answer's type allows that."""
    UNANSWERED = "unanswered"
    """The model's text has no valid answer."""
    BUDGET_EXCEEDED = "budget_exceeded"
    """The budget did not allow the request for its answer."""
    FAILED = "failed"
    """A request or a solver raised the exception in `failure`."""


@dataclass(eq=False, repr=False)
class Chain(DetailsContainer):
    """One sampled solution to a question.

    Args:
        text: The generated text, including any prefill.
        answer: The value that it votes for, or a dict if several fields are voted on. Change it
            with `set_answer`, which also updates `status`.
        outputs: The signature's typed outputs by name.
        reasoning: The text that the prediction shows as its `reasoning`.
        solver: The name of the module that generated it.
        status: Its outcome. It is inferred if `answer` or `failure` is passed.
        error: A message that explains a missing answer or a failed step.
        failure: The exception, if `status` is `FAILED`.
        truncated: Whether `max_tokens` ended its reasoning, or the completion for its answer.
        thinking: What a thinking model generated before `text`.
        tokens: The tokens of `text`, if logprobs were requested.
        span: The start and end index of the answer in `text`.
        delta: The mean margin of the answer's tokens.
        trace: The entries that DSPy's trace receives if this chain wins.
        completion_tokens: The tokens that it used as a sample of a vote.
        voted: The output names, or dotted paths, that a vote took `answer` from.
        is_label: Whether `answer` is one of a fixed set, and so is compared exactly.
        details: The method's own values, which are also readable as attributes.
    """

    text: str = ""
    answer: Any = None
    outputs: dict[str, Any] = field(default_factory=dict)
    reasoning: str = ""
    solver: str = ""
    status: ChainStatus = ChainStatus.UNANSWERED
    error: str | None = None
    failure: Exception | None = None
    truncated: bool = False
    thinking: str = ""
    tokens: list[Token] = field(default_factory=list)
    span: tuple[int, int] | None = None
    delta: float | None = None
    trace: list[TraceEntry] = field(default_factory=list)
    completion_tokens: int = 0
    voted: tuple[str, ...] = ()
    is_label: bool = False

    def __post_init__(self) -> None:
        if self.failure is not None:
            self.status = ChainStatus.FAILED
        elif self.answer is not None:
            self.status = ChainStatus.ANSWERED

    @property
    def answered(self) -> bool:
        """Whether it has an answer, which may be None for an optional type."""
        return self.answer is not None or self.status is ChainStatus.ANSWERED

    @property
    def is_interrupted(self) -> bool:
        """Whether an exception or the budget, and not the model, left it without an answer."""
        return self.status in (ChainStatus.FAILED, ChainStatus.BUDGET_EXCEEDED)

    def __getattr__(self, name: str) -> Any:
        values = self.flatten_details() if "details" in vars(self) else {}
        if name not in values:
            raise AttributeError(f"This chain has no attribute {name!r}.")
        return values[name]

    def __repr__(self) -> str:
        values = {"answer": self.answer, "delta": self.delta, "error": self.error}
        return f"Chain({', '.join(f'{k}={v!r}' for k, v in values.items() if v is not None)})"

    def set_answer(self, answer: Any, *, allow_none: bool = False) -> None:
        """Set `answer` and `status`.

        Args:
            answer: The value to vote for.
            allow_none: Whether None counts as an answer. Otherwise it removes the answer.
        """
        self.answer = answer
        is_answered = answer is not None or allow_none
        self.status = ChainStatus.ANSWERED if is_answered else ChainStatus.UNANSWERED

    def append_completion(self, prefill_text: str, completion: Completion) -> int:
        """Append `prefill_text` and `completion`, and return the completion's index in `text`."""
        self.thinking = self.thinking or completion.thinking
        self.text += join_prefill(prefill_text, completion.text)
        start = len(self.text) - len(completion.text)
        self.tokens += [token.shift_offsets(start) for token in completion.tokens]
        return start

    def locate_answer(self, span: tuple[int, int] | None) -> None:
        """Set `span`, the answer's index range in `text`, and compute `delta` from its tokens."""
        self.span, self.delta = span, compute_mean_margin(self.tokens, span)

    def merge_trace(self, entries: list[TraceEntry]) -> None:
        """Prepend those of `entries` whose predictor is not in `trace` yet."""
        traced_ids = {id(predictor) for predictor, _, _ in self.trace}
        self.trace = [*(entry for entry in entries if id(entry[0]) not in traced_ids), *self.trace]

    def get_extra_fields(self) -> dict[str, Any]:
        """Return the values of its details by name, and `truncated` if that is true."""
        return ({"truncated": True} if self.truncated else {}) | self.flatten_details()

    def to_json(self) -> dict[str, Any]:
        """Return the answer, text, solver, error, logprobs and details as JSON-compatible data."""
        names = ["answer", "text", "solver", "error"]
        if self.tokens:
            names += ["delta", "span", "tokens"]
        values = {name: getattr(self, name) for name in names}
        return convert_to_json(values | self.get_extra_fields())


def join_prefill(prefill_text: str, text: str) -> str:
    """Concatenate them, and restore the space between them that a server may have trimmed."""
    needs_space = prefill_text[-1:].strip().strip('{"') and text[:1].isalnum()
    return f"{prefill_text} {text}" if needs_space else prefill_text + text


def format_paragraph(text: str) -> str:
    """Return `text` with exactly one trailing newline, or "" if it is blank."""
    return f"{text.rstrip()}\n" if text.strip() else ""


def compute_mean_margin(tokens: list[Token], span: tuple[int, int] | None) -> float | None:
    """Return Δ, the mean margin of the tokens in `span`, or None if any margin is unknown."""
    margins = [token.margin for token in _select_tokens(tokens, span)]
    known_margins = [margin for margin in margins if margin is not None]
    return fmean(known_margins) if known_margins and known_margins == margins else None


def compute_span_probability(tokens: list[Token], span: tuple[int, int] | None) -> float:
    """Return the joint probability of the tokens in `span`."""
    return min(1.0, math.exp(sum(token.logprob for token in _select_tokens(tokens, span))))


def _select_tokens(tokens: list[Token], span: tuple[int, int] | None) -> list[Token]:
    return [token for token in tokens if span and token.start < span[1] and token.end > span[0]]

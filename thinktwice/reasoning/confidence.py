"""The confidence of an answer that was generated with no reasoning, from its own logprobs.

After reasoning, an answer's tokens are nearly certain whether or not it is correct.
"""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from thinktwice.core.chain import Chain, Details, compute_span_probability
from thinktwice.parsing import get_task_answer_type, is_scalar_task, locate_json_members
from thinktwice.reasoning.label_probabilities import LabelDetails
from thinktwice.signatures.task import Task

MAX_PREAMBLE_WORDS = 2
"""More words than this before an answer, besides the trigger's and JSON keys, are reasoning."""
_JSON_KEY = re.compile(r'"[^"\n]*+"\s*:')
# Chinese and Japanese have no spaces, and about two characters to a word.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\W_\u3040-\u9fff]+")


@dataclass(frozen=True)
class ProbabilityDetails(Details):
    """The model's probability of an answer. For a record, that of its least probable value."""

    probability: float


@dataclass(frozen=True)
class FieldDetails(Details):
    """The confidence in each value of a record, by dotted path. None if it was not measured."""

    field_confidence: dict[str, float | None]


def measure_confidence(task: Task, chain: Chain) -> float | None:
    """Return the probability of the chain's answer, and add it to the chain's details.

    Args:
        task: The outputs that the chain has.
        chain: A chain with no reasoning. It is updated.

    Returns:
        A label's share among its options, the joint probability of a value's tokens, or the lowest
        of those in a record. None without logprobs, or if the reply reasoned first.
    """
    if not (chain.answered and chain.tokens) or chain.thinking:
        return None
    if label := chain.get_details(LabelDetails):
        probability: float | None = label.probabilities[chain.answer]
    elif is_scalar_task(task):
        if follows_reasoning(task, chain.text, chain.span):
            return None
        probability = _measure_span(chain, chain.span)
    else:
        spans = {
            path: span
            for path, _, span in locate_json_members(chain.text, chain.outputs)
            if path.partition(".")[0] in task.voted
        }
        if follows_reasoning(task, chain.text, min(filter(None, spans.values()), default=None)):
            return None
        confidences = {path: _measure_span(chain, span) for path, span in spans.items()}
        if not get_task_answer_type(task).is_scalar:
            chain.set_details(FieldDetails(confidences))
        probability = min(
            (value for value in confidences.values() if value is not None), default=None
        )
    if probability is not None:
        chain.set_details(ProbabilityDetails(probability))
    return probability


def follows_reasoning(task: Task, text: str, span: tuple[int, int] | None) -> bool:
    """Return whether the answer at `span` of `text` comes after reasoning or an explanation."""
    trigger = get_task_answer_type(task).make_trigger(after_reasoning=False)
    prompt_words = set(_WORD.findall(" ".join([trigger, *task.outputs]).casefold()))
    words = _WORD.findall(_JSON_KEY.sub("", text[: span[0]]).casefold()) if span else ()
    return sum(word not in prompt_words for word in words) > MAX_PREAMBLE_WORDS


def _measure_span(chain: Chain, span: tuple[int, int] | None) -> float | None:
    if span is None:
        return None
    # A linear search for each value of a long list would take quadratic time.
    start = bisect_right(chain.tokens, span[0], key=lambda token: token.end)
    end = bisect_left(chain.tokens, span[1], key=lambda token: token.start)
    return compute_span_probability(chain.tokens[start:end], span)

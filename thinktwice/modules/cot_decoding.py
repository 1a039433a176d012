"""CoT-decoding: Wang and Zhou, "Chain-of-Thought Reasoning Without Prompting" (2402.10200).

1. With no prompt to reason, take the k most probable first tokens, and continue each greedily.
2. Discard the paths that are empty, are truncated at the token limit or end in a question mark.
3. Locate each path's answer: its last value, or the value that follows "So the answer is".
4. Δ is the mean, over the answer's tokens, of the top probability minus the second.
5. Select the answer whose paths have the largest sum of Δ, or the path with the largest Δ.

| Paper                        | Here                                                            |
|------------------------------|-----------------------------------------------------------------|
| All k paths are decoded      | Paths that cannot change the winner are skipped (`stop_early`)  |
| The last value is the answer | If it is copied from the question, the path is extended instead |
| Every path counts            | Duplicate paths count once                                      |
| 128 to 400 tokens per path   | 1,024 unless `max_tokens` is set                                |
| No answer without a path     | The greedy path, if it states an answer, when all are discarded |
| Confidence is Δ              | The winner's Δ, times its answer's Laplace-smoothed share of Δ  |

`CoTDecoding._decode_path` runs steps 1 to 4. Other methods report Δ too, so `record_answer` in
`reasoning` computes it.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Unpack

from thinktwice.backends import Completion
from thinktwice.core.budget import Budget
from thinktwice.core.chain import Chain
from thinktwice.core.result import MethodResult
from thinktwice.parsing import (
    Found,
    find_answer,
    find_first,
    find_mentions,
    get_task_answer_type,
    validate_answer_type,
)
from thinktwice.reasoning import (
    BoundPredictor,
    BranchPoint,
    Details,
    ModelSettings,
    NonNegativeInt,
    PositiveInt,
    TaskMethod,
    find_last_mention,
    record_answer,
    register_method,
    run_sample,
)
from thinktwice.signatures.task import SignatureLike
from thinktwice.voting import (
    AnswerComparator,
    SampleScheduler,
    VoteAggregator,
    combined,
    compute_laplace_confidence,
    delta,
)

EXTENSION_TRIGGER = " So the answer is"
AGGREGATE_FUNCTIONS: dict[str, Any] = {"sum": sum, "max": max}


@dataclass(frozen=True)
class DecodingDetails(Details):
    """The number of first tokens that the server returned (`k`), and that were requested."""

    k: int
    k_asked: int


@register_method("cot-decoding")
class CoTDecoding(TaskMethod):
    """Continue each of the top k first tokens greedily, and select the answer by its Δ.

    A call returns a prediction with the signature's outputs, each answer's Δ in `votes`, and the
    paths in `chains`. It requires a server with logprobs and prefill.

    `confidence` is the winning path's Δ, times its answer's smoothed share of all Δ. If the server
    returns fewer alternatives than requested, the prediction's `k` is less than `k_asked`. On a
    base model, a path ends where the next option, question or heading begins.

    With `span="extension"`, the value that follows "So the answer is" is located in the path, and a
    path without that number is discarded. For a boolean, Δ is the difference between the
    probabilities of yes or true, and of no or false.

    Args:
        signature: The task, with one scalar answer field.
        k: The number of first tokens to continue.
        aggregate: Select the answer with the largest "sum" of Δ, or the path with the "max".
        span: Locate the answer as the path's "last" value, or by "extension" in a second request.
        trigger: The text that every path starts with, such as "Let's think step by step."
        branch_at: The number of tokens to decode greedily before branching.
        stop_early: Skip the paths that cannot change the winner.
        budget: The limits for each call.
        config: Model settings, such as `max_tokens`. The temperature is always 0.

    Example:
        ```python
        CoTDecoding("question -> answer: int", k=5)(question="What is 6 times 3?").votes
        ```
    """

    def __init__(
        self,
        signature: SignatureLike,
        k: PositiveInt = 10,
        aggregate: Literal["sum", "max"] = "sum",
        *,
        span: Literal["last", "extension"] = "last",
        trigger: str = "",
        branch_at: NonNegativeInt = 0,
        stop_early: bool = True,
        budget: Budget | None = None,
        **config: Unpack[ModelSettings],
    ) -> None:
        super().__init__(signature, budget)
        validate_answer_type(self.task, "CoTDecoding")
        self.k, self.aggregate, self.span = k, aggregate, span
        self.trigger, self.branch_at, self.stop_early = trigger, branch_at, stop_early
        config["temperature"] = 0
        self.predict = self.task.make_predictor("reasoning", **config)

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        predictor = BoundPredictor(self.predict, inputs)
        branch_point = await BranchPoint.probe_tokens(
            predictor, self.trigger, self.branch_at, self.k
        )
        branches = branch_point.list_branches(self.k)
        aggregator = VoteAggregator(
            partial(combined, AGGREGATE_FUNCTIONS[self.aggregate], delta),
            AnswerComparator(self.task.get_question(inputs)),
        )

        async def sample_path(index: int) -> Chain | None:
            return await run_sample(partial(self._decode_path, branch_point, *branches[index]))

        def count_required_paths(remaining_count: int) -> int:
            branch_point.validate_prefill(aggregator.chains)
            return self._count_required_paths(aggregator, remaining_count)

        scheduler = SampleScheduler(aggregator, len(branches), batched=True)
        stop_reason = await scheduler.run_samples(sample_path, count_required_paths)
        branch_point.validate_prefill(aggregator.chains)
        result = aggregator.get_result(stop_reason)
        if aggregator.ranking:  # Step 5
            result.winner = max(aggregator.ranking[0], key=delta)
        else:
            result.winner = self._recover_greedy_path(aggregator.chains)
        result.confidence = _compute_confidence(aggregator)
        result.set_details(DecodingDetails(min(self.k, len(branch_point.top_tokens)), self.k))
        return result

    async def _decode_path(
        self, branch_point: BranchPoint, token: str, probability: float
    ) -> Chain:
        """Run steps 1 to 4 for one first token. `record_answer` computes Δ."""
        path = await branch_point.decode_path(token, probability)
        if path.truncated:
            path.error = "The path was truncated at max_tokens."
        elif not path.text.strip() or path.text.rstrip().endswith("?"):
            path.error = "The path is empty or ends in a question mark."
        if not path.error:
            match = find_answer(path.text, self.task.answer_annotation)
            inputs = branch_point.predictor.inputs
            if self.span == "extension" or self._is_copied_from_question(match, path, inputs):
                await self._locate_answer_by_extension(branch_point, path)
            else:
                record_answer(self.task, path, match)
        if path.answered and path.delta is None:
            path.set_answer(None)
            path.error = "Δ is undefined: an answer token has fewer than two top logprobs."
        path.trace = branch_point.predictor.make_trace(path.reasoning, path.outputs)
        return path

    def _is_copied_from_question(
        self, match: Found | None, path: Chain, inputs: dict[str, Any]
    ) -> bool:
        """Whether the last value repeats a number in the question, which inflates its Δ."""
        if match is None or match.stated or not get_task_answer_type(self.task).is_numeric:
            return False
        mentions = find_mentions(self.task.get_question(inputs), self.task.answer_annotation)
        is_computed = path.text[: match.span[0]].rstrip(" $").endswith("=")
        return not is_computed and any(mention.value == match.value for mention in mentions)

    async def _locate_answer_by_extension(self, branch_point: BranchPoint, path: Chain) -> None:
        """Request the answer, then score its last occurrence in the path itself."""
        prefix = path.text.rstrip() + EXTENSION_TRIGGER
        completion = await branch_point.continue_text(prefix, top_logprobs=5, max_tokens=32)
        match = find_first(completion.text, self.task.answer_annotation)
        if match is None:
            return
        answer_type = get_task_answer_type(self.task)
        span = None if answer_type.is_boolean else await find_last_mention(path.text, match.value)
        if span is None and (answer_type.is_numeric or answer_type.is_symbolic):
            path.error = "The extension's answer does not occur in the path."
            return
        if span is None:
            span = (len(prefix) + match.span[0], len(prefix) + match.span[1])
            path.text = prefix + completion.text
            path.tokens += [token.shift_offsets(len(prefix)) for token in completion.tokens]
        record_answer(self.task, path, replace(match, span=span))
        if answer_type.is_boolean:
            path.delta = _compute_boolean_margin(completion, match)

    def _recover_greedy_path(self, paths: list[Chain]) -> Chain | None:
        """If all paths are discarded, return the greedy one, provided that it states an answer."""
        if not paths:
            return None
        path = paths[0]
        match = find_answer(path.text, self.task.answer_annotation)
        # An answer at the very end of the text may be truncated.
        if not (match and match.stated and path.text[match.span[1] :]):
            return None
        record_answer(self.task, path, match)
        return path

    def _count_required_paths(self, aggregator: VoteAggregator, remaining_count: int) -> int:
        """Return the next batch's size. As Δ ≤ 1, a lead above `remaining_count` is final."""
        if not self.stop_early:
            return remaining_count
        best_score, second_score, *_ = [*aggregator.scores, 0, 0]
        if self.aggregate == "max":
            return 0 if best_score >= 1 else remaining_count
        lead = best_score - second_score
        min_count = max(0, min(math.floor((remaining_count - lead) / 2) + 1, remaining_count))
        # Paths that disagree rarely settle early, and many small batches add latency.
        return remaining_count if aggregator.chains and min_count > 1 else min_count


def _compute_confidence(aggregator: VoteAggregator) -> float | None:
    """Return the winning path's Δ, times its answer's smoothed share of the total Δ.

    A chat model's Δ is near 1 even for a wrong answer, so there only the share is informative.
    """
    if not aggregator.ranking:
        return None
    winning_deltas = [delta(path) for path in aggregator.ranking[0]]
    total_delta = sum(map(delta, aggregator.answered_chains))
    return max(winning_deltas) * compute_laplace_confidence(sum(winning_deltas), total_delta)


def _compute_boolean_margin(completion: Completion, match: Found) -> float | None:
    """Return |P(yes or true) - P(no or false)| at the answer's first token, ignoring case."""
    tokens = enumerate(completion.tokens)
    position = next((index for index, token in tokens if token.end > match.span[0]), None)
    if position is None:
        return None
    probability_mass = {True: 0.0, False: 0.0}
    for token, probability in completion.get_top_tokens(position):
        for mention in find_mentions(token, bool):
            probability_mass[mention.value] += probability
    return abs(probability_mass[True] - probability_mass[False])

"""The discriminator of rStar (2408.06195): a second model must reach a solution's answer."""

import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Unpack

import dspy

from thinktwice.backends import CompletionOptions, load_lm_if_named, track_usage
from thinktwice.core.budget import Budget
from thinktwice.core.chain import Chain
from thinktwice.core.context import open_sample_context
from thinktwice.core.errors import ConfigError
from thinktwice.core.event_loop import gather_or_cancel
from thinktwice.core.result import MethodResult
from thinktwice.core.threads import run_in_thread
from thinktwice.modules.candidates import (
    Check,
    CheckDetails,
    SelectionDetails,
    convert_candidate,
    count_checks,
    get_score_batch_size,
    get_vote_batch_size,
    rank_candidates,
    record_candidates,
    run_fallback_vote,
    select_by_score,
)
from thinktwice.parsing import (
    validate_answer_type,
)
from thinktwice.reasoning import (
    BoundPredictor,
    SettingsWithoutSeed,
    TaskMethod,
    find_answer_spans,
    generate_chain,
    run_sample,
)
from thinktwice.signatures.prompts import STEP_BY_STEP
from thinktwice.signatures.task import SignatureLike, Task
from thinktwice.voting import (
    AnswerComparator,
    VoteAggregator,
    compute_laplace_confidence,
)

COMPLETION_REQUEST = "Finish this solution from where it stops, then state the answer."
_STEP_END = re.compile(r"(?<=\S)[ \t]*\n|(?<=[^\d\s][.!?])\s|(?<=[ =$]\d[.!?])\s|(?<=\d\d[.!?])\s")


class Discriminator(TaskMethod):
    """Mask the end of each candidate, have a second model complete it, and keep it if they agree.

    Call it with the signature's inputs and `candidates=`, a list of chains, predictions, dicts or
    strings. If all have a `reward` and a `confidence`, the kept candidate with the largest product
    wins. Otherwise the kept candidates vote.

    A call returns a prediction with the signature's outputs, `verified`, `selected_by` and `check`.
    If no candidate is kept, `verified` is False, the confidence is low, and the answer may be one
    that only the checker produced.

    It can also be the `verifier` of a vote, in which only the kept samples then count.

    If no candidate is kept, the checker's completions vote with the candidates. Chains that failed
    a check, or lost the vote that valued a solution, have one vote per answer. The best candidate
    wins unless the checker gave an answer and some answer has two votes. `selected_by` is "score",
    "vote" or "fallback", and `other_voters` has the voting chains that are not in `chains`.
    `truncated_count` includes the checker's chains.

    Args:
        signature: The task, with one scalar answer field.
        lm: The checking model, or its name. `set_lm`, optimizers and `load` do not replace it.
        seed: The seed for the mask positions.
        budget: The limits for each call.
        config: Model settings, such as `max_tokens`.

    Example:
        ```python
        Discriminator("question -> answer: int", "my-profile")(question=q, candidates=p.chains)
        ```
    """

    def __init__(
        self,
        signature: SignatureLike,
        lm: dspy.BaseLM | str | None = None,
        *,
        seed: int | None = 0,
        budget: Budget | None = None,
        **config: Unpack[SettingsWithoutSeed],
    ) -> None:
        super().__init__(signature, budget)
        validate_answer_type(self.task, "Discriminator")
        self.checker = load_lm_if_named(lm)
        self.seed = seed
        self.predict = self.task.make_predictor("reasoning", **config)

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        inputs = dict(inputs)
        candidates = inputs.pop("candidates", None)
        if not candidates or isinstance(candidates, str | Mapping | dspy.Prediction):
            raise ConfigError(
                "candidates must be a non-empty list of chains, predictions, dicts or strings, "
                f"not {candidates!r:.120}."
            )
        return await self.choose(
            [convert_candidate(self.task, candidate) for candidate in candidates], inputs
        )

    async def choose(
        self, candidates: list[Chain], inputs: dict[str, Any], outvoted: Sequence[Chain] = ()
    ) -> MethodResult:
        """Check the candidates and select the winner.

        Args:
            candidates: The chains to check. Each one's `check` and `score` are set in place.
            inputs: The signature's inputs.
            outvoted: Chains that lost an earlier vote to a candidate. They vote only if no
                candidate is kept.

        Returns:
            A result whose `chains` are the candidates, plus the winner if it is not one of them.
        """
        for chain in candidates:
            if chain.answered:
                chain.set_details(CheckDetails(None))
        queue, candidate_votes, has_scores = await rank_candidates(candidates)
        get_batch_size = (
            get_score_batch_size if has_scores else partial(get_vote_batch_size, candidate_votes)
        )
        ranked, checker, verified_votes = queue, self.make_checker(inputs), VoteAggregator()
        while (
            queue
            and not checker.budget_exceeded
            and (batch_size := get_batch_size(verified_votes, queue))
        ):
            batch, queue = queue[:batch_size], queue[batch_size:]
            for candidate in await checker.check_candidates(batch):
                await verified_votes.add_chains({candidate: len(verified_votes.chains)})

        if not verified_votes.chains:
            result = await run_fallback_vote(ranked, outvoted, checker.completions)
        elif has_scores:
            result = select_by_score(verified_votes.chains, candidate_votes)
        else:
            result = verified_votes.get_result()
            result.set_details(SelectionDetails("vote", other_voters=None, verified=True))
            result.confidence = compute_laplace_confidence(
                count_checks(verified_votes.ranking[0]), count_checks(ranked)
            )
        result.stopped = "budget" if checker.budget_exceeded else "settled" if queue else "ceiling"
        record_candidates(result, candidates, checker.completions)
        return result

    async def verify(self, inputs: dict[str, Any], prediction: dspy.Prediction) -> bool:
        """Check one prediction. A vote calls this if the discriminator is its `verifier`.

        Args:
            inputs: The signature's inputs.
            prediction: The answer to check, and its `reasoning`.

        Returns:
            Whether the checker reaches the same answer from the unmasked steps.
        """
        candidate = convert_candidate(self.task, prediction)
        with track_usage(self.budget):
            checker = self.make_checker(inputs)
            prefix = await checker.mask_candidate(candidate)
            return await _record_check(candidate, prefix, await checker.complete_prefix(prefix))

    def make_checker(self, inputs: dict[str, Any]) -> CandidateChecker:
        """Return an object that checks candidates for the question in `inputs`."""
        predictor = BoundPredictor(self.predict, inputs, lm=self.checker)
        return CandidateChecker(self.task.copy_without_commentary(), predictor, self.seed)

    def _get_first_lm(self) -> dspy.BaseLM | None:
        return self.checker or self.predict.lm


@dataclass
class CandidateChecker:
    """Runs the checks of one question. Each distinct prefix is completed once."""

    task: Task
    predictor: BoundPredictor
    seed: int | None
    _completions_by_prefix: dict[str, Chain | None] = field(default_factory=dict)

    @property
    def completions(self) -> list[Chain]:
        """The checker's chains, including those whose request failed."""
        return [chain for chain in self._completions_by_prefix.values() if chain]

    @property
    def budget_exceeded(self) -> bool:
        return None in self._completions_by_prefix.values()

    async def check_candidates(self, candidates: list[Chain]) -> list[Chain]:
        """Set the `check` of `candidates` concurrently, and return those that pass."""
        completions = self._completions_by_prefix
        prefixes = [await self.mask_candidate(candidate) for candidate in candidates]
        new_prefixes = [prefix for prefix in dict.fromkeys(prefixes) if prefix not in completions]
        chains = await gather_or_cancel(
            run_sample(partial(self.complete_prefix, prefix)) for prefix in new_prefixes
        )
        completions.update(zip(new_prefixes, chains, strict=True))
        return [
            candidate
            for candidate, prefix in zip(candidates, prefixes, strict=True)
            if (completion := completions[prefix])
            and await _record_check(candidate, prefix, completion)
        ]

    async def mask_candidate(self, chain: Chain) -> str:
        rng = random.Random(f"{self.seed} {chain.reasoning}")
        return await run_in_thread(mask_solution_suffix, chain.reasoning, chain.answer, rng)

    async def complete_prefix(self, prefix: str) -> Chain:
        if prefix:
            options = CompletionOptions(previous_text=prefix, request=COMPLETION_REQUEST)
        else:
            options = CompletionOptions(prefill_text=STEP_BY_STEP, request=STEP_BY_STEP)
        with open_sample_context("check", 0):
            chain = await generate_chain(self.task, self.predictor, options)
        chain.solver = "Discriminator"
        return chain


async def _record_check(candidate: Chain, prefix: str, completion: Chain) -> bool:
    """Store the check in `candidate`, and return whether the checker's answer agrees."""
    if completion.failure:
        candidate.error = f"The checker's request failed: {completion.error}"
        return False
    agrees = completion.answered and await AnswerComparator().compare_chains(candidate, completion)
    suffix = completion.text.removeprefix(prefix)
    candidate.set_details(CheckDetails(Check(prefix, suffix, completion.answer, agrees)))
    if agrees:
        candidate.trace = [*candidate.trace, *completion.trace]
    return agrees


def mask_solution_suffix(text: str, answer: Any, rng: random.Random) -> str:
    """Remove the last steps of a solution, so that the checker must derive its answer.

    Args:
        text: The solution. Its steps are its lines and sentences.
        answer: The solution's answer.
        rng: Selects the number of steps to keep.

    Returns:
        The first 20% to 80% of the steps, or fewer if those would contain `answer`.
    """
    text = text.strip()
    step_ends = [0, *(match.start() for match in _STEP_END.finditer(text))]
    min_steps, max_steps = math.ceil(0.2 * len(step_ends)), math.floor(0.8 * len(step_ends))
    answer_offset = next((start for start, _ in find_answer_spans(text, answer)), len(text))
    max_steps = min(max_steps, sum(end <= answer_offset for end in step_ends) - 1)
    return text[: step_ends[rng.randint(min(min_steps, max_steps), max_steps)]]

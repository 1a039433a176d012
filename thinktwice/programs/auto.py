"""The recommended composition: a direct answer first, and a vote if that is in doubt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import dspy

from thinktwice.backends import get_capabilities
from thinktwice.core.budget import Budget
from thinktwice.core.chain import Chain
from thinktwice.core.result import MethodResult
from thinktwice.modules import Direct, MultiChainVote, ProgramOfThought, ZeroShotCoT
from thinktwice.parsing import get_task_answer_type, list_leaf_values
from thinktwice.programs.cascade import Stage
from thinktwice.reasoning import (
    FieldDetails,
    GroundingDetails,
    ProbabilityDetails,
    SettingsWithSeed,
    has_named_labels,
    list_source_texts,
    register_method,
)
from thinktwice.serialization.config import get_option_names
from thinktwice.signatures.annotations import allows_none
from thinktwice.signatures.ratings import is_rating_task
from thinktwice.signatures.records import is_path_within
from thinktwice.signatures.task import SignatureLike, Task, is_generic_answer_name
from thinktwice.voting import (
    Aggregate,
    Check,
    Same,
    Stop,
    Weight,
    compute_laplace_confidence,
    has_tool_calls,
    is_rejected,
    lead,
    never,
    run_vote,
)


class AutoOptions(SettingsWithSeed, total=False):
    """The keywords of `Auto`. Their defaults depend on the signature and on the model."""

    samples: int | None
    stop: Stop
    weight: Weight
    same: Same
    verifier: Check | None
    key: Check | None
    verifier_timeout: float | None
    fields: str | Sequence[str] | set[str] | None
    aggregate: Aggregate
    interval_width: float | None
    temperature: float
    greedy_first: bool
    in_flight: int | None
    repeat_tools: bool
    budget: Budget | None


NUMBER_DEFAULTS = {"samples": 16, "stop": "quick", "greedy_first": True}
NON_NUMBER_DEFAULTS = {"samples": 8, "stop": "quick", "greedy_first": True}
RATING_DEFAULTS = {"aggregate": "median", "stop": "lead"}
THINKING_MODEL_DEFAULTS = {"samples": None, "stop": "lead", "greedy_first": False}
MIN_PROBABILITY = {"choice": 0.9, "text": 0.3, "structured": 0.9}
"""By answer type, the probability at which a direct answer, or a field of one, is not in doubt."""


@register_method("auto")
class Auto(MultiChainVote):
    """Answer directly where reasoning gains nothing, and otherwise vote between two solvers.

    A named label, or a text or a record that is copied from the inputs, takes one request if its
    logprobs leave no doubt. An extracted record with a doubtful field also takes one chain.

    Anything else is a vote, which stops after two samples if they agree. For a number they are a
    text chain and a program (as in CoT-PoT, 2604.17433), and otherwise a chain and the direct
    answer. A choice between letters takes a third sample. For maths, and on a thinking model, where
    every solver costs a full trace, it is self-consistency. A bounded rating takes the median of
    chains and the direct answer.

    Args:
        signature: A DSPy signature, or its text.
        always_reason: Never return a direct answer without a vote that includes reasoning.
        **options: The options of `MultiChainVote`, and model settings such as `max_tokens`. With
            two solvers, the defaults are `stop="quick"`, `greedy_first=True`, and `samples=16`
            for a number or `samples=8` otherwise.

    Example:
        ```python
        Auto("question -> answer: float")(question="What is 6 times 3?").answer
        ```
    """

    always_reason = False
    _given: frozenset[str] = frozenset()
    """The options that the caller passed. Pickles hold it under this name."""

    def __init__(
        self,
        signature: SignatureLike,
        *,
        always_reason: bool = False,
        **options: Unpack[AutoOptions],
    ) -> None:
        task, option_names = Task(signature), get_option_names(MultiChainVote)
        vote_options: dict[str, Any] = {k: v for k, v in options.items() if k in option_names}
        config: dict[str, Any] = {k: v for k, v in options.items() if k not in option_names}
        self._given = frozenset(vote_options)
        solvers: list[dspy.Module] = [ZeroShotCoT(task.signature, **config)]
        answer_type = get_task_answer_type(task)
        is_rating = is_rating_task(task)
        if is_rating and self._given.isdisjoint({"fields", "key", "same", "weight"}):
            vote_options = RATING_DEFAULTS | vote_options
        if answer_type.is_numeric and not (is_rating or allows_none(task.answer_annotation)):
            solvers.append(ProgramOfThought(task.signature, **config))
            vote_options = NUMBER_DEFAULTS | vote_options
        elif not answer_type.is_symbolic:
            direct = Direct(task.signature)
            direct.predict = solvers[0].predict  # There is one prompt to optimize and to save.
            solvers.append(direct)
            vote_options = NON_NUMBER_DEFAULTS | vote_options
        super().__init__(*solvers, **vote_options)
        if always_reason:  # An attribute is part of the digests that runs and calibrations store.
            self.always_reason = True

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        if not (self._may_skip_reasoning(inputs) and await self.can_answer_directly()):
            return await super().solve(inputs)
        direct = await self._answer_directly(inputs)
        if direct.winner and self._list_doubtful_paths(direct.winner) == []:
            return direct
        return await self._resolve_doubt(inputs, direct)

    async def can_answer_directly(self) -> bool:
        """Return whether the options and the model allow a direct answer with a confidence."""
        if self.always_reason or self.rule is never or not isinstance(self.solvers[-1], Direct):
            return False
        if self.aggregate != "vote":
            return False
        voted_outputs = {path.partition(".")[0] for path in self.fields or ()}
        if self.samples == 1 or not voted_outputs.issubset(self._task.voted):
            return False
        if await self._is_thinking():
            return False
        return all(lm and get_capabilities(lm).top_logprobs != 0 for lm in self._list_lms())

    def list_stages(self) -> list[Stage]:
        """Return the direct answer and the vote, between which `Calibrate` fits a threshold."""
        return [_AutoStage(self, index=index) for index in (0, 1)]

    @property
    def _task(self) -> Task:
        task: Task = self.solvers[0].task
        return task

    def _may_skip_reasoning(self, inputs: dict[str, Any]) -> bool:
        answer_type = get_task_answer_type(self._task)
        if answer_type.is_label:
            return self._is_classification()
        return answer_type.name in MIN_PROBABILITY and bool(list_source_texts(self._task, inputs))

    def _is_classification(self) -> bool:
        """A label named `topic` describes the input, but one named `answer` may solve a puzzle."""
        has_names = has_named_labels(self._task.answer_annotation)
        return has_names and not is_generic_answer_name(self._task.answer_field)

    async def _answer_directly(self, inputs: dict[str, Any]) -> MethodResult:
        async def sample_chain(index: int) -> Chain:
            return await checker.check_chain(await self._sample_chain(self.solvers[-1], inputs))

        checker = self._make_checker(inputs)
        aggregator = None if self.verifier is None else self.make_aggregator(inputs)
        vote = await run_vote(sample_chain, samples=1, greedy_first=True, aggregator=aggregator)
        if vote.winner and has_tool_calls(vote.winner.outputs):
            return replace(vote, winner=None)  # A call needs a majority.
        details = vote.winner and vote.winner.get_details(ProbabilityDetails)
        if not (vote.winner and details) or is_rejected(vote):
            return vote
        if aggregator and (field_details := vote.winner.get_details(FieldDetails)):
            vote.set_details(field_details)  # The probabilities replace the aggregator's values.
        probabilities = _get_voted_confidences(vote.winner).values()
        confidence = min((p for p in probabilities if p is not None), default=details.probability)
        return replace(vote, confidence=confidence, stopped="settled")

    def _list_doubtful_paths(self, chain: Chain) -> list[str] | None:
        """Return the doubtful values of a direct answer, or None if it may need reasoning."""
        details = chain.get_details(ProbabilityDetails)
        grounding = chain.get_details(GroundingDetails)
        if not (details and grounding) or is_rejected(chain):
            return None
        ungrounded = grounding.ungrounded_paths
        if grounding.has_derived_value or len(grounding.grounded_paths) < len(ungrounded):
            return None
        answer_type = get_task_answer_type(self._task)
        threshold = MIN_PROBABILITY.get(answer_type.name, 1)
        if not chain.get_details(FieldDetails):
            is_grounded = answer_type.is_label or grounding.grounded_paths  # A null text is not.
            return [] if is_grounded and details.probability >= threshold else None
        return [
            path
            for path, probability in _get_voted_confidences(chain).items()
            if path in ungrounded or (probability is not None and probability < threshold)
        ]

    async def _resolve_doubt(self, inputs: dict[str, Any], direct: MethodResult) -> MethodResult:
        """Run a vote in which the `direct` answer is one sample."""
        solvers, options = self._plan_vote(await self._is_thinking())
        paths = direct.winner and self._list_doubtful_paths(direct.winner)
        # More chains rarely settle an extracted field, but a list's items need a majority.
        is_limited = "samples" not in self._given and self.verifier is None and self.key is None
        if paths and is_limited and not _has_list(direct.chains[0]):
            options["samples"] = 2
        known_chains = {1: direct.chains[0]} if direct.chains else {}
        result = await self._run_vote(inputs, solvers, options, known_chains)
        if paths and not is_rejected(result):
            _keep_unanimous_confidences(result, direct.chains[0], paths)
        if not direct.winner or (result.winner and is_rejected(result) <= is_rejected(direct)):
            return result
        # The vote ended before it counted the direct answer.
        chains = list(dict.fromkeys([*result.chains, *direct.chains])) if result.winner else None
        return replace(direct, chains=chains or direct.chains, stopped="ceiling")

    def _plan_vote(self, is_thinking: bool) -> tuple[list[dspy.Module], dict[str, Any]]:
        solvers, settings = super()._plan_vote(is_thinking)
        if is_thinking:
            defaults = {k: v for k, v in THINKING_MODEL_DEFAULTS.items() if k not in self._given}
            return solvers[:1], settings | defaults
        is_label = get_task_answer_type(self._task).is_label
        if is_label and not (self._is_classification() or "stop" in self._given):
            settings["stop"] = lead  # On an exam question, a chain often repeats the model's guess.
        return solvers, {**settings, "sample_last_solver_once": isinstance(solvers[-1], Direct)}


def _has_list(chain: Chain) -> bool:
    return any(
        isinstance(value, list | tuple) or any(map(str.isdecimal, path.split(".")))
        for path, value in list_leaf_values(chain.outputs)
    )


def _get_voted_confidences(chain: Chain) -> dict[str, float | None]:
    """Return the `field_confidence` of the paths that the vote's `fields` select."""
    details = chain.get_details(FieldDetails)
    return {
        path: probability
        for path, probability in (details.field_confidence if details else {}).items()
        if any(is_path_within(path, voted_path) for voted_path in chain.voted)
    }


def _keep_unanimous_confidences(
    result: MethodResult, direct: Chain, doubtful_paths: Sequence[str]
) -> None:
    """A field that was not in doubt keeps its probability, if no sample has another value."""
    voted, measured = result.get_details(FieldDetails), direct.get_details(FieldDetails)
    if not (voted and measured):
        return
    confidences = dict(voted.field_confidence)
    unanimous = compute_laplace_confidence(len(result.chains), len(result.chains))
    for path, probability in measured.field_confidence.items():
        if probability and path not in doubtful_paths and confidences.get(path) == unanimous:
            confidences[path] = probability
    result.set_details(FieldDetails(confidences))
    result.confidence = min(filter(None, confidences.values()), default=result.confidence)


@dataclass(frozen=True)
class _AutoStage(Stage):
    """Stage 0 is the direct answer of `module`, and stage 1 is the vote that continues from it."""

    async def _call_module(
        self, inputs: dict[str, Any], previous: MethodResult | None
    ) -> MethodResult:
        direct: MethodResult = previous or await self.module._answer_directly(inputs)
        if self.index == 0:
            return replace(direct, winner=None) if is_rejected(direct) else direct
        vote: MethodResult = await self.module._resolve_doubt(inputs, direct)
        # If no other sample answered, the calibrator of the vote does not apply to the answer.
        has_new_answer = any(chain.answered and chain not in direct.chains for chain in vote.chains)
        return vote if has_new_answer else replace(vote, winner=None)

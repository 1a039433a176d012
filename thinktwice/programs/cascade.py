"""Run a cheap stage first, and a more expensive one only if the confidence is too low."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dspy

from thinktwice.backends import override_lm, resolve_lm, validate_price
from thinktwice.core.budget import Budget, get_budget_tracker
from thinktwice.core.chain import Chain, Details
from thinktwice.core.errors import NoAnswerError
from thinktwice.core.module_tree import list_predictors
from thinktwice.core.result import MethodResult, get_result
from thinktwice.reasoning import (
    Method,
    Probability,
    convert_to_chain,
    forbid_tool_use,
    get_output_types,
    get_own_signature,
    list_tools,
    run_sample,
    run_solver,
    validate_modules,
    validate_no_tools,
)
from thinktwice.voting import VerdictDetails, is_rejected, validate_tool_call_majority

type StageLike = dspy.Module | dspy.BaseLM | tuple[dspy.Module, dspy.BaseLM]


@dataclass(frozen=True)
class StageDetails(Details):
    """`stage` is the index of the stage that answered."""

    stage: int


class Cascade(Method):
    """Run the stages in order, and return the first answer whose confidence reaches `threshold`.

    An answer with no confidence never reaches it. If no answer does, the last one is returned,
    unless a verifier rejected it and passed an earlier one.
    The prediction's `stage` is the index of the stage that answered.

    Args:
        *stages: Each is a module, a `(module, lm)` pair, or an LM on which to run the previous
            stage's module again.
        threshold: From 0 to 1. The default is the confidence of two agreeing samples out of two.
        repeat_tools: Allow tools in a stage that another may follow, and allow falling back to
            an earlier stage's tool call without a majority.
        budget: The limits of one call, which all stages share.

    Example:
        ```python
        Cascade(Auto("question -> answer: int"), load_lm("my-larger-model"))
        ```
    """

    def __init__(
        self,
        *stages: StageLike,
        threshold: Probability = 0.75,
        repeat_tools: bool = False,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(budget)
        self.threshold = threshold
        self.stages: list[dspy.Module] = []
        self.models: list[dspy.BaseLM | None] = []
        for stage in stages:
            if isinstance(stage, dspy.BaseLM) and self.stages:
                stage = (self.stages[-1], stage)
            module, lm = stage if isinstance(stage, tuple) else (stage, None)
            self.stages.append(module)
            self.models.append(lm)
        validate_modules("Cascade", self.stages)
        self._repeat_tools = repeat_tools
        if not repeat_tools:
            validate_no_tools("Cascade", self.stages[:-1])

    @property
    def signature(self) -> type[dspy.Signature]:
        """The first stage's, so that a cascade can replace a predictor, as in `dspy.ReAct`."""
        stage = self.stages[0]
        return vars(self).get("signature") or get_own_signature(stage) or stage.signature

    @signature.setter
    def signature(self, signature: type[dspy.Signature]) -> None:
        self.__dict__["signature"] = signature

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        result = await run_stages(list_stages(self), inputs, self.threshold, _select_latest)
        is_settled = _reaches_threshold(result, self.threshold)
        return replace(result, stopped="settled" if is_settled else "ceiling")


async def _select_latest(best: MethodResult, result: MethodResult, index: int) -> MethodResult:
    if not (result.winner and result.winner.answered):
        return best
    if is_rejected(result) and best.get_details(VerdictDetails) and not is_rejected(best):
        return best
    result.set_details(StageDetails(index))
    return result


@dataclass(frozen=True)
class Stage:
    """One step of a cascade.

    Args:
        module: Any DSPy module.
        lm: The model to run it on, or None for its own.
        index: Its index in the cascade.
        allows_tools: False if a later stage could repeat the side effects of its tools.
        validates_fallback: Whether an earlier stage's tool call needs a majority, if this is the
            last stage to run and its own result is not the best.
    """

    module: dspy.Module
    lm: dspy.BaseLM | None = None
    index: int = 0
    allows_tools: bool = True
    validates_fallback: bool = False

    def list_lms(self) -> list[dspy.BaseLM]:
        """Return the model of each predictor, under DSPy's current settings."""
        own_lms = [predictor.lm for predictor in list_predictors(self.module)]
        return [lm for own_lm in own_lms if (lm := self.lm or resolve_lm(own_lm))]

    async def compute_result(
        self, inputs: dict[str, Any], previous: MethodResult | None
    ) -> MethodResult:
        """Return its result for `inputs`, with no winner if it failed or gave no answer.

        `previous` is the result of the stage that ran before it, which a subclass may continue.
        """
        with (
            nullcontext() if self.allows_tools else forbid_tool_use("Cascade", self.module, inputs)
        ):
            result = await run_sample(partial(self._call_module, inputs, previous))
        if isinstance(result, MethodResult):
            return result
        return MethodResult(None, [result] if isinstance(result, Chain) else [])

    async def _call_module(
        self, inputs: dict[str, Any], previous: MethodResult | None
    ) -> MethodResult:
        try:
            with override_lm(self.lm) if self.lm else nullcontext():
                prediction, trace = await run_solver(self.module, inputs)
        except NoAnswerError as error:
            return MethodResult(None, error.chains)
        chain = convert_to_chain(prediction, get_output_types(list_predictors(self.module)))
        chain.trace, chain.solver = trace, type(self.module).__name__
        if result := get_result(prediction):
            return replace(result, winner=result.winner and chain)
        return MethodResult(chain, [chain], stopped=None)


def list_stages(program: dspy.Module) -> list[Stage]:
    """Return the stages of a `Cascade`. Any other `program` is a single stage."""
    if not isinstance(program, Cascade):
        return [Stage(program)]
    last_index, repeat_tools = len(program.stages) - 1, program._repeat_tools
    return [
        Stage(
            module,
            lm,
            index,
            allows_tools=repeat_tools or index == last_index,
            validates_fallback=not repeat_tools,
        )
        for index, (module, lm) in enumerate(zip(program.stages, program.models, strict=True))
    ]


async def run_stages(
    stages: Sequence[Stage],
    inputs: dict[str, Any],
    threshold: float,
    select_best: Callable[[MethodResult, MethodResult, int], Awaitable[MethodResult]],
    *,
    include_inferred_chains: bool = True,
) -> MethodResult:
    """Run stages in order, until the confidence of the best result reaches `threshold`.

    Args:
        stages: The stages to run.
        inputs: The inputs of every stage.
        threshold: The confidence at which to stop.
        select_best: Takes the best result so far, a stage's result and that stage's index.
            It returns its first argument to keep it, or else the new best result.
        include_inferred_chains: Whether `chains` has the one that stands for the prediction of a
            user's module, which reports no chains itself.

    Returns:
        The best result, with the chains of every stage that ran.
    """
    if get_budget_tracker().has_cost_limit:  # A later stage must not fail after the first is paid.
        for lm in {lm for stage in stages for lm in stage.list_lms()}:
            await validate_price(lm)
    best, best_stage = MethodResult(None, []), None
    chains: list[Chain] = []
    later_chains: list[Chain] = []
    result = None
    for stage in stages:
        result = await stage.compute_result(inputs, result)
        if include_inferred_chains or result.stopped:
            chains += result.chains
        if (selected := await select_best(best, result, stage.index)) is best:
            later_chains += result.chains
        else:
            best, best_stage, later_chains = selected, stage, []
        if _reaches_threshold(best, threshold):
            break
    if best_stage is not stage and stage.validates_fallback:
        _validate_fallback(best, later_chains, inputs)
    return replace(best, chains=list(dict.fromkeys(chains)))


def _reaches_threshold(result: MethodResult, threshold: float) -> bool:
    return result.confidence is not None and result.confidence >= threshold


def _validate_fallback(
    fallback: MethodResult, later_chains: list[Chain], inputs: dict[str, Any]
) -> None:
    """An earlier stage's tool call needs a majority of its own chains and `later_chains`."""
    stopped = fallback.stopped if later_chains else "budget"
    pooled = replace(fallback, chains=[*fallback.chains, *later_chains], stopped=stopped)
    validate_tool_call_majority(pooled, list_tools(inputs))

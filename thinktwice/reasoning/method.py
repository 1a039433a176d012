"""The base classes of all methods. They handle the budget, the trace, async and saving."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dspy
from pydantic import InstanceOf

from thinktwice.backends import override_lm, track_usage
from thinktwice.backends.tracing import isolate_callbacks
from thinktwice.core.budget import Budget, BudgetExceededError, BudgetTracker
from thinktwice.core.chain import Chain, TraceEntry
from thinktwice.core.context import get_run_context, update_run_context
from thinktwice.core.decisions import DecisionDetails
from thinktwice.core.errors import ConfigError, NoAnswerError
from thinktwice.core.event_loop import (
    await_on_background_loop,
    reserve_callback_thread,
    run_on_background_loop,
)
from thinktwice.core.result import MethodResult, Prediction
from thinktwice.core.threads import run_in_thread
from thinktwice.reasoning.answering import fill_in_outputs
from thinktwice.reasoning.streaming import ReplyStream, Stream, await_streamed, run_streamed
from thinktwice.reasoning.tools import solver_holds_tools
from thinktwice.serialization.config import is_library_class, record_config, validate_config
from thinktwice.serialization.files import stage_files, write_program
from thinktwice.serialization.migrations import migrate_method_state
from thinktwice.signatures.task import SignatureLike, Task

logger = logging.getLogger(__name__)


@record_config
@validate_config
class Method(dspy.Module):
    """The base class of every module. A subclass implements `solve`.

    A call takes the inputs as keywords, and returns a `Prediction`. It also takes `budget=` and
    `lm=`, which apply to that call only. The arguments of every subclass's constructor are
    recorded, so that it can be saved.

    Args:
        budget: The limits of each call, or None for no limits.
    """

    def __init__(self, budget: InstanceOf[Budget] | None = None) -> None:
        super().__init__()
        self.budget = budget

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
        if owner is cls or not issubclass(owner, Method):  # The latter is a user's mixin.
            record_config(validate_config(cls) if is_library_class(cls) else cls)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_method_state(type(self), state, solver_holds_tools))

    if TYPE_CHECKING:  # DSPy's implementation is untyped.

        def __call__(self, /, **inputs: Any) -> Prediction: ...

    async def acall(self, /, *args: Any, **inputs: Any) -> Prediction:
        """Return the prediction for the keyword `inputs`."""
        return await isolate_callbacks(super().acall(*args, **inputs), self)

    async def stream_reply(self, on_reply: Callable[[str], None], /, **inputs: Any) -> Prediction:
        """Like `acall`. A method with one chain also passes its text so far to `on_reply`."""
        stream = ReplyStream(self, on_reply)
        return await await_on_background_loop(self._make_prediction((), inputs, stream))

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        """Generate the chains of one call, and choose the winner.

        Calls run concurrently on the shared event loop, so it must not block or modify `self`.

        Args:
            inputs: The call's inputs by name.

        Returns:
            The result. If it has no winner, the call raises `NoAnswerError`.
        """
        raise NotImplementedError

    def save(self, path: Any, save_program: bool = False, modules_to_serialize: Any = None) -> None:
        """Save the module as DSPy does, but atomically.

        Args:
            path: A .json file, which `thinktwice.load` reads, or a .pkl file for the state alone.
                With `save_program`, a directory.
            save_program: Pickle the whole module, for `dspy.load`.
            modules_to_serialize: With `save_program`, the Python modules to pickle by value.
        """
        path = Path(path)
        if save_program and not path.suffix:
            path.mkdir(parents=True, exist_ok=True)
            with stage_files(path) as directory:
                super().save(directory, save_program, modules_to_serialize)
        elif save_program or path.suffix not in (".json", ".pkl"):
            super().save(path, save_program)  # DSPy raises its own error.
        elif path.suffix == ".pkl":
            with stage_files(path.parent) as directory:
                super().save(directory / path.name)
        else:
            write_program(self, path)

    def forward(self, *args: Any, **inputs: Any) -> Prediction:
        """Return the prediction for the keyword `inputs`. Call the module itself instead."""
        predict = partial(self._make_prediction, args, inputs)
        return (
            run_streamed(self, predict)
            if dspy.settings.send_stream
            else run_on_background_loop(predict(None))
        )

    async def aforward(self, *args: Any, **inputs: Any) -> Prediction:
        """Return the prediction for the keyword `inputs`. Call `acall` instead."""
        if (forward := type(self).forward) is not Method.forward:  # A subclass overrides it.
            with dspy.context(send_stream=None):
                return await await_on_background_loop(run_in_thread(forward, self, *args, **inputs))
        predict = partial(self._make_prediction, args, inputs)
        if dspy.settings.send_stream:
            return await await_streamed(self, predict)
        return await await_on_background_loop(predict(None))

    async def _make_prediction(
        self, args: tuple[Any, ...], inputs: dict[str, Any], stream: Stream | None
    ) -> Prediction:
        if args:
            raise ConfigError(
                f"Pass {type(self).__name__}'s inputs by name, as in question=...; "
                f"got {len(args)} positional argument(s)."
            )
        for methods in get_run_context().method_recorders:
            methods.add(self)
        # An input field may be called `budget` too.
        budget = inputs.pop("budget") if isinstance(inputs.get("budget"), Budget) else self.budget
        lm = inputs.pop("lm") if isinstance(inputs.get("lm"), dspy.BaseLM) else None
        trace: list[TraceEntry] = []
        context = get_run_context()._replace(stream=stream, vote_counts=Counter())
        # Chains that may yet be outvoted are not streamed to the user.
        with (
            track_usage(budget, context, trace=trace, send_stream=None) as tracker,
            reserve_callback_thread(),
        ):
            try:
                with override_lm(lm) if lm else nullcontext():
                    result = await self._compute_result(inputs)
            except BudgetExceededError:
                result = MethodResult(None, [])
        if result.stopped != "settled" and tracker.hit_limit:
            result.stopped = "budget"
        result.spent, result.lost = tracker.spent, len(tracker.failures)
        for chain in result.chains:
            chain.solver = chain.solver or type(self).__name__
        if result.winner is None:
            raise _make_no_answer_error(result, budget, tracker)
        if result.lost:
            logger.warning("%s lost %d chain(s) to failures.", type(self).__name__, result.lost)
        result.winner.merge_trace(trace)
        _extend_dspy_trace(result.winner)
        prediction = Prediction.from_result(result)
        if stream:
            stream.send_prediction(prediction)
        return prediction

    async def _compute_result(self, inputs: dict[str, Any]) -> MethodResult:
        return await self.solve(inputs)


class TaskMethod(Method):
    """The base class of a method that builds its prompts from a signature.

    `self.task` has the parsed signature, and makes predictors. Outputs that the winner of `solve`
    lacks are requested afterwards.

    Args:
        signature: A DSPy signature, or its text.
        budget: The limits of each call, or None for no limits.
    """

    def __init__(self, signature: SignatureLike, budget: Budget | None = None) -> None:
        super().__init__(budget)
        self.task = Task(signature)

    async def _compute_result(self, inputs: dict[str, Any]) -> MethodResult:
        """Like `dspy.Predict`, it takes `config=` beside the inputs."""
        self.task.validate_inputs(inputs)
        inputs.pop("lm", None)  # `_make_prediction` has already removed an LM.
        config = dict(inputs.pop("config", None) or {})
        config.pop("tool_choice", None)  # ReAct's; plain-text prompts send no tools
        with update_run_context(lm_config=config):
            result = await self.solve(inputs)
            if result.winner and result.winner.outputs.keys() < self.task.outputs.keys():
                await fill_in_outputs(self.task, inputs, result.winner, self._get_first_lm())
        if result.winner and (decisions := self.task.decisions):
            result.winner.set_details(DecisionDetails(decisions))
        return result

    def _get_first_lm(self) -> dspy.BaseLM | None:
        return next((predictor.lm for predictor in self.predictors()), None)


@contextmanager
def record_methods() -> Iterator[set[Method]]:
    """Collect each method that is called inside the block."""
    methods: set[Method] = set()
    with update_run_context(method_recorders=(*get_run_context().method_recorders, methods)):
        yield methods


def _make_no_answer_error(
    result: MethodResult, budget: Budget | None, tracker: BudgetTracker
) -> Exception:
    chains, reached_limits = result.chains, tracker.reached_limits
    if chains and (failure := chains[-1].failure):
        return failure
    if result.stopped == "budget":
        is_own = any(getattr(budget, limit, None) for limit in reached_limits)
        name = budget if is_own else f"An enclosing budget ({', '.join(sorted(reached_limits))})"
        message = f"{name} was exhausted before any chain gave an answer. Raise its limits."
        message = f"{message} {tracker.cost_denial}".rstrip()
    else:
        errors = [chain.error.rstrip(".") for chain in chains if chain.error]
        cause = f" First error: {errors[0]}." if errors else ""
        message = (
            f"None of {len(chains)} chain(s) gave an answer of the right type.{cause} "
            "Check the answer's type, or try more samples or a stronger model."
        )
    return NoAnswerError(message, chains, result.spent)


def _extend_dspy_trace(winner: Chain) -> None:
    """Only the winner enters DSPy's trace, so optimizers never learn from an outvoted chain."""
    trace, limit = dspy.settings.trace, dspy.settings.max_trace_size
    if trace is not None and limit > 0:
        trace.extend(winner.trace)
        del trace[:-limit]

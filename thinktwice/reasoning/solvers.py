"""Run one sample of any DSPy module, and convert its prediction or its exception to a chain."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from inspect import iscoroutinefunction
from typing import Any

import dspy

from thinktwice.backends import format_error, is_fatal, parse_completion
from thinktwice.backends.tracing import call_predictor
from thinktwice.core.budget import (
    GRACE_SECONDS,
    BudgetExceededError,
    get_budget_tracker,
    run_blocking,
)
from thinktwice.core.chain import Chain, TraceEntry
from thinktwice.core.context import get_sample_context
from thinktwice.core.decisions import DecisionDetails
from thinktwice.core.errors import ConfigError, NoAnswerError, NoMajorityError
from thinktwice.core.result import get_result
from thinktwice.core.threads import await_on_callers_loop
from thinktwice.parsing import get_answer_type
from thinktwice.reasoning.answering import get_voted_answer
from thinktwice.reasoning.mentions import find_last_mention
from thinktwice.reasoning.method import Method, TaskMethod
from thinktwice.signatures.annotations import allows_none, get_type_at, unwrap_decision
from thinktwice.signatures.decisions import is_decision_class, replace_decision_outputs
from thinktwice.signatures.records import get_value_at, list_voted_fields

AGENT_METADATA_FIELDS = ("next_thought", "termination_reason", "trajectory")


async def run_sample[T](generate: Callable[[], Awaitable[T]]) -> T | Chain | None:
    """Run one sample with a trace of its own, and contain any error that is not fatal.

    Args:
        generate: Generates the sample, which is usually a `Chain`.

    Returns:
        The sample, or a chain that records the error, or None if the budget did not allow it.
    """
    trace: list[TraceEntry] = []
    sample: T | Chain | None
    try:
        with dspy.context(trace=trace):
            sample = await generate()
    except Exception as error:
        sample = _convert_error(error)
    if isinstance(sample, Chain):
        sample.merge_trace(trace)
        if sample.failure and not isinstance(sample.failure, NoMajorityError):
            get_budget_tracker().record_failure(sample.failure)
    return sample


def _convert_error(error: Exception) -> Chain | None:
    if isinstance(error, BudgetExceededError):
        return None
    if isinstance(error, NoAnswerError):
        return error.chains[0] if error.chains else None
    if isinstance(error, dspy.AdapterParseError):
        return Chain(error.lm_response, error="The reply could not be read.")
    if is_fatal(error):
        raise error
    return Chain(error=format_error(error), failure=error)


def validate_modules(owner: str, solvers: Sequence[Any]) -> None:
    """Raise `ConfigError` unless `solvers` has one or more modules and nothing else.

    Args:
        owner: The name of the class that received them, for the message.
        solvers: The values to check.
    """
    invalid = [solver for solver in solvers if not isinstance(solver, dspy.Module)]
    if invalid or not solvers:
        actual = f"{invalid[0]!r:.80}" if invalid else "none"
        raise ConfigError(
            f"{owner} takes one or more DSPy modules, such as ZeroShotCoT('question -> answer'), "
            f"but received {actual}."
        )


async def run_solver(
    solver: dspy.Module, inputs: dict[str, Any]
) -> tuple[dspy.Prediction, list[TraceEntry]]:
    """Call a module without adding to the caller's trace.

    Args:
        solver: A module that returns a `dspy.Prediction`.
        inputs: Its keyword arguments.

    Returns:
        Its prediction, and its trace entries without logprobs.
    """
    trace: list[TraceEntry] = []
    with dspy.context(trace=trace):
        prediction = await call_module(solver, inputs)
    if not isinstance(prediction, dspy.Prediction):
        raise ConfigError(
            f"{type(solver).__name__} returned a {type(prediction).__name__}. "
            "Make it return a dspy.Prediction."
        )
    return prediction, [
        (predictor, arguments, dspy.Prediction(**_get_outputs(outputs)))
        for predictor, arguments, outputs in trace
    ]


async def call_module(module: Any, inputs: dict[str, Any]) -> Any:
    """Call any module without blocking the event loop.

    A `Method`, `dspy.Predict` or `dspy.ChainOfThought` is awaited. Any other `forward` may block,
    so it runs in a thread, and an async module runs on its caller's loop.

    Args:
        module: A DSPy module or a function.
        inputs: Its keyword arguments.

    Returns:
        The module's return value.
    """
    forward = getattr(type(module), "forward", None)
    if forward is Method.forward:
        return await module.acall(**inputs)
    if _is_stock_predictor(module):
        return await call_predictor(module, **inputs)
    if not is_async_module(module):
        return await run_blocking(module, **inputs)
    call = module if forward else module.acall
    async with get_budget_tracker().enforce_deadline(GRACE_SECONDS):
        return await await_on_callers_loop(lambda: call(**inputs))


def is_async_module(module: Any) -> bool:
    """Return whether `module` has an `async def forward`, or only `aforward`."""
    forward = getattr(type(module), "forward", None)
    return iscoroutinefunction(forward) if forward else hasattr(module, "aforward")


def _is_stock_predictor(module: Any) -> bool:
    adapter = getattr(dspy.settings.adapter, "wrapped", dspy.settings.adapter)
    # The adapter of dspy.Refine adds its hint only in a blocking call.
    is_stock_adapter = type(adapter).__module__.startswith("dspy.adapters.")
    return is_stock_adapter and type(module) in (dspy.Predict, dspy.ChainOfThought)


def _get_outputs(prediction: dspy.Prediction) -> dict[str, Any]:
    """Omit `logprobs`, which would be copied into demos and saved programs."""
    return {name: value for name, value in prediction.items() if name != "logprobs"}


def get_own_signature(module: Any) -> type[dspy.Signature] | None:
    """Return the signature of `module`, or None if it is a composition or a user's class."""
    if isinstance(module, TaskMethod):
        return module.task.signature
    if type(module) is dspy.ChainOfThought:
        return module.predict.signature.delete("reasoning")
    return module.signature if type(module) in (dspy.Predict, dspy.ReAct) else None


def get_output_types(predictors: Iterable[dspy.Predict]) -> dict[str, Any]:
    """Return the annotation of each output of `predictors` by name. The last one wins."""
    return {
        name: field.rebuild_annotation()
        for predictor in predictors
        for name, field in replace_decision_outputs(predictor.signature).output_fields.items()
    }


def convert_to_chain(
    prediction: dspy.Prediction, types: dict[str, Any], fields: Sequence[str] | None = None
) -> Chain:
    """Convert any module's prediction to a chain that can vote.

    Args:
        prediction: The prediction to convert.
        types: The annotations of its outputs, from `get_output_types`.
        fields: The output names or dotted paths that form the answer. By default, all outputs
            other than explanations and an agent's metadata.

    Returns:
        A copy of the winning chain if a `Method` made the prediction, and otherwise a new chain.
    """
    outputs = _get_outputs(prediction)
    result = get_result(prediction)
    if result and result.winner:
        added_fields = result.get_added_fields()
        outputs = {name: value for name, value in outputs.items() if name not in added_fields}
        chain = replace(result.winner)
    else:
        reasoning = str(outputs.get("reasoning") or outputs.get("next_thought") or "")
        chain = Chain(reasoning, reasoning=reasoning)
    if decisions := {k: v for k, v in outputs.items() if is_decision_class(type(v))}:
        outputs = {name: unwrap_decision(value) for name, value in outputs.items()}
        chain.set_details(DecisionDetails(decisions))
    paths = list(fields or list_voted_fields(_list_answer_fields(outputs)))
    chain.outputs, chain.voted = outputs, tuple(paths)
    chain.set_answer(
        get_voted_answer({path: get_value_at(outputs, path) for path in paths}, paths),
        allow_none=all(allows_none(get_type_at(types, path)) for path in paths),
    )
    chain.is_label = len(paths) == 1 and get_answer_type(get_type_at(types, paths[0])).is_label
    return chain


def _list_answer_fields(outputs: dict[str, Any]) -> list[str]:
    return [
        name
        for name, value in outputs.items()
        if name not in AGENT_METADATA_FIELDS
        and not isinstance(value, dspy.Reasoning | dspy.History)
    ] or list(outputs)


async def add_logprobs(chain: Chain) -> None:
    """Set the text, tokens and Δ of `chain` from the last response of the current sample.

    This is for a solver that is not a `Method`, whose prediction has no tokens.
    """
    for response in get_sample_context().responses[-1:]:
        completion = parse_completion(response.model, response, require_logprobs=True)
        chain.text, chain.tokens = completion.text, completion.tokens
        chain.locate_answer(await find_last_mention(chain.text, chain.answer))

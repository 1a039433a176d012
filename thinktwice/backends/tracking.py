"""Route the requests of any DSPy module through the client, without changing the module.

Inside `track_usage`, DSPy's LM and adapter are wrappers that call `sample_response`.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import dspy
from dspy import lm15
from dspy.utils.callback import BaseCallback

from thinktwice.backends.client import sample_response, select_call_options
from thinktwice.backends.dspy_internals import build_request, get_adapter
from thinktwice.core.budget import Budget, BudgetTracker
from thinktwice.core.context import (
    RunContext,
    enter_run_context,
    get_run_context,
    get_sample_context,
    open_sample_context,
    update_run_context,
)
from thinktwice.core.errors import ConfigError
from thinktwice.core.event_loop import await_on_background_loop, run_on_background_loop


@contextmanager
def track_usage(
    budget: Budget | None = None, context: RunContext | None = None, **settings: Any
) -> Iterator[BudgetTracker]:
    """Count the usage of any DSPy program inside a `with` block, and enforce a budget.

    Args:
        budget: The limits of this block, in addition to those of any enclosing call.
        context: The `RunContext` to add the tracker to. The default is the current one.
        settings: Further arguments for `dspy.context`.

    Yields:
        The tracker, whose `spent` is the usage so far.
    """
    context = context or get_run_context()
    tracker = BudgetTracker(budget, context.budget_tracker)
    context = context._replace(budget_tracker=tracker)
    lm, adapter = dspy.settings.lm, dspy.settings.adapter
    if not isinstance(adapter, _SamplingAdapter):
        adapter = _SamplingAdapter(adapter)
    if isinstance(lm, dspy.BaseLM):
        lm = wrap_lm(lm)
    with closing(tracker), enter_run_context(context, lm=lm, adapter=adapter, **settings):
        yield tracker


@contextmanager
def override_lm(lm: dspy.BaseLM) -> Iterator[None]:
    """Use `lm` for every predictor inside a `with` block, even for one that has its own."""
    with dspy.context(lm=wrap_lm(lm)), update_run_context(lm_override=lm):
        yield


def resolve_lm(predictor_lm: dspy.BaseLM | None) -> dspy.BaseLM:
    """Return the LM of an enclosing `override_lm`, else `predictor_lm`, else DSPy's default."""
    return get_run_context().lm_override or predictor_lm or dspy.settings.lm


@contextmanager
def forbid_untracked_calls(module: dspy.Module) -> Iterator[None]:
    """Raise `ConfigError` if `module` calls a caching LM only directly, bypassing the client.

    Every sample of such a module would be the same cached response.
    """
    detector = _CachedCallDetector()
    with dspy.context(callbacks=[*dspy.settings.callbacks, detector]):
        yield
    if detector.has_cached_call and not get_sample_context().responses:
        raise ConfigError(
            f"{type(module).__name__} cannot be sampled: it calls an LM of its own, directly or "
            "through its own adapter. Let it use dspy.settings.lm, or give it the LM with set_lm."
        )


class _CachedCallDetector(BaseCallback):
    has_cached_call = False

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self.has_cached_call |= bool(instance.cache)


def wrap_lm(lm: dspy.BaseLM) -> SampledLM:
    return lm if isinstance(lm, SampledLM) else SampledLM(lm)


def _delegate_property(name: str) -> property:
    return property(lambda self: getattr(self.wrapped, name))


class SampledLM(dspy.BaseLM):
    """Wraps an LM, so that each call is a distinct, counted sample."""

    def __init__(self, wrapped: dspy.BaseLM, overrides: dict[str, Any] | None = None) -> None:
        self.wrapped = wrapped
        self._overrides = overrides or {}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    supports_function_calling = _delegate_property("supports_function_calling")
    supports_reasoning = _delegate_property("supports_reasoning")
    supports_response_schema = _delegate_property("supports_response_schema")
    supported_params = _delegate_property("supported_params")
    supported_tool_result_media = _delegate_property("supported_tool_result_media")

    @property
    def kwargs(self) -> dict[str, Any]:
        temperature = get_sample_context().temperature
        sample_settings = {} if temperature is None else {"temperature": temperature}
        return {**self.wrapped.kwargs, **sample_settings, **self._overrides}

    def copy(self, **overrides: Any) -> SampledLM:
        retained = {name: overrides[name] for name in overrides.keys() & {"temperature"}}
        return SampledLM(self.wrapped.copy(**overrides), {**self._overrides, **retained})

    def __deepcopy__(self, memo: dict[int, Any]) -> SampledLM:
        return self

    def __call__(self, prompt: Any = None, **options: Any) -> Any:
        return run_on_background_loop(self._generate_samples(prompt, options))

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        return await await_on_background_loop(self._generate_samples(prompt, options))

    async def _generate_samples(self, prompt: str | lm15.Request, options: dict[str, Any]) -> Any:
        if not isinstance(prompt, str):
            return await sample_response(self.wrapped, prompt, **options)
        request, texts = build_request(self, prompt, options), []
        for choice_index in range(options.get("n") or 1):
            with open_sample_context(choice_index, get_sample_context().temperature):
                response = await sample_response(
                    self.wrapped, request, **select_call_options(options)
                )
            texts.append(response.text or "")
        return texts


class _SamplingAdapter:
    """Wraps the user's adapter, the only object that receives a predictor's own LM."""

    def __init__(self, wrapped: dspy.Adapter | None = None) -> None:
        self.wrapped = wrapped or get_adapter()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    def __call__(self, lm: dspy.BaseLM, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped(wrap_lm(resolve_lm(lm)), *args, **kwargs)

    async def acall(self, lm: dspy.BaseLM, *args: Any, **kwargs: Any) -> Any:
        return await self.wrapped.acall(wrap_lm(resolve_lm(lm)), *args, **kwargs)

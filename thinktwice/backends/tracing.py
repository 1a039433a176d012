"""Show each request to tracers, and keep their code off the background loop.

The client never calls `lm.acall`, which is where a tracer looks for a request. MLflow registers a
DSPy callback for that method, and OpenTelemetry's instrumentors patch it with `wrapt`.
"""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any

import dspy
from dspy import lm15
from dspy.utils.callback import with_callbacks

from thinktwice.backends.dspy_internals import CLIENT_KEYS, get_active_callbacks
from thinktwice.backends.engines import overrides_call
from thinktwice.core.event_loop import await_on_background_loop, await_on_callback_loop

type SendRequest = Callable[..., Coroutine[Any, Any, lm15.Response]]


async def isolate_callbacks[T](call: Coroutine[Any, Any, T], *instances: Any) -> T:
    """Await `call`, on the callback loop if a tracer observes any of DSPy's `instances`."""
    return await (await_on_callback_loop(call) if any(map(_is_traced, instances)) else call)


async def call_predictor(predictor: dspy.Module, /, **inputs: Any) -> Any:
    """Await a `dspy.Predict` or a `dspy.ChainOfThought`, with its callbacks isolated."""
    inner_predictor = getattr(predictor, "predict", None)
    call = predictor.acall(**inputs)
    return await isolate_callbacks(call, predictor, inner_predictor, dspy.settings.adapter)


def trace_requests(send: SendRequest) -> SendRequest:
    """Decorate `send(lm, prompt, **options)`, so that tracers see it as a call of `lm.acall`."""
    send_with_callbacks = with_callbacks(send)

    @wraps(send)
    async def send_traced(lm: dspy.BaseLM, prompt: lm15.Request, **options: Any) -> lm15.Response:
        if not _is_traced(lm):
            return await send_with_callbacks(lm, prompt, **options)
        # Tracers record the arguments, and these may hold an API key.
        client_settings = {name: options.pop(name) for name in options.keys() & CLIENT_KEYS}

        @with_callbacks
        async def acall(self: dspy.BaseLM, prompt: lm15.Request, **options: Any) -> lm15.Response:
            return await await_on_background_loop(send(self, prompt, **options, **client_settings))

        # A user's `__call__` receives the request, and passes it to DSPy's patched method.
        method = acall if overrides_call(lm) else _copy_patch(_find_patch(lm), acall)
        return await await_on_callback_loop(method.__get__(lm, type(lm))(prompt, **options))

    return send_traced


def _is_traced(instance: Any) -> bool:
    """Return whether `instance` has a patch, or a callback other than ours, which never block."""
    return _find_patch(instance) is not None or any(
        not type(callback).__module__.startswith("thinktwice.")
        for callback in get_active_callbacks(instance)
    )


def _find_patch(instance: Any) -> Any:
    """Return the `wrapt` wrapper around `acall` in the class of `instance` or a base, or None."""
    for base in type(instance).__mro__:
        if hasattr(method := base.__dict__.get("acall"), "_self_wrapper"):
            return method
    return None


def _copy_patch(patch: Any, function: SendRequest) -> Any:
    """Return `function` inside each `wrapt` wrapper that `patch` consists of."""
    if not hasattr(patch, "_self_wrapper"):
        return function
    return type(patch)(_copy_patch(patch.__wrapped__, function), patch._self_wrapper)

"""Every use of DSPy's private parts, so that an upgrade of DSPy touches one file.

Each is listed in `PRIVATE_NAMES`, and a test reports those that DSPy has removed.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

import dspy
from dspy import lm15

from thinktwice.core.usage import Usage

PRIVATE_NAMES: list[str] = []


def _import_lazily(name: str) -> Callable[..., Any]:
    """Return a proxy for DSPy's function or class `name`, which imports it on the first call."""
    PRIVATE_NAMES.append(name)
    return lambda *args, **kwargs: _resolve_name(name)(*args, **kwargs)


_resolve_name = cache(resolve_name)

build_request = _import_lazily("dspy.clients.requests:build_request")
create_async_transport = _import_lazily("dspy._vendor.lm15.transports:StdlibAsyncTransport")
get_by_path = _import_lazily("dspy.utils.magicattr:get")
set_by_path = _import_lazily("dspy.utils.magicattr:set")
error_boundary = _import_lazily("dspy.clients.errors:error_boundary")
get_dependency_versions = _import_lazily("dspy.utils.saving:get_dependency_versions")
format_field_value = _import_lazily("dspy.adapters.utils:format_field_value")
get_active_callbacks = _import_lazily("dspy.utils.callback:_get_active_callbacks")
get_adapter = _import_lazily("dspy.adapters.utils:_get_adapter")
load_litellm = _import_lazily("dspy.clients._litellm:get_litellm")
get_model_info = _import_lazily("dspy.clients.model_metadata:model_info")
get_thinking_budget = _import_lazily(
    "dspy._vendor.lm15.providers.anthropic:_reasoning_thinking_budget"
)
has_adaptive_thinking = _import_lazily(
    "dspy._vendor.lm15.providers.anthropic:anthropic_adaptive_class"
)
load_prices = _import_lazily("dspy.clients.model_metadata:apreload")
parse_message_parts = _import_lazily("dspy.adapters.types.base_type:parts_from_text")
request_to_dict = _import_lazily("dspy._vendor.lm15.serde:request_to_dict")
response_from_dict = _import_lazily("dspy._vendor.lm15.serde:response_from_dict")
response_to_dict = _import_lazily("dspy._vendor.lm15.serde:response_to_dict")
parse_retry_after = _import_lazily("dspy.clients._http:retry_after_seconds")
send_to_stream = _import_lazily("dspy.streaming.messages:sync_send_to_stream")

_PreparedCall = _import_lazily("dspy.clients.execution:PreparedCall")
_ChatWriter = _import_lazily("dspy.clients.lm15_boundary:_SDKChatLM")
_NoTransport = _import_lazily("dspy.clients.lm15_boundary:_NoTransport")
_write_chat_body = _import_lazily("dspy.clients.lm15_boundary:_SDKChatLM._payload")
_select_engine = _import_lazily("dspy.clients.execution:_engine")
_finalize = _import_lazily("dspy.clients.execution:finalize")
_price_result = _import_lazily("dspy.clients.execution:_price_result")
_create_call_result = _import_lazily("dspy.clients.call_result:CallResult.native")
_resolve_target = _import_lazily("dspy.clients.engines.lm15_engine:LM15Engine._target")

PRIVATE_NAMES.append("dspy.clients.requests:CLIENT_KEYS")
CLIENT_KEYS: set[str] = _resolve_name(PRIVATE_NAMES[-1])
"""The names of the connection settings, as opposed to the generation settings."""

PRIVATE_NAMES.append("dspy.clients.requests:_KNOWN_KEYS")
REQUEST_KEYS: frozenset[str] = _resolve_name(PRIVATE_NAMES[-1])
"""The generation settings that DSPy translates for each provider."""

PRIVATE_NAMES.append("dspy.adapters.types.base_type:CUSTOM_TYPE_START_IDENTIFIER")
MEDIA_MARKER: str = _resolve_name(PRIVATE_NAMES[-1])
"""The text that starts the encoding of an image or other media in a prompt."""

LM_ATTRIBUTES = ("_engine_store", "_warn_zero_temp_rollout")
"""The private attributes of `dspy.LM` that this file relies on."""


def select_dspy_engine(
    lm: dspy.LM, request: lm15.Request, *, asynchronous: bool
) -> tuple[Any, Any]:
    """Return the engine that DSPy would use for `request`, and DSPy's name for the provider."""
    return _select_engine(lm, _create_prepared_call(request), asynchronous)


def resolve_provider(engine: Any, request: lm15.Request) -> tuple[Any, lm15.Request]:
    """Return the provider behind an `LM15Engine`, and `request` with the provider's model name."""
    return _resolve_target(engine, request)


def build_chat_body(request: lm15.Request) -> dict[str, Any]:
    """Like DSPy's `request_kwargs`, which spends most of its time creating two new writers."""
    body: dict[str, Any] = _write_chat_body(_get_chat_writer(), request, stream=False)
    return body


@cache
def _get_chat_writer() -> Any:
    return _ChatWriter(api_key="unused", transport=_NoTransport())


def compute_cost(
    lm: dspy.BaseLM, request: lm15.Request, response: lm15.Response, provider: str | None
) -> float | None:
    """Return the cost of `response` in US dollars, or None if DSPy has no price for the model."""
    result = _create_call_result(response)
    _price_result(lm, result, provider, request)
    return result.cost


def record_call(
    lm: dspy.BaseLM, request: lm15.Request, response: lm15.Response, usage: Usage
) -> None:
    """Add the call to DSPy's history and usage tracker.

    The history keeps 10,000 calls, so the logprobs are omitted.
    """
    if dspy.settings.disable_history and not dspy.settings.usage_tracker:
        return
    result = _create_call_result(replace(response, logprobs=None, provider_data=None))
    result.cost, result.cache_hit = usage.cost, bool(usage.cached)
    if usage.cached:
        result.usage = {}
    _finalize(lm, _create_prepared_call(request), result)


def _create_prepared_call(request: lm15.Request) -> Any:
    return _PreparedCall(request, None, {}, False, None, 1, True)


def get_refine_hint(signature: type[dspy.Signature]) -> str:
    """Return the hint of an enclosing `dspy.Refine` for the predictor with `signature`, or "".

    Refine exposes it only to the `__call__` of an adapter subclass that it defines for each retry.
    """
    adapter = dspy.settings.adapter
    while adapter is not None:
        if type(adapter).__module__ != "dspy.predict.refine":
            adapter = getattr(adapter, "wrapped", None)
            continue
        closure = inspect.getclosurevars(type(adapter).__call__).nonlocals
        hint = closure["advice"].get(closure["signature2name"].get(signature), "").strip()
        if hint.rstrip(".") not in ("", "N/A"):
            return str(hint)
        adapter = closure["adapter"]  # which may be that of an outer Refine
    return ""


def is_react_submit_tool(tool: lm15.FunctionTool) -> bool:
    """Return whether `tool` is the `submit` that `dspy.ReAct` adds, and not a user's tool."""
    return (tool.name, tool.description) == ("submit", "Submit the final outputs for the task.")


def get_untraced_method(lm: dspy.BaseLM, name: str) -> Callable[..., Any]:
    """Return `lm`'s method `name` without callbacks and patches, unless a user overrides it."""
    method = getattr(lm, name)
    if method.__module__.startswith(("dspy.", "thinktwice.")):
        return partial(inspect.unwrap(getattr(dspy.BaseLM, name)), lm)
    return method


def is_cacheable(lm: dspy.BaseLM) -> bool:
    """Return False for `DummyLM`, whose replies depend on the order of its calls."""
    return getattr(lm, "_cache_responses", True)


def evict_from_memory_cache(key: dict[str, Any]) -> None:
    with dspy.cache._lock:
        dspy.cache.memory_cache.pop(dspy.cache.cache_key(key), None)


def copy_with_chat_api(lm: dspy.LM) -> dspy.LM:
    """Return a copy of `lm` that uses the chat API. Unlike `lm.copy()`, it shares the history."""
    chat_lm = copy.copy(lm)
    chat_lm.model_type = "chat"
    return chat_lm


def reset_connections(lm: dspy.LM) -> None:
    """Make the LM open new connections. Its copies keep the old ones."""
    lm._engine_store = {}


class RolloutAtAnyTemperature(dspy.LM):
    def _warn_zero_temp_rollout(self, temperature: float | None, rollout_id: Any) -> None:
        """Suppress DSPy's warning, because our rollout id also identifies the server."""


def mark_as_plain_lm(state: dict[str, Any]) -> dict[str, Any]:
    """Save the class as `dspy.LM`, because DSPy loads a subclass only from a trusted file."""
    return {**state, "_dspy_lm_class": "dspy.clients.lm.LM"}

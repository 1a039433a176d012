"""Detect, once for each server, which software it runs and whether its model thinks.

Many chat templates disable thinking when they receive a prefill, so the first request to a
self-hosted model is a probe with no prefill. Any other model is looked up in the model data.
"""

import asyncio
from dataclasses import dataclass, field

import dspy
from dspy import lm15

from thinktwice.backends.capabilities import (
    confirm_capability,
    get_capabilities,
    get_capability_key,
    get_thinking_setting,
    is_set_by_user,
    load_model_data,
    set_model_data,
    update_capabilities,
)
from thinktwice.backends.dspy_internals import build_request
from thinktwice.backends.engines.embedded import EmbeddedEngine
from thinktwice.backends.engines.openai_compatible import create_server_engine
from thinktwice.backends.engines.replicas import ReplicaEngine
from thinktwice.backends.errors import is_repetitive, is_unreachable
from thinktwice.backends.identity import unwrap_lm
from thinktwice.backends.providers import OWNERS
from thinktwice.backends.request import PendingRequest, Send, has_prefill
from thinktwice.core.context import RunContext
from thinktwice.core.process_state import cache_server_state
from thinktwice.core.thinking import contains_thinking, mentions_tag, split_thinking

PROBE_PROMPT = "What is 2 + 2? Reply with the number alone."
PROBE_MAX_TOKENS = (8, 512)
"""If the chat template opens the thinking, only the longer probe can reach the closing tag."""
MAX_EMPTY_THINKING_TOKENS = 8
"""The reasoning tokens that a server may report for the empty tags of disabled thinking."""


@dataclass
class _DiscoveryState:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_done: bool = False
    error: Exception | None = None


@cache_server_state
def _get_discovery_state(capability_key: object) -> _DiscoveryState:
    return _DiscoveryState()


async def discover_server(lm: dspy.BaseLM, context: RunContext, send: Send) -> None:
    """Fetch any embedded weights, and update the capabilities of `lm`. Probes go through `send`."""
    lm = unwrap_lm(lm)
    if not isinstance(lm, dspy.BaseLM):
        return
    if isinstance(lm.engine, EmbeddedEngine):
        await lm.engine.load_weights()
    state = _get_discovery_state(get_capability_key(lm))
    if state.is_done:
        return
    previous_error = state.error
    async with state.lock:
        if state.is_done:
            return
        if state.error and state.error is not previous_error:
            raise state.error  # The probe that held the lock failed.
        try:
            await _discover_capabilities(lm, context, send)
            state.is_done = True
        except (dspy.LMError, lm15.LM15Error) as error:
            if dspy.is_retryable_lm_error(error) and not is_unreachable(error):
                state.error = error
                raise  # Continuing could send a prefill that disables the model's thinking.
            # The caller's request will report the error. An unreachable server is probed again.
            state.is_done = not is_unreachable(error)


async def _discover_capabilities(lm: dspy.BaseLM, context: RunContext, send: Send) -> None:
    if isinstance(lm.engine, EmbeddedEngine):
        can_think = lm.engine.weights.template_can_think
    elif not (can_think := await _identify_server(lm)):
        await load_model_data(lm)
    if can_think and get_capabilities(lm).chat and not is_set_by_user(lm, "thinks"):
        await _probe_thinking(lm, context, send)


async def _identify_server(lm: dspy.BaseLM) -> bool:
    """Return whether `GET /models` identifies self-hosted software, and apply its capabilities."""
    capabilities = get_capabilities(lm)
    if not (isinstance(lm, dspy.LM) and (capabilities.self_hosted or capabilities.gateway)):
        return False
    replica_engine = lm.engine if isinstance(lm.engine, ReplicaEngine) else None
    engine = create_server_engine(lm) if isinstance(lm.engine, str) else replica_engine
    owners = OWNERS.keys() & await engine.list_owners() if engine else set()
    if owners:
        set_model_data(lm, {})  # The server may use the name of any hosted model.
    for owner in owners:
        update_capabilities(lm, f"the server reports owned_by={owner!r}", **OWNERS[owner])
    return bool(owners)


async def _probe_thinking(lm: dspy.BaseLM, context: RunContext, send: Send) -> None:
    for max_tokens in PROBE_MAX_TOKENS:
        settings = {"max_tokens": max_tokens, "temperature": 0, "stop": None}
        request = build_request(lm, PROBE_PROMPT, settings)
        response, *_ = await send(PendingRequest(lm, request, context))
        # The prompt contains no tag, so a tag in the reply is not a quotation.
        thinking, _ = split_thinking(response.text or "", thinks=True)
        if thinking or _has_thinking(response, may_be_hidden=False):
            _record_thinking(lm, "its reply to a probe began with thinking")
            return
        if response.finish_reason != "length":
            update_capabilities(lm, "it answered a probe without thinking", thinks=False)
            return
    if not is_repetitive(response.text or ""):
        _record_thinking(lm, f"it generated {max_tokens} tokens on a probe without answering")


def detect_thinking(lm: dspy.BaseLM, request: lm15.Request, response: lm15.Response) -> bool:
    """Return whether the model thinks on `request`, and correct `thinks` from `response`.

    Thinking confirms the capability for good. A reply with none corrects only an unconfirmed
    guess, so the value changes at most twice, even if the model skips thinking on easy prompts.
    """
    capabilities, config = get_capabilities(lm), request.config
    if not capabilities.chat or is_set_by_user(lm, "thinks"):
        return capabilities.thinks
    if config.reasoning:  # A setting of one call says nothing about the model's default.
        return not config.reasoning.is_off
    if (thinks := get_thinking_setting(config.extensions or {})) is not None:
        return thinks
    is_hosted = not capabilities.run_by_user
    prefill = request.messages[-1].text or "" if has_prefill(request) else ""
    may_be_suppressed = prefill or (config.response_format and not is_hosted)
    if _has_thinking(response, may_be_hidden=is_hosted, prefill=prefill):
        if capabilities.thinks or not mentions_tag(repr((request.system, request.messages))):
            _record_thinking(lm, "a reply began with its thinking")
    elif (
        capabilities.thinks
        and response.finish_reason == "stop"
        and not (may_be_suppressed or mentions_tag(response.text or ""))
    ):
        update_capabilities(lm, "a reply had no thinking", thinks=False)
        if is_hosted and not get_capabilities(lm).thinks:
            update_capabilities(lm, "it may think on a harder prompt", may_think=True)
    return get_capabilities(lm).thinks


def _record_thinking(lm: dspy.BaseLM, reason: str) -> None:
    update_capabilities(lm, reason, thinks=True)
    confirm_capability(lm, "thinks")


def _has_thinking(response: lm15.Response, *, may_be_hidden: bool, prefill: str = "") -> bool:
    """`may_be_hidden` is for hosted providers, which send an empty block for withheld thinking."""
    blocks = (part for part in response.message.parts if isinstance(part, lm15.ThinkingPart))
    if any(may_be_hidden or block.text.strip() for block in blocks):
        return True
    if (response.usage.reasoning_tokens or 0) > (0 if may_be_hidden else MAX_EMPTY_THINKING_TOKENS):
        return True
    return contains_thinking((response.text or "").removeprefix(prefill))

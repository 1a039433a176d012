"""The client: each sample's request passes through these stages, in this order.

1. budget: wait for capacity in the call's budget, and enforce its deadline.
2. cache: return the stored response, if there is one.
3. batch: merge equal requests into one request with `n`.
4. adapt: omit what the server rejects, and infer its capabilities from its errors.
5. prompt cache: mark shared prefixes, and wait for the request that writes a long one.
6. limit and retry: wait for a slot at the server, and retry transient errors.
7. engine: make one attempt, and measure its usage.

Each stage is one function below, and calls the next. `RunContext` is read once, on entry, and is
then passed as an argument. A probe of the server's capabilities enters at stage 4.
"""

import asyncio
import math
import zlib
from dataclasses import replace
from typing import Any

import dspy
from dspy import lm15

from thinktwice.backends import cache, dspy_internals
from thinktwice.backends.batching import generate_with_first_chunk_timeout, join_batch
from thinktwice.backends.capabilities import (
    confirm_capability,
    get_capabilities,
    is_set_by_user,
    update_capabilities,
)
from thinktwice.backends.cost_bound import prepare_cost_bound
from thinktwice.backends.discovery import detect_thinking, discover_server
from thinktwice.backends.engines import select_engine
from thinktwice.backends.engines.base import Engine
from thinktwice.backends.errors import is_overflow, is_timeout, is_unreachable, validate_response
from thinktwice.backends.fairness import (
    estimate_message_size,
    estimate_request_size,
    throttle_if_large,
)
from thinktwice.backends.identity import get_api_key
from thinktwice.backends.limiter import RetryPolicy, get_limiter
from thinktwice.backends.pricing import compute_cached_cost, has_user_price, validate_price
from thinktwice.backends.prompt_cache import find_cache_rules, use_prompt_cache
from thinktwice.backends.providers import Capabilities
from thinktwice.backends.request import PendingRequest, replace_config
from thinktwice.backends.request_adapter import (
    adapt_request,
    exceeds_token_limit,
    infer_capability_updates,
)
from thinktwice.backends.tracing import trace_requests
from thinktwice.backends.usage_meter import UsageMeter
from thinktwice.core.budget import BudgetTracker, get_budget_tracker
from thinktwice.core.context import RunContext, SampleContext, get_run_context
from thinktwice.core.redaction import redact_exception
from thinktwice.core.usage import Usage

_CALL_OPTIONS = frozenset({"cache", "rollout_id", *dspy_internals.CLIENT_KEYS})


@trace_requests
async def sample_response(lm: dspy.BaseLM, prompt: lm15.Request, **options: Any) -> lm15.Response:
    """Generate one response for the current sample, like `lm.acall`.

    Args:
        lm: The model. Its history, its callbacks and DSPy's usage tracker record the call.
        prompt: The request.
        options: `cache`, `rollout_id` and client settings, as `select_call_options` returns them.

    Returns:
        The response, which is neither empty, refused nor aborted.

    Raises:
        BudgetExceededError: The budget denied the request, or its deadline cancelled it.
        dspy.LMError: The request failed, after any retries.
    """
    pending = _create_pending_request(lm, prompt, options, get_run_context())
    response = await _send_within_budget(lm, pending)
    # This follows the budget stage, so that a deadline cannot discard a finished response.
    if pending.cache_key and not pending.usage.cached:
        # The cache holds no cost from a price that the user may change.
        usage = replace(pending.usage, cost=None) if has_user_price(lm) else pending.usage
        await cache.store_sample(pending.cache_key, response, usage)
    _record_sample(lm, pending, response)
    await throttle_if_large(estimate_message_size(response.message))  # The caller parses it next.
    return response


async def _send_within_budget(lm: dspy.BaseLM, pending: PendingRequest) -> lm15.Response:
    """Stage 1: reserve the request's tokens and cost, and charge its usage however it ends."""
    tracker, max_tokens = pending.budget_tracker, pending.request.config.max_tokens
    async with tracker.enforce_deadline():
        get_bound = await prepare_cost_bound(pending)  # An unknown price raises before any probe.
        await discover_server(lm, pending.context, _send_adapted)
        pending.sample.blocked_request = pending.request
        async with tracker.reserve(max_tokens, pending.sample.max_tokens, get_bound) as reservation:
            pending.sample.blocked_request = None
            pending.reservation = reservation
            pending.set_max_tokens(reservation.max_tokens)
            try:
                response = await _send_unless_cached(lm, pending)
                reservation.is_truncated = response.finish_reason == "length"
                return response
            finally:
                reservation.usage = pending.usage
                pending.sample.usages.append(pending.usage)


async def _send_unless_cached(lm: dspy.BaseLM, pending: PendingRequest) -> lm15.Response:
    """Stage 2: return the cached response or a valid new one, and add it to `lm.history`."""
    if pending.rollout_id is not None:
        pending.cache_key = cache.make_sample_key(pending.lm, pending.request, pending.rollout_id)
        if entry := await cache.load_sample(pending.cache_key):
            response, pending.usage = entry
            if pending.usage.cost is None or has_user_price(lm):
                cost = await compute_cached_cost(lm, pending.request, response)
                pending.usage = replace(pending.usage, cost=cost)
            dspy_internals.record_call(lm, pending.request, response, pending.usage)
            return response
    response = await _send_batched(pending)
    pending.usage += Usage(samples=1)
    # An invalid response is billed too, and may carry the prompt tokens of a batch.
    dspy_internals.record_call(lm, pending.request, response, pending.usage)
    validate_response(response, pending.request, chat=get_capabilities(pending.lm).chat)
    return response


async def _send_batched(pending: PendingRequest) -> lm15.Response:
    """Stage 3: take one choice of a batch if possible, and otherwise send the request alone."""
    if batch := join_batch(pending, _send_adapted):
        if response := await batch.wait_for_response(pending):
            return response
        pending.budget_tracker.raise_if_exhausted()
    response, *_ = await _send_adapted(pending)
    if batch and batch.reason_to_disable_n:
        update_capabilities(pending.lm, batch.reason_to_disable_n, n=False)
    return response


async def _send_adapted(pending: PendingRequest) -> list[lm15.Response]:
    """Stage 4: adapt the request to the server, and again after each error that suggests a fix.

    A capability update is recorded only after a request has succeeded with it.
    """
    lm, trial_updates = pending.lm, dict[str, Any]()
    while True:
        await throttle_if_large(estimate_request_size(pending.request))
        capabilities = get_capabilities(lm)
        if trial_updates:
            capabilities = replace(capabilities, **trial_updates)
        request = adapt_request(pending.request, capabilities)
        engine = pending.batch_engine or select_engine(lm, request, capabilities)
        can_stream = engine.can_stream(request) and capabilities.stream is not False
        rules = find_cache_rules(pending, engine, capabilities)
        try:
            async with use_prompt_cache(pending, request, rules, can_stream) as (request, plan):
                is_writer = bool(plan and plan.on_cached)
                streamed = can_stream and (
                    is_writer or _should_stream(pending, request, capabilities)
                )
                responses = await _send_with_retries(pending, engine, request, streamed)
        except dspy.LMError as error:
            redact_exception(error, get_api_key(lm), lm.kwargs)
            if exceeds_token_limit(error, request):
                pending.set_max_tokens(
                    None
                )  # The server's own limit is lower, so ours still holds.
                continue
            updates = infer_capability_updates(error, request, capabilities, streamed=streamed)
            is_rejection = isinstance(error, dspy.LMInvalidRequestError) and not is_overflow(error)
            if not updates and is_rejection and plan and plan.has_edited_body:
                updates = {"prompt_cache": False}  # A gateway's error may not name the field.
            if not updates or any(is_set_by_user(lm, name) for name in updates):
                raise
            if updates in ({"prefill": False}, {"top_logprobs": 0}):  # No retry can confirm these.
                update_capabilities(lm, "the server rejected a request for that reason", **updates)
            trial_updates |= updates
        else:
            if streamed:
                confirm_capability(lm, "stream")
            if trial_updates:
                reason = "a request failed, and succeeded with that change"
                update_capabilities(lm, reason, **trial_updates)
            return responses


async def _send_with_retries(
    pending: PendingRequest, engine: Engine, request: lm15.Request, streamed: bool
) -> list[lm15.Response]:
    """Stage 6: make each attempt in a slot of the server's limiter, and back off between them."""
    limiter = get_limiter(pending.lm)
    policy = RetryPolicy(limiter, pending.lm.num_retries, is_batch=pending.choice_count > 1)
    is_retry = False
    while True:
        async with limiter.acquire_slot(is_retry=is_retry):
            if not is_retry:
                pending.usage += Usage(requests=1)
            try:
                responses = await _call_engine(pending, engine, request, streamed)
            except dspy.LMError as error:
                if (delay := policy.record_failure(error)) is None:
                    raise
            else:
                limiter.record_success()
                return responses
        await asyncio.sleep(delay)
        is_retry = True


async def _call_engine(
    pending: PendingRequest, engine: Engine, request: lm15.Request, streamed: bool
) -> list[lm15.Response]:
    """Stage 7: make one attempt, and add its reported or estimated usage to `pending.usage`."""
    if pending.reservation:
        pending.budget_tracker.reserve_retry(pending.reservation, pending.usage.cost or 0)
    meter = UsageMeter(pending, request, engine)
    progress = meter.progress if streamed else None
    try:
        with dspy_internals.error_boundary(request.model, provider=engine.provider):
            generation = engine.send_request(request, pending.context, progress)
            if progress and pending.choice_count > 1:
                generation = generate_with_first_chunk_timeout(generation, progress)
            responses = await generation
    except asyncio.CancelledError:
        pending.usage += replace(meter.estimate_usage(streamed=streamed), cancelled=1)
        raise
    except dspy.LMError as error:
        # A provider bills a stream that fails midway, and a request that times out.
        if meter.progress.token_count or (is_timeout(error) and not is_unreachable(error)):
            pending.usage += meter.estimate_usage(streamed=streamed)
        raise
    pending.usage += meter.record_response(responses[0])
    return responses


async def wait_until_ready(lm: dspy.BaseLM) -> None:
    """Run discovery for `lm`. Until then, `get_capabilities` returns only the defaults."""
    tracker = get_budget_tracker()
    async with tracker.enforce_deadline():
        if tracker.has_cost_limit:
            await validate_price(lm)
        await discover_server(lm, get_run_context(), _send_adapted)


async def is_thinking_model(lm: dspy.BaseLM | None) -> bool:
    """Return whether `lm` generates thinking before its reply. This may send a probe request."""
    if not isinstance(lm, dspy.BaseLM):
        return False
    await wait_until_ready(lm)
    return get_capabilities(lm).thinks


def select_call_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return those of a predictor's `options` that configure the call and not the request."""
    return {name: options[name] for name in options.keys() & _CALL_OPTIONS}


def _create_pending_request(
    lm: dspy.BaseLM, request: lm15.Request, options: dict[str, Any], context: RunContext
) -> PendingRequest:
    """Give the request the rollout id, the seed and the logprobs of the current sample."""
    sample, config = context.sample or SampleContext(), request.config
    outer_rollout_id = options.get("rollout_id")
    if outer_rollout_id is None:
        outer_rollout_id = lm.kwargs.get("rollout_id")
    is_greedy = sample.temperature == 0 and config.temperature == 0
    rollout_id = repr((outer_rollout_id, () if is_greedy else sample.path))

    changes = {}
    if config.seed is not None and sample.path:
        changes["seed"] = zlib.crc32(f"{config.seed} {rollout_id}".encode()) >> 1
    if sample.logprobs and config.logprobs is None:
        changes["logprobs"] = 2

    client_settings = {name: options[name] for name in options.keys() & dspy_internals.CLIENT_KEYS}
    use_cache = lm.cache if options.get("cache") is None else options["cache"]
    return PendingRequest(
        lm.copy(**client_settings) if client_settings else lm,
        replace_config(request, **changes),
        context,
        context.budget_tracker or BudgetTracker(),
        sample,
        rollout_id if use_cache and cache.can_store_samples(lm) else None,
    )


def _record_sample(lm: dspy.BaseLM, pending: PendingRequest, response: lm15.Response) -> None:
    sample, request = pending.sample, pending.request
    sample.responses.append(response)
    sample.uncached |= pending.cache_key is None
    sample.thinking |= detect_thinking(lm, request, response)
    is_greedy = request.config.temperature == 0
    if is_greedy and "temperature" not in get_capabilities(pending.lm).refused:
        sample.greedy_prompts.append((request.system, request.messages))


def _should_stream(
    pending: PendingRequest, request: lm15.Request, capabilities: Capabilities
) -> bool:
    if capabilities.stream is not None:
        return capabilities.stream
    if pending.context.on_text:
        return True
    if request.config.logprobs is not None:
        return False  # llama.cpp drops the logprobs of the tokens that it buffers in a stream.
    # A stream reports the usage so far if a deadline cancels the request.
    has_deadline = pending.budget_tracker.get_remaining().seconds < math.inf
    return has_deadline or capabilities.thinks

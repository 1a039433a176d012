"""The "batch" stage: merge equal requests into one with `n`, so that the prompt is billed once.

Each sample makes its own request, which lets a vote wrap any module.
"""

import asyncio
import re
from collections.abc import Awaitable
from dataclasses import asdict, replace

import dspy
from dspy import lm15

from thinktwice.backends.capabilities import (
    confirm_capability,
    get_capabilities,
    get_capability_key,
)
from thinktwice.backends.engines import overrides_call
from thinktwice.backends.engines.base import StreamProgress
from thinktwice.backends.engines.hosted import create_choices_engine
from thinktwice.backends.errors import is_timeout
from thinktwice.backends.request import PendingRequest, Send, replace_config
from thinktwice.core.budget import BudgetTracker
from thinktwice.core.context import get_preparing_samples
from thinktwice.core.event_loop import cancel_tasks, sleep_past_callbacks
from thinktwice.core.process_state import cache_per_process
from thinktwice.core.usage import Usage

BATCH_WINDOW_SECONDS = 0.025
MAX_BATCH_SIZE = 64
FIRST_CHUNK_TIMEOUT_SECONDS = 30
"""Some providers hang on `n`. After this time with no chunk, each sample is requested alone."""
_PARAMETER_N = re.compile(r"(?<![\w\\])n(?!\w)")


def join_batch(pending: PendingRequest, send: Send) -> Batch | None:
    """Add `pending` to an open or a new batch, which calls `send`. None if it cannot be batched."""
    capabilities, request = get_capabilities(pending.lm), pending.request
    if not (capabilities.n and pending.sample.path and request.config.temperature):
        return None
    if capabilities.thinks or request.tools or overrides_call(pending.lm):
        return None
    tracker = pending.budget_tracker
    # An LM is compared by value, because the settings of a call give each sample its own copy.
    lm_key = (get_capability_key(pending.lm), pending.lm.kwargs)
    key = (lm_key, replace_config(request, seed=None), tracker.budgeted_trackers)
    open_batches = _get_open_batches().setdefault(tracker.outermost, [])
    for batch in open_batches:
        if batch.key == key and len(batch.members) < MAX_BATCH_SIZE:
            break
    else:
        batch = Batch(key, tracker.outermost, send)
        open_batches.append(batch)
    batch.members.append(pending)
    return batch


@cache_per_process
def _get_open_batches() -> dict[BudgetTracker, list[Batch]]:
    """Return the batches that still accept members, by the tracker of their top-level call."""
    return {}


class Batch:
    """Collects members for `BATCH_WINDOW_SECONDS`, and then sends one request for all of them."""

    def __init__(self, key: object, outermost_tracker: BudgetTracker, send: Send) -> None:
        self.key, self._outermost_tracker = key, outermost_tracker
        self.members: list[PendingRequest] = []
        self.reason_to_disable_n: str | None = None
        self._shared_request: PendingRequest | None = None
        self._responses: dict[PendingRequest, lm15.Response] = {}
        self._remaining_usage = lm15.Usage()
        self._task = asyncio.create_task(self._send_shared_request(send))

    async def wait_for_response(self, member: PendingRequest) -> lm15.Response | None:
        """Return the choice of `member`, or None if it has to send its own request.

        Cancelling the last member cancels the shared request.
        """
        try:
            await asyncio.wait([self._task])
        finally:
            self.members.remove(member)
            if not self.members and not self._task.done():
                self._close_batch()
                await cancel_tasks([self._task])
            response = self._take_share(member) if self._task.done() else None
        self._task.result()
        return response

    def _take_share(self, member: PendingRequest) -> lm15.Response | None:
        """Charge `member` its share of the request, and return its response with that usage.

        The first gets the prompt tokens and the cost. Only the sum of the lengths is reported, so
        the completion tokens are split equally.
        """
        response, shared = self._responses.get(member), self._shared_request
        if not shared or (self._responses and not response):
            return None
        share_count = 1 + sum(other in self._responses for other in self.members)
        token_count = shared.usage.completion_tokens
        share = token_count and token_count // share_count
        member.usage += replace(shared.usage, completion_tokens=share)
        shared.usage = Usage(completion_tokens=token_count and token_count - (share or 0))
        usage, self._remaining_usage = _split_usage(self._remaining_usage, share_count)
        return response and replace(response, usage=usage)

    async def _send_shared_request(self, send: Send) -> None:
        """Assign the choices to the members. After a failure, no member has one."""
        await sleep_past_callbacks(BATCH_WINDOW_SECONDS)
        self._close_batch()
        members = list(self.members)
        first, count = members[0], len(members)
        if count == 1:
            return
        engine = create_choices_engine(first.lm, first.request, count, get_capabilities(first.lm))
        if engine is None:
            return
        self._shared_request = replace(
            first, choice_count=count, batch_engine=engine, usage=Usage()
        )
        get_preparing_samples().difference_update(member.sample for member in members)
        try:
            responses = await send(self._shared_request)
        except dspy.LMError as error:
            if is_timeout(error):
                self.reason_to_disable_n = "a request with n timed out, and one without succeeded"
            elif _PARAMETER_N.search(str(error)):
                self.reason_to_disable_n = "the server rejected n"
            return
        if len(responses) < count:
            self.reason_to_disable_n = "the server sent fewer choices than n"
        else:
            confirm_capability(first.lm, "n")
        self._responses = dict(zip(members, responses, strict=False))
        self._remaining_usage = responses[0].usage

    def _close_batch(self) -> None:
        open_batches = _get_open_batches().get(self._outermost_tracker, [])
        if self in open_batches:
            open_batches.remove(self)
            if not open_batches:
                del _get_open_batches()[self._outermost_tracker]


def _split_usage(usage: lm15.Usage, share_count: int) -> tuple[lm15.Usage, lm15.Usage]:
    """Return one share, which has all the input tokens, and the remainder."""
    share, remainder = {}, {}
    for name, tokens in asdict(usage).items():
        if tokens is not None and name != "total_tokens":
            is_output = name in ("output_tokens", "reasoning_tokens", "output_audio_tokens")
            share[name] = tokens // share_count if is_output else tokens
            remainder[name] = tokens - share[name]
    return lm15.Usage(**share), lm15.Usage(**remainder)


async def generate_with_first_chunk_timeout[T](
    generation: Awaitable[T], progress: StreamProgress
) -> T:
    """Await `generation`, and cancel it if `progress` receives no chunk in time."""
    timeout = asyncio.timeout(None)

    def expire_if_not_started() -> None:
        if not progress.has_started:
            timeout.reschedule(0)

    timer = asyncio.get_running_loop().call_later(
        FIRST_CHUNK_TIMEOUT_SECONDS, expire_if_not_started
    )
    try:
        async with timeout:
            return await generation
    except TimeoutError:
        raise lm15.TimeoutError(
            f"A request with n timed out: no chunk arrived in {FIRST_CHUNK_TIMEOUT_SECONDS} s."
        ) from None
    finally:
        timer.cancel()

"""The "limit and retry" stage: one request queue for each server, and the retry policy.

Providers rate-limit each model separately, so each model has its own queue before its server's.
"""

import asyncio
import logging
import math
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from copy import copy

import dspy

from thinktwice.backends.errors import is_timeout, is_unreachable
from thinktwice.backends.identity import get_provider, get_server_id
from thinktwice.core.event_loop import await_on_background_loop, call_soon, run_on_background_loop
from thinktwice.core.process_state import cache_server_state

logger = logging.getLogger(__name__)

DEFAULT_MAX_CONCURRENT = 256
WARN_AFTER_SECONDS = 10
CANCEL_RELEASE_DELAY_SECONDS = 0.2
"""How long a cancelled request keeps its slot. The server needs time to detect the disconnect, and
the queued requests are often about to be cancelled too."""
MAX_BACKOFF_SECONDS = 8
MAX_RETRY_AFTER_SECONDS = 300
MAX_CONCURRENCY_RETRIES = 10
"""For rate limits that our other requests caused. These do not count towards `num_retries`."""
MAX_CONSECUTIVE_RATE_LIMITS = 3


class Limiter:
    """Limits the requests in flight. Rate limits lower the limit, and successes raise it again."""

    def __init__(self, name: str, parent: Limiter | None = None) -> None:
        self.name, self.parent = name, parent
        self.max_concurrent = _get_default_max_concurrent()
        self.in_flight_count = 0
        self.waiters: deque[asyncio.Future[None]] = deque()
        self.has_responded = False
        """Whether any request of this process has succeeded."""
        self.consecutive_rate_limits = 0
        """Counts only the rate limits that occurred with no other request in flight."""
        self._adaptive_limit = math.inf
        self._paused_until = self._increase_after = 0.0
        self._success_count, self._increment = 0, 1

    @property
    def limit(self) -> int:
        return int(min(self.max_concurrent, self._adaptive_limit))

    @asynccontextmanager
    async def acquire_slot(self, *, is_retry: bool = False) -> AsyncIterator[None]:
        """Hold a slot, on the background loop. A retry goes to the front of the queue."""
        slot = _Slot(self)
        try:
            await slot.acquire(is_retry)
            yield
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(CANCEL_RELEASE_DELAY_SECONDS, slot.release)
            raise
        except BaseException:
            slot.release()
            raise
        slot.release()

    @contextmanager
    def acquire_slot_blocking(self) -> Iterator[None]:
        with _Slot(self) as slot:
            run_on_background_loop(slot.acquire())
            yield

    @asynccontextmanager
    async def acquire_slot_from_any_loop(self) -> AsyncIterator[None]:
        with _Slot(self) as slot:
            await await_on_background_loop(slot.acquire())
            yield

    def record_rate_limit(self, pause_seconds: float) -> bool:
        """Lower the limit to the number of other requests in flight, or pause if there are none.

        Returns:
            Whether other requests are in flight.
        """
        other_count, now = self.in_flight_count - 1, time.monotonic()
        if now >= self._increase_after:
            logger.info("%s is rate limiting, so fewer requests are sent at once.", self.name)
        self._adaptive_limit = min(self.limit, max(other_count, 1))
        self._increase_after = now + max(pause_seconds, 1)
        self._success_count, self._increment = 0, 1
        if other_count > 0:
            return True
        self.consecutive_rate_limits += 1
        if pause_seconds > WARN_AFTER_SECONDS:
            logger.warning("%s is rate limiting; pausing for %d s.", self.name, pause_seconds)
        self._paused_until = now + pause_seconds
        asyncio.get_running_loop().call_later(pause_seconds, self.admit_waiters)
        return False

    def record_success(self) -> None:
        """After `limit` successes with no rate limit, raise the limit and double the increment."""
        self.has_responded, self.consecutive_rate_limits = True, 0
        if self._adaptive_limit < self.max_concurrent and time.monotonic() >= self._increase_after:
            self._success_count += 1
            if self._success_count >= self._adaptive_limit:
                self._adaptive_limit += self._increment
                self._success_count, self._increment = 0, 2 * self._increment

    def admit_waiters(self) -> None:
        if time.monotonic() < self._paused_until:
            return
        while self.waiters and self.in_flight_count < self.limit:
            if not (waiter := self.waiters.popleft()).done():
                self.in_flight_count += 1
                waiter.set_result(None)

    def fail_waiters(self, error: Exception) -> None:
        """Raise `error` in every queued request, when the server rejects all requests."""
        self.consecutive_rate_limits = 0
        while self.waiters:
            if not (waiter := self.waiters.popleft()).done():
                waiter.set_exception(copy(error))


class _Slot:
    """One request's entry in a limiter and in its parent, from queueing until release."""

    def __init__(self, limiter: Limiter) -> None:
        self._limiter, self._is_released = limiter, False
        self._waiter: asyncio.Future[None] | None = None
        self._parent_slot = limiter.parent and _Slot(limiter.parent)

    async def acquire(self, is_retry: bool = False) -> None:
        if self._is_released:  # The caller, on another thread, was cancelled before this started.
            raise asyncio.CancelledError
        waiters, self._waiter = self._limiter.waiters, asyncio.get_running_loop().create_future()
        (waiters.appendleft if is_retry else waiters.append)(self._waiter)
        self._limiter.admit_waiters()
        await self._waiter
        if self._parent_slot:
            await self._parent_slot.acquire(is_retry)

    def release(self) -> None:
        self._is_released, waiter = True, self._waiter
        if self._parent_slot:
            self._parent_slot.release()
        if waiter and not waiter.cancel() and not waiter.cancelled() and not waiter.exception():
            self._limiter.in_flight_count -= 1
            self._limiter.admit_waiters()

    def __enter__(self) -> _Slot:
        return self

    def __exit__(self, *exc_info: object) -> None:
        call_soon(self.release)


class RetryPolicy:
    """Decides whether and when to retry one request."""

    def __init__(self, limiter: Limiter, max_retries: int, *, is_batch: bool) -> None:
        self._limiter, self._max_retries, self._is_batch = limiter, max_retries, is_batch
        self._failure_count = self._concurrency_retry_count = 0

    def record_failure(self, error: dspy.LMError) -> float | None:
        """Return the delay in seconds before the next attempt, or None if `error` is final."""
        limiter, delay = self._limiter, error.retry_after
        if delay is None:
            exponent = max(self._failure_count, limiter.consecutive_rate_limits)
            delay = min(2**exponent, MAX_BACKOFF_SECONDS)
        if delay > MAX_RETRY_AFTER_SECONDS or not self._is_retryable(error):
            return None
        # A request on its last attempt must not pause later requests for long.
        pause = delay if self._failure_count < self._max_retries else min(delay, 1)
        is_too_concurrent = isinstance(error, dspy.LMRateLimitError) and limiter.record_rate_limit(
            pause
        )
        if is_too_concurrent and self._concurrency_retry_count < MAX_CONCURRENCY_RETRIES:
            self._concurrency_retry_count += 1
        else:
            self._failure_count += 1
        if limiter.consecutive_rate_limits > max(self._max_retries, MAX_CONSECUTIVE_RATE_LIMITS):
            limiter.fail_waiters(error)
            return None
        return None if self._failure_count > self._max_retries else delay

    def _is_retryable(self, error: dspy.LMError) -> bool:
        # If no connection has ever succeeded, a wrong URL is more likely than an outage.
        never_connected = is_unreachable(error) and not self._limiter.has_responded
        batch_timed_out = self._is_batch and is_timeout(error)
        return dspy.is_retryable_lm_error(error) and not never_connected and not batch_timed_out


def get_limiter(lm: dspy.BaseLM) -> Limiter:
    """Return the limiter of the model of `lm`, whose parent is the limiter of its server.

    If the LMs of one server differ in `max_concurrent`, the most recently used value applies.
    """
    server_limiter = _get_named_limiter(get_server_id(lm) or get_provider(lm))
    limiter = _get_named_limiter(lm.model, server_limiter)
    max_concurrent = getattr(lm, "max_concurrent", None) or server_limiter.max_concurrent
    limiter.max_concurrent = server_limiter.max_concurrent = max_concurrent
    return limiter


_get_named_limiter = cache_server_state(Limiter)


def _get_default_max_concurrent() -> int:
    """Use at most a quarter of the process's file descriptors."""
    if sys.platform == "win32":
        return DEFAULT_MAX_CONCURRENT
    import resource

    file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if file_limit < 0:  # unlimited
        return DEFAULT_MAX_CONCURRENT
    return max(1, min(DEFAULT_MAX_CONCURRENT, file_limit // 4))

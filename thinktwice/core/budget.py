"""Budgets, and the tracker that counts a call's usage and enforces them."""

import asyncio
import math
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import dspy

from thinktwice.core.context import get_run_context
from thinktwice.core.errors import ConfigError, ThinkTwiceError, validate_count
from thinktwice.core.threads import run_in_thread
from thinktwice.core.usage import Usage

GRACE_SECONDS = 0.1
"""Extra time past a deadline, for a user's module to return the answer of a method inside it."""
MIN_TOKEN_SHARE = 32_768
"""Under a cost limit, a request with no `max_tokens` gets this many, if the budget affords them."""
COST_SHARE_COUNT = 8
"""It gets more only if the budget affords as many for this number of requests."""
COST_TOLERANCE = 1e-12
"""The US dollars by which floating-point error may inflate a sum of reservations."""


@dataclass(frozen=True, kw_only=True)
class Budget:
    """A hard limit on each top-level call, shared by the modules nested in it.

    A call that reaches a limit returns its best answer so far. Under `cost`, these rules apply:

    - Each request reserves its worst case: the whole prompt at the cache-write price, and all of
      `max_tokens`. It waits while other requests hold the rest of the budget, and its `max_tokens`
      is lowered to what remains.
    - A cache hit is never assumed. For a long prompt, allow for the expected cost plus one uncached
      request; the samples then run one at a time.
    - A request with no `max_tokens` gets 32,768 tokens or an eighth of the remaining budget,
      whichever is more.
    - A prompt counts as one token per byte until the server has reported the length of the same
      text. That is about four times too high for English: 80 KB at $2.50 per million tokens needs
      $0.20 to start. An attachment counts as 8,192 tokens, so a longer one can exceed the limit.
    - `max_output_tokens` is rejected, as is a token limit, `n` or `service_tier` in `extra_body`,
      because they would override the reservation.
    - The limit does not count a provider's fees for hosted tools, tokens generated after a timeout
      or a cancellation, or the request that detects a thinking model on your own server.

    Args:
        samples: The maximum number of completions, for any purpose. None means no limit.
        tokens: The maximum number of generated tokens. None means no limit.
        seconds: The deadline, at which the requests in flight are cancelled. None means no limit.
        cost: The maximum cost in US dollars. Every model must have a known price. None means no
            limit.

    Example:
        ```python
        solve = SelfConsistency("question -> answer: int", budget=Budget(seconds=10))
        ```
    """

    samples: int | None = None
    tokens: int | None = None
    seconds: float | None = None
    cost: float | None = None

    def __post_init__(self) -> None:
        for name in ("samples", "tokens"):
            if getattr(self, name) is not None:
                validate_count(f"Budget's {name}", getattr(self, name))
        for name, value in (("seconds", self.seconds), ("cost", self.cost)):
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if isinstance(value, int) and value > sys.float_info.max:
                raise ConfigError(f"Budget's {name} must be a number above 0 that fits a float.")
            if value is not None and not (is_number and value > 0):
                raise ConfigError(f"Budget's {name} must be a number above 0, not {value!r}.")


class BudgetExceededError(ThinkTwiceError):
    """No further request may start. Modules catch it and return their best answer so far."""


class RemainingBudget(NamedTuple):
    """The remaining amounts of a budget. An amount with no limit is infinite."""

    samples: float = math.inf
    tokens: float = math.inf
    seconds: float = math.inf


_UNLIMITED = RemainingBudget()
_NO_BUDGET = Budget()


class CostBound(NamedTuple):
    """The worst-case cost of a request, in US dollars. The default is a request that is free.

    Args:
        fixed_cost: The cost that `max_tokens` does not limit, which is mainly the prompt's.
        token_cost: The cost of each generated token.
        min_tokens: The lowest `max_tokens` that the server accepts.
        max_tokens: The most tokens that the model can generate.
    """

    fixed_cost: float = 0
    token_cost: float = 0
    min_tokens: int = 1
    max_tokens: float = math.inf

    def compute_cost(self, token_count: float) -> float:
        return self.fixed_cost + (self.token_cost and self.token_cost * token_count)

    def limit_tokens(self, max_tokens: float, remaining_cost: float) -> float:
        """Return `max_tokens`, or fewer if `remaining_cost` requires it; 0 if it affords none."""
        if self.compute_cost(min(self.min_tokens, max_tokens)) > remaining_cost:
            return 0
        if not self.token_cost or remaining_cost == math.inf:
            return max_tokens
        affordable_tokens = (remaining_cost - self.fixed_cost) // self.token_cost
        if max_tokens == math.inf:  # Reserving all of the budget would block every other request.
            share = max(MIN_TOKEN_SHARE, affordable_tokens // COST_SHARE_COUNT, self.min_tokens)
            max_tokens = min(share, self.max_tokens)
        return min(max_tokens, affordable_tokens)


@dataclass
class Reservation:
    """The capacity reserved for one request. The holder sets `usage` before releasing it."""

    max_tokens: int | None
    cost_bound: CostBound
    usage: Usage = field(default_factory=Usage)
    is_truncated: bool = False
    """Whether the reply reached `max_tokens`. Its share of a batch's tokens may not show that."""
    retried_cost: float = 0
    """The estimated cost of the attempts that failed, which is reserved in addition."""
    retry_count: int = 0
    """How many of those were billed. Each reserves the prompt too, since an estimate can be low."""

    @property
    def cost(self) -> float:
        retry_cost = self.retried_cost + self.retry_count * self.cost_bound.fixed_cost
        return self.cost_bound.compute_cost(self.max_tokens or 0) + retry_cost

    def compute_charged_cost(self, current_bound: CostBound) -> float:
        """Return the reported cost, or in place of an estimate the worst case of its tokens."""
        usage = self.usage
        if usage.cost is None:
            return self.cost
        if usage.estimated:
            bound = min(self.cost_bound, current_bound)
            worst_cost = bound.compute_cost(usage.completion_tokens or 0)
            return max(usage.cost, worst_cost + self.retry_count * bound.fixed_cost)
        return usage.cost


class BudgetTracker:
    """Counts the usage of one call, and enforces its budget and those of the enclosing calls.

    Args:
        budget: The limits of this call, if it has any.
        parent: The tracker of the enclosing call, which is also charged for every request.
    """

    def __init__(self, budget: Budget | None = None, parent: BudgetTracker | None = None) -> None:
        self._budget = budget or _NO_BUDGET
        self._lineage: list[BudgetTracker] = [self, *(parent._lineage if parent else ())]
        self.budgeted_trackers: list[BudgetTracker] = [self] * bool(budget) + (
            parent.budgeted_trackers if parent else []
        )
        """The trackers that have a budget, from this one outwards."""
        self._changed: asyncio.Event = parent._changed if parent else asyncio.Event()
        self._start_time = time.monotonic()
        self._end_time: float | None = None
        self._usage = Usage()
        self._charged_tokens = self._reserved_tokens = self._in_flight_count = 0
        self._charged_cost = self._reserved_cost = 0.0
        self.prompt_usages: dict[int, Any] = {}
        """In the outermost tracker, the latest `lm15.Usage` for the hash of each prompt."""
        self.reported_usages: list[Any] = []
        """In the outermost tracker, the `lm15.Usage` of each response."""
        self.prompt_words: dict[str, dict[int, Counter[bytes]]] = {}
        """In the outermost tracker, the words of each model's first long prompts, by that hash."""
        self.hit_limit = False
        """Whether a budget denied or truncated a request of this call."""
        self.cost_denial = ""
        """The message of the latest request of this call that a cost limit denied."""
        self.failures: set[Exception] = set()
        """One for each sample that failed, however many nested calls it ended."""
        self.reached_limits: set[str] = set()
        """The fields of `Budget` that were reached in this call, whichever budget set them."""
        self._has_failed_request = False

    @property
    def outermost(self) -> BudgetTracker:
        return self._lineage[-1]

    @property
    def spent(self) -> Usage:
        return replace(self._usage, seconds=(self._end_time or time.monotonic()) - self._start_time)

    @property
    def limits(self) -> list[tuple[float | None, ...]]:
        """The `samples`, `tokens` and any `cost` of each budget, from this call outwards."""
        budgets = (tracker._budget for tracker in self.budgeted_trackers)
        return [(b.samples, b.tokens, *filter(None, [b.cost])) for b in budgets]

    @property
    def has_cost_limit(self) -> bool:
        return any(tracker._budget.cost for tracker in self.budgeted_trackers)

    @property
    def remaining_cost(self) -> float:
        """The US dollars that this budget and the enclosing ones still allow, or infinity."""
        return min((item._own_remaining_cost for item in self.budgeted_trackers), default=math.inf)

    @property
    def _own_remaining_cost(self) -> float:
        return (self._budget.cost or math.inf) - self._charged_cost

    @property
    def exhausted(self) -> bool:
        return min(self.get_remaining()) <= 0 or any(tracker._end_time for tracker in self._lineage)

    @property
    def is_interrupted(self) -> bool:
        """Whether a failure, a deadline, a cost limit or an enclosing budget affected this call.

        Its own `samples` and `tokens` do not count, since they apply equally on every run. Its own
        `cost` does, since prices and the provider's prompt cache change between runs.
        """
        if self.failures or self._has_failed_request or self.reached_limits & {"seconds", "cost"}:
            return True
        own, overall = self._get_own_remaining(), self.get_remaining()
        return any(getattr(overall, name) < getattr(own, name) for name in self.reached_limits)

    def get_remaining(self) -> RemainingBudget:
        """Return the minimum of each amount over this budget and the enclosing ones."""
        if not self.budgeted_trackers:
            return _UNLIMITED
        amounts = [tracker._get_own_remaining() for tracker in self.budgeted_trackers]
        return RemainingBudget(*map(min, zip(*amounts, strict=True)))

    def _get_own_remaining(self) -> RemainingBudget:
        return RemainingBudget(
            (self._budget.samples or math.inf) - self._usage.samples,
            (self._budget.tokens or math.inf) - self._charged_tokens,
            (self._budget.seconds or math.inf) - (time.monotonic() - self._start_time),
        )

    def close(self) -> None:
        """End the call, so that its threads that are still running can start no more requests."""
        self._end_time = self._end_time or time.monotonic()
        # A method may stop at its own budget without having a request denied.
        self.record_limits(*_list_reached_limits(self._get_own_remaining()))

    def add_usage(self, usage: Usage) -> None:
        for tracker in self._lineage:
            tracker._usage += usage

    def record_failure(self, failure: Exception) -> None:
        for tracker in self._lineage:
            tracker.failures.add(failure)

    def enforce_deadline(self, grace: float = 0) -> AbstractAsyncContextManager[None]:
        """Cancel the block `grace` seconds after the deadline, and raise `BudgetExceededError`."""
        seconds = self.get_remaining().seconds
        if seconds == math.inf:
            return nullcontext()
        return self._enforce_timeout(max(seconds, 0) + grace)

    @asynccontextmanager
    async def _enforce_timeout(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            self._record_exhaustion()
            self.record_limits("seconds")
            tightest = min(
                self.budgeted_trackers, key=lambda tracker: tracker._get_own_remaining().seconds
            )
            raise BudgetExceededError(
                f"Budget(seconds={tightest._budget.seconds}) expired."
            ) from None

    def raise_if_exhausted(self) -> None:
        if self.exhausted:
            self._record_exhaustion()
            limits = ", ".join(
                f"{name}={getattr(tracker._budget, name)}"
                for tracker in self.budgeted_trackers
                for name in _list_reached_limits(tracker._get_own_remaining())
            )
            raise BudgetExceededError(
                f"Budget({limits}) is exhausted." if limits else "The call has already returned."
            )

    @asynccontextmanager
    async def reserve(
        self,
        max_tokens: int | None,
        sample_max_tokens: int | None = None,
        get_cost_bound: Callable[[], CostBound] | None = None,
    ) -> AsyncIterator[Reservation]:
        """Reserve capacity for one request, and wait if other requests have reserved the rest.

        Args:
            max_tokens: The request's own limit.
            sample_max_tokens: The sample's share of a token budget, used if `max_tokens` is None.
            get_cost_bound: Returns the request's worst case, which may fall while it waits.

        Yields:
            The reservation, whose `max_tokens` is the limit to send.
        """
        max_tokens, get_cost_bound = max_tokens or sample_max_tokens, get_cost_bound or CostBound
        while True:
            self.raise_if_exhausted()
            cost_bound = get_cost_bound()
            token_limit = min(max_tokens or math.inf, self.get_remaining().tokens)
            allowed_tokens = cost_bound.limit_tokens(token_limit, self.remaining_cost)
            min_tokens = min(cost_bound.min_tokens, token_limit)
            cost = cost_bound.compute_cost(allowed_tokens or min_tokens)
            if self._has_capacity(allowed_tokens, cost):
                break
            self._changed.clear()
            await self._changed.wait()
        if not allowed_tokens:
            raise self._deny_cost(cost)
        reservation = Reservation(
            None if allowed_tokens == math.inf else int(allowed_tokens), cost_bound
        )
        reserved_tokens = reservation.max_tokens or 0
        for tracker in self.budgeted_trackers:
            tracker._in_flight_count += 1
            tracker._reserved_tokens += reserved_tokens
            tracker._reserved_cost += reservation.cost
        try:
            yield reservation
        except dspy.LMError:
            for tracker in self._lineage:  # The caller may fall back, and report no failure.
                tracker._has_failed_request = True
            raise
        finally:
            used_tokens = reservation.usage.completion_tokens
            charged_cost = reservation.compute_charged_cost(get_cost_bound())
            for tracker in self.budgeted_trackers:
                tracker._in_flight_count -= 1
                tracker._reserved_tokens -= reserved_tokens
                tracker._charged_tokens += reserved_tokens if used_tokens is None else used_tokens
                tracker._reserved_cost -= reservation.cost
                tracker._charged_cost += charged_cost
            self.add_usage(reservation.usage)
            if reservation.max_tokens != max_tokens and used_tokens == reservation.max_tokens:
                self._record_exhaustion()
            is_capped = reserved_tokens != max_tokens or reserved_tokens == sample_max_tokens
            may_be_truncated = used_tokens is None or used_tokens >= reserved_tokens
            if reserved_tokens and is_capped and (may_be_truncated or reservation.is_truncated):
                if allowed_tokens == token_limit:
                    self.record_limits("tokens")
                else:
                    self._record_cost_limit(cost)
            self._changed.set()

    def reserve_retry(self, reservation: Reservation, billed_cost: float) -> None:
        """Add the `billed_cost` of the failed attempts to `reservation`, or deny the next attempt.

        It also denies an attempt whose reservation a failed batch has since spent.
        """
        added_cost = max(0, billed_cost - reservation.retried_cost)
        if added_cost:
            added_cost += reservation.cost_bound.fixed_cost
        for tracker in self.budgeted_trackers:
            required_cost = tracker._reserved_cost + added_cost
            if required_cost > tracker._own_remaining_cost + COST_TOLERANCE:
                raise self._deny_cost(required_cost)
        if added_cost:
            reservation.retried_cost = billed_cost
            reservation.retry_count += 1
        for tracker in self.budgeted_trackers:
            tracker._reserved_cost += added_cost

    def _deny_cost(self, cost: float) -> BudgetExceededError:
        """The budget is not exhausted, since it may still afford a cheaper request."""
        self._record_cost_limit(cost)
        tightest = min(self.budgeted_trackers, key=lambda item: item._own_remaining_cost)
        message = (
            f"Budget(cost={tightest._budget.cost}) has ${self.remaining_cost:.4g} remaining, "
            f"and the next request could cost ${cost:.4g}."
        )
        for tracker in self._lineage:
            tracker.cost_denial = message
        return BudgetExceededError(message)

    def _record_cost_limit(self, cost: float) -> None:
        """Set `hit_limit` on this tracker, and on each enclosing one that cannot afford `cost`."""
        for tracker in self._lineage:
            tracker.hit_limit |= tracker is self or tracker.remaining_cost < cost
        self.record_limits("cost")

    def _record_exhaustion(self) -> None:
        """Set `hit_limit` on each tracker, from this one outwards, that is exhausted."""
        for tracker in self._lineage:
            tracker.hit_limit |= tracker.exhausted
        self.record_limits(*_list_reached_limits(self.get_remaining()))

    def record_limits(self, *names: str) -> None:
        for tracker in self._lineage:
            tracker.reached_limits.update(names)

    def _has_capacity(self, token_count: float, cost: float) -> bool:
        """Return False if the request must wait for those in flight to release their capacity."""
        return all(
            tracker._in_flight_count < remaining.samples
            and tracker._reserved_tokens + token_count <= remaining.tokens
            and (
                not tracker._in_flight_count
                or tracker._reserved_cost + cost <= tracker._own_remaining_cost
            )
            for tracker in self.budgeted_trackers
            for remaining in [tracker._get_own_remaining()]
        )


def _list_reached_limits(remaining: RemainingBudget) -> list[str]:
    return [name for name, amount in zip(remaining._fields, remaining, strict=True) if amount <= 0]


def get_budget_tracker() -> BudgetTracker:
    """Return the tracker of the current call, or a new one with no budget outside any call."""
    return get_run_context().budget_tracker or BudgetTracker()


async def run_blocking[T](function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Return `function(*args, **kwargs)`, run in a thread, unless the deadline passes first."""
    async with get_budget_tracker().enforce_deadline(GRACE_SECONDS):
        return await run_in_thread(function, *args, **kwargs)


class TokenLimitMonitor:
    """Resolves `reached` once the requests in its `RunContext` have generated `limit` tokens.

    Requests that are still in flight count too.
    """

    def __init__(self, limit: float) -> None:
        self._remaining_tokens = limit
        self.reached: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def add(self, tokens: int) -> None:
        self._remaining_tokens -= tokens
        if self._remaining_tokens <= 0 and not self.reached.done():
            self.reached.set_result(None)

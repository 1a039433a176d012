"""Run a vote: start samples concurrently, aggregate them as they finish, and stop.

`run_vote` is the entry point. `SampleScheduler` decides how many samples run at a time, and
`_ChainSampler` maps each sample index to a chain factory, a temperature and a cache entry.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any

import dspy

from thinktwice.backends import DEFAULT_MAX_TOKENS, CachedVote, load_cached_vote, store_cached_vote
from thinktwice.core.budget import TokenLimitMonitor, get_budget_tracker
from thinktwice.core.chain import Chain
from thinktwice.core.context import (
    SampleContext,
    get_run_context,
    get_sample_context,
    open_sample_context,
    update_run_context,
)
from thinktwice.core.event_loop import cancel_tasks, gather_or_cancel
from thinktwice.core.result import MethodResult, StopReason
from thinktwice.core.usage import Usage
from thinktwice.reasoning import get_stream, run_sample
from thinktwice.voting.aggregator import Aggregator, VoteAggregator
from thinktwice.voting.stopping import (
    Stop,
    count_required_samples,
    is_settled,
    never,
    resolve_stopping_rule,
)

DEFAULT_SAMPLES = 40
MAX_CONSECUTIVE_FAILURES = 6
CONCURRENCY_ON_DISAGREEMENT = 8
"""The samples of a thinking model that run at a time once two answers differ."""
MAX_THINKING_SAMPLES = 16
MAX_THINKING_TOKENS = 250_000
DEFAULT_REASONING_TOKENS = 32_768
"""The tokens reserved for a thinking model's chain under a token budget, until one has finished."""
INITIAL_SAMPLES_UNDER_COST_LIMIT = 3
"""The samples that run at a time under a cost limit, until one has shown what a chain costs."""


class _Skipped(Enum):
    DUPLICATE = "a greedy sample that would repeat an earlier one"


ChainFactory = Callable[[int], Awaitable[Chain]]
"""Generates a chain, given the sample index."""
DrawSample = Callable[[int], Coroutine[Any, Any, Chain | _Skipped | None]]
"""Draws the sample with the given index. Returns None if the budget does not allow it."""


async def run_vote(
    *chain_factories: ChainFactory,
    samples: int | None = None,
    stop: Stop = "lead",
    temperature: float = 0.7,
    greedy_first: bool = False,
    sample_last_solver_once: bool = False,
    logprobs: bool = False,
    in_flight: int | None = None,
    thinks: bool = False,
    cache_key: object = None,
    aggregator: Aggregator | None = None,
) -> MethodResult:
    """Sample chains concurrently and aggregate their answers until the stopping rule is met.

    Each chain has its own cache entry, seed and trace, and is charged to the current budget.
    A chain that fails is recorded, and does not affect the others.

    Args:
        *chain_factories: Async functions from a sample index to a `Chain`, used round-robin.
        samples: The maximum number of chains. By default 40, or 16 on a thinking model.
        stop: The stopping rule: its name, a margin of votes, or a function.
        temperature: The sampling temperature. At 0, each factory is called once.
        greedy_first: Whether each factory's first chain is decoded at temperature 0.
        sample_last_solver_once: Whether the last factory contributes only one chain.
        logprobs: Whether every request asks for logprobs.
        in_flight: The number of samples to run at a time from the start. Requires `cache_key`.
        thinks: Whether the model is known to think. Otherwise its first responses show it.
        cache_key: A value whose `repr` identifies this vote, such as its prompts and inputs. It
            enables speculative sampling: surplus samples are cancelled, and the indexes of the
            counted ones are cached, so that a repeated vote returns the same result.
        aggregator: Combines the answers, and may already hold chains. By default, an unweighted
            `VoteAggregator`.

    Returns:
        The aggregator's result, with the reason why sampling stopped.
    """
    aggregator, rule = aggregator or VoteAggregator(), resolve_stopping_rule(stop)
    is_speculative = cache_key is not None and temperature > 0
    sampler = _ChainSampler(
        chain_factories, temperature, greedy_first, sample_last_solver_once, logprobs, thinks
    )
    scheduler = SampleScheduler(
        aggregator,
        samples or max(DEFAULT_SAMPLES, in_flight or 0),
        batched=temperature == 0,
        in_flight=in_flight if is_speculative else None,
        is_thinking=lambda: is_speculative and sampler.is_thinking,
        limit_thinking=is_speculative and not (samples or rule is never or _has_token_budget()),
    )
    cache_key = (
        cache_key,
        get_sample_context().path,
        sampler.vote_index,
        get_budget_tracker().limits,
    )

    async def draw_sample(index: int) -> Chain | _Skipped | None:
        return await sampler.draw_sample(index, scheduler.max_tokens_per_chain, scheduler.deferred)

    def count_required(remaining: int) -> int:
        if sampler.is_exhausted:
            return 0
        required = count_required_samples(aggregator.get_counts(), rule, remaining)
        return min(required, len(chain_factories)) if temperature == 0 else required

    if is_speculative and (thinks or in_flight) and (cached_vote := load_cached_vote(cache_key)):
        await scheduler.replay_vote(draw_sample, cached_vote)
        counted_usage = sampler.sum_usage(cached_vote.counted)
        get_budget_tracker().add_usage(cached_vote.reprice_discarded(counted_usage))
        # The key cannot cover a user's code, so the entry may come from a less strict rule.
        counts = aggregator.get_counts()
        if (
            cached_vote.stopped != "settled"
            or is_settled(counts, rule)
            or not count_required_samples(counts, rule, scheduler.count_remaining_samples())
        ):
            return aggregator.get_result(cached_vote.stopped)

    stopped = await scheduler.run_samples(draw_sample, count_required)
    if stopped in ("ceiling", "settled") and is_settled(aggregator.get_counts(), rule):
        stopped = "settled"
    elif stopped == "settled" and sampler.is_exhausted:
        stopped = "ceiling"
    elif stopped == "settled" and _is_open_ended(aggregator):
        stopped = "undecided"

    if _has_token_budget():  # The samples ran in batches, which are reproducible without an entry.
        if sampler.is_thinking:  # The budget replaced the default limits and concurrency.
            get_budget_tracker().record_limits("tokens")
    elif is_speculative and not get_budget_tracker().has_cost_limit:
        has_surplus = scheduler.get_min_concurrency() > 0
        if cached_vote := sampler.make_cached_vote(aggregator.chains, stopped, has_surplus):
            await store_cached_vote(cache_key, cached_vote)
    return aggregator.get_result(stopped)


class SampleScheduler:
    """Starts samples, and adds each to an aggregator when it finishes.

    By default it starts only as many samples as the stopping rule could still need. A thinking
    model's chains vary widely in length, so waiting for the longest of each few costs more than
    cancelling a surplus: `in_flight` and `is_thinking` enable that speculative sampling.

    Args:
        aggregator: Receives the chains. Sample indexes start after those that it already holds.
        max_samples: The maximum number of samples, including those.
        batched: Whether all running samples must finish before the next ones start.
        in_flight: The number of samples to keep running, even if fewer could end the vote.
        is_thinking: Returns whether the samples are known to come from a thinking model.
        limit_thinking: Whether to apply `MAX_THINKING_SAMPLES` and `MAX_THINKING_TOKENS`.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        max_samples: int,
        *,
        batched: bool = False,
        in_flight: int | None = None,
        is_thinking: Callable[[], bool] = lambda: False,
        limit_thinking: bool = False,
    ) -> None:
        self._aggregator, self._max_samples, self._batched = aggregator, max_samples, batched
        self._in_flight, self._is_thinking = in_flight or 0, is_thinking
        self._token_monitor: TokenLimitMonitor | None = None
        if limit_thinking:
            scale = max(1, self._in_flight / CONCURRENCY_ON_DISAGREEMENT)
            self._token_monitor = TokenLimitMonitor(MAX_THINKING_TOKENS * scale)
        self._running: dict[asyncio.Future[Any], int] = {}
        self._next_index = len(aggregator.chains)
        self._consecutive_failures = 0
        self._budget_exceeded = False
        self.max_tokens_per_chain: int | None = None
        """The share of the token budget for each thinking chain that was started last."""
        self.deferred = range(0)
        """The indexes of the samples that the vote requires, but that cannot start yet."""

    async def run_samples(
        self, draw_sample: DrawSample, count_required: Callable[[int], int]
    ) -> StopReason:
        """Draw samples until none is required or a limit is reached, then cancel the surplus.

        Args:
            draw_sample: Draws the sample with a given index.
            count_required: Given the remaining number of samples, returns the minimum number
                that could end the vote.

        Returns:
            The reason why sampling stopped.
        """
        try:
            token_monitor = self._token_monitor or get_run_context().token_monitor
            with update_run_context(token_monitor=token_monitor):
                return await self._run_loop(draw_sample, count_required)
        finally:
            await cancel_tasks(self._running)

    async def replay_vote(self, draw_sample: DrawSample, cached_vote: CachedVote) -> None:
        """Call `draw_sample` for the indexes in `cached_vote`."""
        samples = await gather_or_cancel(map(draw_sample, cached_vote.counted))
        indexes = {
            sample: index
            for sample, index in zip(samples, cached_vote.counted, strict=True)
            if isinstance(sample, Chain)
        }
        self._next_index = max(indexes.values(), default=self._next_index - 1) + 1
        await self._aggregator.add_chains(indexes)

    def count_remaining_samples(self) -> int:
        """Return how many more samples may be counted, including the running ones."""
        max_samples = self._max_samples
        if self._token_monitor and self._is_thinking():
            max_samples = max(MAX_THINKING_SAMPLES, self._in_flight)
        return max(0, max_samples - self._next_index + len(self._running))

    def get_min_concurrency(self) -> int:
        """Return how many samples to run speculatively, or 0 to run only the required ones."""
        if self._in_flight or not self._is_thinking():
            return self._in_flight
        is_unanimous = all(c.leader >= c.sample_count for c in self._aggregator.get_counts())
        return 0 if is_unanimous else CONCURRENCY_ON_DISAGREEMENT

    async def _run_loop(
        self, draw_sample: DrawSample, count_required: Callable[[int], int]
    ) -> StopReason:
        while True:
            required = 0
            if not (self._budget_exceeded or (self._running and self._is_batched())):
                required = count_required(self.count_remaining_samples())
                if not required and self.get_min_concurrency():
                    break
            if self._is_token_limit_reached():
                if not self._running or any(chain.answered for chain in self._aggregator.chains):
                    return "budget"
            elif required:
                self._start_samples(draw_sample, required)
            if not self._running:
                break
            await self._aggregate_finished_samples()
        if self._budget_exceeded:
            return "budget"
        if not self.count_remaining_samples():
            return "ceiling"
        return "failures" if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES else "settled"

    def _start_samples(self, draw_sample: DrawSample, required: int) -> None:
        concurrency = min(
            max(required, self.get_min_concurrency()),
            self.count_remaining_samples(),
            self._get_max_samples_within_budget(),
        )
        if (affordable_count := self._count_affordable_samples()) < concurrency:
            concurrency = affordable_count
            if self.get_min_concurrency() and self._aggregator.chains:
                get_budget_tracker().record_limits("cost")  # Fewer samples are speculative.
        if self._consecutive_failures:
            concurrency = min(concurrency, MAX_CONSECUTIVE_FAILURES - self._consecutive_failures)
        start_count = int(concurrency) - len(self._running)
        self.max_tokens_per_chain = None
        if start_count > 1 and _has_token_budget() and self._is_thinking():
            tokens = get_budget_tracker().get_remaining().tokens
            self.max_tokens_per_chain = int(tokens / start_count)
        for _ in range(start_count):
            self._running[asyncio.create_task(draw_sample(self._next_index))] = self._next_index
            self._next_index += 1
        sample_budget = get_budget_tracker().get_remaining().samples
        deferred_count = int(min(required, sample_budget / 2)) - len(self._running)
        self.deferred = range(self._next_index, self._next_index + deferred_count)

    async def _aggregate_finished_samples(self) -> None:
        wait_for_all = self._aggregator.prefers_batches and not self.get_min_concurrency()
        indexes = {}
        for task in await self._wait_for_samples(len(self._running) if wait_for_all else 1):
            sample, index = task.result(), self._running.pop(task)
            self._budget_exceeded |= sample is None
            if isinstance(sample, Chain):
                self._consecutive_failures = self._consecutive_failures + 1 if sample.failure else 0
                indexes[sample] = index
        await self._aggregator.add_chains(indexes)
        if stream := get_stream():
            stream.send_status(_format_status(self._aggregator))

    async def _wait_for_samples(self, min_count: int) -> list[asyncio.Future[Any]]:
        """Wait for `min_count` tasks or the token limit, and return the finished tasks in order."""
        monitor = self._token_monitor
        interrupts = [monitor.reached] if monitor and not monitor.reached.done() else []
        finished: set[asyncio.Future[Any]] = set()
        while len(finished) < min_count and finished.isdisjoint(interrupts):
            pending = {*self._running, *interrupts} - finished
            finished |= (await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED))[0]
        return sorted(finished & self._running.keys(), key=self._running.__getitem__)

    def _is_token_limit_reached(self) -> bool:
        return self._token_monitor is not None and self._token_monitor.reached.done()

    def _is_batched(self) -> bool:
        """Under a budget or a sample limit, completion order must not decide which samples run."""
        return (
            self._batched
            or (_is_open_ended(self._aggregator) and not self.get_min_concurrency())
            or self._get_max_samples_within_budget() < math.inf
        )

    def _count_affordable_samples(self) -> float:
        """Return how many chains to run at once, so that a cost limit lets each of them finish."""
        tracker, chain_count = get_budget_tracker(), len(self._aggregator.chains)
        if not tracker.has_cost_limit:
            return math.inf
        if not chain_count or (spent_cost := tracker.spent.cost) is None:
            return max(INITIAL_SAMPLES_UNDER_COST_LIMIT, self._in_flight)
        chain_cost = spent_cost / chain_count
        return max(1, tracker.remaining_cost / chain_cost / 2) if chain_cost else math.inf

    def _get_max_samples_within_budget(self) -> float:
        """Return how many chains, of two requests each, can run without competing for budget."""
        if self._is_thinking():
            max_observed = max((c.completion_tokens for c in self._aggregator.chains), default=0)
            chain_tokens = 2 * max_observed or DEFAULT_REASONING_TOKENS
        else:
            lm_kwargs = getattr(dspy.settings.lm, "kwargs", {})
            chain_tokens = lm_kwargs.get("max_tokens") or DEFAULT_MAX_TOKENS
        remaining = get_budget_tracker().get_remaining()
        return max(1, min(remaining.samples / 2, remaining.tokens / chain_tokens))


def _format_status(aggregator: Aggregator) -> str:
    counts = min(aggregator.get_counts(), key=lambda counts: counts.leader)
    if not counts.leader:
        return f"0 of {len(aggregator.chains)} samples have a valid answer so far."
    verb = "agree" if counts.missing_samples is None else "are aggregated"
    return f"{counts.leader} of {counts.sample_count} samples {verb} so far."


def _allocate_vote_index() -> int:
    """Count the earlier votes in the same call and sample, so that their cache entries differ."""
    vote_counts, path = get_run_context().vote_counts, get_sample_context().path
    if vote_counts is None:
        return 0
    vote_counts[path] += 1
    return vote_counts[path] - 1


class _ChainSampler:
    """Draws each sample from its factory, in its own `SampleContext`. See `run_vote`."""

    def __init__(
        self,
        factories: Sequence[ChainFactory],
        temperature: float,
        greedy_first: bool,
        sample_last_solver_once: bool,
        logprobs: bool,
        thinks: bool,
    ) -> None:
        self._factories, self._temperature = factories, temperature
        self._logprobs, self._thinks = logprobs, thinks
        self._repeating_factory_count = len(factories) - sample_last_solver_once
        # Inside another vote, a greedy chain would be identical in every outer sample.
        is_nested = bool(get_sample_context().temperature)
        self._greedy_sample_count = len(factories) if greedy_first and not is_nested else 0
        self._greedy_prompts: defaultdict[int, list[Any]] = defaultdict(list)
        self._exhausted_factories: set[int] = set()
        self._contexts: dict[int, SampleContext] = {}
        self._chains: dict[int, Chain | None] = {}
        self.vote_index = _allocate_vote_index()

    @property
    def is_exhausted(self) -> bool:
        """Whether every factory would only repeat a greedy chain."""
        return len(self._exhausted_factories) == len(self._factories)

    @property
    def is_thinking(self) -> bool:
        return self._thinks or any(context.thinking for context in self._contexts.values())

    def _get_factory_index(self, index: int) -> int:
        if index < len(self._factories):
            return index
        return (index - len(self._factories)) % self._repeating_factory_count

    async def draw_sample(
        self, index: int, max_tokens: int | None, deferred_indexes: range
    ) -> Chain | _Skipped | None:
        factory_index = self._get_factory_index(index)
        if factory_index in self._exhausted_factories:
            return _Skipped.DUPLICATE
        with open_sample_context(
            (self.vote_index, index) if self.vote_index else index,
            0 if index < self._greedy_sample_count else self._temperature,
            logprobs=self._logprobs,
            max_tokens=max_tokens,
        ) as context:
            self._contexts[index] = context
            deferred_factories = map(self._get_factory_index, deferred_indexes)
            context.is_repeated_later = factory_index in deferred_factories
            chain = await run_sample(partial(self._factories[factory_index], index))
            self._chains[index] = chain
        if chain:
            chain.completion_tokens = sum(context.usages, Usage()).completion_tokens or 0
        if not chain or chain.failure or not context.greedy:
            return chain
        earlier_prompts = self._greedy_prompts[factory_index]
        is_duplicate = all(prompt in earlier_prompts for prompt in context.greedy_prompts)
        earlier_prompts += context.greedy_prompts
        if is_duplicate or self._temperature == 0 or factory_index >= self._repeating_factory_count:
            self._exhausted_factories.add(factory_index)
        return _Skipped.DUPLICATE if is_duplicate else chain

    def make_cached_vote(
        self, aggregated_chains: Sequence[Chain], stopped: StopReason, has_surplus: bool
    ) -> CachedVote | None:
        """Return a record of the counted samples, or None if it is unnecessary or unusable."""
        collected = {i: c for i, c in self._chains.items() if not c or c in aggregated_chains}
        # These were cancelled, were duplicates, or finished during the last aggregation.
        discarded = [context for i, context in self._contexts.items() if i not in collected]
        if not (discarded or has_surplus):
            return None  # The result did not depend on completion order.
        counted = sorted(i for i, chain in collected.items() if chain and not chain.failure)
        if len(counted) < len(collected) and stopped != "settled":
            return None  # A repeated vote should retry the failed samples.
        contexts = (self._contexts[index] for index in counted)
        if any(c.uncached or not (c.responses or c.reuses_chain) for c in contexts):
            return None
        usage = sum((usage for context in discarded for usage in context.usages), Usage())
        usage = replace(usage, cached=usage.samples)
        return CachedVote(counted, stopped, usage, self.sum_usage(counted).cost)

    def sum_usage(self, indexes: Sequence[int]) -> Usage:
        """Return the total usage of those samples in `indexes` that were drawn."""
        contexts = (self._contexts[index] for index in indexes if index in self._contexts)
        return sum((usage for context in contexts for usage in context.usages), Usage())


def _has_token_budget() -> bool:
    return get_budget_tracker().get_remaining().tokens < math.inf


def _is_open_ended(aggregator: Aggregator) -> bool:
    return any(counts.sample_limit for counts in aggregator.get_counts())

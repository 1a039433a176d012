"""The "prompt cache" stage: write a shared prefix to the provider's cache once, then read it.

A write may cost more than uncached input, so a prefix is written only if it will be read. An entry
is readable once its writer's response begins, so the other requests wait for that.

A breakpoint marks the end of a prefix to write. These requests set one:

- the first of several samples with a prompt of `LONG_PREFIX_TOKENS` or more;
- the first stage of a single chain, if recent chains of its predictor needed a second stage;
- the second call with the same instructions, demos and history;
- the third sample or call with any other long prefix.

Tool results get no breakpoint. If the writer fails or is cancelled, the next request writes. After
`MAX_WRITER_WAIT_SECONDS`, or `MAX_DEADLINE_FRACTION` of the time to a deadline, the waiting
requests are sent without a breakpoint. Solvers with different instructions share no prefix.
"""

import asyncio
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field

from cachetools import LRUCache
from dspy import lm15

from thinktwice.backends.capabilities import get_model_data
from thinktwice.backends.engines.base import Engine
from thinktwice.backends.engines.breakpoints import CachePlan, current_cache_plan
from thinktwice.backends.fairness import estimate_request_size, run_in_thread_if_large
from thinktwice.backends.identity import get_provider, get_server_id
from thinktwice.backends.prompt_prefixes import Prefix, list_prefixes
from thinktwice.backends.providers import Capabilities, find_provider
from thinktwice.backends.providers.base import PromptCacheRules
from thinktwice.backends.request import PendingRequest, replace_config
from thinktwice.backends.request_adapter import OPTIONAL_SCHEMA_NAME
from thinktwice.core.context import SampleContext, get_preparing_samples
from thinktwice.core.process_state import cache_server_state

LONG_PREFIX_TOKENS = 2048
"""No request waits for a shorter prefix, or omits its optional schema to read one."""
MAX_WRITER_WAIT_SECONDS = 30
MAX_SIBLING_WAIT_SECONDS = 1
MAX_DEADLINE_FRACTION = 0.25
"""The share of the time until a deadline that a request may spend waiting."""
POLL_INTERVAL_SECONDS = 0.002
MAX_ENTRIES = 4096
MIN_READABLE_TOKENS = 512
"""No provider caches a shorter prefix."""


@dataclass
class _Entry:
    """What this process knows about one prefix in the provider's cache."""

    expiry_time: float = 0
    write: asyncio.Event | None = None
    """Not None while a request writes the prefix. It is set when that succeeds or fails."""
    senders: list[tuple[object, object]] = field(default_factory=list)
    """The call and the sample path of its two most recent senders."""
    last_send_time: float = 0

    @property
    def is_cached(self) -> bool:
        return time.monotonic() < self.expiry_time


class _PromptCache:
    """The entries of one model, and the requests that are about to be sent to it."""

    def __init__(self, model: str, server_id: str | None) -> None:
        self._entries: LRUCache[bytes, _Entry] = LRUCache(MAX_ENTRIES)
        self.unsent_counts: Counter[bytes] = Counter()

    def get_entry(self, prefix: Prefix) -> _Entry:
        entry: _Entry = self._entries.setdefault(prefix.digest, _Entry())
        return entry

    @contextmanager
    def register_unsent(self, prefixes: list[Prefix]) -> Iterator[None]:
        digests = Counter({prefix.digest for prefix in prefixes})
        self.unsent_counts += digests
        try:
            yield
        finally:
            self.unsent_counts -= digests

    def count_written_tokens(self, prefixes: list[Prefix]) -> int:
        """Return the length of the longest prefix that is cached or is being written."""
        entries = ((prefix.token_count, self.get_entry(prefix)) for prefix in prefixes)
        return max((count for count, entry in entries if entry.is_cached or entry.write), default=0)

    def count_tokens_lost_to_schema(self, prefixes: list[Prefix], plain: list[Prefix]) -> int:
        """Return how many more tokens a request would share without its schema, as `plain`."""
        shared_counts = [
            plain_prefix.token_count
            for prefix, plain_prefix in zip(prefixes, plain, strict=False)
            if self.unsent_counts[plain_prefix.digest] > self.unsent_counts[prefix.digest]
        ]
        shared_count = max([self.count_written_tokens(plain), *shared_counts])
        return shared_count - self.count_written_tokens(prefixes)


_get_prompt_cache = cache_server_state(_PromptCache)


def find_cache_rules(
    pending: PendingRequest, engine: Engine, capabilities: Capabilities
) -> PromptCacheRules | None:
    """Return the provider's rules, or None if the request must be sent as it is."""
    request, lm = pending.request, pending.lm
    get_rules = find_provider(get_provider(lm)).get_prompt_cache_rules
    if not (get_rules and capabilities.prompt_cache and engine.applies_cache_plan):
        return None
    if estimate_request_size(request) < MIN_READABLE_TOKENS:  # A token has at least one character.
        return None
    extensions = request.config.extensions or {}
    setting_names = (*extensions, *(extensions.get("extra_body") or ()))
    if request.config.cache or any("cache" in name for name in setting_names):
        return None  # The user's own setting applies.
    return get_rules(get_model_data(lm))


@asynccontextmanager
async def use_prompt_cache(
    pending: PendingRequest,
    request: lm15.Request,
    rules: PromptCacheRules | None,
    can_stream: bool,
) -> AsyncIterator[tuple[lm15.Request, CachePlan | None]]:
    """Wait until `request` may be sent, and apply its breakpoints inside an `async with` block.

    Args:
        pending: The request's state.
        request: The adapted form of `pending.request`.
        rules: The result of `find_cache_rules`.
        can_stream: Whether the start of a response is observable. If not, no request waits.

    Yields:
        The request to send, and its plan. It has to be streamed if the plan has `on_cached`.
    """
    if rules is None:
        get_preparing_samples().discard(pending.sample)
        with current_cache_plan.set(None):
            yield request, None
        return
    planner = _Planner(pending, rules, can_stream)
    request, prefixes = await planner.wait_for_prefixes(request)
    with planner.open_plan(prefixes) as plan, current_cache_plan.set(plan):
        yield request, plan


class _Planner:
    """Decides which prefixes one request reads and writes."""

    def __init__(self, pending: PendingRequest, rules: PromptCacheRules, can_stream: bool) -> None:
        self._pending, self._rules, self._can_stream = pending, rules, can_stream
        self._cache = _get_prompt_cache(pending.lm.model, get_server_id(pending.lm))
        self._call = weakref.ref(pending.sample.call_tracker or pending.budget_tracker)
        self._sender = (self._call, pending.sample.path)

    async def wait_for_prefixes(self, request: lm15.Request) -> tuple[lm15.Request, list[Prefix]]:
        """Wait until no other request is writing a long prefix of `request`, or for a timeout.

        Returns:
            The request, without its optional schema if it then shares a long prefix, and those of
            its prefixes that the provider can cache.
        """
        prefixes, plain_prefixes = await self._list_cacheable_prefixes(request), []
        plain_request = replace_config(request, response_format=None)
        if (request.config.response_format or {}).get("name") == OPTIONAL_SCHEMA_NAME:
            plain_prefixes = await self._list_cacheable_prefixes(plain_request)
        get_preparing_samples().discard(self._pending.sample)
        seconds = self._pending.budget_tracker.get_remaining().seconds * MAX_DEADLINE_FRACTION
        all_prefixes = prefixes + plain_prefixes
        with self._cache.register_unsent(all_prefixes):
            written_tokens = self._cache.count_written_tokens(all_prefixes)
            if prefixes and self._is_worth_waiting(prefixes[-1], written_tokens):
                await self._wait_for_siblings(min(seconds, MAX_SIBLING_WAIT_SECONDS))
            lost_tokens = self._cache.count_tokens_lost_to_schema(prefixes, plain_prefixes)
            if lost_tokens >= LONG_PREFIX_TOKENS:
                request, prefixes = plain_request, plain_prefixes
        # There is no `await` between the two registrations, so no other request sees the gap.
        with self._cache.register_unsent(prefixes), suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, MAX_WRITER_WAIT_SECONDS)):
                while write := self._find_write(prefixes):
                    await write.wait()
        return request, prefixes

    async def _list_cacheable_prefixes(self, request: lm15.Request) -> list[Prefix]:
        size = estimate_request_size(request)
        prefixes = await run_in_thread_if_large(size, list_prefixes, request)
        return [prefix for prefix in prefixes if prefix.token_count >= self._rules.min_tokens]

    def _is_worth_waiting(self, prefix: Prefix, cached_tokens: int) -> bool:
        return self._can_stream and prefix.token_count - cached_tokens >= LONG_PREFIX_TOKENS

    async def _wait_for_siblings(self, seconds: float) -> None:
        """Wait until each running sample of this call has a request, which may share a prefix."""
        end_time = time.monotonic() + seconds
        await asyncio.sleep(0)  # The tasks of a vote that have not run yet open their samples.
        while time.monotonic() < end_time and not all(
            sample.blocked_request for sample in self._list_preparing_siblings()
        ):
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    def _list_preparing_siblings(self) -> list[SampleContext]:
        call = self._call()
        return [sample for sample in get_preparing_samples().copy() if sample.call_tracker is call]

    def _is_repeated_later(self) -> bool:
        """Return whether a sample that a budget is delaying has the same prompt."""
        sample, request = self._pending.sample, self._pending.request
        return (sample.is_repeated_later and not sample.responses) or any(
            (blocked.system, blocked.messages) == (request.system, request.messages)
            for sibling in self._list_preparing_siblings()
            if (blocked := sibling.blocked_request)
        )

    def _find_read(self, prefixes: list[Prefix]) -> list[Prefix]:
        """Return the longest cached prefix, in a list that is empty if there is none."""
        return [prefix for prefix in prefixes if self._cache.get_entry(prefix).is_cached][-1:]

    def _find_write(self, prefixes: list[Prefix]) -> asyncio.Event | None:
        cached_tokens = sum(prefix.token_count for prefix in self._find_read(prefixes))
        long_prefixes = (p for p in prefixes if self._is_worth_waiting(p, cached_tokens))
        return next(filter(None, (self._cache.get_entry(p).write for p in long_prefixes)), None)

    def _select_writes(self, prefixes: list[Prefix]) -> list[Prefix]:
        """Return the prefixes to write, shortest first."""
        cached_tokens = self._cache.count_written_tokens(prefixes)
        prefixes = [prefix for prefix in prefixes if prefix.token_count > cached_tokens]
        if not self._rules.breakpoint_fields:
            return prefixes  # The provider writes every prefix, at no charge.
        reused = [
            prefix
            for prefix in prefixes
            if prefix.token_count - cached_tokens >= self._rules.min_tokens
            and self._will_be_read(prefix, cached_tokens, is_last_prefix=prefix is prefixes[-1])
        ]
        if not reused:
            return []
        # A breakpoint inside a written prefix is free. This one ends the instructions and demos.
        earlier = [p for p in prefixes if p.message_index < reused[-1].message_index]
        return [*earlier[-1:], reused[-1]]

    def _will_be_read(self, prefix: Prefix, cached_tokens: int, *, is_last_prefix: bool) -> bool:
        pending, entry = self._pending, self._cache.get_entry(prefix)
        is_recent = time.monotonic() - entry.last_send_time < self._rules.ttl_seconds
        senders = [sender for sender in entry.senders if is_recent and sender != self._sender]
        precedes_question = prefix.message_index < len(pending.request.messages) - 1
        if precedes_question and any(call != self._call for call, _ in senders):
            return True  # Another question had the same instructions, demos or history.
        if self._is_worth_waiting(prefix, cached_tokens) and (
            self._cache.unsent_counts[prefix.digest] or len(senders) > 1
        ):
            return True
        return is_last_prefix and (pending.context.expects_follow_up or self._is_repeated_later())

    @contextmanager
    def open_plan(self, prefixes: list[Prefix]) -> Iterator[CachePlan]:
        """Claim the request's writes. If it fails, a waiting request claims them instead."""
        reads, start_time = self._find_read(prefixes), time.monotonic()
        writes = self._select_writes(prefixes)
        for entry in map(self._cache.get_entry, prefixes):
            other_senders = [sender for sender in entry.senders if sender != self._sender]
            entry.senders, entry.last_send_time = [*other_senders[-1:], self._sender], start_time
        marked = (*reads, *writes)
        offsets: dict[tuple[str, int], dict[int, bool]] = {}
        for prefix in prefixes[: max(map(prefixes.index, marked), default=-1) + 1]:
            text_offsets = offsets.setdefault((prefix.text, prefix.occurrence), {})
            text_offsets[prefix.offset] = prefix in marked
        write = asyncio.Event()
        claimed_entries = [self._cache.get_entry(prefix) for prefix in writes]
        for entry in claimed_entries:
            entry.write = write

        def release_claims() -> None:
            while claimed_entries:
                claimed_entries.pop().write = None
            write.set()

        def record_cached() -> None:
            for entry in map(self._cache.get_entry, marked):
                entry.expiry_time = start_time + self._rules.ttl_seconds
            release_claims()

        try:
            yield CachePlan(self._rules, offsets, record_cached if writes else None)
            record_cached()
        finally:
            release_claims()

"""The "cache" stage: store samples, each with its usage, and vote results in DSPy's cache."""

import hashlib
import json
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import dspy
from dspy import lm15
from pydantic import TypeAdapter

from thinktwice.backends import dspy_internals
from thinktwice.backends.fairness import OBJECT_SIZE, estimate_message_size, run_in_thread_if_large
from thinktwice.backends.identity import CONNECTION_KEYS, get_server_id
from thinktwice.core.process_state import cache_per_process
from thinktwice.core.threads import ThreadPool
from thinktwice.core.usage import Usage

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""Format 1 has replies from incomplete streams, which are indistinguishable from complete ones."""
MAX_KEY_STRING_LENGTH = 1024
TYPICAL_COMPRESSION_RATIO = 10
_SAMPLE_ADAPTER = TypeAdapter(tuple[dict[str, Any], Usage])


def can_store_samples(lm: dspy.BaseLM) -> bool:
    """Return whether DSPy's cache is enabled for `lm`. A user's subclass has its own storage."""
    cache = dspy.cache
    is_subclass = not type(cache).__module__.startswith("dspy.")
    is_enabled = is_subclass or cache.enable_memory_cache or cache.enable_disk_cache
    return is_enabled and dspy_internals.is_cacheable(lm)


def make_sample_key(lm: dspy.BaseLM, request: lm15.Request, rollout_id: str) -> dict[str, Any]:
    client_keys = lm.kwargs.keys() & dspy_internals.CLIENT_KEYS - CONNECTION_KEYS
    return {
        "thinktwice": FORMAT_VERSION,
        "request": _hash_long_strings(dspy_internals.request_to_dict(request)),
        "model_type": lm.model_type,
        "server": get_server_id(lm),
        "rollout": rollout_id,
        **{name: lm.kwargs[name] for name in client_keys},
    }


def _hash_long_strings(value: Any) -> Any:
    """DSPy encodes a key as JSON on every read and write, which is slower than one SHA-256."""
    if isinstance(value, dict):
        return {name: _hash_long_strings(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_hash_long_strings(item) for item in value]
    if isinstance(value, str) and len(value) > MAX_KEY_STRING_LENGTH:
        return {"sha256": hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()}
    return value


async def load_sample(key: dict[str, Any]) -> tuple[lm15.Response, Usage] | None:
    with _treat_errors_as_miss(key):
        if (packed := dspy.cache.get(key)) is not None:
            size = len(packed) * TYPICAL_COMPRESSION_RATIO
            return await run_in_thread_if_large(size, _unpack_sample, packed)
    return None


def _unpack_sample(packed: bytes) -> tuple[lm15.Response, Usage]:
    response, usage = _SAMPLE_ADAPTER.validate_python(_unpack_record(packed))
    return dspy_internals.response_from_dict(response), replace(usage, cached=1)


async def store_sample(key: dict[str, Any], response: lm15.Response, usage: Usage) -> None:
    size = estimate_message_size(response.message) + OBJECT_SIZE * len(response.logprobs or ())
    await _write_entry(key, await run_in_thread_if_large(size, _pack_sample, response, usage))


def _pack_sample(response: lm15.Response, usage: Usage) -> bytes:
    return _pack_record((dspy_internals.response_to_dict(response), asdict(usage)))


@dataclass(frozen=True)
class CachedVote:
    """The samples that a vote counted, if that depended on their order of completion.

    A repeated vote requests only these, loads them from the cache, and returns the same answer.

    Args:
        counted: The indices of the counted samples.
        stopped: The reason that the vote stopped.
        discarded: The usage of the other samples.
        counted_cost: The cost of the counted samples, which reveals a later change of price.
    """

    counted: list[int]
    stopped: Any
    discarded: Usage
    counted_cost: float | None = None

    def reprice_discarded(self, counted: Usage) -> Usage:
        """Return `discarded` at the price at which the counted samples have just been loaded."""
        discarded = self.discarded
        if not discarded.requests and not discarded.samples:
            return discarded
        if not counted.cost:
            return replace(discarded, cost=counted.cost)
        if self.counted_cost and discarded.cost is not None:
            return replace(discarded, cost=discarded.cost * (counted.cost / self.counted_cost))
        discarded_tokens, counted_tokens = (
            (usage.prompt_tokens or 0) + (usage.completion_tokens or 0)
            for usage in (discarded, counted)
        )
        cost = counted.cost * discarded_tokens / max(counted_tokens, 1)
        return replace(discarded, cost=cost, estimated=True)


_VOTE_ADAPTER = TypeAdapter(CachedVote)


def load_cached_vote(vote_key: object) -> CachedVote | None:
    """Return the vote that is stored under the `repr` of `vote_key`, or None."""
    key = _make_vote_key(vote_key)
    with _treat_errors_as_miss(key):
        # A read takes no lock, so it is faster here than in a thread.
        if (packed := dspy.cache.get(key)) is not None:
            return _VOTE_ADAPTER.validate_python(_unpack_record(packed))
    return None


async def store_cached_vote(vote_key: object, vote: CachedVote) -> None:
    """Store `vote` under the `repr` of `vote_key`."""
    await _write_entry(_make_vote_key(vote_key), _pack_record(asdict(vote)))


def _make_vote_key(vote_key: object) -> dict[str, Any]:
    return {"thinktwice": FORMAT_VERSION, "vote": _hash_long_strings(repr(vote_key))}


@contextmanager
def _treat_errors_as_miss(key: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception:  # SQLite, zlib, JSON, pydantic and DSPy each raise their own classes
        logger.debug("Ignoring a corrupt cache entry.", exc_info=True)
        dspy_internals.evict_from_memory_cache(key)  # it would shadow its replacement on disk


def _pack_record(record: Any) -> bytes:
    return zlib.compress(json.dumps(record).encode(), level=1)


def _unpack_record(packed: bytes) -> Any:
    return json.loads(zlib.decompress(packed))


async def _write_entry(key: dict[str, Any], packed: bytes) -> None:
    # The memory cache holds a million entries, which a long-running service would fill.
    use_memory = not dspy.cache.enable_disk_cache
    # One thread, since the disk cache opens 48 files for each thread that uses it.
    await _get_writer_pool(1).run(
        partial(dspy.cache.put, key, packed, enable_memory_cache=use_memory)
    )


_get_writer_pool = cache_per_process(ThreadPool)

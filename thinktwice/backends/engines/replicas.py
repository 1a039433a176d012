"""Load balancing and failover across several servers of one model.

LiteLLM's Router does this too, but it refuses to run in a forked process.
"""

import random
import time
from collections import Counter
from itertools import takewhile
from typing import Any

from cachetools import LRUCache
from dspy import lm15

from thinktwice.backends.engines.base import Engine, StreamProgress
from thinktwice.backends.engines.openai_compatible import DEFAULT_TIMEOUT_SECONDS, ServerEngine
from thinktwice.backends.identity import PLACEHOLDER_API_KEY, get_api_key_for_custom_url
from thinktwice.backends.providers.self_hosted import DEFAULT_PREFIX
from thinktwice.core.context import RunContext
from thinktwice.core.redaction import strip_url_credentials

COOLDOWN_SECONDS = 5
BLOCK_LENGTH = 512
"""In characters. Prefilling one block weighs as much as one more request in flight."""
MAX_LOAD_IMBALANCE = 16
"""A replica with this many more requests in flight than another is overloaded."""
MAX_BLOCKS_PER_REPLICA = 2**14
_FAILOVER_ERRORS = (lm15.TransportError, lm15.ServerError, lm15.RateLimitError, lm15.TimeoutError)


class ReplicaEngine(Engine):
    """Sends a request to the replica that has its prefix, or else to the least loaded one.

    If that replica fails, the request goes to the next.
    """

    self_hosted = True

    def __init__(
        self,
        urls: list[str],
        key: str = PLACEHOLDER_API_KEY,  # A pickle from 0.2.0 passes it under this name.
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        chat: bool = True,
        provider: str = DEFAULT_PREFIX,
    ) -> None:
        self._urls, self.api_key, self._timeout, self._chat = urls, key, timeout, chat
        self._provider = provider
        self.identity = " ".join(sorted(map(strip_url_credentials, urls)))
        self._replicas = [ServerEngine(url, key, timeout, chat) for url in urls]
        self._in_flight_counts: Counter[Engine] = Counter()
        self._cooldown_end_times: dict[Engine, float] = {}
        self._sent_blocks: dict[Engine, LRUCache[int, None]] = {
            replica: LRUCache(MAX_BLOCKS_PER_REPLICA) for replica in self._replicas
        }

    def can_stream(self, request: lm15.Request) -> bool:
        return self._replicas[0].can_stream(request)

    async def list_owners(self) -> set[str]:
        return await self._sort_replicas([])[0].list_owners()

    async def send_request(
        self, request: lm15.Request, context: RunContext, progress: StreamProgress | None
    ) -> list[lm15.Response]:
        errors: list[Exception] = []
        blocks = _hash_prefix_blocks(request)
        for replica in self._sort_replicas(blocks):
            self._in_flight_counts[replica] += 1
            self._sent_blocks[replica].update(dict.fromkeys(reversed(blocks)))
            try:
                return await replica.send_request(request, context, progress)
            except _FAILOVER_ERRORS as error:
                self._cooldown_end_times[replica] = time.monotonic() + COOLDOWN_SECONDS
                for block in blocks:
                    self._sent_blocks[replica].pop(block, None)
                errors.append(error)
            finally:
                self._in_flight_counts[replica] -= 1
        # The model is unreachable only if every replica is.
        raise min(errors, key=lambda error: isinstance(error, lm15.TransportError))

    def _sort_replicas(self, blocks: list[int]) -> list[ServerEngine]:
        """Return the replicas in the order in which to try a prompt with these `blocks`."""
        match_counts = {
            replica: len(list(takewhile(sent_blocks.__contains__, blocks)))
            for replica, sent_blocks in self._sent_blocks.items()
        }
        max_match_count = max(match_counts.values())

        def rank_replica(replica: Engine) -> tuple[bool, int, float]:
            is_cooling_down = time.monotonic() < self._cooldown_end_times.get(replica, 0)
            penalty = min(max_match_count - match_counts[replica], MAX_LOAD_IMBALANCE)
            load = self._in_flight_counts[replica] + penalty
            return is_cooling_down, load, random.SystemRandom().random()

        return sorted(self._replicas, key=rank_replica)

    def dump_state(self) -> dict[str, Any]:
        return {
            "urls": self._urls,
            "timeout": self._timeout,
            "chat": self._chat,
            "provider": self._provider,
        }

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> ReplicaEngine:
        """Restore the engine. The API key is never saved, so it comes from the environment."""
        return cls(**state, key=get_api_key_for_custom_url(state.get("provider", DEFAULT_PREFIX)))

    def __deepcopy__(self, memo: dict[int, Any]) -> ReplicaEngine:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_replica_engine, (self.dump_state(),)


def _hash_prefix_blocks(request: lm15.Request) -> list[int]:
    """Return a hash of the prompt's text up to the end of each complete block."""
    text = "\0".join([str(request.system), *(message.text or "" for message in request.messages)])
    hashes = [0]
    for end in range(BLOCK_LENGTH, len(text) + 1, BLOCK_LENGTH):
        hashes.append(hash((hashes[-1], text[end - BLOCK_LENGTH : end])))
    return hashes[1:]


def restore_replica_engine(state: dict[str, Any]) -> ReplicaEngine:
    """Unpickle an engine. cloudpickle would store the code of a class method, and not its name."""
    return ReplicaEngine.load_state(state)

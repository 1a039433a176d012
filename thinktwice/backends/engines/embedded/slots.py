"""Assign requests to llama.cpp's slots, so that a shared prompt is processed once.

Each slot processes its prompt separately, which on a CPU costs as much as the reply. So one request
processes a new prompt, and the others restore a snapshot of its slot. The server compares the
tokens itself, so a poor assignment affects only speed.
"""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from dspy import lm15

from thinktwice.backends.engines.base import StreamProgress
from thinktwice.backends.engines.http import HttpClient

SLOT_COUNT = 48
RESERVED_SLOT_COUNT = 16  # for second stages, which must not queue while their prompt is cached
CONTEXT_TOKENS = 16384  # shared by all slots
TYPICAL_REPLY_TOKENS = 256
MAX_REPLY_TOKENS = CONTEXT_TOKENS // 4
MAX_SNAPSHOT_BYTES = 2**30
MIN_SHARED_LENGTH = 64  # characters
SLOT_RETENTION_SECONDS = 0.5


def _get_common_prefix_length(first: str, second: str) -> int:
    """Use binary search, which compares in C and not character by character."""
    return bisect_left(range(len(first)), True, key=lambda n: not second.startswith(first[: n + 1]))


class SlotScheduler:
    def __init__(
        self, client: HttpClient, snapshot_directory: Path, *, in_memory: bool = False
    ) -> None:
        self._client, self._in_memory = client, in_memory
        self._snapshot_directory = snapshot_directory
        self._changed = asyncio.Event()
        self._text_by_idle_slot = dict.fromkeys(range(SLOT_COUNT), "")
        self._release_times = [0.0] * SLOT_COUNT
        self._snapshots: dict[str, tuple[str, int]] = {}
        """The file name and size for each text, least recently used first."""
        self._text_by_prefilling_slot: dict[int, str] = {}
        self._free_tokens = CONTEXT_TOKENS

    async def run_completion(
        self,
        body: dict[str, Any],
        progress: StreamProgress | None = None,
        *,
        is_private: bool = False,
    ) -> dict[str, Any]:
        """Send the request `body`, and return the response body.

        Few replies reach `max_tokens`, so all of it is reserved only after a context overflow. With
        `is_private`, no snapshot of the prompt is written to disk.
        """
        max_tokens = body.get("max_tokens") or MAX_REPLY_TOKENS
        may_store = self._in_memory or not is_private
        try:
            return await self._complete_in_slot(
                body, min(max_tokens, TYPICAL_REPLY_TOKENS), progress, may_store
            )
        except lm15.ServerError:
            return await self._complete_in_slot(body, max_tokens, progress, may_store)

    async def _complete_in_slot(
        self,
        body: dict[str, Any],
        reply_tokens: int,
        progress: StreamProgress | None,
        may_store: bool,
    ) -> dict[str, Any]:
        chat = "messages" in body
        route = "v1/chat/completions" if chat else "v1/completions"
        text = _format_messages(body["messages"]) if chat else body["prompt"]
        token_count = min(len(text) // 3 + reply_tokens, CONTEXT_TOKENS)
        async with self._acquire_slot(text, token_count, may_store) as slot:
            body = {**body, "id_slot": slot.index}
            if slot.snapshot:
                with suppress(lm15.LM15Error):  # evicted meanwhile
                    await self._post_slot_action(slot.index, "restore", slot.snapshot)
            if slot.saves_snapshot:
                await self._create_snapshot(route, body, text)
            response_body = await self._client.send_json(route, body, progress)
            choice = response_body["choices"][0]
            generated_text = choice.get("text") or choice.get("message", {}).get("content") or ""
            # A chat reply repeats its prefill.
            slot.cached_text = text + generated_text.removeprefix(_get_prefill(body))
            return response_body

    async def _create_snapshot(self, route: str, body: dict[str, Any], text: str) -> None:
        await self._client.send_json(route, {**body, "max_tokens": 1})
        file_name, size = uuid4().hex, 0
        with suppress(lm15.ProviderError):  # On a full disk, continue without a snapshot.
            size = (await self._post_slot_action(body["id_slot"], "save", file_name))["n_written"]
        del self._text_by_prefilling_slot[body["id_slot"]]
        if size:
            self._snapshots[text] = file_name, size
        while sum(size for _, size in self._snapshots.values()) > MAX_SNAPSHOT_BYTES:
            oldest_file_name, _ = self._snapshots.pop(next(iter(self._snapshots)))
            with suppress(OSError):
                (self._snapshot_directory / oldest_file_name).unlink()
        self._changed.set()

    async def _post_slot_action(self, slot: int, action: str, file_name: str) -> dict[str, Any]:
        return await self._client.send_json(
            f"slots/{slot}?action={action}", {"filename": file_name}
        )

    @asynccontextmanager
    async def _acquire_slot(
        self, text: str, token_count: int, may_store: bool
    ) -> AsyncIterator[_Lease]:
        while not (lease := self._try_lease(text, token_count, may_store)):
            self._changed.clear()
            await self._changed.wait()
        self._free_tokens -= token_count
        try:
            yield lease
        finally:
            self._text_by_prefilling_slot.pop(lease.index, None)
            self._text_by_idle_slot[lease.index] = lease.cached_text
            self._release_times[lease.index] = time.monotonic()
            self._free_tokens += token_count
            self._changed.set()

    def _try_lease(self, text: str, token_count: int, may_store: bool) -> _Lease | None:
        """Lease the best slot for `text`, or return None to wait for capacity or a snapshot."""
        if self._free_tokens < token_count or not self._text_by_idle_slot:
            return None
        get_match_length = partial(_get_common_prefix_length, second=text)
        idle_texts = self._text_by_idle_slot
        best_slot = max(idle_texts, key=lambda slot: get_match_length(idle_texts[slot]))
        best_snapshot = max(self._snapshots, key=get_match_length, default="")
        slot_match = get_match_length(idle_texts[best_slot])
        snapshot_match = get_match_length(best_snapshot)
        continues_slot = slot_match > snapshot_match + MIN_SHARED_LENGTH
        cached_length = slot_match if continues_slot else snapshot_match
        if len(self._text_by_idle_slot) <= RESERVED_SLOT_COUNT and not continues_slot:
            return None
        threshold = cached_length + MIN_SHARED_LENGTH
        if any(
            get_match_length(other) > threshold for other in self._text_by_prefilling_slot.values()
        ):
            return None
        is_new = len(text) > threshold
        lease = _Lease(
            best_slot if continues_slot else self._select_idle_slot(), is_new and may_store
        )
        if best_snapshot and not continues_slot:
            self._snapshots[best_snapshot] = self._snapshots.pop(best_snapshot)
            lease.snapshot = self._snapshots[best_snapshot][0]
        if lease.saves_snapshot:
            self._text_by_prefilling_slot[lease.index] = text
        del self._text_by_idle_slot[lease.index]
        return lease

    def _select_idle_slot(self) -> int:
        """Prefer low indices, since stale slots slow attention, but avoid recently used slots."""
        retention_start = time.monotonic() - SLOT_RETENTION_SECONDS
        return min(
            self._text_by_idle_slot,
            key=lambda slot: (max(self._release_times[slot], retention_start), slot),
        )


@dataclass
class _Lease:
    index: int
    saves_snapshot: bool
    snapshot: str = ""
    cached_text: str = ""


def _get_prefill(body: dict[str, Any]) -> str:
    last_message = body.get("messages", [{}])[-1]
    return str(last_message["content"]) if last_message.get("role") == "assistant" else ""


def _format_messages(messages: list[dict[str, Any]]) -> str:
    text = "".join(f"\0{message['role']}\0{message['content']}" for message in messages)
    return text if messages[-1]["role"] == "assistant" else f"{text}\0assistant\0"

"""Put cache breakpoints into the body that DSPy's engine builds, and detect the response's start.

DSPy's `CacheConfig` marks only one prefix, and only at the end of a message.
"""

import json
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from thinktwice.backends.providers.base import PromptCacheRules


@dataclass
class CachePlan:
    """What one request does with the provider's prompt cache."""

    rules: PromptCacheRules
    offsets: dict[tuple[str, int], dict[int, bool]]
    """By `Prefix.text` and `Prefix.occurrence`: each offset, and whether it has a breakpoint.

    Every prefix up to the last breakpoint is split, so that all requests render it identically.
    """
    on_cached: Callable[[], None] | None = None
    """Called once the prefixes that the request writes are readable. None if it writes none."""
    has_edited_body: bool = False


current_cache_plan: ContextVar[CachePlan | None] = ContextVar("cache_plan", default=None)


def apply_cache_plan(http_request: Any) -> Any:
    """Return DSPy's `TransportRequest` with the breakpoints of the current plan."""
    plan = current_cache_plan.get()
    if not (plan and plan.rules.breakpoint_fields and (plan.offsets or plan.rules.edit_body)):
        return http_request
    body = json.loads(http_request.body)
    if plan.rules.edit_body:
        plan.rules.edit_body(body, bool(plan.offsets))
    text_type = "input_text" if "input" in body else "text"
    messages = body.get("input") or body["messages"]
    targets = [
        (body, "system"),
        *((m, "content") for m in messages if m.get("role") not in ("assistant", "tool")),
    ]
    text_counts: Counter[str] = Counter()
    for container, name in targets:
        content = container.get(name) or []
        blocks = [{"type": text_type, "text": content}] if isinstance(content, str) else content
        pieces = []
        for block in blocks:
            text = block.get("text", "")
            text_counts[text] += 1
            offsets = plan.offsets.get((text, text_counts[text]), {})
            pieces += _split_block(block, offsets, plan.rules)
        if pieces != blocks:
            container[name] = pieces
    plan.has_edited_body = True
    return replace(http_request, body=json.dumps(body).encode())


def _split_block(
    block: dict[str, Any], offsets: dict[int, bool], rules: PromptCacheRules
) -> list[dict[str, Any]]:
    if not offsets:
        return [block]
    text = block["text"]
    pieces = [
        {**block, "text": text[start:end], **(rules.breakpoint_fields if offsets[end] else {})}
        for start, end in zip([0, *offsets], offsets, strict=False)
    ]
    remainder = text[max(offsets) :]
    # Anthropic rejects a block that has only whitespace.
    return [*pieces, {**block, "text": remainder}] if remainder.strip() else pieces


def detect_response_start(line: bytes) -> None:
    """Call the current plan's `on_cached` if the stream's `line` shows that the prompt was read."""
    plan = current_cache_plan.get()
    if not (plan and plan.on_cached and line.startswith(b"data:")):
        return
    try:
        event = json.loads(line.removeprefix(b"data:"))
    except ValueError:
        return
    is_output = isinstance(event, dict) and not event.get("error")
    if is_output and event.get("type") not in ("error", *plan.rules.status_events):
        plan.on_cached()
        plan.on_cached = None

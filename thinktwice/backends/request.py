"""The state of one request, which each stage of the client passes to the next."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

import dspy
from dspy import lm15

from thinktwice.backends.engines.base import Engine
from thinktwice.core.budget import BudgetTracker, Reservation
from thinktwice.core.context import RunContext, SampleContext
from thinktwice.core.usage import Usage


@dataclass(eq=False)
class PendingRequest:
    """A request, its context, and its usage so far."""

    lm: dspy.BaseLM
    """The LM that sends it, with any client settings of this call, such as `timeout`."""
    request: lm15.Request
    context: RunContext
    budget_tracker: BudgetTracker = field(default_factory=BudgetTracker)
    sample: SampleContext = field(default_factory=SampleContext)
    rollout_id: str | None = None
    """Distinguishes this sample from others of the same request. None bypasses the cache."""
    cache_key: dict[str, Any] | None = None
    """Set by the cache stage, after the budget stage has limited `max_tokens`."""
    choice_count: int = 1
    batch_engine: Engine | None = None
    """The engine that requests `choice_count` choices, if this request is a batch."""
    usage: Usage = field(default_factory=Usage)
    reservation: Reservation | None = None
    """Set by the budget stage."""

    def set_max_tokens(self, max_tokens: int | None) -> None:
        if max_tokens != self.request.config.max_tokens:
            self.request = replace_config(self.request, max_tokens=max_tokens)


type Send = Callable[[PendingRequest], Awaitable[list[lm15.Response]]]
"""The stages from "adapt" onwards. It returns one response for each choice."""


def replace_config(request: lm15.Request, **changes: Any) -> lm15.Request:
    return replace(request, config=replace(request.config, **changes)) if changes else request


def has_prefill(request: lm15.Request) -> bool:
    return request.messages[-1].role == "assistant"

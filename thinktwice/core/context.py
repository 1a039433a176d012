"""The state of the current call, and of the sample of a vote that it is generating.

It is the one key of ours in `dspy.settings`, so it follows a module into its tasks and threads.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple

import dspy
from dspy import lm15

from thinktwice.core.process_state import cache_per_process
from thinktwice.core.usage import Usage

if TYPE_CHECKING:
    from thinktwice.core.budget import BudgetTracker, TokenLimitMonitor
    from thinktwice.core.event_loop import CancelScope
    from thinktwice.reasoning.streaming import Stream


@dataclass(eq=False)
class SampleContext:
    """The settings and the requests of one sample. `path` has its index in each enclosing vote."""

    path: tuple[object, ...] = ()
    temperature: float | None = None
    logprobs: bool = False
    max_tokens: int | None = None
    """The default for requests that have no `max_tokens`."""
    call_tracker: BudgetTracker | None = None
    """The tracker of the call that opened the outermost enclosing sample."""
    is_repeated_later: bool = False
    """Whether a sample that has not started yet will send the same first request."""
    blocked_request: lm15.Request | None = None
    """The request that is waiting for capacity in a budget."""
    usages: list[Usage] = field(default_factory=list)
    thinking: bool = False
    """Whether any request went to a thinking model."""
    uncached: bool = False
    """Whether any request bypassed the cache."""
    reuses_chain: bool = False
    """Whether its chain was generated before the vote, so that it sends no request."""
    responses: list[lm15.Response] = field(default_factory=list)
    greedy_prompts: list[object] = field(default_factory=list)
    """The prompts of those responses that were decoded at temperature 0."""

    @property
    def greedy(self) -> bool:
        """Whether every response was decoded at temperature 0."""
        return len(self.greedy_prompts) == len(self.responses) > 0


class RunContext(NamedTuple):
    """What the enclosing calls have set for the code inside them.

    Each sample copies it several times, which is much faster for a tuple than for a dataclass.
    """

    budget_tracker: BudgetTracker | None = None
    """Counts the usage of the innermost call, and enforces every enclosing budget."""
    sample: SampleContext | None = None
    """The sample of a vote that is being generated."""
    cancel_scope: CancelScope | None = None
    """The tasks that blocking code has started, which are cancelled with its caller."""
    token_monitor: TokenLimitMonitor | None = None
    lm_override: dspy.BaseLM | None = None
    """Replaces the LM of every predictor, even one that has its own."""
    lm_config: Mapping[str, Any] = {}
    """The `config=` of the call: generation settings for each of its requests."""
    stream: Stream | None = None
    """Set if the innermost method is also the outermost one, and its caller streams."""
    on_text: Callable[[str, bool], None] | None = None
    """Receives the text of a streamed attempt so far, and whether its thinking came separately."""
    expects_follow_up: bool = False
    """Whether another request is expected to continue the conversation of the current one."""
    vote_counts: Counter[tuple[object, ...]] | None = None
    """The number of votes that the innermost method has started, by sample path."""
    method_recorders: tuple[set[Any], ...] = ()
    """Each method that is called adds itself to these sets."""
    holds_request_slot: bool = False
    """Whether the request already counts towards its server's concurrency limit."""
    is_private: bool = False
    """Whether prompts must not be written to disk."""


_DEFAULT_CONTEXT = RunContext()


def get_run_context() -> RunContext:
    """Return the context of the current call, or the default one outside any call."""
    context: RunContext = getattr(dspy.settings, "thinktwice", _DEFAULT_CONTEXT)
    return context


def update_run_context(**changes: Any) -> AbstractContextManager[None]:
    """Replace these fields of the `RunContext` inside a `with` block."""
    context = get_run_context()
    updated = context._replace(**changes)
    is_unchanged = all(map(is_, context, updated, strict=True))
    return nullcontext() if is_unchanged else enter_run_context(updated)


def enter_run_context(context: RunContext, **settings: Any) -> AbstractContextManager[None]:
    """Set `context` and DSPy's `settings` together, since each `dspy.context` copies them all."""
    manager: AbstractContextManager[None] = dspy.context(thinktwice=context, **settings)
    return manager


def get_sample_context() -> SampleContext:
    """Return the current sample, or an empty one outside any vote."""
    return get_run_context().sample or SampleContext()


@cache_per_process
def get_preparing_samples() -> set[SampleContext]:
    """Return the open samples that have not yet had a request reach the prompt cache stage."""
    return set()


@contextmanager
def open_sample_context(
    name: object,
    temperature: float | None,
    *,
    logprobs: bool = False,
    max_tokens: int | None = None,
) -> Iterator[SampleContext]:
    """Give the requests inside a `with` block their own cache key and seed.

    Args:
        name: Distinguishes this sample from its siblings. Its `repr` is part of the cache key.
        temperature: Overrides the LM's temperature, unless it is None.
        logprobs: Whether every request asks for logprobs.
        max_tokens: The default for requests that have no `max_tokens`.

    Yields:
        The sample. On exit, its records are added to the enclosing sample.
    """
    outer = get_sample_context()
    sample = SampleContext((*outer.path, name), temperature, logprobs or outer.logprobs, max_tokens)
    sample.call_tracker = outer.call_tracker or get_run_context().budget_tracker
    preparing_samples = get_preparing_samples()
    preparing_samples.add(sample)
    preparing_samples.discard(outer)
    try:
        with update_run_context(sample=sample):
            yield sample
    finally:
        preparing_samples.discard(sample)
        outer.usages.extend(sample.usages)
        outer.thinking |= sample.thinking
        outer.uncached |= sample.uncached
        outer.responses.extend(sample.responses)
        outer.greedy_prompts.extend(sample.greedy_prompts)

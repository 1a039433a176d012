"""The engine interface, and its adapter for an LM or an engine that the user has implemented."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import dspy
from dspy import lm15

from thinktwice.backends.dspy_internals import get_untraced_method
from thinktwice.core.context import RunContext, get_run_context, update_run_context
from thinktwice.core.event_loop import callers_loop, run_on_background_loop
from thinktwice.core.threads import await_on_callers_loop, run_in_thread

CHARACTERS_PER_TOKEN = 4
MAX_TOKEN_LENGTH = 12


@dataclass
class StreamProgress:
    """Counts the tokens of a streamed reply, and passes its text and counts to the callbacks."""

    on_text: Callable[[str, bool], None] | None = None
    on_tokens: Callable[[int], None] | None = None
    has_started: bool = False
    token_count: int = 0
    text: str = ""
    has_separate_thinking: bool = False

    def add_chunk(self, text: str, *, is_thinking: bool = False) -> None:
        """The count is an estimate: most servers send one token per chunk, and some send more."""
        self.has_started = True
        if not text:
            return
        if is_thinking:
            self.has_separate_thinking = True
        elif self.on_text:
            self.text += text
            self.on_text(self.text, self.has_separate_thinking)
        self.add_tokens(1 if len(text) <= MAX_TOKEN_LENGTH else len(text) // CHARACTERS_PER_TOKEN)

    def add_tokens(self, token_count: int) -> None:
        self.token_count += token_count
        if self.on_tokens:
            self.on_tokens(token_count)


class Engine:
    """Makes one attempt at a request. Cancelling the attempt closes its connection."""

    provider: str | None = None
    """DSPy's name for the provider, if DSPy has its prices."""
    applies_cache_plan: bool = False
    """Whether it sends the breakpoints of `current_cache_plan`."""

    def can_stream(self, request: lm15.Request) -> bool:
        return False

    async def send_request(
        self, request: lm15.Request, context: RunContext, progress: StreamProgress | None
    ) -> list[lm15.Response]:
        """Return one response for each choice. If `progress` is not None, stream the reply."""
        raise NotImplementedError

    def complete(self, request: lm15.Request) -> lm15.Response:
        """Implement DSPy's engine protocol, through which stock modules call the engine."""
        return run_on_background_loop(self.send_request(request, get_run_context(), None))[0]


class CustomEngine(Engine):
    """Calls the LM itself, without the retries, cache, history and callbacks of DSPy."""

    def __init__(self, lm: dspy.BaseLM) -> None:
        self._lm = copy.copy(lm)
        self._lm.num_retries, self._lm.callbacks, self._lm.cache = 0, [], False

    async def send_request(
        self, request: lm15.Request, context: RunContext, progress: StreamProgress | None
    ) -> list[lm15.Response]:
        lm = self._lm
        with (
            dspy.context(callbacks=[], disable_history=True, usage_tracker=None, send_stream=None),
            update_run_context(holds_request_slot=True),
        ):
            if lm.async_engine is not None and (lm.engine is None or callers_loop.get()):
                acall = get_untraced_method(lm, "acall")
                return [await await_on_callers_loop(lambda: acall(request))]
            return [await run_in_thread(get_untraced_method(lm, "__call__"), request)]

"""Engines for hosted providers, built on DSPy's engines."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import dspy
from dspy import lm15
from dspy.clients.engines import AsyncLM15Engine, LM15Engine

from thinktwice.backends import dspy_internals
from thinktwice.backends.engines.base import Engine, StreamProgress
from thinktwice.backends.engines.breakpoints import apply_cache_plan, detect_response_start
from thinktwice.backends.engines.http import post_json
from thinktwice.backends.engines.openai_compatible import parse_response_body
from thinktwice.backends.engines.streaming import StreamValidator
from thinktwice.backends.fairness import iterate_cooperatively
from thinktwice.backends.providers import Capabilities
from thinktwice.core.context import RunContext
from thinktwice.core.process_state import cache_per_process
from thinktwice.core.threads import run_in_thread

_MAX_CONNECTIONS = 2**20
_stream_validator: ContextVar[StreamValidator] = ContextVar("stream_validator")


class HostedEngine(Engine):
    """Uses the engine that DSPy selects: its native one if possible, or else LiteLLM's."""

    def __init__(self, lm: dspy.LM, request: lm15.Request) -> None:
        engine, self.provider = dspy_internals.select_dspy_engine(lm, request, asynchronous=True)
        self._is_native = isinstance(engine, AsyncLM15Engine)
        self._engine = _get_validating_engine(engine) if self._is_native else engine
        self.applies_cache_plan = self._is_native

    def can_stream(self, request: lm15.Request) -> bool:
        return self._is_native

    async def send_request(
        self, request: lm15.Request, context: RunContext, progress: StreamProgress | None
    ) -> list[lm15.Response]:
        await (dspy_internals.load_prices() if self._is_native else _import_litellm())
        validator = StreamValidator()
        with _stream_validator.set(validator):
            if progress:
                events = _merge_tool_arguments(
                    _report_progress(self._engine.stream(request), progress)
                )
                response = await lm15.amaterialize_response(events, request)
            else:  # DSPy streams here too, when it applies `stop` itself
                response = await self._engine.complete(request)
        return [validator.restore_details(response)]


class ChoicesEngine(Engine):
    """Calls a provider's chat API with the parameter `n`, which DSPy never sends."""

    def __init__(
        self, native_engine: LM15Engine, provider: str, choice_count: int, logprobs_as_count: bool
    ) -> None:
        self._native_engine, self.provider, self._choice_count = (
            native_engine,
            provider,
            choice_count,
        )
        self._logprobs_as_count = logprobs_as_count

    def can_stream(self, request: lm15.Request) -> bool:
        return not self._sends_logprobs_count(request)

    def _sends_logprobs_count(self, request: lm15.Request) -> bool:
        return self._logprobs_as_count and request.config.logprobs is not None

    async def send_request(
        self, request: lm15.Request, context: RunContext, progress: StreamProgress | None
    ) -> list[lm15.Response]:
        await dspy_internals.load_prices()
        extensions = {**(request.config.extensions or {}), "n": self._choice_count}

        def build_http_request() -> Any:
            provider, provider_request = dspy_internals.resolve_provider(
                self._native_engine, request
            )
            config = replace(provider_request.config, extensions=extensions)
            return provider.build_request(
                replace(provider_request, config=config), progress is not None
            )

        http_request = await run_in_thread(build_http_request)  # it may refresh credentials
        timeout = (self._native_engine.config.timeouts or lm15.Timeouts()).read
        data = http_request.body
        if self._sends_logprobs_count(request):
            fields = {**json.loads(data), "logprobs": request.config.logprobs}
            fields.pop("top_logprobs", None)
            data = json.dumps(fields).encode()
        body = await post_json(
            http_request.url, dict(http_request.headers), data, progress, timeout
        )
        return await parse_response_body(body, request)


def create_choices_engine(
    lm: dspy.BaseLM, request: lm15.Request, choice_count: int, capabilities: Capabilities
) -> ChoicesEngine | None:
    """Return None if the user selected another engine or API, or `request` needs LiteLLM."""
    if not isinstance(lm.engine, str) or lm.model_type == "responses":
        return None
    chat_lm = dspy_internals.copy_with_chat_api(lm)
    engine, provider = dspy_internals.select_dspy_engine(chat_lm, request, asynchronous=False)
    if not isinstance(engine, LM15Engine):
        return None
    return ChoicesEngine(engine, provider, choice_count, capabilities.logprobs_as_count)


async def _import_litellm() -> None:
    """Import LiteLLM in a thread, since the first import would block the loop for seconds."""
    await run_in_thread(dspy_internals.load_litellm, feature="This model")


@cache_per_process
def _get_engine_copies() -> WeakKeyDictionary[AsyncLM15Engine, AsyncLM15Engine]:
    return WeakKeyDictionary()


def _get_validating_engine(engine: AsyncLM15Engine) -> AsyncLM15Engine:
    """Return the copy of `engine` that uses `_ValidatingTransport`."""
    copies = _get_engine_copies()
    if engine not in copies:
        transport = _ValidatingTransport(engine.config)
        config = replace(engine.config, transport=transport, timeouts=None)
        copies[engine] = AsyncLM15Engine(config, model_type=engine.model_type)
    return copies[engine]


class _ValidatingTransport:
    """DSPy's transport, which passes the lines of a stream to the request's `StreamValidator`."""

    def __init__(self, config: lm15.RouterConfig) -> None:
        # The default of 100 connections would override a higher `max_concurrent`.
        options = {**config.transport_kwargs(), "max_connections": _MAX_CONNECTIONS}
        self._transport = dspy_internals.create_async_transport(**options)

    @asynccontextmanager
    async def stream(self, request: Any) -> AsyncIterator[Any]:
        async with self._transport.stream(apply_cache_plan(request)) as response:
            response.aiter_lines = partial(_validate_lines, response.aiter_lines)
            try:
                yield response
            finally:
                del response.aiter_lines  # a reference cycle


async def _validate_lines(iterate_lines: Callable[[], Any]) -> AsyncIterator[bytes]:
    validator = _stream_validator.get()
    async for line in iterate_cooperatively(iterate_lines()):
        validator.parse_line(line)
        detect_response_start(line)
        yield line
    if not validator.is_unstreamed:  # for which DSPy raises `LMStreamAssemblyError`
        validator.validate_end()


async def _merge_tool_arguments(events: Any) -> AsyncIterator[Any]:
    """DSPy parses a call's arguments again after each fragment, which takes quadratic time."""
    fragments_by_index: defaultdict[int, list[str]] = defaultdict(list)
    async with aclosing(events):
        async for event in events:
            if event.type == "delta" and event.delta.type == "tool_call":
                fragments_by_index[event.delta.part_index].append(event.delta.input)
                event = replace(event, delta=replace(event.delta, input=""))
            elif event.type == "end":
                for index, fragments in fragments_by_index.items():
                    delta = lm15.ToolCallDelta(input="".join(fragments), part_index=index)
                    yield lm15.StreamDeltaEvent(delta=delta)
            yield event


async def _report_progress(events: Any, progress: StreamProgress) -> AsyncIterator[Any]:
    async with aclosing(events):
        async for event in events:
            delta = getattr(event, "delta", None)
            is_thinking = getattr(delta, "type", None) == "thinking"
            progress.add_chunk(getattr(delta, "text", None) or "", is_thinking=is_thinking)
            yield event

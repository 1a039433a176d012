"""The HTTP routes, with access control and request limits. They run on the methods' event loop."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import dspy
from aiohttp import web

from thinktwice.backends import run_in_thread_if_large, track_usage
from thinktwice.core.budget import Budget
from thinktwice.core.context import update_run_context
from thinktwice.core.event_loop import cancel_tasks
from thinktwice.core.usage import Usage
from thinktwice.programs import METHODS
from thinktwice.serving.chat_completions import parse_chat_request
from thinktwice.serving.errors import ApiError, convert_to_api_error
from thinktwice.serving.methods import reply_with_method
from thinktwice.serving.programs import ServedProgram
from thinktwice.serving.protocol import ChatRequest, Reply, build_reply
from thinktwice.serving.responses_input import parse_responses_request

API_KEY_VARIABLE = "THINKTWICE_SERVE_KEY"
MAX_BODY_BYTES = 20 * 2**20
READ_TIMEOUT_SECONDS = 30
KEEP_ALIVE_SECONDS = 5.0
KEEP_ALIVE_EVENT = ": thinking\n\n"
SCHEMA_COST_FACTOR = 32
"""A body may be mostly JSON schemas, which take far longer to validate than text to parse."""


@dataclass
class RequestRecord:
    """The outcome of one request, for a middleware that observes it.

    Attributes:
        model: The requested method or program, if it is a served one.
        stream: Whether the client requested a stream.
        usage: The usage of all samples, even if the request failed or was cancelled.
        prediction: The result, if there is one.
        error: The failure, even if it occurred after a stream's HTTP 200.
    """

    model: str | None = None
    stream: bool = False
    usage: Usage | None = None
    prediction: dspy.Prediction | None = None
    error: ApiError | None = None


REQUEST_RECORD = web.RequestKey("record", RequestRecord)


class Endpoint:
    """The handlers of `/v1/models`, `/v1/chat/completions` and `/v1/responses`.

    Args:
        lm: The model that every method and program runs on.
        programs: The programs to serve beside the methods, by name.
        budget: The limits of each request, which a client can only lower.
        api_key: The key that clients must send. If None, only loopback clients are accepted.
        max_requests: The maximum number of concurrent requests. Further ones get HTTP 429.
    """

    def __init__(
        self,
        lm: dspy.BaseLM,
        programs: Mapping[str, ServedProgram],
        budget: Budget | None,
        api_key: str | None,
        max_requests: int,
    ) -> None:
        self._lm, self._budget, self._api_key = lm, budget, api_key
        self._max_requests, self._active_request_count = max_requests, 0
        self._body_reader = _BodyReader()
        self._models: dict[str, Callable[..., Awaitable[dspy.Prediction]]] = {
            **{name: partial(reply_with_method, name) for name in METHODS},
            **{name: program.create_reply for name, program in programs.items()},
        }

    def create_application(self) -> web.Application:
        """Return an aiohttp application with this endpoint's routes."""
        app = web.Application(middlewares=[self._handle_request])
        app.on_shutdown.append(self._body_reader.abort_uploads)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/v1/chat/completions", self._handle_chat)
        app.router.add_post("/v1/responses", self._handle_responses)
        return app

    @web.middleware
    async def _handle_request(self, request: web.Request, handler: Any) -> Any:
        """Authorize `request`, run `handler`, and convert any exception to an error response."""
        record = request[REQUEST_RECORD] = RequestRecord()
        headers = {}
        try:
            _authorize_request(request, self._api_key)
            return await handler(request)
        except web.HTTPException as http_error:
            error = _convert_http_error(request, http_error)
            if "Allow" in http_error.headers:
                headers["Allow"] = http_error.headers["Allow"]
        except Exception as exception:
            error = convert_to_api_error(exception)
        record.error = error
        if error.status == 429:
            headers["Retry-After"] = "1"
        response = web.json_response(error.to_json(), status=error.status, headers=headers)
        if error.status == 408:
            response.force_close()
        return response

    async def _list_models(self, request: web.Request) -> web.Response:
        details = {"object": "model", "created": 0, "owned_by": "thinktwice"}
        return web.json_response(
            {"object": "list", "data": [{"id": name, **details} for name in self._models]}
        )

    async def _handle_chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer_request(request, parse_chat_request)

    async def _handle_responses(self, request: web.Request) -> web.StreamResponse:
        return await self._answer_request(request, parse_responses_request)

    async def _answer_request(
        self, request: web.Request, parse_request: Callable[[bytes], ChatRequest]
    ) -> web.StreamResponse:
        body = await self._body_reader.read_body(request)  # an upload takes no queue slot
        if self._active_request_count == self._max_requests:
            message = f"The queue is full (--max-requests={self._max_requests}). Retry later."
            raise ApiError(429, message, "rate_limit_exceeded")
        self._active_request_count += 1
        try:
            chat_request = await run_in_thread_if_large(
                len(body) * SCHEMA_COST_FACTOR, parse_request, body
            )
            if chat_request.model not in self._models:
                names = ", ".join(self._models)
                message = f"`model` must be one of {names}, not {chat_request.model!r:.100}."
                raise ApiError(404, message, "model_not_found", "model")
            record = request[REQUEST_RECORD]
            record.model, record.stream = chat_request.model, chat_request.stream
            if chat_request.stream:
                return await self._stream_reply(request, chat_request)
            reply = await self._create_reply(chat_request, record)
            return web.json_response(chat_request.formatter.format_body(reply))
        finally:
            self._active_request_count -= 1

    async def _create_reply(
        self, chat_request: ChatRequest, record: RequestRecord, **options: Any
    ) -> Reply:
        handler = self._models[chat_request.model]
        # Budgets nest, so the lower of each limit applies.
        with (
            dspy.context(lm=self._lm, disable_history=True, trace=None),
            update_run_context(is_private=True),
            track_usage(self._budget),
            track_usage(chat_request.budget) as tracker,
        ):
            try:
                record.prediction = await handler(chat=chat_request.chat, **options)
            finally:
                record.usage = tracker.spent
        return build_reply(record.prediction, record.usage, tracker.outermost.reported_usages)

    async def _stream_reply(
        self, request: web.Request, chat_request: ChatRequest
    ) -> web.StreamResponse:
        """Delay the headers until the first write, so an early error keeps its HTTP status."""
        record, formatter = request[REQUEST_RECORD], chat_request.formatter
        deltas: asyncio.Queue[str | None] = asyncio.Queue()
        task = asyncio.create_task(
            self._create_reply(chat_request, record, on_text=deltas.put_nowait)
        )
        task.add_done_callback(lambda _: deltas.put_nowait(None))
        stream = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )

        async def write_events(events: Iterable[str]) -> None:
            await stream.prepare(request)
            await stream.write("".join(events).encode())

        with suppress(ConnectionError):  # the client disconnected
            try:
                while (text := await _wait_for_delta(deltas)) is not None:
                    await write_events(formatter.stream_text(text) if text else [KEEP_ALIVE_EVENT])
            finally:
                await cancel_tasks([] if task.done() else [task])
            try:
                final_events = "".join(formatter.stream_end(task.result()))
            except Exception as error:
                if not stream.prepared:
                    raise
                record.error = convert_to_api_error(error)
                final_events = "".join(formatter.stream_error(record.error))
            await stream.prepare(request)
            await stream.write_eof(final_events.encode())
        return stream


async def _wait_for_delta(deltas: asyncio.Queue[str | None]) -> str | None:
    """Return the next text, None at the end, or "" after `KEEP_ALIVE_SECONDS`."""
    try:
        return await asyncio.wait_for(deltas.get(), KEEP_ALIVE_SECONDS)
    except TimeoutError:
        return ""


def _convert_http_error(request: web.Request, error: web.HTTPException) -> ApiError:
    if error.status not in (404, 405):
        return ApiError(error.status, error.text or error.reason)
    message = (
        f"{request.method} {request.path:.100} is not supported. This endpoint is stateless, and "
        "serves POST /v1/chat/completions, POST /v1/responses and GET /v1/models."
    )
    code = "unknown_url" if error.status == 404 else "method_not_allowed"
    return ApiError(error.status, message, code)


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is `localhost` or a loopback address."""
    with suppress(ValueError):
        return host == "localhost" or ip_address(host or "").is_loopback
    return False


def _authorize_request(request: web.Request, api_key: str | None) -> None:
    """Require `api_key` if it is set, and otherwise a loopback Host and Origin."""
    if api_key:
        provided_key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not hmac.compare_digest(provided_key.encode(errors="replace"), api_key.encode()):
            raise ApiError(401, "Incorrect API key.", "invalid_api_key")
        return
    # A web page can reach loopback too, from its own origin or under its own host name.
    addresses = {
        "Host": f"//{request.headers.get('Host')}",
        "Origin": request.headers.get("Origin"),
    }
    for header, address in addresses.items():
        if address is not None and not is_loopback(_parse_hostname(address)):
            raise ApiError(
                403,
                f"The {header} header {request.headers.get(header)!r:.100} is not a loopback "
                f"address. To allow it, set {API_KEY_VARIABLE}.",
            )


def _parse_hostname(address: str) -> str | None:
    with suppress(ValueError):
        return urlsplit(address).hostname
    return None


class _BodyReader:
    """Reads request bodies within `MAX_BODY_BYTES` and `READ_TIMEOUT_SECONDS`."""

    def __init__(self) -> None:
        self._uploading_connections: set[web.RequestHandler] = set()

    async def read_body(self, request: web.Request) -> bytes:
        """Unlike `request.read()`, this leaves no copy on a keep-alive connection."""
        _validate_body_size(request.content_length or 0)
        body = bytearray()
        self._uploading_connections.add(request.protocol)
        try:
            while chunk := await asyncio.wait_for(request.content.readany(), READ_TIMEOUT_SECONDS):
                body += chunk
                _validate_body_size(len(body))
        except TimeoutError:
            raise ApiError(
                408,
                f"The body stopped after {len(body):,} bytes, and no more arrived for "
                f"{READ_TIMEOUT_SECONDS} s. Send the request again.",
            ) from None
        except web.RequestPayloadError:
            message = "The body does not match its Content-Encoding or Transfer-Encoding header."
            raise ApiError(400, message) from None
        finally:
            self._uploading_connections.discard(request.protocol)
        return bytes(body)

    async def abort_uploads(self, application: web.Application) -> None:
        """aiohttp stops reading at shutdown, so these bodies would never complete."""
        for connection in list(self._uploading_connections):
            connection.force_close()


def _validate_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise ApiError(413, f"The body exceeds the limit of {MAX_BODY_BYTES:,} bytes.")

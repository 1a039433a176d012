"""A model server on loopback, whose replies and dialect a test sets.

The path of a request selects its API: OpenAI's chat, text completion or Responses API, Anthropic's
Messages API, or Gemini's generateContent API. Their wire formats are in `scripted_apis`.
"""

import json
import random
import socket
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import zip_longest
from typing import ClassVar

import dspy

from tests.scripted_apis.base import join_text_parts
from tests.scripted_apis.billing import compute_cost
from tests.scripted_apis.chat import ChatApi
from tests.scripted_apis.gemini import GeminiApi
from tests.scripted_apis.messages import MessagesApi
from tests.scripted_apis.model_map import find_model_entry
from tests.scripted_apis.prompt_cache import PromptCache
from tests.scripted_apis.refusals import find_refusal
from tests.scripted_apis.responses import ResponsesApi
from tests.scripted_apis.script import Events, Failure, Reply, Request, split_tokens

__all__ = ["Events", "Failure", "Reply", "Request", "ScriptedServer", "split_tokens", "wait_until"]

POLL_SECONDS = 0.01


@dataclass
class ScriptedServer:
    """`script` is a reply, a list of them that repeats, or a function from a Request to one."""

    script: object = "The answer is 18."
    delay: float = 0.0  # before the script runs and anything is sent
    key: str | None = None
    echoes_prefill: bool = False
    ignores_prefill: bool = False
    logprobs: str = "chat"  # or "arrays", "none", "placeholders", "single"
    max_top_logprobs: int = 20
    reports_usage: bool = True
    ignores_n: bool = False
    requests: list = field(default_factory=list)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    peak_in_flight: int = 0
    streams: bool = True
    token_delay: float = 0.0
    max_in_flight: int | None = None
    retry_after: float | str | None = 0
    in_flight: int = 0
    refused: int = 0  # above `max_in_flight`; these are not in `requests`
    hung_up: int = 0
    owned_by: str | None = None  # such as "vllm"; None has no /models
    ollama_context: int | None = None  # it then cuts longer prompts, as Ollama does
    ollama_num_keep: int | None = None  # it then cuts to about half, as from Ollama 0.30.11
    simulates_provider: bool = False  # the model's refusals, its prompt cache and `cost`
    time_to_first_token: float = 0.0  # between a prompt cache's lookup and its write
    jitter: ClassVar[float] = 0.0  # shuffles concurrent requests, as a busy machine does

    def __post_init__(self):
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._prompt_cache, self._charges = PromptCache(), []
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def lm(self, model="hosted_vllm/scripted", **settings):
        settings = {"api_key": "test-key", "num_retries": 0, "api_base": self.url, **settings}
        return dspy.LM(model, **settings)

    @property
    def cost(self):
        """The bill in dollars under `simulates_provider`, which includes cancelled requests."""
        with self._lock:
            return sum(compute_cost(*charge) for charge in self._charges)

    def close(self):
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()

    def _serve_request(self, client, path, body, key):
        if self.jitter:
            time.sleep(random.choice([0, 0, self.jitter / 4, self.jitter]))
        if self._closed.is_set():
            raise ConnectionResetError
        api = _select_api(path)(self, path, body)
        request = self._admit_request(api, key)
        if request is None:
            client.send_failure(api, Failure(429, "Too many requests.", self.retry_after))
            return
        hung_up = False
        try:
            finish = self._generate_response(client, api, request)
        except ConnectionError:
            hung_up = not self._closed.is_set()
            raise
        finally:
            with self._lock:
                self.hung_up += hung_up
                self.in_flight -= 1
        # The reply ends only now, so a client that has all of it finds the counts up to date.
        finish()

    def _admit_request(self, api, key):
        messages = list(map(join_text_parts, api.list_messages()))
        with self._lock:
            if self.max_in_flight is not None and self.in_flight >= self.max_in_flight:
                self.refused += 1
                return None
            number = len(self.requests)
            request = Request(api.path, api.body, key, number, api.model, messages, api.schema)
            self.requests.append(request)
            self.in_flight += 1
            self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
            return request

    def _sleep_while_connected(self, client, seconds):
        deadline = time.monotonic() + seconds
        while not client.is_disconnected():
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return
            if self._closed.wait(min(remaining, POLL_SECONDS)):
                break
        raise ConnectionResetError

    def _generate_response(self, client, api, request):
        """Does the slow part, and returns the function that sends the end of the reply."""
        if self.delay:
            self._sleep_while_connected(client, self.delay)
        replies = [self._reply_to(api, request) for _ in range(api.choice_count)]
        first = replies[0]
        if isinstance(first, Failure):
            return partial(client.send_failure, api, first)
        if isinstance(first, dict):
            return partial(client.send_json, first)
        if isinstance(first, Events):
            client.start_stream()
            for event in first.events[:-1]:
                client.send_event(event)
                self._sleep_while_connected(client, self.token_delay)
            return partial(client.end_stream, first.events[-1:])
        choices = [api.make_choice(r if isinstance(r, Reply) else Reply(r)) for r in replies]
        cache_keys = self._read_prompt(api, request)
        if is_streamed := self.streams and api.is_streamed:
            client.start_stream()
            for event in api.list_opening_events():
                client.send_event(event)
        if self.time_to_first_token:
            self._sleep_while_connected(client, self.time_to_first_token)
        self._prompt_cache.add_entries(cache_keys)
        deltas = self._generate_deltas(client, choices, request.usage)
        if is_streamed:
            for event in api.iterate_events(choices, deltas, request.usage):
                client.send_event(event)
            return partial(client.end_stream, api.list_final_events(choices, request.usage))
        for _ in deltas:
            pass
        return partial(client.send_json, api.make_response(choices, request.usage))

    def _reply_to(self, api, request):
        if self.key and request.key != self.key:
            return Failure(401, "Incorrect API key.")
        if self.simulates_provider and (refusal := find_refusal(api, find_model_entry(api))):
            return refusal
        if self.ignores_prefill and request.prefill:
            request = replace(request, messages=request.messages[:-1])
        if callable(self.script):
            return self.script(request)
        if isinstance(self.script, list):
            return self.script[request.number % len(self.script)]
        return self.script

    def _read_prompt(self, api, request):
        """Count and bill the input tokens, and return the keys that the response will cache."""
        usage, cache_keys = request.usage, []
        if self.simulates_provider:
            entry = find_model_entry(api)
            cache_keys = self._prompt_cache.read_prompt(api, entry, usage)
            service_tier = api.body.get("service_tier") or api.body.get("serviceTier")
            self._charges.append((usage, entry, service_tier))
        else:
            usage.input_tokens = len(split_tokens(request.text))
        with self._lock:
            self.prompt_tokens += usage.input_tokens
        return cache_keys

    def _generate_deltas(self, client, choices, usage):
        """Yields (index, delta) as time passes. The choices advance together."""
        if delay := max(choice.reply.delay for choice in choices):
            self._sleep_while_connected(client, delay)
        for deltas in zip_longest(*(choice.deltas for choice in choices)):
            if self.token_delay:
                self._sleep_while_connected(client, self.token_delay)
            for index, delta in enumerate(deltas):
                if delta:
                    with self._lock:
                        self.completion_tokens += delta.token_count
                        usage.output_tokens += delta.token_count
                        if delta.kind in ("hidden", "thinking"):
                            usage.reasoning_tokens += delta.token_count
                    yield index, delta


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"The condition was still false after {seconds} s.")
        time.sleep(POLL_SECONDS / 2)


def _select_api(path):
    if "generatecontent" in path.lower():
        return GeminiApi
    route = path.partition("?")[0].rpartition("/")[2]
    return {"responses": ResponsesApi, "messages": MessagesApi}.get(route, ChatApi)


class _Http(ThreadingHTTPServer):
    request_queue_size = 512
    block_on_close = False

    def handle_error(self, request, client_address):
        """Report an error in a script, but not a client's disconnection."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        key = key or self.headers.get("x-api-key") or self.headers.get("x-goog-api-key", "")
        self.server.owner._serve_request(self, self.path, body, key)

    def do_GET(self):
        owner = self.server.owner.owned_by
        if owner and self.path.endswith("/models"):
            model = {"id": "scripted", "object": "model", "created": 1, "owned_by": owner}
            self.send_json({"object": "list", "data": [model]})
        elif self.path == "/api/ps" and (context := self.server.owner.ollama_context):
            self.send_json({"models": [{"name": "scripted:latest", "context_length": context}]})
        else:
            self.send_json({"detail": "Not Found"}, 404)

    def is_disconnected(self):
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False

    def send_failure(self, api, failure):
        self.send_json(api.make_error(failure), failure.status, failure.retry_after)

    def send_json(self, reply, status=200, retry_after=None):
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if retry_after is not None:
            self.send_header("Retry-After", str(retry_after))
        self.end_headers()
        self.wfile.write(data)

    def start_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def send_event(self, event):
        self.wfile.write(_encode_event(event))

    def end_stream(self, events):
        # One write, so a client that stops reading at "[DONE]" can still keep its connection.
        self.wfile.write(b"".join(map(_encode_event, events)) + b"0\r\n\r\n")

    def log_message(self, *arguments):
        pass


def _encode_event(event):
    """One server-sent event, as one HTTP chunk."""
    if isinstance(event, str):
        text = f"data: {event}\n\n"
    else:
        name = f"event: {event['type']}\n" if "type" in event else ""
        text = f"{name}data: {json.dumps(event)}\n\n"
    data = text.encode()
    return b"%x\r\n%s\r\n" % (len(data), data)

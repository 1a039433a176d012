"""The OpenAI-compatible API of a self-hosted server: its engines and its JSON format.

DSPy's engines reject the flags that prefill needs, and alter a base model's prompt.
"""

from dataclasses import replace
from typing import Any

import dspy
from dspy import lm15

from thinktwice.backends.dspy_internals import CLIENT_KEYS, build_chat_body
from thinktwice.backends.engines import ollama_checks
from thinktwice.backends.engines.base import Engine, StreamProgress
from thinktwice.backends.engines.http import HttpClient
from thinktwice.backends.fairness import OBJECT_SIZE, run_in_thread_if_large
from thinktwice.backends.identity import (
    CONNECTION_KEYS,
    PLACEHOLDER_API_KEY,
    get_api_key,
    get_base_url,
    get_provider,
)
from thinktwice.backends.providers.ollama import OLLAMA
from thinktwice.core.context import RunContext

DEFAULT_TIMEOUT_SECONDS = 600


class ServerEngine(Engine):
    """Sends chat or text completion requests to the server at `url`."""

    def __init__(self, url: str, api_key: str, timeout: float, chat: bool) -> None:
        self._client = HttpClient(url, api_key, timeout=timeout)
        self._root_client = HttpClient(
            url.rstrip("/").removesuffix("/v1"), api_key, timeout=timeout
        )
        self._chat = chat

    def can_stream(self, request: lm15.Request) -> bool:
        return not request.tools

    async def list_owners(self) -> set[str]:
        """Return the `owned_by` values of the server's models, which identify its software."""
        listing = await self._client.fetch_json("models")
        models = listing.get("data") if isinstance(listing, dict) else None
        return {str(model.get("owned_by")) for model in models or () if isinstance(model, dict)}

    async def send_request(
        self, request: lm15.Request, context: RunContext, progress: StreamProgress | None
    ) -> list[lm15.Response]:
        route = "chat/completions" if self._chat else "completions"
        body = build_request_body(request, chat=self._chat)
        response_body = await self._client.send_json(route, body, progress)
        if response_body.get("system_fingerprint") == ollama_checks.FINGERPRINT:
            ollama_checks.warn_of_ignored_settings(body)
            await ollama_checks.validate_context(self._root_client, body, response_body)
        return await parse_response_body(response_body, request)


class OllamaRawEngine(ServerEngine):
    """Uses /api/generate, since Ollama's /v1/completions applies the chat template."""

    def can_stream(self, request: lm15.Request) -> bool:
        return False

    async def send_request(
        self, request: lm15.Request, context: RunContext, progress: StreamProgress | None
    ) -> list[lm15.Response]:
        options = build_request_body(request, chat=False)
        body = {name: options.pop(name) for name in ("model", "prompt")}
        if top_logprobs := options.pop("logprobs", None):
            body.update(logprobs=True, top_logprobs=top_logprobs)
        options["num_predict"] = options.pop("max_tokens") or -1
        body.update(raw=True, stream=False, truncate=False, shift=False, options=options)
        response_body = await self._root_client.send_json("api/generate", body)
        choice = {
            "text": response_body["response"],
            "finish_reason": response_body.get("done_reason"),
        }
        choice["logprobs"] = {"content": response_body.get("logprobs")}
        usage_names = {"prompt_tokens": "prompt_eval_count", "completion_tokens": "eval_count"}
        usage = {
            name_in_usage: response_body.get(name_in_ollama)
            for name_in_usage, name_in_ollama in usage_names.items()
        }
        return await parse_response_body({"choices": [choice], "usage": usage}, request)


def create_server_engine(lm: dspy.BaseLM) -> ServerEngine | None:
    """Return an engine for the base URL of `lm`, or None if its settings need DSPy's engine."""
    url, chat = get_base_url(lm), lm.model_type != "text"
    client_keys = {name for name in lm.kwargs.keys() & CLIENT_KEYS if lm.kwargs[name]}
    api_key, timeout = (
        get_api_key(lm) or PLACEHOLDER_API_KEY,
        lm.kwargs.get("timeout") or DEFAULT_TIMEOUT_SECONDS,
    )
    is_supported = (
        client_keys <= CONNECTION_KEYS
        and isinstance(timeout, int | float)
        and not callable(api_key)
    )
    is_route_explicit = lm.engine != "auto" or lm.model_type == "responses"
    if not url or not is_supported or is_route_explicit:
        return None
    is_raw_ollama = not chat and get_provider(lm) in OLLAMA.prefixes
    return (OllamaRawEngine if is_raw_ollama else ServerEngine)(url, api_key.strip(), timeout, chat)


def build_request_body(request: lm15.Request, *, chat: bool) -> dict[str, Any]:
    """Return the body for /chat/completions, or for /completions if `chat` is False."""
    body = build_chat_body(request)
    body["model"] = request.model.partition("/")[2] or request.model
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    body.update(body.pop("extra_body", {}))
    if request.config.top_k is not None:
        body["top_k"] = request.config.top_k
    if not chat:
        # DSPy's own text mode appends "BEGIN RESPONSE:", which a base model would continue.
        body["prompt"] = "\n\n".join(message["content"] for message in body.pop("messages"))
        body.setdefault("max_tokens", None)  # If omitted, the default is 16.
        if body.pop("logprobs", False):
            body["logprobs"] = body.pop("top_logprobs", 0)
    return body


async def parse_response_body(body: dict[str, Any], request: lm15.Request) -> list[lm15.Response]:
    """Return one response for each choice in `body`. Each has the usage of the whole request."""
    choices = body.get("choices") or [None]
    logprobs = [(choice or {}).get("logprobs") or {} for choice in choices]
    token_count = sum(len(entry.get("content") or entry.get("tokens") or ()) for entry in logprobs)
    return await run_in_thread_if_large(
        token_count * OBJECT_SIZE,
        lambda: [_parse_choice(body, choice, request) for choice in choices],
    )


def _parse_choice(
    body: dict[str, Any], choice: dict[str, Any] | None, request: lm15.Request
) -> lm15.Response:
    if choice and "message" not in choice:
        choice["message"] = {"role": "assistant", "content": choice.pop("text", None)}
    if choice and (choice.get("logprobs") or {}).get("tokens"):
        choice["logprobs"] = {"content": _convert_parallel_arrays(choice["logprobs"])}
    body = {**body, "choices": [choice] if choice else []}
    response = lm15.response_from_openai_chat(body, model=request.model)
    if not (choice and choice.get("logprobs")):
        return response
    # The raw body repeats every logprob, which would double the cache and the history.
    return replace(response, provider_data={**body, "choices": [{**choice, "logprobs": None}]})


def _convert_parallel_arrays(arrays: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert the logprobs of /completions to the format of /chat/completions."""
    top_logprobs = arrays.get("top_logprobs") or [None] * len(arrays["tokens"])
    return [
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [
                {"token": text, "logprob": value} for text, value in (top or {}).items()
            ],
        }
        for token, logprob, top in zip(
            arrays["tokens"], arrays["token_logprobs"], top_logprobs, strict=False
        )
        if logprob is not None
    ]

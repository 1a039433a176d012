"""Detect what Ollama's OpenAI-compatible API discards without an error.

Ollama drops the oldest messages of a long prompt, and then truncates the rest: to the context
length, or from 0.30.11 to about half of it. It also ignores the settings that it does not know.
"""

import json
import logging
import math
from typing import Any

from dspy import lm15

from thinktwice.backends.engines.http import HttpClient
from thinktwice.core.process_state import cache_server_state

logger = logging.getLogger(__name__)

FINGERPRINT = "fp_ollama"
MIN_CONTEXT_LENGTH = 512
_MODELFILE_PARAMETER_BY_SETTING = {
    "top_k": "top_k",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "repetition_penalty": "repeat_penalty",
    "repeat_penalty": "repeat_penalty",
    "num_ctx": "num_ctx",
}
_PADDING = " padding"


def warn_of_ignored_settings(body: dict[str, Any]) -> None:
    """Log each setting of `body` that only a Modelfile can apply, once in each process."""
    settings, reported = {**body, **(body.get("options") or {})}, _get_reported_settings()
    for name, parameter in _MODELFILE_PARAMETER_BY_SETTING.items():
        if name in settings and (body["model"], name) not in reported:
            reported.add((body["model"], name))
            logger.warning(
                f"{body['model']}: Ollama's /v1 API ignores {name}={settings[name]}. "
                f"Add `PARAMETER {parameter} {settings[name]}` to the model's Modelfile."
            )


@cache_server_state
def _get_reported_settings() -> set[tuple[str, str]]:
    return set()


async def validate_context(
    root_client: HttpClient, body: dict[str, Any], response_body: dict[str, Any]
) -> None:
    """Raise if Ollama shortened the prompt, before the reply or during it.

    Args:
        root_client: A client for the server's URL without `/v1`.
        body: The chat or text completion request.
        response_body: Its response.

    Raises:
        lm15.ContextLengthError: The model did not receive the whole prompt.
        lm15.ProviderError: The reply overran the context, which discards the start of the prompt.
    """
    prompt_tokens, messages = _get_token_count(response_body), body.get("messages", [])
    total_tokens = prompt_tokens + _get_token_count(response_body, "completion_tokens")
    droppable = [message for message in messages[:-1] if message["role"] != "system"]
    # A message has fewer tokens than its JSON has bytes.
    max_message_tokens = max((len(json.dumps(message)) for message in droppable), default=0)
    required_length = max(2 * prompt_tokens, prompt_tokens + max_message_tokens, total_tokens)
    if not prompt_tokens or required_length < MIN_CONTEXT_LENGTH:
        return
    context_length = await _fetch_context_length(root_client, response_body["model"])

    async def has_same_length(changes: dict[str, Any]) -> bool:
        route = "v1/chat/completions" if messages else "v1/completions"
        probe_response = await root_client.send_json(route, {**body, **changes, "max_tokens": 1})
        return _get_token_count(probe_response) == prompt_tokens

    is_shortened = prompt_tokens >= context_length
    if not is_shortened and 2 * prompt_tokens >= context_length:
        # A truncated prompt has a fixed length, which depends on the model's `num_keep`.
        is_shortened = await has_same_length(_pad_prompt(body))
    if not is_shortened and prompt_tokens + max_message_tokens > context_length:
        # If the oldest message was dropped, the prompt has the same length without it.
        remaining = [message for message in messages if message is not droppable[0]]
        is_shortened = await has_same_length({"messages": remaining})
    if is_shortened:
        raise lm15.ContextLengthError(
            f"The prompt is longer than the context length of {context_length} tokens, which "
            "OLLAMA_CONTEXT_LENGTH sets."
        )
    if total_tokens > context_length + 1:  # The last token is generated, but never read.
        # After a `ContextLengthError`, the client would retry with no `max_tokens`.
        raise lm15.ProviderError(
            f"The prompt and the reply have {total_tokens} tokens, above OLLAMA_CONTEXT_LENGTH="
            f"{context_length}, so Ollama discarded part of the prompt. Raise that limit."
        )


def _pad_prompt(body: dict[str, Any]) -> dict[str, Any]:
    """Return the prompt with a suffix, so that the probe reuses the server's KV cache."""
    if "messages" not in body:
        return {"prompt": body["prompt"] + _PADDING}
    *earlier, last = body["messages"]
    content = last.get("content") or ""
    suffix: Any = _PADDING if isinstance(content, str) else [{"type": "text", "text": _PADDING}]
    return {"messages": [*earlier, {**last, "content": content + suffix}]}


async def _fetch_context_length(root_client: HttpClient, name: str) -> float:
    loaded_models = await root_client.fetch_json("api/ps") or {}
    for model in loaded_models.get("models") or ():
        if model.get("name", "").lower() in (name.lower(), f"{name.lower()}:latest"):
            return model.get("context_length", math.inf)
    return math.inf


def _get_token_count(response_body: dict[str, Any], name: str = "prompt_tokens") -> int:
    return (response_body.get("usage") or {}).get(name) or 0

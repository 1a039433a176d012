"""The wire format of `/v1/chat/completions`."""

import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from thinktwice.core.usage import Usage
from thinktwice.serving.errors import ApiError
from thinktwice.serving.identifiers import create_id
from thinktwice.serving.protocol import (
    DEFAULT_VALUES,
    ENDPOINT_PARAMETERS,
    IGNORED_PARAMETERS,
    ChatRequest,
    Reply,
    ToolCall,
    build_chat_request,
    parse_body,
    reject_malformed_request,
    select_parameters,
)

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletionMessageFunctionToolCallParam

_SUPPORTED_PARAMETERS = {
    *("model", "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("temperature", "top_p", "seed", "stop", "max_tokens", "max_completion_tokens"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort"),
    *ENDPOINT_PARAMETERS,
    *IGNORED_PARAMETERS,
}
_DEFAULT_VALUES = DEFAULT_VALUES | {
    "n": (1,),
    "logprobs": (False,),
    "logit_bias": ({},),
    "modalities": (["text"],),
}
_DONE_EVENT = "data: [DONE]\n\n"


def parse_chat_request(data: bytes) -> ChatRequest:
    """Parse and validate the request body `data`.

    Raises:
        ApiError: The body is malformed or too large, or has an unsupported parameter.
        ConfigError: A JSON schema is invalid.
    """
    body = select_parameters(
        parse_body(data), _SUPPORTED_PARAMETERS, _DEFAULT_VALUES, required=("model", "messages")
    )
    with reject_malformed_request():
        include_usage = bool(body.get("stream_options", {}).get("include_usage"))
    return build_chat_request(body, _CompletionFormatter(body["model"], include_usage))


class _CompletionFormatter:
    """The `ReplyFormatter` of one request. `include_usage` adds a final chunk of token counts."""

    def __init__(self, model: str, include_usage: bool) -> None:
        self._header = {"id": create_id("chatcmpl-"), "created": int(time.time()), "model": model}
        self._include_usage, self._streamed_length = include_usage, 0

    def format_body(self, reply: Reply) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if calls := list(map(_format_tool_call, reply.tool_calls)):
            message |= {"content": reply.text or None, "tool_calls": calls}
        choice = {"index": 0, "message": message, "logprobs": None}
        return self._header | {
            "object": "chat.completion",
            "choices": [choice | {"finish_reason": _get_finish_reason(reply)}],
            "usage": _format_usage(reply.usage),
            "thinktwice": reply.result,
        }

    def stream_text(self, text: str) -> Iterator[str]:
        if text:
            yield self._encode_delta({"content": text})
            self._streamed_length += len(text)

    def stream_end(self, reply: Reply) -> Iterator[str]:
        text = reply.text[self._streamed_length :]
        if calls := list(map(_format_tool_call, reply.tool_calls)):
            indexed_calls = [{"index": index, **call} for index, call in enumerate(calls)]
            yield self._encode_delta({"content": text or None, "tool_calls": indexed_calls})
        elif text or not self._streamed_length:
            yield self._encode_delta({"content": text})
        choice = {"index": 0, "delta": {}, "finish_reason": _get_finish_reason(reply)}
        yield self._encode_chunk(choices=[choice], thinktwice=reply.result)
        if self._include_usage:
            yield self._encode_chunk(choices=[], usage=_format_usage(reply.usage))
        yield _DONE_EVENT

    def stream_error(self, error: ApiError) -> Iterator[str]:
        yield f"data: {json.dumps(error.to_json())}\n\n"
        yield _DONE_EVENT

    def _encode_delta(self, delta: dict[str, Any]) -> str:
        if not self._streamed_length:  # a client would concatenate a repeated role
            delta = {"role": "assistant", **delta}
        return self._encode_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": None}])

    def _encode_chunk(self, **fields: Any) -> str:
        chunk = {**self._header, "object": "chat.completion.chunk", **fields}
        return f"data: {json.dumps(chunk)}\n\n"


def _format_tool_call(call: ToolCall) -> ChatCompletionMessageFunctionToolCallParam:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _get_finish_reason(reply: Reply) -> str:
    if reply.tool_calls:
        return "tool_calls"
    return "length" if reply.truncated else "stop"


def _format_usage(usage: Usage) -> dict[str, int] | None:
    if usage.completion_tokens is None:
        return None
    prompt_tokens = usage.prompt_tokens or 0
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": prompt_tokens + usage.completion_tokens,
    }

"""Format a reply as the body or the event stream of `/v1/responses`."""

import json
import time
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Any

from thinktwice.serving.errors import ApiError
from thinktwice.serving.identifiers import create_id
from thinktwice.serving.protocol import Reply, ToolCall

if TYPE_CHECKING:
    from openai.types.responses import (
        ResponseFunctionToolCallParam,
        ResponseOutputMessageParam,
        ResponseOutputTextParam,
    )

_ECHOED_PARAMETERS: dict[str, Any] = {
    **dict.fromkeys(("model", "instructions", "max_output_tokens", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
"""The request parameters that a response repeats, with their defaults."""


class ResponseFormatter:
    """The `ReplyFormatter` of the request `body`."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._initial_response = {
            "id": create_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: body.get(name, default) for name, default in _ECHOED_PARAMETERS.items()},
        }
        self._message_id, self._streamed_length = create_id("msg_"), 0
        self._sequence_numbers, self._has_started = count(), False

    def format_body(self, reply: Reply) -> dict[str, Any]:
        output: list[Any] = list(map(_format_tool_call, reply.tool_calls))
        if reply.text and output and not self._streamed_length:
            # Vercel's AI SDK continues a tool loop with only an `item_reference` to this text.
            self._message_id = create_id("msg_", reply.text)
        if reply.text or not output:
            output.insert(0, _format_message(self._message_id, reply))
        return self._initial_response | {
            "status": "incomplete" if reply.truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
            "output": output,
            "usage": _format_usage(reply),
            "thinktwice": reply.result,
        }

    def stream_text(self, text: str) -> Iterator[str]:
        if text:
            yield from self._start_response()
            yield from self._start_message()
            yield self._encode_part_event("output_text.delta", delta=text, logprobs=[])
            self._streamed_length += len(text)

    def stream_end(self, reply: Reply) -> Iterator[str]:
        response = self.format_body(reply)
        yield from self._start_response()
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                yield from self._finish_message(reply.text)
            else:
                yield from self._stream_tool_call(index, item)
            yield self._encode_event("response.output_item.done", output_index=index, item=item)
        yield self._encode_event(f"response.{response['status']}", response=response)

    def stream_error(self, error: ApiError) -> Iterator[str]:
        yield from self._start_response()
        details = error.to_json()["error"]
        # The schema has flat fields, but OpenAI's SDK raises only for a nested `error`.
        yield self._encode_event("error", **details, error=details)
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield self._encode_event("response.failed", response=self._initial_response | failure)

    def _start_response(self) -> Iterator[str]:
        if not self._has_started:
            self._has_started = True
            yield self._encode_event("response.created", response=self._initial_response)
            yield self._encode_event("response.in_progress", response=self._initial_response)

    def _start_message(self) -> Iterator[str]:
        if not self._streamed_length:
            item = _format_message(self._message_id, None)
            yield self._encode_event("response.output_item.added", output_index=0, item=item)
            yield self._encode_part_event("content_part.added", part=_format_text(""))

    def _finish_message(self, text: str) -> Iterator[str]:
        yield from self._start_message()
        if remainder := text[self._streamed_length :]:
            yield self._encode_part_event("output_text.delta", delta=remainder, logprobs=[])
        yield self._encode_part_event("output_text.done", text=text, logprobs=[])
        yield self._encode_part_event("content_part.done", part=_format_text(text))

    def _stream_tool_call(self, index: int, item: dict[str, Any]) -> Iterator[str]:
        empty_item = item | {"arguments": "", "status": "in_progress"}
        yield self._encode_event("response.output_item.added", output_index=index, item=empty_item)
        position, arguments = {"output_index": index, "item_id": item["id"]}, item["arguments"]
        prefix = "response.function_call_arguments"
        yield self._encode_event(f"{prefix}.delta", **position, delta=arguments)
        yield self._encode_event(f"{prefix}.done", **position, arguments=arguments)

    def _encode_part_event(self, name: str, **fields: Any) -> str:
        position = {"item_id": self._message_id, "output_index": 0, "content_index": 0}
        return self._encode_event(f"response.{name}", **position, **fields)

    def _encode_event(self, event_type: str, **fields: Any) -> str:
        event = fields | {"type": event_type, "sequence_number": next(self._sequence_numbers)}
        return f"event: {event_type}\ndata: {json.dumps(event)}\n\n"


def _format_message(message_id: str, reply: Reply | None) -> ResponseOutputMessageParam:
    """Return the message item, which is empty and in progress if `reply` is None."""
    return {
        "id": message_id,
        "type": "message",
        "role": "assistant",
        "status": "in_progress" if not reply else "incomplete" if reply.truncated else "completed",
        "content": [_format_text(reply.text)] if reply else [],
    }


def _format_text(text: str) -> ResponseOutputTextParam:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _format_tool_call(call: ToolCall) -> ResponseFunctionToolCallParam:
    return {
        "id": create_id("fc_"),
        "type": "function_call",
        "status": "completed",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
    }


def _format_usage(reply: Reply) -> dict[str, Any] | None:
    """The schema requires each detail, so one that the model did not report is 0."""

    def sum_tokens(name: str) -> int:
        return sum(getattr(reported, name) or 0 for reported in reply.reported_usages)

    usage = reply.usage
    if usage.completion_tokens is None:
        return None
    input_tokens = usage.prompt_tokens or 0
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {
            "cached_tokens": sum_tokens("cache_read_tokens"),
            "cache_write_tokens": sum_tokens("cache_write_tokens"),
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": sum_tokens("reasoning_tokens")},
        "total_tokens": input_tokens + usage.completion_tokens,
    }

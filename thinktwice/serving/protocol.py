"""What both of OpenAI's APIs share: request validation, and a reply before it is formatted."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

import dspy
from dspy import lm15

from thinktwice.core.budget import Budget
from thinktwice.core.result import get_result
from thinktwice.core.usage import Usage
from thinktwice.core.values import convert_to_json
from thinktwice.metrics.json_schemas import validate_schema
from thinktwice.serving.chat import get_response_schema
from thinktwice.serving.errors import ApiError
from thinktwice.serving.identifiers import encode_call_id, restore_tool_calls

MAX_SCHEMA_BYTES = 2**18
MAX_JSON_OBJECTS = 50_000
ENDPOINT_PARAMETERS = {"stream", "stream_options", "thinktwice"}
IGNORED_PARAMETERS = {
    *("user", "metadata", "safety_identifier", "store"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
DEFAULT_VALUES: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "top_logprobs": (0,),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
    "tools": ([],),
    "tool_choice": ("auto",),
    "parallel_tool_calls": (True,),
}
"""The values with which a parameter counts as omitted."""


@dataclass(frozen=True)
class ToolCall:
    """A tool call as the client receives it. `arguments` is JSON."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Reply:
    """A finished reply.

    `usage` covers all samples, and `reported_usages` has the model's own counts for each response.
    `result` is the `thinktwice` field.
    """

    text: str
    tool_calls: list[ToolCall]
    truncated: bool
    usage: Usage
    reported_usages: list[lm15.Usage]
    result: dict[str, Any]


class ReplyFormatter(Protocol):
    """Formats the reply to one request, as a body or as server-sent events."""

    def format_body(self, reply: Reply) -> dict[str, Any]:
        """Return the body of a response that is not streamed."""

    def stream_text(self, text: str) -> Iterator[str]:
        """Yield the events for the next `text` of the reply."""

    def stream_end(self, reply: Reply) -> Iterator[str]:
        """Yield the events for all of `reply` that has not been streamed."""

    def stream_error(self, error: ApiError) -> Iterator[str]:
        """Yield the events that end the stream with `error`."""


@dataclass(frozen=True)
class ChatRequest:
    """A validated request of either API. `model` names a method or a served program."""

    model: str
    chat: lm15.Request
    budget: Budget | None
    stream: bool
    formatter: ReplyFormatter


def parse_body(data: bytes) -> dict[str, Any]:
    """Parse `data` with a limit on its object count, since each sample converts every message."""
    object_counter = count(1)

    def count_object(fields: dict[str, Any]) -> dict[str, Any]:
        if next(object_counter) > MAX_JSON_OBJECTS:
            raise ApiError(
                413, f"The body has over {MAX_JSON_OBJECTS:,} JSON objects. Send fewer messages."
            )
        return fields

    try:
        body = remove_nulls(json.loads(data, object_hook=count_object))
    except ValueError, AttributeError, RecursionError:
        raise ApiError(400, "The body must be one JSON object.") from None
    if not isinstance(stream := body.get("stream", False), bool):
        message = f"`stream` must be true or false, not {stream!r:.50}."
        raise ApiError(400, message, param="stream")
    for name in sorted(body.keys() & {"tools", "response_format", "text"}):
        if (byte_count := len(json.dumps(body[name]))) > MAX_SCHEMA_BYTES:
            message = f"`{name}` has {byte_count:,} bytes; the limit is {MAX_SCHEMA_BYTES:,}."
            raise ApiError(400, message, param=name)
    return body


def remove_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` without those that are None."""
    return {name: value for name, value in fields.items() if value is not None}


def select_parameters(
    parameters: Mapping[str, Any],
    supported: Collection[str],
    defaults: Mapping[str, tuple[Any, ...]],
    *,
    required: Collection[str] = (),
    prefix: str = "",
) -> dict[str, Any]:
    """Return the `parameters` that are neither null nor one of their `defaults`.

    Raises:
        ApiError: One of those is not in `supported`, or one in `required` is missing. The message
            has `prefix` before its name.
    """
    selected = {
        name: value
        for name, value in parameters.items()
        if value is not None and value not in defaults.get(name, ())
    }
    for name, value in selected.items():
        if name not in supported:
            param = f"{prefix}{name:.100}"
            message = f"`{param}` is not supported with the value {value!r:.50}. Omit it."
            raise ApiError(400, message, "unsupported_parameter", param)
    for name in required:
        if not selected.get(name):
            raise ApiError(400, f"`{name}` is required.", "missing_required_parameter", name)
    return selected


@contextmanager
def reject_malformed_request() -> Iterator[None]:
    """Raise `ApiError` for the errors that a missing field or one of the wrong type causes."""
    try:
        yield
    except KeyError as error:
        raise ApiError(400, f"The request cannot be parsed: a field {error} is missing.") from None
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
        lm15.LM15Error,
    ) as error:
        raise ApiError(400, f"The request cannot be parsed: {error}") from None


def build_chat_request(body: dict[str, Any], formatter: ReplyFormatter) -> ChatRequest:
    """Convert and validate `body`, which has the selected parameters of a chat completion.

    Raises:
        ApiError: A message is malformed, or has a URL that is not allowed.
        ConfigError: A JSON schema is invalid.
    """
    excluded = ENDPOINT_PARAMETERS | IGNORED_PARAMETERS
    with reject_malformed_request():
        _normalize_body(body)
        chat = lm15.request_from_openai_chat({name: body[name] for name in body.keys() - excluded})
        chat = restore_tool_calls(chat)
        limits = select_parameters(
            body.get("thinktwice", {}), Budget.__dataclass_fields__, {}, prefix="thinktwice."
        )
        budget = Budget(**limits) if limits else None
    if chat.config.tool_choice and not chat.tools:
        message = "`tool_choice` requires `tools`. Send them, or omit it."
        raise ApiError(400, message, "missing_required_parameter", "tools")
    if (schema := get_response_schema(chat)) is not None:
        validate_schema(schema)
    for tool in chat.tools:
        validate_schema(getattr(tool, "parameters", {}))
    for message in chat.messages:
        _validate_urls(message.parts)
    return ChatRequest(body["model"], chat, budget, body.get("stream", False), formatter)


def _normalize_body(body: dict[str, Any]) -> None:
    """Remove or inline the fields of `body` that `lm15.Request` cannot represent."""
    if "tools" not in body:  # these have no effect, and servers reject them
        body.pop("parallel_tool_calls", None)
        if body.get("tool_choice") == "none":
            del body["tool_choice"]
    for tool in body.get("tools", ()):
        tool.get("function", {}).pop("strict", None)  # every call is validated against its schema
    json_schema = body.get("response_format", {}).get("json_schema", {})
    if description := json_schema.pop("description", None):
        json_schema["schema"] = {"description": description, **json_schema.get("schema", {})}
    body["messages"] = list(map(remove_nulls, body["messages"]))
    for message in body["messages"]:
        name = message.pop("name", None)
        if name and message["role"] == "user" and isinstance(message["content"], str):
            message["content"] = f"{name}: {message['content']}"
        # OpenAI's SDK adds `parsed`, `index` and `parsed_arguments` in `parse()` and `stream()`.
        message.pop("parsed", None)
        for call in message.get("tool_calls", ()):
            call.pop("index", None)
            call.get("function", {}).pop("parsed_arguments", None)


def _validate_urls(parts: tuple[Any, ...]) -> None:
    """The model server fetches a URL, so another scheme could read its local files."""
    for part in parts:
        if isinstance(part, lm15.ToolResultPart):
            _validate_urls(part.content)
        elif (url := getattr(part, "url", None)) and not url.startswith(("http://", "https://")):
            raise ApiError(400, f"An image's URL must be http, https or data, not {url!r:.100}.")


def build_reply(
    prediction: dspy.Prediction, usage: Usage, reported_usages: list[lm15.Usage]
) -> Reply:
    """Return the reply for `prediction`, whose samples used `usage`."""
    tool_calls = []
    if isinstance(answer := prediction.get("answer"), dspy.ToolCalls):
        parts = prediction.get("tool_call_parts") or ()
        continuations = {part.id: part.continuation for part in parts}
        tool_calls = [
            ToolCall(
                encode_call_id(call.id, continuations.get(call.id, ())),
                call.name,
                json.dumps(call.args, ensure_ascii=False),
            )
            for call in answer.tool_calls
        ]
    is_truncated = bool(prediction.get("truncated"))
    result = _format_result(prediction, usage)
    return Reply(prediction.reply, tool_calls, is_truncated, usage, reported_usages, result)


def _format_result(prediction: dspy.Prediction, usage: Usage) -> Any:
    """Return the response's `thinktwice` field."""
    result = get_result(prediction)
    fields = result.get_prediction_fields() if result else {}
    names = ("confidence", "accepted", "verified", "votes", "field_confidence", "stopped", "lost")
    optional_names = ("mean", "median", "interval", "fields_to_review")
    optional = {name: fields[name] for name in optional_names if name in fields}
    optional |= remove_nulls({name: prediction.get(name) for name in ("temperature", "outputs")})
    return convert_to_json({name: fields.get(name) for name in names} | optional | {"spent": usage})

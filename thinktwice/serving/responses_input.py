"""Convert a request to `/v1/responses` into the equivalent chat completion request."""

from typing import Any

from thinktwice.serving.errors import ApiError
from thinktwice.serving.identifiers import decode_id
from thinktwice.serving.protocol import (
    DEFAULT_VALUES,
    ENDPOINT_PARAMETERS,
    IGNORED_PARAMETERS,
    ChatRequest,
    build_chat_request,
    parse_body,
    reject_malformed_request,
    remove_nulls,
    select_parameters,
)
from thinktwice.serving.responses_output import ResponseFormatter

_UNCHANGED_PARAMETERS = {
    *("model", "parallel_tool_calls", "temperature", "top_p"),
    *ENDPOINT_PARAMETERS,
}
_STATEFUL_PARAMETERS = ("previous_response_id", "conversation", "prompt", "background")
_SUPPORTED_PARAMETERS = {
    *("input", "instructions", "tools", "tool_choice", "text", "reasoning", "max_output_tokens"),
    *("include", "max_tool_calls"),  # `max_tool_calls` limits only built-in tools
    *_UNCHANGED_PARAMETERS,
    *IGNORED_PARAMETERS,
}
_DEFAULT_VALUES = DEFAULT_VALUES | {
    "background": (False,),
    "context_management": ([],),
    "truncation": ("disabled",),
}
_REASONING_DEFAULTS = {"context": ("auto",), "mode": ("standard",)}
_LOGPROBS_INCLUDE = "message.output_text.logprobs"


def parse_responses_request(data: bytes) -> ChatRequest:
    """Parse and validate the request body `data`.

    Raises:
        ApiError: The body is malformed or too large, has an unsupported parameter, or refers to
            stored state.
        ConfigError: A JSON schema is invalid.
    """
    original_body = parse_body(data)
    for name in _STATEFUL_PARAMETERS:
        if original_body.get(name):
            raise _make_state_error(name, "Omit it, and send the whole conversation in `input`.")
    body = select_parameters(
        original_body, _SUPPORTED_PARAMETERS, _DEFAULT_VALUES, required=("model", "input")
    )
    with reject_malformed_request():
        chat_body = _convert_body(body)
    return build_chat_request(chat_body, ResponseFormatter(original_body))


def _convert_body(body: dict[str, Any]) -> dict[str, Any]:
    if _LOGPROBS_INCLUDE in body.get("include", ()):
        raise _make_value_error("include", _LOGPROBS_INCLUDE, "Remove it.")
    text = select_parameters(body.get("text", {}), {"format"}, DEFAULT_VALUES, prefix="text.")
    reasoning = select_parameters(
        body.get("reasoning", {}), {"effort", "summary"}, _REASONING_DEFAULTS, prefix="reasoning."
    )
    converted = {
        "messages": _convert_input(body["input"], body.get("instructions")),
        "tools": [_convert_tool(tool, "tools") for tool in body.get("tools", ())] or None,
        "tool_choice": _convert_tool_choice(body.get("tool_choice")),
        "response_format": _convert_format(text["format"]) if text else None,
        "max_tokens": body.get("max_output_tokens"),
        "reasoning_effort": reasoning.get("effort"),
    }
    unchanged = {name: body[name] for name in body.keys() & _UNCHANGED_PARAMETERS}
    return unchanged | remove_nulls(converted)


def _convert_input(items: Any, instructions: str | None) -> list[dict[str, Any]]:
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if instructions:
        items = [{"role": "system", "content": instructions}, *items]
    messages: list[dict[str, Any]] = []
    for message in filter(None, map(_convert_item, items)):
        role = message["role"]
        # One turn has several items here. Many chat templates allow only one system message.
        if messages and role == messages[-1]["role"] and role in ("system", "assistant"):
            for name in message.keys() & {"content", "tool_calls"}:
                messages[-1].setdefault(name, []).extend(message[name])
        else:
            messages.append(message)
    return messages


def _convert_item(item: dict[str, Any]) -> dict[str, Any] | None:
    """Return the chat message for `item`, or None if the model does not need it."""
    match item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"):
        case "message":
            role = "system" if item["role"] == "developer" else item["role"]
            return {"role": role, "content": _convert_content(item["content"])}
        case "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            content = _convert_content(item["output"] or "")
            return {"role": "tool", "tool_call_id": item["call_id"], "content": content}
        case "reasoning":
            return None  # another server generated it, since this one returns none
        case "item_reference":
            if (text := decode_id(item["id"])) is None:
                fix = "Send the item itself. In Vercel's AI SDK, set `store: false`."
                raise _make_state_error("item_reference", fix, param="input")
            return {"role": "assistant", "content": _convert_content(text)}
        case item_type:
            raise _make_value_error("input", item_type, "Send messages and function calls.")


def _convert_content(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(map(_convert_part, content))


def _convert_part(part: dict[str, Any]) -> dict[str, Any]:
    if part.get("file_id"):
        raise _make_state_error("file_id", "Send the file's data.", param="input")
    match part["type"]:
        case "input_text" | "output_text":
            return {"type": "text", "text": part["text"]}
        case "refusal":
            return {"type": "text", "text": part["refusal"]}
        case "input_image":
            image = {"url": part["image_url"], "detail": part.get("detail")}
            return {"type": "image_url", "image_url": image}
        case "input_file":
            return {"type": "file", "file": {"file_data": part["file_data"]}}
        case part_type:
            raise _make_value_error("input", part_type, "Send text, images or file data.")


def _convert_tool(tool: dict[str, Any], param: str) -> dict[str, Any]:
    if tool["type"] != "function":
        raise _make_value_error(param, tool["type"], "Use a tool of type 'function'.")
    function = {name: tool.get(name) for name in ("name", "description", "parameters")}
    return {"type": "function", "function": remove_nulls(function)}


def _convert_tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice["type"] != "allowed_tools":
        return _convert_tool(choice, "tool_choice")
    tools = [_convert_tool(tool, "tool_choice") for tool in choice["tools"]]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice["mode"], "tools": tools}}


def _convert_format(text_format: dict[str, Any]) -> dict[str, Any]:
    if text_format["type"] != "json_schema":
        return text_format
    json_schema = {name: value for name, value in text_format.items() if name != "type"}
    return {"type": "json_schema", "json_schema": json_schema}


def _make_state_error(name: str, fix: str, param: str | None = None) -> ApiError:
    message = f"`{name}` requires stored state, and this endpoint is stateless. {fix}"
    return ApiError(400, message, "unsupported_parameter", param or name)


def _make_value_error(param: str, value: Any, fix: str) -> ApiError:
    message = f"`{param}` does not support {value!r:.50}. {fix}"
    return ApiError(400, message, "unsupported_value", param)

"""IDs that carry data for the next turn, since the endpoint stores nothing.

Every client returns an ID unchanged, whereas most drop a field that they do not know.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from dataclasses import replace
from typing import Any
from uuid import uuid4

from dspy import lm15

_SEPARATOR = "__data__"
_PLACEHOLDER_ID_PREFIX = "tool_call_"
"""DSPy numbers the calls of a reply that has no IDs, so these IDs repeat in every turn."""
_PROVIDER, _KIND = "gemini", "thought_signature"


def create_id(prefix: str, data: str | None = None) -> str:
    """Return a unique ID that starts with `prefix`, and from which `decode_id` returns `data`."""
    identifier = f"{prefix}{uuid4().hex}"
    if data is None:
        return identifier
    return identifier + _SEPARATOR + urlsafe_b64encode(data.encode()).decode().rstrip("=")


def decode_id(identifier: str) -> str | None:
    """Return the data in `identifier`, or None if it has none."""
    _, separator, data = identifier.partition(_SEPARATOR)
    return urlsafe_b64decode(f"{data}==").decode() if separator else None


def encode_call_id(call_id: str | None, continuation: tuple[lm15.ContinuationState, ...]) -> str:
    """Return the ID for the client. It includes Gemini's `thoughtSignature` in `continuation`."""
    for state in continuation:
        if (state.provider, state.kind) == (_PROVIDER, _KIND):
            return create_id("call_", f"{call_id}\n{state.data['value']}")
    if not call_id:
        return create_id("call_")
    return create_id("call_", call_id) if call_id.startswith(_PLACEHOLDER_ID_PREFIX) else call_id


def restore_tool_calls(chat: lm15.Request) -> lm15.Request:
    """Return `chat` with the model's own call IDs and signatures, undoing `encode_call_id`."""
    if all(message.role != "tool" for message in chat.messages):
        return chat
    messages = (
        replace(message, parts=tuple(map(_restore_part, message.parts)))
        for message in chat.messages
    )
    return replace(chat, messages=tuple(messages))


def _restore_part(part: Any) -> Any:
    is_tool_part = isinstance(part, lm15.ToolCallPart | lm15.ToolResultPart)
    if not is_tool_part or (data := decode_id(part.id)) is None:
        return part
    call_id, _, signature = data.partition("\n")
    if signature and isinstance(part, lm15.ToolCallPart):
        state = lm15.ContinuationState(_PROVIDER, _KIND, {"value": signature})
        return replace(part, id=call_id, continuation=(state,))
    return replace(part, id=call_id)

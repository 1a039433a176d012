"""Convert a chat request to the text, the history and the settings that a DSPy module takes."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import dspy
from dspy import lm15

from thinktwice.backends.dspy_internals import MEDIA_MARKER
from thinktwice.core.errors import ConfigError
from thinktwice.programs.chat import get_response_schema as get_response_schema

_TEXT_PARTS = (lm15.TextPart, lm15.ThinkingPart)
_TOOL_PARTS = (lm15.ToolCallPart, lm15.ToolResultPart)


@dataclass(frozen=True)
class TextChat:
    """A chat as strings, in which DSPy's markers encode any images.

    Args:
        system: The system and developer messages.
        history: The earlier messages as `role` and `content`. The roles alternate.
        question: The user messages after the last reply.
    """

    system: str
    history: list[dict[str, str]]
    question: str

    @classmethod
    def from_request(cls, chat: lm15.Request) -> TextChat:
        """Convert `chat`, in which `find_native_feature` found nothing."""
        instructions, messages = [_get_system_text(chat)], []
        for message in chat.messages:
            if text := _format_parts(message.parts):
                if message.role == "developer":
                    instructions.append(text)
                else:
                    messages.append((message.role, text))
        *history, question = [
            {"role": role, "content": "\n\n".join(text for _, text in group)}
            for role, group in groupby(messages, lambda message: message[0])
        ]
        return cls("\n\n".join(filter(None, instructions)), history, question["content"])


class _Media(dspy.Type):
    part: Any

    def format(self) -> list[Any]:
        return [self.part]


def _format_parts(parts: tuple[Any, ...]) -> str:
    """The thinking of an earlier reply is omitted, as chat templates omit it."""
    return "\n".join(
        part.text if isinstance(part, lm15.TextPart) else _Media(part=part).serialize_model()
        for part in parts
        if not isinstance(part, lm15.ThinkingPart)
    )


def _get_system_text(chat: lm15.Request) -> str:
    return chat.system or "" if isinstance(chat.system, str | None) else _format_parts(chat.system)


def find_native_feature(chat: lm15.Request) -> str | None:
    """Describe what the messages or tools of `chat` have that a `TextChat` cannot hold."""
    if chat.tools:
        return "`tools`"
    texts = [_get_system_text(chat)]
    for message in chat.messages:
        for part in message.parts:
            if isinstance(part, _TOOL_PARTS):
                return "tool calls in `messages`"
            if isinstance(part, _TEXT_PARTS):
                texts.append(part.text)
            elif message.role != "user":
                return f"a {part.type} part in a message of role {message.role!r}"
    if any(map(has_media_marker, texts)):
        return f"the text {MEDIA_MARKER} in `messages`"
    last = next((m for m in reversed(chat.messages) if m.role != "developer"), None)
    if not (last and last.role == "user" and _format_parts(last.parts)):
        return "`messages` that do not end with a user's text or image"
    return None


def has_media_marker(text: str) -> bool:
    """A client's marker could attach an unvalidated URL, or in a stock module a local file."""
    return MEDIA_MARKER in text


def has_media(chat: lm15.Request) -> bool:
    """Return whether any message in `chat` has an image or another non-text part."""
    parts = (part for message in chat.messages for part in message.parts)
    return not all(isinstance(part, (*_TEXT_PARTS, *_TOOL_PARTS)) for part in parts)


def get_explicit_settings(chat: lm15.Request) -> dict[str, Any]:
    """Return the generation settings that the client set in `chat`."""
    settings = {name: getattr(chat.config, name) for name in chat.config.__dataclass_fields__}
    return {name: value for name, value in settings.items() if value not in (None, (), {})}


def make_unsupported_error(model: str, feature: str) -> ConfigError:
    """Return the error for a request to `model` that has `feature`."""
    return ConfigError(f"{model} does not support {feature}. Omit it, or use the model 'auto'.")

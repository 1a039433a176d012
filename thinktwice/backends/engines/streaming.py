"""Validate and assemble server-sent event streams.

DSPy treats a stream with no finish reason as complete, and ignores unknown error events.
"""

import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

from dspy import lm15

from thinktwice.backends.engines.base import StreamProgress

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal")
_ERROR_TYPES = ("error", "response.error", "response.failed")


class StreamValidator:
    """Checks from its raw lines that a stream of any provider's API is complete."""

    def __init__(self) -> None:
        self._finish_reasons: dict[int, str | None] = {}
        self._refusal_parts: list[str] = []
        self._error: Any = None
        self._is_error_event = self._has_events = self._has_json_body = False

    @property
    def is_unstreamed(self) -> bool:
        """Whether the server ignored `stream=true` and sent a plain JSON body."""
        return self._has_json_body and not self._has_events

    def parse_line(self, line: bytes) -> dict[str, Any] | None:
        """Return the event of a `data:` line, or None for any other line."""
        name, _, value = line.partition(b":")
        value = value.strip()
        self._has_json_body |= name.startswith((b"{", b"["))
        if name == b"event":
            self._is_error_event = value == b"error"
        if name != b"data" or value in (b"", b"[DONE]"):
            return None
        self._has_events = True
        try:
            event = json.loads(value.decode(errors="replace"))
        except ValueError:
            raise lm15.TransportError(
                f"The stream has an event that is not valid JSON: {value[:200]!r}"
            ) from None
        if not isinstance(event, dict):
            return None
        is_error = event.get("type") in _ERROR_TYPES or event.get("object") == "error"
        if is_error or self._is_error_event or event.get("error"):
            self._error = self._error or event.get("response", event).get("error") or event
            return None
        self._record_progress(event)
        return event

    def _record_progress(self, event: dict[str, Any]) -> None:
        reasons, event_type = self._finish_reasons, event.get("type")
        # Chat and text completions have choices, and Gemini has candidates.
        for choice in event.get("choices") or event.get("candidates") or ():
            index = choice.get("index", 0)
            reason = choice.get("finish_reason") or choice.get("finishReason")
            reasons[index] = reason or reasons.get(index)
            if refusal := (choice.get("delta") or {}).get("refusal"):
                self._refusal_parts.append(refusal)
        if event_type == "message_delta":  # Anthropic
            reasons[0] = event.get("delta", {}).get("stop_reason") or reasons.get(0)
        elif event_type in ("response.completed", "response.incomplete"):
            reasons[0] = event_type
        elif event_type == "response.refusal.delta":
            self._refusal_parts.append(event["delta"])

    def validate_end(self) -> None:
        """Raise if the stream had an error event, or a choice has no finish reason."""
        if self._error:
            error = self._error if isinstance(self._error, dict) else {"message": self._error}
            # This raises DSPy's exception class for the error's code.
            lm15.response_from_openai_chat({"error": error})
        if not self._finish_reasons or not all(self._finish_reasons.values()):
            raise lm15.TransportError(
                "The stream ended with no finish reason, so the reply is incomplete. "
                "Retry, or raise num_retries."
            )

    def restore_details(self, response: lm15.Response) -> lm15.Response:
        """Add the raw finish reason and any refusal, which DSPy's stream assembly drops."""
        if not self._has_events:
            return response
        message = response.message
        if refusal := "".join(self._refusal_parts):
            message = replace(message, parts=(lm15.RefusalPart(text=refusal),))
        choices = [{"finish_reason": self._finish_reasons.get(0)}]
        provider_data = {**(response.provider_data or {}), "choices": choices}
        return replace(response, message=message, provider_data=provider_data)


class ChunkAssembler:
    """Assembles the chunks of a stream into the body of an unstreamed response.

    Unlike DSPy's assembly, it supports several choices and text completions.
    """

    def __init__(self, progress: StreamProgress) -> None:
        self._progress = progress
        self._top_level_fields: dict[str, Any] = {}
        self._choices: defaultdict[int, _ChoiceBuffer] = defaultdict(_ChoiceBuffer)

    def add_chunk(self, chunk: dict[str, Any]) -> None:
        self._top_level_fields.update(
            {name: value for name, value in chunk.items() if value is not None}
        )
        for choice_chunk in chunk.get("choices") or ():
            choice = self._choices[choice_chunk.get("index", 0)]
            delta = choice_chunk.get("delta") or {"content": choice_chunk.get("text")}
            texts = {name: delta[name] for name in _TEXT_FIELDS if delta.get(name)}
            for name, text in texts.items():
                choice.texts[name].append(text)
            self._progress.add_chunk(
                next(iter(texts.values()), ""), is_thinking="content" not in texts
            )
            for name, entries in (choice_chunk.get("logprobs") or {}).items():
                choice.logprobs[name] += entries or ()
            choice.finish_reason = choice_chunk.get("finish_reason") or choice.finish_reason

    def build_body(self) -> dict[str, Any]:
        choices = [choice for _, choice in sorted(self._choices.items())]
        return {**self._top_level_fields, "choices": [choice.to_json() for choice in choices]}


class _ChoiceBuffer:
    def __init__(self) -> None:
        self.texts: defaultdict[str, list[str]] = defaultdict(list)
        self.logprobs: defaultdict[str, list[Any]] = defaultdict(list)
        self.finish_reason: str | None = None

    def to_json(self) -> dict[str, Any]:
        texts = {name: "".join(parts) for name, parts in self.texts.items()}
        return {
            "message": {"role": "assistant", "content": "", **texts},
            "logprobs": dict(self.logprobs),
            "finish_reason": self.finish_reason,
        }

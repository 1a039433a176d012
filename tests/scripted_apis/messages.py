"""Anthropic's Messages API."""

import json
from dataclasses import replace

from tests.scripted_apis.base import Api, group_deltas, join_shown_text

SIGNATURE = "c2lnbmF0dXJl"
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class MessagesApi(Api):
    provider = "anthropic"

    def __init__(self, server, path, body):
        super().__init__(server, path, body)
        self.max_tokens, self.stops = body["max_tokens"], body.get("stop_sequences") or []
        output_format = (body.get("output_config") or {}).get("format") or body.get("output_format")
        self.schema = (output_format or {}).get("schema")
        self.shows_thinking = (body.get("thinking") or {}).get("display") != "omitted"

    def list_messages(self):
        system = self.body.get("system")
        return [{"role": "system", "content": system}] * bool(system) + self.body["messages"]

    def list_blocks(self):
        blocks = super().list_blocks()
        if tools := self.body.get("tools"):
            blocks[0].ttl = self.get_breakpoint_ttl(tools[-1])
        blocks[-1].ttl = blocks[-1].ttl or self.get_breakpoint_ttl(self.body)
        return blocks

    def get_breakpoint_ttl(self, part):
        return part["cache_control"].get("ttl", "5m") if part.get("cache_control") else None

    def make_error(self, failure):
        kind = _ERROR_TYPES.get(failure.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": failure.message}}

    def make_response(self, choices, usage):
        [choice] = choices
        content = [_make_block(first, list(ds)) for first, ds in group_deltas(choice.deltas)]
        return self._make_message(usage) | {"content": content, **_make_stop_fields(choice)}

    def iterate_events(self, choices, deltas, usage):
        message = self._make_message(replace(usage, output_tokens=1))
        yield {"type": "message_start", "message": message}
        for index, (first, group) in enumerate(group_deltas(delta for _, delta in deltas)):
            block = _make_block(first, [])
            yield {"type": "content_block_start", "index": index, "content_block": block}
            head = {"type": "content_block_delta", "index": index}
            for delta in group:
                if delta.kind != "hidden":
                    yield {**head, "delta": _make_delta(delta)}
            if block["type"] == "thinking":
                yield {**head, "delta": {"type": "signature_delta", "signature": SIGNATURE}}
            yield {"type": "content_block_stop", "index": index}

    def list_final_events(self, choices, usage):
        fields = {"delta": _make_stop_fields(choices[0]), "usage": _make_usage(usage)}
        return [{"type": "message_delta", **fields}, {"type": "message_stop"}]

    def _make_message(self, usage):
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": self.model}
        writes = {
            "ephemeral_5m_input_tokens": usage.cache_write_tokens - usage.long_cache_write_tokens,
            "ephemeral_1h_input_tokens": usage.long_cache_write_tokens,
        }
        counts = {**_make_usage(usage), "cache_creation": writes}
        return {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": counts}


def _make_usage(usage):
    return {
        "input_tokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _make_stop_fields(choice):
    reason = _STOP_REASONS.get(choice.finish_reason, choice.finish_reason)
    if choice.reply.refusal:
        reason = "refusal"
    elif choice.stop_sequence:
        reason = "stop_sequence"
    return {"stop_reason": reason, "stop_sequence": choice.stop_sequence}


def _make_block(first, deltas):
    text = join_shown_text(deltas)
    if first.kind == "tool_call":
        head = {"type": "tool_use", "id": f"toolu_{first.call_index}", "name": first.tool_name}
        return {**head, "input": json.loads(text or "{}")}
    if first.kind in ("hidden", "thinking"):
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE if deltas else ""}
    return {"type": "text", "text": text}


def _make_delta(delta):
    if delta.kind == "tool_call":
        return {"type": "input_json_delta", "partial_json": delta.text}
    if delta.kind == "thinking":
        return {"type": "thinking_delta", "thinking": delta.text}
    return {"type": "text_delta", "text": delta.text}

"""OpenAI's Responses API."""

from itertools import count

from tests.scripted_apis.base import Api, group_deltas, join_shown_text, rank_alternatives
from tests.scripted_apis.chat import make_openai_error

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_EVENT_PREFIXES = {
    "thinking": "reasoning_summary_text",
    "refusal": "refusal",
    "text": "output_text",
    "tool_call": "function_call_arguments",
}


class ResponsesApi(Api):
    make_error = staticmethod(make_openai_error)

    def __init__(self, server, path, body):
        super().__init__(server, path, body)
        self.max_tokens = body.get("max_output_tokens")
        self.schema = ((body.get("text") or {}).get("format") or {}).get("schema")
        self.shows_thinking = bool((body.get("reasoning") or {}).get("summary"))
        self._sequence_numbers = count()

    def list_messages(self):
        items, instructions = self.body["input"], self.body.get("instructions")
        messages = [{"role": "system", "content": instructions}] if instructions else []
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            if "role" in item:
                role = "system" if item["role"] == "developer" else item["role"]
                messages.append({"role": role, "content": item["content"]})
            elif item["type"] == "function_call_output":
                messages.append({"role": "tool", "content": item["output"]})
            else:
                messages.append({"role": "assistant", "content": [item]})
        return messages

    def make_response(self, choices, usage):
        [choice] = choices
        reason = _INCOMPLETE_REASONS.get(choice.finish_reason)
        output = [self._make_item(first, list(ds)) for first, ds in group_deltas(choice.deltas)]
        return self._make_head("incomplete" if reason else "completed") | {
            "incomplete_details": reason and {"reason": reason},
            "output": output,
            "usage": {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cache_read_tokens,
                    "cache_write_tokens": usage.cache_write_tokens,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
        }

    def list_opening_events(self):
        response = self._make_head("in_progress")
        return [self._make_event(name, response=response) for name in ("created", "in_progress")]

    def iterate_events(self, choices, deltas, usage):
        for index, (first, group) in enumerate(group_deltas(delta for _, delta in deltas)):
            item = self._make_item(first, []) | {"status": "in_progress"}
            yield self._make_event("output_item.added", output_index=index, item=item)
            position, seen = {"item_id": item["id"], "output_index": index}, []
            shown = []
            for delta in group:
                seen.append(delta)
                if delta.kind != "hidden":
                    if not shown:
                        yield from self._make_part_events("added", delta.kind, [], position)
                    shown.append(delta)
                    yield self._make_text_event("delta", [delta], position)
            if shown:
                yield self._make_text_event("done", shown, position)
                yield from self._make_part_events("done", shown[0].kind, shown, position)
            item = self._make_item(first, seen)
            yield self._make_event("output_item.done", output_index=index, item=item)

    def list_final_events(self, choices, usage):
        response = self.make_response(choices, usage)
        return [self._make_event(response["status"], response=response)]

    def _make_head(self, status):
        return {
            "id": "resp_1",
            "object": "response",
            "created_at": 1,
            "model": self.model,
            "status": status,
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": self.body.get("tools", []),
            "service_tier": self.body.get("service_tier", "default"),
        }

    def _make_event(self, name, **fields):
        return {
            "type": f"response.{name}",
            "sequence_number": next(self._sequence_numbers),
            **fields,
        }

    def _make_text_event(self, stage, deltas, position):
        kind = deltas[0].kind
        name = {"refusal": "refusal", "tool_call": "arguments"}.get(kind, "text")
        fields = {"delta" if stage == "delta" else name: join_shown_text(deltas)}
        if kind != "tool_call":
            fields["summary_index" if kind == "thinking" else "content_index"] = 0
        if kind == "text":
            fields["logprobs"] = self._make_logprobs(deltas)
        return self._make_event(f"{_EVENT_PREFIXES[kind]}.{stage}", **position, **fields)

    def _make_part_events(self, stage, kind, deltas, position):
        if kind == "tool_call":
            return []
        fields = {**position, "part": self._make_part(kind, deltas)}
        if kind == "thinking":
            return [self._make_event(f"reasoning_summary_part.{stage}", summary_index=0, **fields)]
        return [self._make_event(f"content_part.{stage}", content_index=0, **fields)]

    def _make_item(self, first, deltas):
        text = join_shown_text(deltas)
        if first.kind == "tool_call":
            ids = {"id": f"fc_{first.call_index}", "call_id": f"call_{first.call_index}"}
            return {"type": "function_call", **ids, "name": first.tool_name, "arguments": text}
        if first.kind in ("hidden", "thinking"):
            summary = [self._make_part("thinking", deltas)] if text else []
            return {"type": "reasoning", "id": "rs_1", "summary": summary}
        head = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        return {**head, "content": [self._make_part(first.kind, deltas)] if deltas else []}

    def _make_part(self, kind, deltas):
        text = join_shown_text(deltas)
        if kind == "thinking":
            return {"type": "summary_text", "text": text}
        if kind == "refusal":
            return {"type": "refusal", "refusal": text}
        logprobs = self._make_logprobs(deltas)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _make_logprobs(self, deltas):
        is_requested = "message.output_text.logprobs" in (self.body.get("include") or [])
        if not is_requested or self.server.logprobs == "none":
            return []

        def make_row(token, logprob):
            return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

        rows = []
        for token, probabilities in (token for delta in deltas for token in delta.tokens):
            top = rank_alternatives(probabilities, self.body.get("top_logprobs") or 0)
            row = make_row(token, rank_alternatives(probabilities, None).get(token, -1.0))
            rows.append({**row, "top_logprobs": [make_row(*option) for option in top.items()]})
        return rows

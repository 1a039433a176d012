"""OpenAI's chat and text completion APIs, in the dialects of the servers that copy them."""

from tests.scripted_apis.base import Api, rank_alternatives
from tests.scripted_apis.script import split_tokens

_DELTA_FIELDS = {"text": "content", "thinking": "reasoning_content", "refusal": "refusal"}


class ChatApi(Api):
    def __init__(self, server, path, body):
        super().__init__(server, path, body)
        self.is_chat = "messages" in body
        self.stops = body.get("stop") or []
        self.max_tokens = body.get("max_tokens") or body.get("max_completion_tokens")
        self.choice_count = 1 if server.ignores_n else body.get("n") or 1
        self.schema = ((body.get("response_format") or {}).get("json_schema") or {}).get("schema")
        # OpenAI bills reasoning and hides it. A self-hosted server shows it.
        self.counts_thinking = server.simulates_provider
        self.shows_thinking = not server.simulates_provider

    def list_messages(self):
        return self.body.get("messages") or [{"role": "user", "content": self.body["prompt"]}]

    def make_error(self, failure):
        if failure.flat:
            error = {"object": "error", "message": failure.message, "code": failure.status}
            return {**error, "type": "BadRequestError", "param": None}
        return make_openai_error(failure)

    def make_response(self, choices, usage):
        bodies = []
        for index, choice in enumerate(choices):
            payload = {"text": choice.join_text()}
            if self.is_chat:
                payload = {"message": self._make_message(choice)}
            logprobs = self._make_logprobs_field([t for d in choice.deltas for t in d.tokens])
            bodies.append(
                {"index": index, "finish_reason": choice.finish_reason, **payload, **logprobs}
            )
        response = {**self._make_head("chat.completion"), "choices": bodies}
        if self.server.reports_usage:
            response["usage"] = self._make_usage(usage)
        return response

    def iterate_events(self, choices, deltas, usage):
        if self.is_chat:
            for index, choice in enumerate(choices):
                content = None if choice.reply.text is None else self._get_echo()
                yield self._make_chunk(index, {"role": "assistant", "content": content})
        for index, delta in deltas:
            if delta.kind == "tool_call":
                call = {"index": delta.call_index, **_make_tool_call(delta)}
                yield self._make_chunk(index, {"tool_calls": [call]})
            elif delta.kind != "hidden":
                yield self._make_chunk(index, {_DELTA_FIELDS[delta.kind]: delta.text}, delta.tokens)

    def list_final_events(self, choices, usage):
        events = [self._make_chunk(i, {}, [], c.finish_reason) for i, c in enumerate(choices)]
        includes_usage = (self.body.get("stream_options") or {}).get("include_usage")
        if self.server.reports_usage and includes_usage:
            head = self._make_head("chat.completion.chunk")
            events.append({**head, "choices": [], "usage": self._make_usage(usage)})
        return [*events, "[DONE]"]

    def _get_echo(self):
        last = self.list_messages()[-1]
        return last["content"] if self.server.echoes_prefill and last["role"] == "assistant" else ""

    def _make_head(self, chat_object):
        kind = chat_object if self.is_chat else "text_completion"
        head = {"id": "1", "object": kind, "created": 1, "model": self.model}
        return head | ({"system_fingerprint": "fp_ollama"} if self.server.ollama_context else {})

    def _make_message(self, choice):
        content = None if choice.reply.text is None else self._get_echo() + choice.join_text()
        optional_fields = {
            "reasoning_content": choice.join_text("thinking"),
            "refusal": choice.join_text("refusal"),
            "tool_calls": [_make_tool_call(d) for d in choice.deltas if d.kind == "tool_call"],
        }
        present_fields = {name: value for name, value in optional_fields.items() if value}
        return {"role": "assistant", "content": content, **present_fields}

    def _make_chunk(self, index, delta, tokens=(), finish_reason=None):
        payload = {"delta": delta} if self.is_chat else {"text": delta.get("content", "")}
        logprobs = self._make_logprobs_field(tokens) if tokens else {}
        choice = {"index": index, **payload, "logprobs": None, "finish_reason": finish_reason}
        return {**self._make_head("chat.completion.chunk"), "choices": [{**choice, **logprobs}]}

    def _make_usage(self, usage):
        prompt_tokens = usage.input_tokens
        if self.server.ollama_context:
            prompt_tokens = self._count_ollama_prompt_tokens()
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": usage.output_tokens}
        counts["total_tokens"] = sum(counts.values())
        if self.server.simulates_provider or usage.reasoning_tokens:
            counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
            counts["prompt_tokens_details"] = {
                "cached_tokens": usage.cache_read_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            }
        return counts

    def _count_ollama_prompt_tokens(self):
        """Ollama drops the oldest messages, except system ones, and then cuts the rest."""
        messages, context = self.list_messages(), self.server.ollama_context
        sizes = [len(split_tokens(str(message["content"]))) + 1 for message in messages]
        total = sum(sizes) - 1
        for message, size in zip(messages[:-1], sizes, strict=False):
            if total > context and message["role"] != "system":
                total -= size
        if self.server.ollama_num_keep is None:
            return min(total, context)
        return total if total < context else context - (context - self.server.ollama_num_keep) // 2

    def _make_logprobs_field(self, tokens):
        body, dialect = self.body, self.server.logprobs
        if not body.get("logprobs") or dialect == "none":
            return {}
        count = min(body.get("top_logprobs", body["logprobs"]), self.server.max_top_logprobs)
        rows = []
        for token, probabilities in tokens:
            top = rank_alternatives(probabilities, 1 if dialect == "single" else count)
            if dialect == "placeholders":
                top = {t: 0.0 if t == token else -9999.0 for t in top}
            rows.append((token, top.get(token, -1.0), top))
        if dialect == "arrays":
            names = ("tokens", "token_logprobs", "top_logprobs")
            columns = {name: [row[i] for row in rows] for i, name in enumerate(names)}
            return {"logprobs": {**columns, "text_offset": [-1] * len(rows)}}
        content = [
            {
                "token": token,
                "logprob": logprob,
                "top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()],
            }
            for token, logprob, top in rows
        ]
        return {"logprobs": {"content": content}}


def make_openai_error(failure):
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    fields = {"message": failure.message, "param": failure.param, "code": failure.code}
    return {"error": {**fields, "type": "requests" if failure.status == 429 else kind}}


def _make_tool_call(delta):
    function = {"name": delta.tool_name, "arguments": delta.text}
    return {"id": f"call_{delta.call_index}", "type": "function", "function": function}

"""Gemini's generateContent API."""

import json
import re

from tests.scripted_apis.base import Api, group_deltas, join_shown_text, rank_alternatives

THOUGHT_SIGNATURE = "c2lnbmF0dXJl"
_FINISH_REASONS = {
    "stop": "STOP",
    "tool_calls": "STOP",
    "length": "MAX_TOKENS",
    "content_filter": "SAFETY",
}
_ERROR_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class GeminiApi(Api):
    provider = "gemini"

    def __init__(self, server, path, body):
        super().__init__(server, path, body)
        self.model = re.search(r"models/([^:]+):", path)[1]
        self.is_streamed = ":streamGenerateContent" in path
        self.config = config = body.get("generationConfig") or {}
        self.max_tokens = config.get("maxOutputTokens")
        self.stops = config.get("stopSequences") or []
        self.choice_count = config.get("candidateCount") or 1
        self.schema = config.get("responseJsonSchema") or config.get("responseSchema")
        thinking = config.get("thinkingConfig") or {}
        self.shows_thinking = thinking.get("includeThoughts") or thinking.get("include_thoughts")

    def list_messages(self):
        system = self.body.get("systemInstruction") or self.body.get("system_instruction")
        messages = [{"role": "system", "content": system["parts"]}] if system else []
        for content in self.body["contents"]:
            role = "assistant" if content.get("role") == "model" else "user"
            messages.append({"role": role, "content": content["parts"]})
        return messages

    def make_error(self, failure):
        status = _ERROR_STATUSES.get(failure.status, "INTERNAL")
        return {"error": {"code": failure.status, "message": failure.message, "status": status}}

    def make_response(self, choices, usage):
        candidates = [
            self._make_candidate(i, choice.deltas, choice) for i, choice in enumerate(choices)
        ]
        return self._make_chunk(candidates, usage)

    def iterate_events(self, choices, deltas, usage):
        for index, delta in deltas:
            if delta.kind != "hidden":
                yield self._make_chunk([self._make_candidate(index, [delta])], usage)

    def list_final_events(self, choices, usage):
        candidates = [self._make_candidate(i, [], choice) for i, choice in enumerate(choices)]
        return [self._make_chunk(candidates, usage)]

    def _make_chunk(self, candidates, usage):
        counts = {
            "promptTokenCount": usage.input_tokens,
            "cachedContentTokenCount": usage.cache_read_tokens,
            "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
            "thoughtsTokenCount": usage.reasoning_tokens,
            "totalTokenCount": usage.input_tokens + usage.output_tokens,
        }
        return {
            "responseId": "1",
            "modelVersion": self.model,
            "candidates": candidates,
            "usageMetadata": {name: count for name, count in counts.items() if count},
        }

    def _make_candidate(self, index, deltas, finished_choice=None):
        shown = [delta for delta in deltas if delta.kind != "hidden"]
        parts = [_make_part(first, join_shown_text(ds)) for first, ds in group_deltas(shown)]
        candidate = {
            "index": index,
            "content": {"role": "model", "parts": parts or [{"text": ""}]},
        }
        if finished_choice:
            reason = finished_choice.finish_reason
            candidate["finishReason"] = _FINISH_REASONS.get(reason, reason)
        tokens = [token for delta in deltas for token in delta.tokens]
        if tokens and self.config.get("responseLogprobs") and self.server.logprobs != "none":
            candidate["logprobsResult"] = _make_logprobs(tokens, self.config.get("logprobs") or 0)
        return candidate


def _make_part(first, text):
    if first.kind == "tool_call":
        part = {"functionCall": {"name": first.tool_name, "args": json.loads(text)}}
        return part | ({"thoughtSignature": THOUGHT_SIGNATURE} if first.call_index == 0 else {})
    return {"text": text, "thought": True} if first.kind == "thinking" else {"text": text}


def _make_logprobs(tokens, count):
    def make_row(token, logprob):
        return {"token": token, "logProbability": logprob}

    return {
        "chosenCandidates": [
            make_row(token, rank_alternatives(probabilities, None).get(token, -1.0))
            for token, probabilities in tokens
        ],
        "topCandidates": [
            {"candidates": [make_row(*row) for row in rank_alternatives(p, count).items()]}
            for _, p in tokens
        ],
    }

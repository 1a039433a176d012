"""The part of answering a request that is the same in every API."""

import json
import math
from dataclasses import dataclass, field
from itertools import chain, groupby

from tests.scripted_apis.script import Reply, split_tokens


@dataclass
class Delta:
    kind: str  # "hidden", "thinking", "refusal", "text" or "tool_call"
    text: str = ""
    token_count: int = 1
    tokens: list = field(default_factory=list)  # with their probabilities, for "text"
    call_index: int = 0
    tool_name: str = ""


@dataclass
class Choice:
    reply: Reply
    deltas: list
    finish_reason: str
    stop_sequence: str | None

    def join_text(self, kind="text"):
        return "".join(delta.text for delta in self.deltas if delta.kind == kind)


@dataclass
class Block:
    """A content block of the prompt. `ttl` is that of its cache breakpoint, if it has one."""

    role: str
    text: str
    ttl: str | None = None


class Api:
    """One request, in one API's wire format.

    A subclass has `list_messages()`, `make_response(choices, usage)`, `make_error(failure)`,
    `iterate_events(choices, deltas, usage)` and `list_final_events(choices, usage)`.
    """

    provider = "openai"
    schema = max_tokens = None
    stops = ()
    choice_count = 1
    shows_thinking = counts_thinking = True

    def __init__(self, server, path, body):
        self.server, self.path, self.body = server, path, body
        self.model, self.is_streamed = body.get("model"), bool(body.get("stream"))

    def list_opening_events(self):
        """Return the events that are sent before the model has read the prompt."""
        return []

    def list_blocks(self):
        """Return the prompt in the order in which a provider caches it."""
        prefix = [self.body.get("tools"), self.schema]
        blocks = [Block("system", json.dumps(value)) for value in prefix if value]
        for message in self.list_messages():
            content = message.get("content") or ""
            for part in [{"text": content}] if isinstance(content, str) else content:
                text = part["text"] if "text" in part else json.dumps(_remove_breakpoint(part))
                blocks.append(Block(message["role"], text, self.get_breakpoint_ttl(part)))
        return blocks

    def get_breakpoint_ttl(self, part):
        if "prompt_cache_breakpoint" not in part:
            return None
        return part["prompt_cache_breakpoint"].get("ttl", self.cache_options.get("ttl", "30m"))

    @property
    def cache_options(self):
        return self.body.get("prompt_cache_options") or {}

    def make_choice(self, reply):
        """Apply the request's stop sequences and token limit to `reply`."""
        text, stop_sequence = reply.text or "", None
        for stop in [self.stops] if isinstance(self.stops, str) else self.stops:
            if stop in text:
                text, stop_sequence = text.partition(stop)[0], stop
        tokens = reply.tokens or [(t, {t: 0.9, "?": 0.05}) for t in split_tokens(text)]
        thinking_kind = "thinking" if self.shows_thinking else "hidden"
        deltas = [Delta("hidden")] * reply.hidden_tokens
        for kind, words in ((thinking_kind, reply.thinking), ("refusal", reply.refusal or "")):
            deltas += [Delta(kind, w, int(self.counts_thinking)) for w in split_tokens(words)]
        # A script's tokens need not spell its text, and a stream must still add up to the text.
        start = 0
        for number, token in enumerate(tokens, 1):
            end = len(text) if number == len(tokens) else start + len(token[0])
            deltas.append(Delta("text", text[start:end], tokens=[token]))
            start = end
        for index, (name, arguments) in enumerate(reply.tool_calls):
            encoded = json.dumps(arguments)
            deltas.append(Delta("tool_call", encoded, len(split_tokens(encoded)), [], index, name))
        remaining, sent_deltas = self.max_tokens or math.inf, []
        for delta in deltas:
            if (remaining := remaining - delta.token_count) < 0:
                break
            sent_deltas.append(delta)
        if reply.truncated or len(sent_deltas) < len(deltas):
            return Choice(reply, sent_deltas, reply.finish_reason or "length", None)
        finish_reason = reply.finish_reason or ("tool_calls" if reply.tool_calls else "stop")
        return Choice(reply, sent_deltas, finish_reason, stop_sequence)


def group_deltas(deltas):
    """Yield (the first delta, all the deltas) of each part of a reply, without reading ahead."""

    def get_part_key(delta):
        return "thinking" if delta.kind == "hidden" else delta.kind, delta.call_index

    for _, group in groupby(deltas, get_part_key):
        first = next(group)
        yield first, chain([first], group)  # noqa: B031


def join_shown_text(deltas):
    return "".join(delta.text for delta in deltas if delta.kind != "hidden")


def join_text_parts(message):
    content = message.get("content")
    if isinstance(content, list) and all("text" in part for part in content):
        content = "".join(part["text"] for part in content)
    return {**message, "content": content} if "content" in message else message


def rank_alternatives(probabilities, count):
    """Return the `count` most probable tokens, with their logprobs."""
    ranked = sorted(probabilities.items(), key=lambda option: -option[1])
    return {token: math.log(probability) for token, probability in ranked[:count]}


def _remove_breakpoint(part):
    return {k: v for k, v in part.items() if k not in ("cache_control", "prompt_cache_breakpoint")}

"""What a script receives and returns, in the same form for every API."""

import re
from dataclasses import dataclass, field


@dataclass
class Reply:
    """`tokens` holds (token, {alternative: probability}); by default, confident words."""

    text: str | None = None
    tokens: list | None = None
    truncated: bool = False
    thinking: str = ""  # a hosted API bills it, but shows it only if the request allows that
    delay: float = 0.0  # before the first token, but after a stream's headers
    finish_reason: str | None = None  # as in the chat API; the other APIs translate it
    refusal: str | None = None
    tool_calls: list = field(default_factory=list)  # (name, arguments) pairs
    hidden_tokens: int = 0  # reasoning that is billed and never shown


@dataclass
class Failure:
    status: int = 500
    message: str = "Something broke."
    retry_after: float | str | None = 0  # None leaves the header out
    flat: bool = False  # as SGLang's are
    param: str | None = None  # this and `code` are fields of OpenAI's errors
    code: str | None = None


@dataclass
class Events:
    """A raw stream. A dict's "type" names its event; a string, such as "[DONE]", goes as it is."""

    events: list


@dataclass
class Usage:
    """The tokens of one request so far. A cancelled request keeps those that were generated."""

    input_tokens: int = 0  # includes cache reads and writes
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    long_cache_write_tokens: int = 0  # the writes that have the longer TTL
    output_tokens: int = 0  # includes reasoning
    reasoning_tokens: int = 0


@dataclass
class Request:
    path: str
    body: dict
    key: str
    number: int
    model: str
    messages: list  # as in the chat API; content that is all text is one string
    schema: dict | None  # of the structured output
    usage: Usage = field(default_factory=Usage)

    @property
    def text(self):
        """The whole prompt."""
        return "\n".join(str(message["content"]) for message in self.messages)

    @property
    def question(self):
        return next(m["content"] for m in reversed(self.messages) if m["role"] == "user")

    @property
    def prefill(self):
        last = self.messages[-1]
        return last["content"] if last["role"] == "assistant" else ""


def split_tokens(text):
    return re.findall(r" ?\w+| ?[^\w ]| ", text)

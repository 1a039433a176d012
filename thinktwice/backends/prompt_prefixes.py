"""The prefixes of a request at which a provider's prompt cache can hold a breakpoint."""

import hashlib
from collections import Counter
from dataclasses import dataclass

from dspy import lm15

from thinktwice.backends.engines.base import CHARACTERS_PER_TOKEN

NON_TEXT_PART_TOKENS = 256
"""A low estimate for an image, a file or a tool call."""


@dataclass(frozen=True)
class Prefix:
    """The start of a prompt, up to `text[:offset]`. `text` is a system or user text."""

    digest: bytes
    token_count: int
    """An estimate."""
    text: str
    occurrence: int
    """Which of the system and user texts that equal `text` it is, counting from 1."""
    offset: int
    message_index: int
    """-1 for the system prompt."""


def list_prefixes(request: lm15.Request) -> list[Prefix]:
    """Return the prefixes of `request`, shortest first.

    Methods append their request to the question as a last paragraph, and the answer stage replaces
    it. A prefix therefore also ends before that paragraph, and none includes it.
    """
    config, prefixes, token_count = request.config, [], 0
    # Providers render these settings into the start of the prompt.
    settings = (request.tools, config.tool_choice, config.response_format, config.reasoning)
    hasher = hashlib.sha256(repr(settings).encode())
    system = request.system or ()
    system_parts = (lm15.TextPart(system),) if isinstance(system, str) else system
    messages = [("system", system_parts), *((m.role, m.parts) for m in request.messages)]
    text_counts: Counter[str] = Counter()
    for index, (role, parts) in enumerate(messages, start=-1):
        hasher.update(f"\0{role}\0".encode())
        for part in parts:
            if not isinstance(part, lm15.TextPart):
                hasher.update(repr(part).encode())
                token_count += NON_TEXT_PART_TOKENS
                continue
            text, start = part.text, 0
            is_markable = role in ("system", "user")  # OpenAI marks no other role.
            text_counts[text] += is_markable
            paragraph_start = len(text.rstrip().rpartition("\n\n")[0].rstrip())
            offsets = [len(text.rstrip())]
            if role == "user" and paragraph_start > len(text) / 2:
                is_last_message = index == len(request.messages) - 1
                offsets = [paragraph_start] if is_last_message else [paragraph_start, *offsets]
            for offset in offsets:
                data = text[start:offset].encode(errors="surrogatepass")
                hasher.update(data)
                token_count, start = token_count + len(data) // CHARACTERS_PER_TOKEN, offset
                if is_markable and text.strip():
                    position = (text, text_counts[text], offset, index)
                    prefixes.append(Prefix(hasher.digest(), token_count, *position))
            hasher.update(text[start:].encode(errors="surrogatepass"))
    return prefixes

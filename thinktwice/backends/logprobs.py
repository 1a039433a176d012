"""Align the tokens of a reply with its text, whichever token encoding the server uses."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from dspy.lm15 import TokenLogprob, TopLogprob

from thinktwice.core.chain import Token
from thinktwice.core.thinking import ends_thinking

PLACEHOLDER_LOGPROB = -9000  # Servers send -9999, or the lowest float, if it is unknown.
REPLACEMENT_CHARACTER = "\ufffd"
MAX_FRAGMENT_LENGTH = 64
"""The most characters that one token with a split character can cover."""
MAX_STEPS_PER_TOKEN = 20
"""Bounds `align_tokens`, which would take quadratic time to fail on a repetitive reply."""
MIN_STEP_LIMIT = 50_000
_WHITESPACE_MARKERS = str.maketrans({"Ġ": " ", "▁": " ", "Ċ": "\n", "ĉ": "\t"})
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

# Byte-level vocabularies write each unprintable byte as a character from U+0100 up.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + index): byte
    for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}


def rank_top_logprobs(token: TokenLogprob) -> list[TopLogprob]:
    """Return the top logprobs of `token` without placeholders, most probable first."""
    reported = (top for top in token.top if top.logprob > PLACEHOLDER_LOGPROB)
    return sorted(reported, key=lambda top: -top.logprob)


def has_alternatives(tokens: Sequence[TokenLogprob]) -> bool:
    """Return whether any token has two top logprobs that are not placeholders."""
    return any(len(rank_top_logprobs(token)) > 1 for token in tokens)


def decode_token(token: TokenLogprob | TopLogprob) -> str:
    return token.token.translate(_WHITESPACE_MARKERS)


def _compute_margin(token: TokenLogprob) -> float | None:
    """Return the difference between the two highest probabilities at this position."""
    if len(token.top) < 2:
        return None
    second, first = sorted(top.logprob for top in token.top)[-2:]
    return math.exp(first) - math.exp(second) if first > PLACEHOLDER_LOGPROB else None


def align_tokens(tokens: Sequence[TokenLogprob], text: str) -> list[Token] | None:
    """Return the tokens that make up `text`, with their offsets, or None if they do not match.

    Tokens of the thinking before `text`, and of a stop string after it, are omitted.
    """
    thinking_end_indices = [i + 1 for i, token in enumerate(tokens) if ends_thinking(token.token)]
    length, remaining_steps = len(text.rstrip()), MIN_STEP_LIMIT + MAX_STEPS_PER_TOKEN * len(tokens)

    def iterate_from(start_index: int) -> Iterator[TokenLogprob]:
        nonlocal remaining_steps
        for index in range(start_index, len(tokens)):
            remaining_steps -= 1
            yield tokens[index]

    # Unmarked thinking may quote the reply, so after the likely starts try the last match.
    for start_index in (*thinking_end_indices, 0, *range(len(tokens) - 1, 0, -1)):
        if (aligned := _align_prefix(iterate_from(start_index), text, length)) is not None:
            return aligned
        if remaining_steps <= 0:
            break
    return None


def align_tokens_exactly(tokens: Sequence[TokenLogprob], text: str) -> list[Token] | None:
    """Like `align_tokens`, but `text` has to begin at the first token."""
    return _align_prefix(tokens, text, len(text.rstrip()))


def _align_prefix(tokens: Iterable[TokenLogprob], text: str, length: int) -> list[Token] | None:
    """Align from the first token. `length` is that of `text` without trailing whitespace."""
    aligned: list[Token] = []
    fragments: list[TokenLogprob] = []
    cursor = 0

    def append_token(token: TokenLogprob, start: int, end: int) -> None:
        aligned.append(Token(start, end, token.logprob, _compute_margin(token)))

    for token in tokens:
        if cursor >= length:
            break
        span = _locate_token(token, text, cursor, len(fragments))
        if span is None:
            if not _is_fragment(token) or len(fragments) > 4 * length:
                return None
            fragments.append(token)
            continue
        if text[cursor : span[1]].isascii():
            # No character was split: llama.cpp buffered these as a possible stop string.
            for buffered in fragments:
                append_token(buffered, cursor, cursor)
            fragments.clear()
        for fragment in fragments:
            # If the last token of a split character holds all of it, its fragments share that span.
            append_token(fragment, cursor, span[0] if span[0] > cursor else span[1])
        fragments.clear()
        append_token(token, *span)
        cursor = span[1]
    if _skip_split_characters(text, cursor, len(fragments)) < length:
        return None
    for fragment in fragments:
        append_token(fragment, cursor, length)
    return aligned


def _locate_token(
    token: TokenLogprob, text: str, cursor: int, fragment_count: int
) -> tuple[int, int] | None:
    if token.token and text.startswith(token.token, cursor) and not token.token.isspace():
        is_complete = token.bytes is None or len(token.bytes) == len(token.token.encode())
        if is_complete:
            return cursor, cursor + len(token.token)
    limit = _skip_split_characters(text, cursor, fragment_count)
    for decoded in _iterate_decodings(token):
        if REPLACEMENT_CHARACTER in decoded and not text.startswith(decoded, cursor):
            return None
        # The split character comes before this token, unless this token completes it.
        split = next((i + 1 for i in range(cursor, limit) if not text[i].isascii()), cursor)
        for start in range(split if decoded.isascii() else cursor, limit + 1):
            if decoded and text.startswith(decoded, start):
                return start, start + len(decoded)
        if decoded.isspace():
            return cursor, cursor  # servers trim the whitespace around a reply
        start = _skip_whitespace(text, limit)
        visible_text = text[start : start + len(decoded.strip())]
        # The last token may run past the text, into the stop string.
        if visible_text and decoded.strip().startswith(visible_text):
            return start, start + len(visible_text)
    return None


def iterate_token_bytes(token: TokenLogprob | TopLogprob) -> Iterator[bytes]:
    """Yield the bytes that `token` may stand for, under each encoding that servers use."""
    if _BYTE_TOKEN.fullmatch(token.token):
        yield bytes([int(token.token[3:5], 16)])
        return
    if token.bytes:
        yield bytes(token.bytes)
    yield token.token.encode(errors="surrogatepass")
    yield decode_token(token).encode(errors="surrogatepass")
    if all(ord(character) < 256 for character in token.token):  # SGLang's split characters
        yield token.token.encode("latin-1")
    if all(character in _BYTE_BY_CHARACTER for character in token.token):
        yield bytes(_BYTE_BY_CHARACTER[character] for character in token.token)


def _iterate_decodings(token: TokenLogprob) -> Iterator[str]:
    return (data.decode(errors="replace") for data in iterate_token_bytes(token))


def _is_fragment(token: TokenLogprob) -> bool:
    return not token.token or any(
        REPLACEMENT_CHARACTER in decoded for decoded in _iterate_decodings(token)
    )


def _skip_whitespace(text: str, cursor: int) -> int:
    while cursor < len(text) and text[cursor].isspace():
        cursor += 1
    return cursor


def _skip_split_characters(text: str, cursor: int, fragment_count: int) -> int:
    end = min(len(text), cursor + fragment_count * MAX_FRAGMENT_LENGTH)
    while cursor < end and (text[cursor].isspace() or not text[cursor].isascii()):
        cursor += 1
    return cursor

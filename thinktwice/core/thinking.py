"""Separate a model's thinking from its reply, when one text contains both."""

import re

MAX_OPENING_LENGTH = 50
_FLAGS = re.IGNORECASE | re.MULTILINE
_TAG_NAME = r"(?:\w+:)?think(?:ing)?"
# gpt-oss writes channels, whose special tokens a server may omit.
_OPENING_TAGS = (
    rf"<{_TAG_NAME}>|\[THINK\]|(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>"
)
_CLOSING_TAGS = (
    rf"</{_TAG_NAME}>|\[/THINK\]|assistantfinal"
    r"|(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>"
)
_TAG = re.compile(f"{_OPENING_TAGS}|{_CLOSING_TAGS}", _FLAGS)
_OPENING = re.compile(rf"\s*(?:{_OPENING_TAGS}|analysis(?=[\s\S]*assistantfinal))", _FLAGS)
_CLOSING = re.compile(_CLOSING_TAGS, _FLAGS)
# A tag that follows a space, a quote or a parenthesis is only being mentioned.
_UNQUOTED_CLOSING = re.compile(rf"""(?<![ `'"“‘(])(?:{_CLOSING_TAGS})""", _FLAGS)
_STANDALONE_CLOSING = re.compile(rf"^(?:{_CLOSING_TAGS})[ \t\r]*$", _FLAGS)
_QUOTE = re.compile(r'(?<!\\)(?:\\\\)*"')

# Every tag contains one of these.
_TAG_SUBSTRINGS = ("think>", "thinking>", "think]", "<|channel|>", "assistantfinal")


def _may_have_tag(text: str) -> bool:
    """A substring search, which is much faster than the patterns on a long text."""
    return any(map(text.lower().__contains__, _TAG_SUBSTRINGS))


def split_thinking(text: str, *, thinks: bool = False) -> tuple[str, str]:
    """Split `text` into its leading thinking and the reply.

    The chat template may contain the opening tag, so a closing tag is sufficient.

    Args:
        text: The generated text.
        thinks: Whether the model is known to think, in which case no tag counts as a quotation.

    Returns:
        The thinking, which is "" if there is none, and the reply.
    """
    if not _may_have_tag(text):
        return "", text
    opening = _OPENING.match(text)
    closing = (_CLOSING if opening or thinks else _UNQUOTED_CLOSING).search(text)
    if opening:
        end = closing.span() if closing else (len(text), len(text))
        return text[opening.end() : end[0]].strip(), text[end[1] :]
    if closing is None:
        return "", text
    prefix = text[: closing.start()]
    is_in_json = prefix.lstrip().startswith(("{", "[", '"')) and len(_QUOTE.findall(prefix)) % 2
    is_quoted = _TAG.search(prefix) or prefix.count("```") % 2 or is_in_json
    return ("", text) if is_quoted and not thinks else (prefix.strip(), text[closing.end() :])


def may_open_thinking(prefix: str) -> bool:
    """Return whether a reply that starts with `prefix` has, or may yet have, an opening tag."""
    start = prefix.lstrip()[:MAX_OPENING_LENGTH]
    may_be_incomplete = start.startswith(("<", "[")) and len(start) < MAX_OPENING_LENGTH
    return may_be_incomplete or bool(_OPENING.match(start))


def contains_thinking(text: str) -> bool:
    """Return whether `text` unambiguously begins with thinking."""
    thinking, _ = split_thinking(text)
    return bool(thinking and (_OPENING.match(text) or _STANDALONE_CLOSING.search(text)))


def ends_thinking(token: str) -> bool:
    """Return whether `token` contains a closing tag."""
    return _CLOSING.search(token) is not None


def mentions_tag(text: str) -> bool:
    """Return whether `text` contains an opening or a closing tag anywhere."""
    return _may_have_tag(text) and _TAG.search(text) is not None

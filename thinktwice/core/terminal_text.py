"""Sanitize untrusted text for display in a terminal or a spreadsheet."""

import re

_UNSAFE_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def sanitize_terminal_text(text: object) -> str:
    """Return `text` with control codes, bidirectional overrides and surrogates as U+FFFD."""
    return _UNSAFE_CHARACTERS.sub("\ufffd", str(text).replace("\r\n", "\n"))

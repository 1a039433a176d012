"""Keep a spreadsheet from evaluating the text of a CSV cell."""

import re

_SIGNED_NUMBER = r"[-+](?=[.,]?\d)[\d.,]+([eE][-+]?\d+)?%?"
_FORMULA = re.compile(rf"(?!{_SIGNED_NUMBER}\Z)(\s*[-=+@＝＋－＠]|[\t\r\n])")


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet may evaluate `text` unless an apostrophe precedes it."""
    return bool(_FORMULA.match(text))

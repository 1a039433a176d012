"""Locate a known answer in a text, to score its tokens or to mask it."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from thinktwice.core.budget import run_blocking
from thinktwice.core.values import format_answer
from thinktwice.metrics import same_answer
from thinktwice.parsing import find_mentions
from thinktwice.reasoning.answering import run_parser
from thinktwice.signatures import Math

_NUMBER_TYPES = (bool, int, float, Fraction, Decimal)


async def find_last_mention(text: str, answer: Any) -> tuple[int, int] | None:
    """Return the start and end index of the last occurrence of `answer` in `text`, or None."""
    # Maths is compared in the sandbox, and the pattern of a long text is slow to compile.
    run = run_parser if isinstance(answer, _NUMBER_TYPES) else run_blocking
    spans = await run(find_answer_spans, text, answer)
    return spans[-1] if spans else None


def find_answer_spans(text: str, answer: Any) -> list[tuple[int, int]]:
    """Return the spans of `text` that equal `answer` by value or as text, in order."""
    if isinstance(answer, _NUMBER_TYPES):
        return _find_equal_values(text, answer, bool if isinstance(answer, bool) else Fraction)
    literal = r"\s*".join(map(re.escape, "".join(format_answer(answer).split())))
    if len(literal) > 1:
        pattern = f"(?i:{literal})"
    else:  # Option A must not match the article "a".
        pattern = f"(?:{literal}|(?i:(?<=option |choice ){literal}))"
    spans = {match.span() for match in re.finditer(rf"(?<!\w){pattern}(?!\w)", text)}
    if isinstance(answer, Math):
        spans.update(_find_equal_values(text, answer, Math))
    return sorted(spans)


def _find_equal_values(text: str, answer: Any, annotation: Any) -> list[tuple[int, int]]:
    matches = find_mentions(text, annotation)
    return [match.span for match in matches if same_answer(match.value, answer)]

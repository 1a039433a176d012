"""LaTeX and symbolic answers. They are extracted as text, and evaluated only in the sandbox."""

import re
from dataclasses import replace
from typing import Any

from thinktwice.parsing.answer_type import AnswerType, register_answer_type
from thinktwice.parsing.answer_types.number import NumberExtractor
from thinktwice.parsing.answer_types.text import convert_to_text
from thinktwice.parsing.conversion import convert_answer
from thinktwice.parsing.extraction import AnswerExtractor, Statement, find_statements
from thinktwice.parsing.prose import (
    MATH_WRAPPERS,
    Found,
    find_boxes,
    find_math_spans,
    find_sentence_end,
    is_filler,
    strip_markup,
    strip_non_answer_text,
    trim_markup,
)
from thinktwice.signatures import Math

_PROSE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,}+ [A-Za-z]{2}")
_CONDITION = re.compile(r"(?:\$|\\\)),? \(?(?:when|where|at|for|with|if)\b")
_REASON = re.compile(r",? (?:because|since) |, (?:which|as) ")
_TRUNCATED_EXPRESSION = ("=", "+", "-", "/", "^", "(", "{", "\\", r"\times", r"\cdot")


@register_answer_type
class MathType(AnswerType):
    """A `Math` expression, compared by mathematical equivalence."""

    name = "math"
    classes = (Math,)
    description = closing_description = "LaTeX"
    is_symbolic = True

    def make_extractor(self, reply: str) -> MathExtractor:
        return MathExtractor(strip_non_answer_text(reply), self.annotation)

    def convert_scalar(self, value: Any) -> Math:
        return Math(strip_markup(convert_to_text(value), MATH_WRAPPERS))

    def compare_values(self, a: Any, b: Any) -> bool:
        a, b = convert_answer(a, Math), convert_answer(b, Math)
        if a is None or b is None:
            return False
        if a.split() == b.split():
            return True
        from thinktwice.sandbox import same_math

        return same_math(a, b)


class MathExtractor(AnswerExtractor):
    """Extracts an expression from a box, from math delimiters or from a short clause."""

    def list_mentions(self) -> list[Found]:
        spans = find_boxes(self.text) + find_math_spans(self.text, 0, len(self.text))
        matches = {match for span in spans if (match := self._read_span(*span))}
        return sorted(matches, key=lambda match: match.span)

    def read_final(self, statements: list[Statement]) -> Found | None:
        boxes = [statement for statement in statements if statement.is_boxed]
        return super().read_final(boxes or statements)

    def read_statement(self, start: int, end: int) -> Found | None:
        spans = find_math_spans(self.text, start, end)
        # In "$5$ when $x = 2$" the first span is the answer; in "$3$ or $-2$" the whole clause is.
        is_single = len(spans) == 1 or (spans and _CONDITION.match(self.text, spans[0][1]))
        if is_single and (match := self._read_span(*spans[0])):
            return replace(match, stated=is_filler(self.text, start, spans[0][0]))
        reason = _REASON.search(self.text, start, end)
        match = self._read_span(start, reason.start() if reason else end)
        return match and replace(match, stated=not _PROSE.search(match.value))

    def read_conclusion(self, start: int) -> Found | None:
        text = self.text
        reply_span = trim_markup(text, 0, len(text), MATH_WRAPPERS)
        if spans := find_math_spans(text, start, len(text)):
            match = self._read_span(*spans[-1])
        elif start == 0 and "\n" not in text.strip() and not _PROSE.search(text):
            match = self._read_span(*reply_span)
        else:
            number = NumberExtractor(text, float).read_conclusion(start)
            match = number and (number if number.value is None else self._read_span(*number.span))
        if match and text.endswith(_TRUNCATED_EXPRESSION):
            return replace(match, value=None)
        return match and replace(match, stated=match.span == reply_span)

    def read_first(self) -> Found | None:
        start = len(self.text) - len(self.text.lstrip(": \n"))
        end = find_sentence_end(self.text, start, len(self.text))
        # Without prefill, a chat model repeats the trigger before it answers.
        if (statements := find_statements(self.text)) and statements[0].start <= end + 2:
            start, end = statements[0].start, statements[0].end
        match = self.read_statement(start, end)
        if match and _PROSE.search(match.value):
            return next(iter(self.list_mentions()), match)
        return match

    def _read_span(self, start: int, end: int) -> Found | None:
        start, end = trim_markup(self.text, start, end, MATH_WRAPPERS)
        return Found(self.text[start:end], (start, end)) if start < end else None

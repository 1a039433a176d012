"""Extract the answer from a reply: the steps that every answer type shares."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from thinktwice.parsing.answer_type import get_answer_type
from thinktwice.parsing.conversion import CONVERSION_ERRORS, convert_value
from thinktwice.parsing.prose import (
    MATH_SPAN,
    Found,
    find_bold_spans,
    find_boxes,
    find_sentence_end,
    is_filler,
    is_negated,
    is_null_text,
    is_preceded_by,
    list_sentences_reversed,
    trim_span,
)
from thinktwice.signatures.annotations import allows_none

_ALTERNATIVE = re.compile(r"""[*)"'$]{0,3}(?: or | to |[-–/]|, or )[*("'$]{0,3}""")
_LIST = re.compile(r"""[*)"'$]{0,3}(?:, ?|,? and )[*("'$]{0,3}""")
_DISJUNCTION = re.compile(r"\*{0,2} or [*$]{0,3}|\) or \(")  # not "(4 + 5) or 9", nor "4 + 5, or 9"

_MARKER = re.compile(
    r"""
    (?= [<\#정답答] | \b[abcfr] )      # most positions fail here, quickly
    (?: \b(?P<final>final[ _])?
        (?:answer|(?:correct|best|right)[ ](?:option|choice)|(?<=final[ ])result)
        (?: [ ]{1,30}\([^()\n]{0,30}\) )?
        (?: (?:[ ](?:to|for)[ ][^\n:]{1,150}?)? (?:,[ ]\w+,)? [*_]{0,2}
            [ ](?:is|(?:would|should|must|will)[ ]be)\b
          | [*_"]{0,2}[ ]?[:：=]
          | (?:(?<=[#*][ *]answer)|(?<=final[ ]answer)) [*_]{0,2}[ ]{0,2}(?=\n) )
      | (?P<tag> <answer> | (?<!\#)\#{4} (?=[^\n#]*+\Z | [ $]*+-?[\d,.]++[ ]*+\n) )
      | 정답[ ]?[은:] | (?<!\w)답[ ]?[은:] | 答案[是为為:：] | 答えは
      | \brespuesta(?:[ ]final)?[ ]es\b | \bréponse(?:[ ]finale)?[ ]est\b
      | \bantwort[ ](?:ist|lautet)\b
    )
    (?:[*_]{0,2}[ ]?[:：])? (?:[*_]{1,2}(?=\s))? \s*+ (?:```\w*+[ ]*+\n\s*+|>[ ](?=[a-z]))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_HYPOTHETICAL_PREFIX = re.compile(
    r"""\b(?:if|whether|unless|suppose|assume|assuming|might[ ]think|to[ ](?:find|get|know)|what)
    (?:[ ]that)?[ ](?:the|our|my)[ ](?:correct[ ])?\Z | \b(?:your|wrong|incorrect|previous)[ ]\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_METHOD_DESCRIPTION = re.compile(
    r"""(?:found|obtained|calculated|computed|derived|determined|given|formed|based)[ ]
        (?:by|as|from|using|on)\b | as[ ]follows | let(?:'s|[ ]us|[ ]me)\b""",
    re.VERBOSE | re.IGNORECASE,
)
_REMARK = re.compile(
    r"(?:correct|right|reasonable|consistent|valid|helpful|clear|in|an?|rounded)\b", re.IGNORECASE
)
_CONTINUATION = re.compile(
    r"""
      (?P<explanation>\b(?:check|verif|confirm|expla|reasoning|let[ ]me[ ]know|feel[ ]free
                    |(?:because|since|note|why|here's|here[ ]is)\b))
    | (?P<correction>\b(?:wait|actually|oops|mistake|correction|reconsider)\b
                     (?!.{0,30}(?:check|verif)))
    | \b(?:then|next|now|finally|so|therefore|thus)\b (?!.{0,30}(?:check|verif))
    | (?P<operator>[=+×÷])
    """,
    re.VERBOSE | re.IGNORECASE,
)
_FIELD_END = re.compile(r'</answer>|,\s*+"\w+":')
_REPLY_PREFIX = re.compile(r"\W*+(?:the )?", re.IGNORECASE)


def find_answer(text: str, type: Any) -> Found | None:
    """Find the answer that a reply states last, or else the one that it concludes with.

    - Thinking is ignored, and so is everything from an invented next `Q:` on.
    - Further working after a statement overrides it, but a check or an explanation does not. Only a
        correction overrides a box, a "final answer" or a stated option.
    - Without a statement, the last sentence with a candidate counts, and a sign-off or a note only
        if no other has one. In it, the result of a calculation wins, then bold text, then the last
        number that is not a circumstance such as "in 2 days". A reply that opens with a bare option
        has given its answer.
    - `4/5` is 4 if the type's maximum is 5, and is otherwise never an `int`. The article "A", "not
        positive" and the "no" of "no evidence" are not options. A text keeps its indentation, and
        one of up to six words loses its quotes, bold and full stop.

    The result is `stated` if the reply presents it as its only answer, and:

    - A number has nothing beside it in its sentence except markup, a common English unit or a
        reason after "because". It is not ambiguous, like `2.400`, or a possible score, like `7/10`.
    - An option leads its clause, and no other option follows it.
    - A text is a short phrase that ends the reply.

    Args:
        text: The reply.
        type: The answer's annotation. If it allows None, the reply may state None.

    Returns:
        The answer and its span. None if the reply is truncated inside an expression or its answer
        is not valid for `type`: an earlier value is never substituted.
    """
    extractor = get_answer_type(type).make_extractor(text)
    statements = find_statements(extractor.prose)
    span = (statements[-1].start, statements[-1].end) if statements else (0, len(extractor.text))
    return extractor.convert_match(extractor.read_final(statements)) or extractor.read_null(*span)


def find_first(text: str, type: Any) -> Found | None:
    """Find the first candidate in a reply that continues a trigger such as "the answer is".

    Args:
        text: The reply, without the trigger.
        type: The answer's annotation.

    Returns:
        The answer and its span, or None if the first candidate is not valid for `type`.
    """
    answer_type = get_answer_type(type)
    extractor = answer_type.make_extractor(text)
    text, end = extractor.text, len(extractor.text)
    if match := extractor.read_first():
        starts = [statement.start for statement in find_statements(text)]
        clause_start = max((start for start in starts if start <= match.span[0]), default=0)
        match = replace(match, stated=extractor.is_unambiguous(match, clause_start))
    if not answer_type.is_free_text:
        end = find_sentence_end(text, trim_span(text, 0, end)[0], end)
    return extractor.convert_match(match) or extractor.read_null(0, end)


def find_mentions(text: str, type: Any) -> list[Found]:
    """Find every value of a type in a reply.

    Args:
        text: The reply.
        type: The annotation of the values.

    Returns:
        The values and their spans, in order.
    """
    extractor = get_answer_type(type).make_extractor(text)
    return list(filter(None, map(extractor.convert_match, extractor.list_mentions())))


def extract_answer(text: str, type: Any) -> Any:
    """Extract a reply's answer, as `find_answer` does, without its span.

    Args:
        text: The reply.
        type: The answer's annotation.

    Returns:
        A value of `type`, or None if the reply has none.
    """
    match = find_answer(text, type)
    return match and match.value


class AnswerExtractor(ABC):
    """Extracts answers of one type from one reply.

    The `read_` methods return unconverted values. A match whose value is None is an answer that is
    present but unparsable, which prevents an earlier value from being substituted.
    """

    resumes_only_on_correction = False
    """Whether only an explicit correction can override a stated answer."""

    def __init__(self, text: str, annotation: Any) -> None:
        self.text, self.annotation = text, annotation
        self.prose = text
        """The text that is searched for statements. It has the same offsets as `text`."""

    @abstractmethod
    def list_mentions(self) -> list[Found]:
        """List every value in the reply, in order."""

    @abstractmethod
    def read_statement(self, start: int, end: int) -> Found | None:
        """Read the clause after "the answer is". `stated` if the clause starts with the value."""

    @abstractmethod
    def read_conclusion(self, start: int) -> Found | None:
        """Read the result of the text from `start`. `stated` if the reply has nothing else."""

    @abstractmethod
    def read_first(self) -> Found | None:
        """Read the answer of a reply that continues an answer trigger."""

    def is_unambiguous(self, match: Found, start: int) -> bool:
        """Check that nothing in the clause that begins at `start` can change the value."""
        return True

    def read_final(self, statements: list[Statement]) -> Found | None:
        """Read the last of `statements` that has an answer, or else the reply's conclusion."""
        conclusion_start = 0
        for statement in reversed(statements):
            if statement.is_boxed and statement.end == len(self.text):  # The box is unclosed.
                return None
            if match := self.read_statement(statement.start, statement.end):
                return self.confirm_statement(match, statement, statements)
            if statement.is_boxed:
                return None
            # "The answer is unknown" overrides the reasoning before it.
            if not is_remark(self.text, statement):
                conclusion_start = max(conclusion_start, statement.start)
        match = self.read_conclusion(conclusion_start)
        return match and replace(match, stated=match.stated and self.is_unambiguous(match, 0))

    def confirm_statement(
        self, match: Found, statement: Statement, statements: list[Statement]
    ) -> Found:
        """Return `match`, the answer in `statement`, unless later reasoning reaches another."""
        is_stated = match.stated or statement.is_final
        if self.resumes_only_on_correction:
            statement = replace(statement, is_final=True)
        end = find_continuation(self.text, statement, match.span[1]) if is_stated else statement.end
        if end is not None and (later := self.read_conclusion(end)) and later.value != match.value:
            return replace(later, stated=False)
        # A reply with two stated answers has corrected itself, or continued to another question.
        others = (self.read_statement(other.start, other.end) for other in statements)
        is_confirmed = (
            is_stated
            and self.is_unambiguous(match, statement.start)
            and all(other.value == match.value for other in others if other and other.stated)
        )
        return replace(match, stated=is_confirmed)

    def read_null(self, start: int, end: int) -> Found | None:
        """Read the span as an explicit None, if the annotation allows it."""
        is_null = allows_none(self.annotation) and is_null_text(self.text[start:end])
        return Found(None, trim_span(self.text, start, end), stated=True) if is_null else None

    def convert_match(self, match: Found | None) -> Found | None:
        """Convert the value of `match` to the annotation. Return None if it is invalid."""
        if match and match.value is not None:
            with suppress(*CONVERSION_ERRORS):
                return replace(match, value=convert_value(match.value, self.annotation))
        return None


class CandidateExtractor(AnswerExtractor):
    """An extractor for values that can be recognized anywhere in a text: numbers and choices."""

    def __init__(self, text: str, annotation: Any, mentions: list[Found]) -> None:
        super().__init__(text, annotation)
        self._mentions = mentions
        self.candidates = list(filter(self.is_candidate, mentions))

    @abstractmethod
    def select_candidate(self, candidates: list[Found], start: int, end: int) -> Found:
        """Select the one of `candidates` that the sentence from `start` to `end` asserts."""

    def is_candidate(self, match: Found) -> bool:
        return not is_negated(self.text, match.span[0])

    def list_mentions(self) -> list[Found]:
        return self._mentions

    def read_statement(self, start: int, end: int) -> Found | None:
        if not (candidates := self.list_candidates(start, end)):
            return None
        first = candidates[0]
        if not is_filler(self.text, start, first.span[0]):
            return self._read_sentence(candidates, start, end)
        if len(candidates) > 1 and self._has_multiple_answers(candidates, end):
            return replace(first, value=None, stated=True)
        return replace(first, stated=True)

    def read_conclusion(self, start: int) -> Found | None:
        for sentence in list_sentences_reversed(self.text, start):
            if candidates := self.list_candidates(*sentence):
                match = self._read_sentence(candidates, *sentence)
                is_first = is_filler(self.text, 0, match.span[0])
                is_only = is_first and is_filler(self.text, match.span[1], len(self.text))
                return replace(match, stated=is_only)
        return None

    def read_first(self) -> Found | None:
        return next(iter(self.candidates), None)

    def list_candidates(self, start: int, end: int) -> list[Found]:
        low, high = (
            bisect_left(self.candidates, offset, key=lambda match: match.span[0])
            for offset in (start, end)
        )
        return self.candidates[low:high]

    def prefer_bold(self, candidates: list[Found], start: int, end: int) -> list[Found]:
        spans = find_bold_spans(self.text, start, end)
        bold_offsets = {offset for span in spans for offset in range(*span)}
        return prefer_candidates(candidates, lambda match: match.span[0] in bold_offsets)

    def _read_sentence(self, candidates: list[Found], start: int, end: int) -> Found:
        """Select a candidate. Its value is None if it is one side of "5 or 6"."""
        match = self.select_candidate(candidates, start, end)
        pairs = [pair for pair in pairwise(candidates) if match in pair]
        is_ambiguous = any(self._are_joined_by(_DISJUNCTION, *pair) for pair in pairs)
        return replace(match, value=None) if is_ambiguous else match

    def _has_multiple_answers(self, candidates: list[Found], end: int) -> bool:
        """Check whether a clause starts with "5 or 6" or "5-6", or is only "5 and 6"."""
        return self._are_joined_by(_ALTERNATIVE, *candidates[:2]) or (
            all(self._are_joined_by(_LIST, *pair) for pair in pairwise(candidates))
            and is_filler(self.text, candidates[-1].span[1], end)
        )

    def _are_joined_by(self, separator: re.Pattern[str], first: Found, second: Found) -> bool:
        """Check that `first` and `second` differ, and have only `separator` between them."""
        is_percentage = self.text.startswith(("%", r"\%"), second.span[1])
        is_joined = separator.fullmatch(self.text, first.span[1], second.span[0]) is not None
        return is_joined and not is_percentage and first.value != second.value


def prefer_candidates(candidates: list[Found], predicate: Callable[[Found], bool]) -> list[Found]:
    """Filter `candidates` by `predicate`, or return them all if none satisfies it."""
    return list(filter(predicate, candidates)) or candidates


@dataclass(frozen=True)
class Statement:
    """The clause after a marker such as "the answer is", or the content of a box."""

    start: int
    end: int
    is_final: bool
    """Marked as the final answer, so that only a correction overrides it."""
    is_boxed: bool = False
    starts_reply: bool = False


def find_statements(text: str) -> list[Statement]:
    """Find every answer statement, in order."""
    statements = [Statement(*span, is_final=True, is_boxed=True) for span in find_boxes(text)]
    markers = list(_MARKER.finditer(text))
    limits = [marker.start() for marker in markers[1:]] + [len(text)]
    for marker, limit in zip(markers, limits, strict=False):
        start = marker.end()
        end = _find_clause_end(text, start, limit)
        is_hypothetical = is_preceded_by(_HYPOTHETICAL_PREFIX, text, marker.start())
        if is_hypothetical or _METHOD_DESCRIPTION.match(text, start) or text.startswith("?", end):
            continue
        is_first = marker is markers[0] and bool(_REPLY_PREFIX.fullmatch(text, 0, marker.start()))
        is_final = bool(marker["final"] or marker["tag"])
        statements.append(Statement(start, end, is_final, starts_reply=is_first))
    return sorted(statements, key=lambda statement: statement.start)


def is_remark(text: str, statement: Statement) -> bool:
    """Check whether the clause is empty or only a comment, as in "the answer is correct"."""
    return statement.start == statement.end or bool(_REMARK.match(text, statement.start))


def find_continuation(text: str, statement: Statement, position: int) -> int | None:
    """Find where reasoning resumes after `position`. Verification and explanation do not count."""
    is_explanation = False
    for cue in _CONTINUATION.finditer(text, position):
        is_explanation = is_explanation or bool(cue["explanation"])
        is_derivation = cue["operator"] and (statement.starts_reply or cue.start() < statement.end)
        if cue["correction"] or not (is_explanation or is_derivation or statement.is_final):
            return cue.start()
    return None


def _find_clause_end(text: str, start: int, limit: int) -> int:
    math_span = MATH_SPAN.match(text, start, limit)  # Display math may span several lines.
    end = find_sentence_end(text, math_span.end() if math_span else start, limit)
    field_end = _FIELD_END.search(text, start, end)
    return field_end.start() if field_end else end

"""Free-text answers. They are extracted whole, since no rule can determine where a text ends."""

import re
import unicodedata
from dataclasses import replace
from enum import Enum
from typing import Any

from thinktwice.core.values import format_answer
from thinktwice.parsing.answer_type import AnswerType, register_answer_type
from thinktwice.parsing.answer_types.number import convert_to_fraction
from thinktwice.parsing.extraction import AnswerExtractor, Statement, find_statements
from thinktwice.parsing.prose import (
    Found,
    is_preceded_by,
    mask_thinking,
    strip_block,
    strip_markup,
    trim_block,
    trim_markup,
)
from thinktwice.parsing.structures import JsonNumber

_MULTIPLE_SENTENCES = re.compile(r"\n|[.!?][\"”*]*\s+[^\d\s].*\s[a-z]")  # not "St. Louis"
_OPEN_FENCE = re.compile(r"```\w*\s*\Z")
_BOLD = re.compile(r"(?<!\S)\*\*([^*]+)\*\*(?!\w)")
_MARKER = r"(?:(?:therefore|so|thus|hence),? )?(?:the )?(?:final |correct )?answer"
_ANSWER_PREFIX = re.compile(
    rf"(?i)\s*+(?::\s)?\s*+(?:[*#\s]*{_MARKER}(?: is\b:?|\**:)(?:\*\*\s)?)?"
)
_ANNOUNCEMENT = re.compile(
    rf"(?i)(?:(?:\A|\n|[.!?] )\W*{_MARKER} is|final answer(?: is)?|\A\W*answer)\W*\Z"
)
# A clause, a reference to other text, or fragments that are not concatenated yet.
_NON_PHRASE = re.compile(
    r'^(?:that|to)\b|\b(?:above|below|because|since|which)\b|:$|".*".*"|\b\w-\w-'
)
MAX_PHRASE_WORDS = 6
MAX_BARE_PHRASE_WORDS = 3  # A longer reply may be a first reasoning step.

MAX_NORMALIZED_LENGTH = 2_000
"""A text with more characters is compared as written, which bounds the cost of a comparison."""

_FENCED = re.compile(r"\s*+(`{3,}+)[\w+#-]*+[ \t]*+\n(.*)\n[ \t]*\1\s*+|\s*+`([^`\n]++)`\s*+", re.S)
_CODE = re.compile(
    r"""[{}=<>|`\\] | && | \w[(\[] | \s--?[a-z] | ;[ ]*$ | \n[ \t]++[^\s\d*•-]
      | \A\s*+(?: select\b.*\bfrom\b | select[ ]\S+$ | (?:insert|replace|merge)[ ]into\b
                | update\s+\S+\s+set\b | delete[ ]from\b
                | (?:create|alter|drop|truncate)[ ](?:table|view|index|database|schema|user)\b )""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE | re.DOTALL,
)
_LETTERS = r"[^\W\d_]++"
# A word between spaces and punctuation: not a part of a path or a literal, nor a unit as in "5 Mb".
_WORD = re.compile(
    rf"(?<![^\s(])(?!(?<=\d )\w{{1,3}}\b){_LETTERS}(?:[-']{_LETTERS})*+(?=[.,:;!?)]*+(?:\s|\Z))"
)
_QUOTATION = re.compile(r"""\s["'“‘]\S""")
_OPTION_LETTER = re.compile(r"\(?([A-Za-z])\)|([A-Za-z])")
_ARTICLE = re.compile(
    r"\s*+(?:[Tt]he|THE|[Aa]n?(?= [a-z])"
    r"(?! (?:few|little|positive|negative|major|minor|flat|sharp)\b))"
    r" (?!(?:and|or|is)\b)(?=[^\W\d_]{3})"
)


@register_answer_type
class TextType(AnswerType):
    """A `str`."""

    name = "text"
    classes = (str,)
    is_free_text = True

    def make_extractor(self, reply: str) -> TextExtractor:
        return TextExtractor(mask_thinking(reply, padding="\n").rstrip(), self.annotation)

    def convert_scalar(self, value: Any) -> str:
        return convert_to_text(value)

    def compare_values(self, a: Any, b: Any) -> bool:
        return is_same_text(format_answer(a), format_answer(b))


def is_scalar_value(value: Any) -> bool:
    return isinstance(value, str | bool | Enum) or convert_to_fraction(value) is not None


def convert_to_text(value: Any) -> str:
    """Format a scalar `value`, keeping a JSON number's source text. Raises ValueError otherwise."""
    if not is_scalar_value(value):
        raise ValueError(f"cannot convert a {type(value).__name__} to text")
    return value.text if isinstance(value, JsonNumber) else format_answer(value)


class TextExtractor(AnswerExtractor):
    """Extracts all the text after an answer marker, or else the whole reply."""

    def list_mentions(self) -> list[Found]:
        spans = ((statement.start, statement.end) for statement in find_statements(self.text))
        return [match for span in spans if (match := self._read_span(*span, max_stated_words=0))]

    def read_statement(self, start: int, end: int) -> Found | None:
        if fence := _OPEN_FENCE.search(self.text, max(start - 40, 0), start):
            start = fence.start()
        is_delimited = self.text.startswith(("}", "</answer>"), end)
        match = self._read_span(start, end if is_delimited else len(self.text), MAX_PHRASE_WORDS)
        is_announced = is_delimited or is_preceded_by(_ANNOUNCEMENT, self.text, start)
        return match and replace(match, stated=match.stated and is_announced)

    def confirm_statement(
        self, match: Found, statement: Statement, statements: list[Statement]
    ) -> Found:
        return replace(match, stated=match.stated and len(statements) == 1)

    def read_conclusion(self, start: int) -> Found | None:
        return self._read_span(0, len(self.text), MAX_BARE_PHRASE_WORDS)

    def read_first(self) -> Found | None:
        prefix = _ANSWER_PREFIX.match(self.text)
        return self.read_statement(prefix.end() if prefix else 0, len(self.text))

    def _read_span(self, start: int, end: int, max_stated_words: int) -> Found | None:
        """Read the whole span. Only a short phrase loses its markup and trailing period."""
        start, end = trim_block(self.text, start, end)
        if start == 0 and self.text[:1] == " " != self.text[1:2]:  # the space after a prefill
            start += 1
        text = self.text[start:end]
        if len(text.split()) > MAX_PHRASE_WORDS or _MULTIPLE_SENTENCES.search(text):
            return Found(text, (start, end))
        start, end = trim_markup(self.text, start, end)
        phrase = _BOLD.sub(r"\1", self.text[start:end])
        is_stated = len(text.split()) <= max_stated_words and not _NON_PHRASE.search(phrase)
        return Found(phrase, (start, end), is_stated) if phrase else None


def is_same_text(a: str, b: str) -> bool:
    return a == b or not set(_list_equivalent_forms(a)).isdisjoint(_list_equivalent_forms(b))


def get_text_key(text: str) -> str:
    """Get the most normalized form. Texts with equal keys are the same text."""
    return _list_equivalent_forms(text)[-1]


def _list_equivalent_forms(text: str) -> list[str]:
    """List the forms that are equivalent to `text`, from the literal to the most normalized."""
    literal = strip_fence(text)
    if len(text) > MAX_NORMALIZED_LENGTH or "\n" in literal or _FENCED.fullmatch(text):
        return [literal]
    if is_code(literal):
        return [literal]
    text = strip_markup(unicodedata.normalize("NFC", literal))
    if _QUOTATION.search(text):
        return [literal, text]
    text = " ".join(text.replace("’", "'").split())
    if letter := _OPTION_LETTER.fullmatch(text):
        return [literal, (letter[1] or letter[2]).upper()]
    first_word, space, remainder = text.partition(" ")
    # In "mkdir Logs" and "Rename foo to Foo", case is significant.
    if first_word.islower() or len({*remainder.split()}) > len({*remainder.lower().split()}):
        return [literal, text]
    return [literal, fold_case(first_word) + space + remainder, fold_case(text)]


def strip_fence(text: str) -> str:
    """Remove a code fence or backticks around the whole text, and the surrounding whitespace."""
    text = text.replace("\r\n", "\n")
    if (fenced := _FENCED.fullmatch(text)) and (fenced[3] or fenced[1] not in fenced[2]):
        text = fenced[3] or fenced[2]
    return strip_block(text)


def strip_article(text: str) -> str:
    article = _ARTICLE.match(text)
    return text[article.end() :] if article and "\n" not in text and not is_code(text) else text


def is_code(text: str) -> bool:
    return _CODE.search(text) is not None


def fold_case(text: str) -> str:
    """Lowercase capitalized and uppercase words, except "aBcD" and abbreviations such as "US"."""
    is_all_upper = text.isupper() and re.search(r"[^\W\d_]{4}", text) is not None

    def fold_word(match: re.Match[str]) -> str:
        word = match[0]
        is_abbreviation = len(word) <= 2 and word.isupper() and word not in ("NO", "OK")
        is_regular = all(part[1:] == part[1:].lower() for part in re.split("[-']", word))
        can_fold = is_all_upper or (not is_abbreviation and (is_regular or word.isupper()))
        return word.lower() if can_fold else word

    return _WORD.sub(fold_word, text)

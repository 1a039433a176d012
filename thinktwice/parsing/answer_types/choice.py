"""Categorical answers: a value of a `Literal`, a member of an `Enum`, or a `bool`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from string import ascii_uppercase
from typing import Any

from thinktwice.core.values import format_answer
from thinktwice.parsing.answer_type import AnswerType, register_answer_type
from thinktwice.parsing.conversion import convert_answer
from thinktwice.parsing.extraction import CandidateExtractor
from thinktwice.parsing.prose import Found, is_filler, is_preceded_by, strip_non_answer_text
from thinktwice.signatures.annotations import (
    allows_none,
    get_choice_names,
    get_choices,
    unwrap_type,
)

_BOOLEANS = {"yes": True, "no": False, "true": True, "false": False, "not true": False}
_TRIGGER_ECHO = re.compile(r"\(?\bA\)? through \(?[B-Z]\b\)?|(?i:\b(?:yes or no|true or false)\b)")
_CONNECTIVE = r"(?:is|was|would|and|or|because|since|as|but|if|seems|matches|fits|gives|with|for)\b"
_NOUN_FOLLOWS = re.compile(rf"[ ](?!{_CONNECTIVE})[a-z\d$]|['’][a-z]|-[a-z]{{2}}|\.[a-z]\.")
_NO_AS_DETERMINER = re.compile(
    rf"[ -](?!{_CONNECTIVE}|(?:it|the|an?|he|she|they|there|this|that|you|we)\b)[a-z]",
    re.IGNORECASE,
)
_SENTENCE_START = re.compile(r"(?:\A|[.!?:\n])[\s*\"“-]*\Z")
_LETTER_CUE = re.compile(r"""(?:[(\[{*"']|\A\s*|:[ ]|\b(?:is|option|choice)[ ])\Z""", re.IGNORECASE)
_REJECTION = re.compile(
    r"""[)*"']{0,3}[ ](?:is|are|was)(?:n['’]t|[ ](?:also[ ])?(?:not|wrong|incorrect|too))\b"""
)
_REASON = re.compile(r"\b(?:because|since|although|though|while|whereas|despite|unlike)\b")
_PUNCTUATION = re.compile(r"[*_]{0,2} ?[,.!\n]")
_LINE_END = re.compile(r"[*_).]{0,3} *\n")
_QUANTIFIER = re.compile(r"\b(?:no|one|any|few|some|several) \Z", re.IGNORECASE)


class _CategoricalType(AnswerType):
    max_answer_tokens = 32
    is_categorical = True

    def make_extractor(self, reply: str) -> ChoiceExtractor:
        return ChoiceExtractor(strip_non_answer_text(reply), self.annotation)

    def get_options(self) -> dict[str, Any]:
        null_options = {"None": None, "null": None} if allows_none(self.annotation) else {}
        return null_options | _get_choices_by_name(self.annotation)

    def convert_scalar(self, value: Any) -> Any:
        choices = _get_choices_by_name(self.annotation)
        for choice in choices.values():
            if type(choice) is type(value) and choice == value:
                return choice
        if self.is_boolean:
            choices |= {"1": True, "0": False}
        text = format_answer(value)
        for name in (getattr(value, "text", None), text):  # A `JsonNumber` has its source text.
            if name in choices:
                return choices[name]
        if value is not None and (
            match := ChoiceExtractor(text, self.annotation).read_only_value()
        ):
            return match.value
        raise ValueError(f"{value!r} is not one of {list(choices)}")

    def compare_values(self, a: Any, b: Any) -> bool:
        a, b = (convert_answer(value, unwrap_type(self.annotation)) for value in (a, b))
        return a is not None and bool(a == b)


@register_answer_type
class BooleanType(_CategoricalType):
    """Yes or no."""

    name = "boolean"
    classes = (bool,)
    description = "true or false"
    closing_description = "Yes or No"
    is_boolean = True

    def _get_trigger_subject(self) -> str:
        return "the answer (Yes or No)"


@register_answer_type
class ChoiceType(_CategoricalType):
    """One of the values that a `Literal` or an `Enum` lists."""

    name = "choice"
    closing_description = "the option"
    is_label = True

    @classmethod
    def supports_annotation(cls, annotation: Any) -> bool:
        return bool(get_choices(annotation))

    def _describe_value(self) -> str:
        return f"one of {', '.join(get_choice_names(self.annotation))}"

    def _get_trigger_subject(self) -> str:
        names = get_choice_names(self.annotation)
        if names == list(ascii_uppercase[: len(names)]):
            return f"among A through {names[-1]}, the answer"
        return f"among {', '.join(names)}, the answer"


class ChoiceExtractor(CandidateExtractor):
    """Selects the choice that a reply asserts, excluding those that it rejects."""

    resumes_only_on_correction = True  # A reply often discusses the other choices afterwards.

    def __init__(self, text: str, annotation: Any) -> None:
        text = _TRIGGER_ECHO.sub(lambda match: " " * len(match[0]), text).rstrip()
        mentions = list(_scan_choices(text, _get_choices_by_name(annotation)))
        super().__init__(text, annotation, mentions)

    def is_candidate(self, match: Found) -> bool:
        text, (start, end) = self.text, match.span
        is_adjective = is_preceded_by(_QUANTIFIER, text, start) and _NOUN_FOLLOWS.match(text, end)
        return super().is_candidate(match) and not (is_adjective or _REJECTION.match(text, end))

    def read_conclusion(self, start: int) -> Found | None:
        match, first = super().read_conclusion(start), self.read_first()
        if match and first and start == 0 and self._is_leading_answer(first):
            return replace(first, stated=match.stated)
        return match

    def read_only_value(self) -> Found | None:
        """Read the conclusion, if every candidate has the same value."""
        values = {match.value for match in self.candidates}
        return self.read_conclusion(0) if len(values) == 1 else None

    def is_unambiguous(self, match: Found, start: int) -> bool:
        values = {other.value for other in self.list_candidates(start, len(self.text))}
        return is_filler(self.text, start, match.span[0]) and values <= {match.value}

    def select_candidate(self, candidates: list[Found], start: int, end: int) -> Found:
        reason = _REASON.search(self.text, candidates[0].span[1], end)
        asserted = self.list_candidates(start, reason.start() if reason else end)
        return self.prefer_bold(asserted, start, end)[-1]

    def _is_leading_answer(self, match: Found) -> bool:
        """Check whether the reply starts with its answer, as in "Yes, ...", and then explains."""
        start, end = match.span
        terminator = _PUNCTUATION if end - start > 1 else _LINE_END  # "A. Paris" may start a list.
        is_leading = is_filler(self.text, 0, start) and terminator.match(self.text, end)
        return bool(is_leading) and not re.search(r"(?i)\bwait\b", self.text)


def _get_choices_by_name(annotation: Any) -> dict[str, Any]:
    """Map each accepted name to its choice: a value, an `Enum` member's name, or yes or no."""
    choices = get_choices(annotation)
    booleans = {
        word: value
        for word, value in _BOOLEANS.items()
        if not choices or any(choice is value for choice in choices)
    }
    members = {choice.name: choice for choice in choices if isinstance(choice, Enum)}
    return booleans | members | dict(zip(get_choice_names(annotation), choices, strict=True))


def _scan_choices(text: str, choices: dict[str, Any]) -> Iterator[Found]:
    # Longest first, so that "very positive" does not match as "positive".
    names = sorted(filter(str.strip, choices), key=len, reverse=True)
    groups = "|".join(f"({_make_name_pattern(name)})" for name in names)
    pattern = rf"(?<![A-Za-z\d\\])(?<!\w['’.])(?:{groups})(?![A-Za-z\d+#]|[.,]\d)"
    for match in re.finditer(pattern, text, re.IGNORECASE):
        is_exact = match[0] in choices
        if match.lastindex and not _is_ordinary_word(match, is_exact):
            yield Found(choices[match[0] if is_exact else names[match.lastindex - 1]], match.span())


def _make_name_pattern(name: str) -> str:
    """Match `name` with a space, an underscore or a hyphen between its words."""
    unsigned = r"(?<![-−])" if name[0].isdigit() else ""
    return unsigned + r"[\s_-]".join(map(re.escape, re.split(r"(?<=\w)[\s_-](?=\w)", name)))


def _is_ordinary_word(match: re.Match[str], is_exact: bool) -> bool:
    """Detect "A train", "I think", "no doubt" and a variable `b`, which are not choices."""
    word, text, (start, end) = match[0], match.string, match.span()
    if word.lower() == "no":
        return bool(_NO_AS_DETERMINER.match(text, end))
    if len(word) > 1 or not word.isalpha():
        return False
    if word in "aAiI" and _NOUN_FOLLOWS.match(text, end):
        return word != "A" or is_preceded_by(_SENTENCE_START, text, start)
    return not is_exact and not is_preceded_by(_LETTER_CUE, text, start)

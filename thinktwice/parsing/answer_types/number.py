"""Numeric answers: `int`, `float`, `Fraction` and `Decimal`."""

import re
from dataclasses import replace
from decimal import Context, Decimal
from fractions import Fraction
from numbers import Rational, Real
from typing import Any

from thinktwice.parsing.answer_type import AnswerType, register_answer_type
from thinktwice.parsing.conversion import convert_answer
from thinktwice.parsing.extraction import CandidateExtractor, prefer_candidates
from thinktwice.parsing.numerals import (
    SCORE,
    find_numbers,
    has_ambiguous_separator,
    is_bare_number,
    parse_quantity,
)
from thinktwice.parsing.prose import (
    Found,
    find_sentence_end,
    is_filler,
    is_preceded_by,
    strip_non_answer_text,
)
from thinktwice.parsing.structures import JsonNumber
from thinktwice.signatures.annotations import unwrap_type
from thinktwice.signatures.numbers import get_bounds

_RELATIVE_TOLERANCE = Fraction(1, 10**12)
_MAX_TOLERANCE = Fraction(1, 1000)  # Amounts in trillions still differ by a cent.
_MAX_EXPONENT = 10_000

_OPERATOR = r"(?:[+×÷^]|\\(?:times|cdot|div)(?![a-z])|(?<=[ \d)])[-−–*x/](?=[ ]))"
_AFTER_OPERATOR = re.compile(
    rf"""(?: (?:[\d)}}%][ ]*{_OPERATOR}|\w[ ][+×÷*]|\d[*x/:]|\)[-*/]) [ (]*\\?\$?
           | (?:√|\\(?:sqrt|[dt]?frac|[dt]?binom|log|ln|exp|sin|cos|tan|overline))[ ]?[(\[{{]?
           | [\]}}]\{{ | \d_ )\Z""",
    re.VERBOSE,
)
_BEFORE_OPERATOR = re.compile(
    rf"""%?[ ]*+{_OPERATOR}[ (]*+(?:\\?\$?\.?\d|\\[dt]?frac|\Z|[a-z]\b) | [*x/:]\d
       | \^\{{?-?\d | [²³] | [ ]?(?:[π√]|\\pi|\\sqrt|\\(?:log|ln|sin|cos|tan))
       | _\d | \.?\\overline | [!abinxyz][ ]?(?:[}}$]|\\\))""",
    re.VERBOSE,
)
_TRUNCATED_EXPRESSION = re.compile(
    r"(?:[=+×÷]|\\(?:times|cdot|div|[dt]?frac)|[\d)] ?[-−/(]|\d [*x])[ $\\({]*\Z"
)
_EQUALS = re.compile(r"(?<![<>!])=|≈|\\approx")
_REASON = re.compile(r",\s|;|\s\((?![\d$])|\b(?:because|since|as|which|when|if|where)\b")
_QUALIFIER = re.compile(
    r"(?<! and| but)(?<! so) (?:because|since|if|when) | to (?!(?:be|get|find|an?|the)\b)[a-z]"
)
_PRECISION = re.compile(r"[ ](?:decimal[ ](?:place|point|digit)|significant[ ](?:fig|digit))")
_LIST_ITEM = re.compile(r"^[ \t*#]*+(\d{1,2})[.)](?!\S)", re.MULTILINE)
_LABEL = re.compile(r"\bstep \Z", re.IGNORECASE)
_PRONOUN = re.compile(r"\b(?:each|every|no|any|this|that|which|the|(?:an)?other) \Z", re.IGNORECASE)
_MODIFIER_PREFIX = re.compile(
    r"""(?: \b(?:in|after|for|over|per|on|at|with|within|during|from|the|all|each|every|than|those
                |these|his|her|their|first|last|next|out[ ]of|among|between|day|week)[ ]
          | (?<!\\)\( ) \\?\$?\Z""",
    re.VERBOSE | re.IGNORECASE,
)


@register_answer_type
class NumberType(AnswerType):
    """A number. Values that differ only by floating-point error are equal."""

    name = "number"
    classes = (int, float, Fraction, Decimal)
    description = closing_description = "a number"
    max_answer_tokens = 32
    is_numeric = True

    def make_extractor(self, reply: str) -> NumberExtractor:
        return NumberExtractor(strip_non_answer_text(reply), self.annotation)

    def convert_scalar(self, value: Any) -> Any:
        number_class = unwrap_type(self.annotation)
        if isinstance(value, JsonNumber):
            value = Decimal(value.text)
        elif isinstance(value, str):
            score = number_class is not Fraction and SCORE.search(value)
            if score and (number_class is int or score["scale"] in ("5", "10", "100")):
                raise ValueError(f"{score[0]} may be a score or a quotient")
            value = parse_quantity(value)
        if (fraction := convert_to_fraction(value)) is None:
            raise ValueError(f"this {type(value).__name__} is not a finite number")
        if type(value) is number_class:
            return value
        if number_class is float:
            return float(fraction)
        if number_class is Decimal:  # This precision is exact for a terminating decimal.
            numerator, denominator = fraction.as_integer_ratio()
            precision = max(28, numerator.bit_length() + denominator.bit_length())
            return Context(prec=precision).divide(Decimal(numerator), Decimal(denominator))
        if number_class is Fraction:
            simple = fraction.limit_denominator(10_000)
            return simple if isinstance(value, float) and _is_close(simple, fraction) else fraction
        if not _is_close(fraction, Fraction(round(fraction))):
            raise ValueError(f"{value} is not an integer")
        return round(fraction)

    def compare_values(self, a: Any, b: Any) -> bool:
        a, b = (parse_quantity(value) if isinstance(value, str) else value for value in (a, b))
        if type(a) is type(b) is int:
            return a == b
        if type(a) is type(b) is float and not 0 < abs(a - b) < 1e-3:
            return a - b == 0  # The fast path for most pairs in a vote. An infinity gives NaN.
        first, second = convert_to_fraction(a), convert_to_fraction(b)
        return first is not None and second is not None and (a == b or _is_close(first, second))

    def _describe_value(self) -> str:
        if not (bounds := get_bounds(self.annotation)):
            return self.description
        minimum, maximum = (convert_answer(bound, Decimal) for bound in bounds)
        noun = "a whole number" if unwrap_type(self.annotation) is int else self.description
        return f"{noun} from {minimum} to {maximum}"

    def _get_trigger_subject(self) -> str:
        return "the answer (arabic numerals)"


def convert_to_fraction(number: Any) -> Fraction | None:
    """Return a finite `number` as a Fraction, with the float 0.1 as 1/10; None for other values."""
    if isinstance(number, bool):
        return None
    if isinstance(number, Rational):
        return Fraction(int(number.numerator), int(number.denominator))
    if isinstance(number, Real):
        number = Decimal(repr(float(number)))
    if isinstance(number, Decimal) and number.is_finite():
        return Fraction(number) if abs(number.adjusted()) <= _MAX_EXPONENT else None
    return None


def _is_close(a: Fraction, b: Fraction) -> bool:
    return a == b or abs(a - b) <= min(_RELATIVE_TOLERANCE * max(abs(a), abs(b)), _MAX_TOLERANCE)


class NumberExtractor(CandidateExtractor):
    """Selects the result among a reply's numbers, excluding operands, labels and qualifiers."""

    def __init__(self, text: str, annotation: Any) -> None:
        items = {item.start(1): int(item[1]) for item in _LIST_ITEM.finditer(text)}
        ordinals = set(items.values())
        self._list_marker_offsets = {
            offset for offset, ordinal in items.items() if {ordinal - 1, ordinal + 1} & ordinals
        }
        super().__init__(text, annotation, find_numbers(text))

    def is_candidate(self, match: Found) -> bool:
        text, (start, end) = self.text, match.span
        is_label = start in self._list_marker_offsets or is_preceded_by(_LABEL, text, start)
        is_pronoun = text[start:end].lower() == "one" and (
            is_preceded_by(_PRONOUN, text, start) or text.startswith((" of", " another"), end)
        )
        is_excluded = is_label or is_pronoun or _PRECISION.match(text, end)
        return not is_excluded and super().is_candidate(match)

    def is_unambiguous(self, match: Found, start: int) -> bool:
        text, (number_start, number_end) = self.text, match.span
        prefix = _EQUALS.split(text[start:number_start])[-1]
        suffix = text[number_end : find_sentence_end(text, number_end, len(text))]
        number = text[number_start:number_end]
        return is_bare_number(prefix, suffix) and not has_ambiguous_separator(number, text)

    def read_statement(self, start: int, end: int) -> Found | None:
        if not (candidates := self.list_candidates(start, end)):
            return None
        first = candidates[0]
        reason = _REASON.search(self.text, first.span[1], end)
        claim_end = reason.start() if reason else end
        is_equation = self._is_operand(first) or "=" in self.text[start : first.span[0]]
        if not (is_equation or "=" in self.text[first.span[1] : claim_end].partition("(")[0]):
            return super().read_statement(start, end)
        result = self.select_candidate(self.list_candidates(start, claim_end), start, claim_end)
        return replace(result, stated=is_filler(self.text, start, first.span[0]) or is_equation)

    def read_conclusion(self, start: int) -> Found | None:
        match = super().read_conclusion(start)
        if match and is_preceded_by(_TRUNCATED_EXPRESSION, self.text, len(self.text)):
            return replace(match, value=None)
        return match

    def select_candidate(self, candidates: list[Found], start: int, end: int) -> Found:
        """Select the result of the last equation, and not a modifier such as "in 2 days"."""
        equals_end = max(
            (sign.end() for sign in _EQUALS.finditer(self.text, start, end)), default=0
        )
        if candidates[-1].span[0] < equals_end:
            return replace(candidates[-1], value=None)
        candidates = [match for match in candidates if match.span[0] >= equals_end]
        candidates = self.prefer_bold(prefer_candidates(candidates, self._has_digits), start, end)
        candidates = prefer_candidates(
            candidates, lambda match: not is_preceded_by(_MODIFIER_PREFIX, self.text, match.span[0])
        )
        result = self._drop_qualifiers(candidates, start, end)[-1]
        return replace(result, value=None) if self._is_operand(result) else result

    def convert_match(self, match: Found | None) -> Found | None:
        """Convert 4/5 as a score if 5 is the annotation's maximum, or else as a quotient."""
        source = self.text[slice(*match.span)] if match else ""
        if match is None or match.value is None or not SCORE.fullmatch(source):
            return super().convert_match(match)
        if score := super().convert_match(replace(match, value=source)):
            return score
        quotient = convert_answer(source, self.annotation)
        return None if quotient is None else Found(quotient, match.span)

    def _drop_qualifiers(self, candidates: list[Found], start: int, end: int) -> list[Found]:
        """Drop the 60 from "so it takes 5 boxes to pack 60 eggs", in the sentence's last clause."""
        clause_start = self.text.rfind(", ", start, candidates[-1].span[0])
        first = next(match for match in candidates if match.span[0] > clause_start)
        qualifier = _QUALIFIER.search(self.text, first.span[1], end)
        return [match for match in candidates if not qualifier or match.span[0] < qualifier.start()]

    def _has_digits(self, match: Found) -> bool:
        return any(character.isnumeric() for character in self.text[slice(*match.span)])

    def _is_operand(self, match: Found) -> bool:
        is_right_operand = is_preceded_by(_AFTER_OPERATOR, self.text, match.span[0])
        return is_right_operand or bool(_BEFORE_OPERATOR.match(self.text, match.span[1]))

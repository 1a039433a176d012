"""Parse the notations of a mathematical answer into SymPy objects and collections of them."""

import re
from dataclasses import dataclass
from typing import Any

from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig

_UNICODE_REPLACEMENTS = {
    "−": "-",
    "–": "-",
    "×": r"\times ",
    "·": r"\cdot ",
    "÷": "/",
    "π": r"\pi ",
    "∞": r"\infty ",
    "∪": r"\cup ",
    "∩": r"\cap ",
    "∈": r"\in ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "≠": r"\ne ",
    "≈": r"\approx ",
    "±": r"\pm ",
    "°": r"^\circ",
    "√": "sqrt",
    "²": "^2",
    "³": "^3",
    "，": ",",
    "（": "(",
    "）": ")",
}
_TEXT = r"\\(?:text[a-z]*|mathrm|mbox)\s*\{([^{}]*)\}"
_GROUP = r"\(((?:[^()]|\([^()]*\))*)\)"
_TRIGONOMETRY = r"\\(?:sin|cos|tan|cot|sec|csc)(?:\^\{?\d\}?)?"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-z])", ""),
        (r"(?<=\d)(?:,\\!|\{,\}|\\,)\s*(?=\d{3})", ""),
        (r"(?<!\\)\\[,;:! ]|\\q?quad|~|\s+", " "),
        (r"^\s*\\boxed\s*\{(.*)\}\s*\.?\s*$", r"\1"),
        (r"\\[dt](frac|binom)", r"\\\1"),
        (r"\\(?:text[a-z]*|math[a-z]+)\s*\{\s*(-?[\d.,/]*\d)\s*\}", r"\1"),
        (r"\\(?:emptyset|varnothing)|∅|\\\{\s*\\\}", r"\\emptyset"),
        (
            r"(\d*)\.(\d*)\\overline\s*\{(\d+)\}",
            lambda match: _format_repeating_decimal(*match.groups()),
        ),
        (r"\\(le|ge)q(?:slant)?", r"\\\1 "),
        ("<=", r"\\le "),
        (">=", r"\\ge "),
        (r"\*\*", "^"),
        (r"\^\s*\{\s*\\circ\s*\}|\\degree|\s*(?:\\text\s*\{\s*degrees?\s*\}|degrees?)", r"^\\circ"),
        (r"(?<![\\a-z])(sqrt|pi|sin|cos|tan|log|ln|exp)(?![a-z])", r"\\\1"),
        (rf"({_TRIGONOMETRY})\s*([\d.]+)\^\\circ", r"\1(\2^\\circ)"),
        (rf"({_TRIGONOMETRY})\s*\(([\d.]+)\^\\circ\)", r"\1(\\frac{\2 \\pi}{180})"),
        (rf"(\^|\\sqrt)\s*{_GROUP}", r"\1{\2}"),
        (r"(\^|\\sqrt)\s*(-?\d+(?:\.\d+)?)", r"\1{\2}"),
        (r"(?<=\d)e([-+]?\d+)\s*$", r"\\times 10^{\1}"),
        (r"(\d) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r",?\s*(?:\\text\s*\{\s*(?:and|or)\s*\}|\b(?:and|or)\b)|;", ", "),
        (r"(?<=\d)(?:(?:st|nd|rd|th)\b|\^\{(?:\\\w+\{)(?:st|nd|rd|th)\}\})", ""),
        (r"(?<=\d)\s*(?:percent|\\text\s*\{\s*percent\s*\})", r"\\%"),
        (r"(?<!\\)\{(\d{1,3}(?:,\d{3})+)\}", lambda match: match[0].replace(",", "")),
        (r"(?<=\S)\s*\\approx[^,]*", ""),
        (r"^\s*\\approx|\.\s*$", ""),
        (r"\+\s*\\infty", r"\\infty"),
        (r"\\mathbb\s*\{?R\}?", r"(-\\infty, \\infty)"),
        (r"^\s*(-?[1-9]\d{0,2}(?:,\d{3})+)(?![\d,])", lambda match: match[1].replace(",", "")),
    ]
]
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_UNIT = re.compile(
    rf"(?P<value>.*?[\d}})a-z])\s*(?P<unit>(?:{_TEXT}(?:\^\{{\d\}})?[/ ]*)+)"
    r"|(?P<number>[-\d./]+) (?P<words>[A-Za-z]{2,}(?:[ /][A-Za-z]+)*(?:\^\{\d\})?)"
)
_LITERAL = re.compile(r"\d{1,2}:[0-5]\d|\d+_\{?\d+\}?|(?i:yes|no)")  # 3:30, 101_2
_SET_BUILDER = re.compile(r"\\\{\s*[a-z]\s*(?:\||:|\\mid)(.*)\\\}")
_NAME = re.compile(r"\s*(?:\\?[A-Za-z]+)(?:_\{?\w+\}?)?(?:\([a-z, ]+\))?\s*|\s*\([a-z\\, ]+\)\s*")
_LATEX = NormalizationConfig(basic_latex=True, malformed_operators=True)
_KEEP_CASE = ConversionConfig(lowercase_symbols=False)


@dataclass
class Collection:
    """A sequence of values. It is ordered if it has `brackets`; a set or plain list has none."""

    items: list[Any]
    brackets: str = ""


@dataclass
class NamedValue:
    """A value with a variable name, as in `x = 3` or `x \\in [0, 1]`."""

    name: str
    value: Any


@dataclass
class Quantity:
    """A value with a unit, as in `5 cm` or `25%`."""

    value: Any
    unit: str


def parse_math(text: str) -> Any:
    """Return `text` as a SymPy object, one of the classes above, or a string if it is prose."""
    text = text.translate(str.maketrans(_UNICODE_REPLACEMENTS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    return _parse_normalized(text)


def _format_repeating_decimal(whole: str, fixed: str, period: str) -> str:
    numerator = int(whole + fixed + period) - int(f"0{whole}{fixed}")
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _parse_normalized(text: str) -> Any:
    text = text.strip()
    if len(items := _split_top_level(text, ",")) > 1:
        return _parse_unordered(items)
    if match := _SET_BUILDER.fullmatch(text):
        return _parse_normalized(match[1])
    if text.count(r"\pm") == 1:
        return _parse_unordered([text])
    if len(sides := _split_top_level(text, r"=|\\in(?![a-z])")) > 1 and _NAME.fullmatch(sides[0]):
        return NamedValue(sides[0].replace(" ", ""), _parse_normalized(sides[-1]))
    if (brackets := re.fullmatch(r"(\\\{|[(\[])(.*?)(\\\}|[)\]])", text)) and (
        items := _split_top_level(brackets[2], ",")
    ):
        if brackets[1] == r"\{":
            return _parse_unordered(items)
        if len(items) > 1:
            return Collection(
                [_parse_normalized(item) for item in items], brackets[1] + brackets[3]
            )
    if _LITERAL.fullmatch(text):
        return re.sub(r"[{} ]", "", text)
    if len(terms := _split_top_level(text, ":")) > 1:
        first, *others = map(_parse_normalized, terms)
        return (
            first / others[0]
            if len(others) == 1
            else Collection([term / first for term in others], "::")
        )
    return _parse_scalar(text)


def _parse_scalar(text: str) -> Any:
    words = re.sub(_TEXT, r"\1", text).strip()
    if re.fullmatch(r"\(?[A-Za-z]\)?", words):
        text = words.strip("()")
    elif re.fullmatch(r"[A-Za-z' ]+", words) and (words != text or re.search("[a-z]{4}", words)):
        return " ".join(words.casefold().split())
    suffix_match = re.fullmatch(r"([^%]*?)\s*(?:\\?(%)|\^\\circ)", text)
    if suffix_match and r"\circ" not in suffix_match[1]:
        return Quantity(_parse_normalized(suffix_match[1]), suffix_match[2] or "°")
    if match := _UNIT.fullmatch(text):
        value = _parse_normalized(match["value"] or match["number"])
        unit = re.sub(_TEXT, r"\1", match["unit"] or match["words"]).strip()
        if unit in _SCALES:
            return value * 10 ** _SCALES[unit]
        return Quantity(value, unit.casefold().replace(" ", "").removesuffix("s"))
    return latex2sympy(text, normalization_config=_LATEX, conversion_config=_KEEP_CASE)


def _parse_unordered(items: list[str]) -> Any:
    signs = [["+", "-"] if item.count(r"\pm") == 1 else [r"\pm"] for item in items]
    values = [
        _parse_normalized(item.replace(r"\pm", sign))
        for item, choices in zip(items, signs, strict=True)
        for sign in choices
    ]
    return values[0] if len(values) == 1 else Collection(values)


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split `text` at each `separator` outside brackets. Return [] on an unmatched closing one."""
    parts, start, depth = [], 0, 0
    for match in re.finditer(rf"([(\[{{])|([)\]}}])|{separator}", text):
        depth += bool(match[1]) - bool(match[2])
        if depth < 0:
            return []
        if depth == 0 and not match[2]:
            parts.append(text[start : match.start()])
            start = match.end()
    return [*parts, text[start:]]

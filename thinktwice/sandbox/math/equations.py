"""Extract the equations from a model's reply, normalized for `FormulaParser`."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

ANSWER_LABEL = "answer"
WORD_PATTERN = r"[^\W\d](?:\w|['’](?=\w))*"

_REWRITES = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in [
        (r"\\\\|\\(?:begin|end)\{\w+\*?\}|\\[\[\]]|\$\$|```\w*|\\(?:Rightarrow|implies)", "\n"),
        (r"\\(?:text|math|operatorname)[a-z]*\s*\{([^{}]*)\}", r" \1 "),
        (r"\s*_\{\s*([^{}]*?)\s*\}", r"_\1"),
        (r"\\(?:times|cdot)|[×·⋅∗]", "*"),
        (r"\\div|÷", "/"),
        (r"\\approx|≈|==|:=", "="),
        (r"\\boxed\s*\{(.*=.*)\}", r"\1"),
        (r"\bmath\.", ""),
        (r"\\(?:left|right|[bB]igg?[lr]?|boxed|displaystyle|q?quad|[,;:! ()])", " "),
        (r"\\[dt]?frac", r" frac"),
        (r"\\l(floor|ceil)", r" \1("),
        (r"\\r(?:floor|ceil)", ")"),
        (r"\\b?mod", " % "),
        (r"\\(?=[a-z])", " "),
        (r"[\\$€£`&\"“”]", ""),
        (r"(?<![\w)])(?<![\w)] )\*\*(\S.*?)\*\*|(?<= )\*\*(?=\w)(.*?)\*\*", r"\1\2"),  # bold
        (r"\*\*", "^"),
        ("²", "^2"),
        ("³", "^3"),
        ("[−–]", "-"),
        (r"[{\[]", "("),
        (r"[}\]]", ")"),
        (r"(?<=\d)(?:,|\(,\))(?=\d{3}(?!\d))", ""),
        (r"(?<=[A-Z\d)]) ?x ?(?=[A-Z\d(])|(?<=[a-z]) x (?=[\w(])", " * "),
        (r"\b(?:times|multiplied by)(?= +[\w(])(?! +[a-z]+\b(?<!\b[a-z]))", "*"),
        (r"\bdivided by\b", "/"),
        (r"\bplus\b", "+"),
        (r"\bminus\b", "-"),
        (r"(?<=[%)\d]) +of(?= +[A-Z(\d])", " *"),
        (r"^[ \t]*(?:[-*•#>]+|\d+[.)]) +(?=.*=)|#.*", ""),  # list markers and comments
        (r"(?i)\banswer *(?:is *:?|:)(?![^.\n]*=)", "Answer ="),
        (r"= *(?:\n\s*)+(?![^\n]*=)|\n\s*=", "="),  # an equation that continues on the next line
    ]
]
_CLAUSE_END = re.compile(r"[\n;:]|[.?](?!\d)|,(?![^()]*\))|\b(?:where|which|since|because)\b")
_PHRASE = re.compile(rf"\s*{WORD_PATTERN}(?:\s+(?:{WORD_PATTERN}|\d+))*\s*")


class Equation(NamedTuple):
    """`Total cost (T) = A * B = 5 * 3` has two labels and two formulas."""

    labels: list[str]
    formulas: list[str]


def find_equations(reply: str, variables: Collection[str]) -> list[Equation]:
    """Return the equations in `reply`. A name in `variables` is never treated as a label."""
    for pattern, replacement in _REWRITES:
        reply = pattern.sub(replacement, reply)
    if "=" not in reply:
        reply = f"{ANSWER_LABEL} = {reply.strip()}"
    equations = []
    for clause in _CLAUSE_END.split(reply):
        sides = [side for side in clause.split("=") if side.strip()]
        if len(sides) > 1:
            labels = [label for side in sides for label in _extract_labels(side, variables)]
            # In `A(B - C) = Answer` the formula comes first.
            is_named = (
                any(_extract_labels(sides[0], ())) and normalize_label(sides[-1]) != ANSWER_LABEL
            )
            formulas = sides[1:] if is_named else sides
            equations.append(Equation(labels, formulas))
    return equations


def normalize_label(words: str) -> str:
    """Return `words` in lower case, with underscores and whitespace as single spaces."""
    return " ".join(words.replace("_", " ").casefold().split())


def _extract_labels(side: str, variables: Collection[str]) -> Iterator[str]:
    """Yield the labels on one `side` of an equation, if it is a phrase and not a formula."""
    phrases = re.fullmatch(r"([^()]*)(?:\(([^()]*)\)\s*)?", side)
    if phrases and _PHRASE.fullmatch(phrases[1]):
        for phrase in filter(None, phrases.groups()):
            # `Let A = 5` does not change A, while `Cost of A = 5 * A` defines a new quantity.
            words = re.sub(r"(?i)^\s*(?:let|and|so|then|if)\s", "", phrase)
            if _PHRASE.fullmatch(words) and words.strip() not in variables:
                yield normalize_label(words)

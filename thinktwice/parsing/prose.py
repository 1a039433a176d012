"""Split a reply into spans: the answer section, sentences, markup and LaTeX."""

import re
from dataclasses import dataclass
from typing import Any

from thinktwice.core.thinking import split_thinking

Span = tuple[int, int]

_NEXT_QUESTION = re.compile(r"\n[ \t*]*+(?:Q|(?P<full_word>Question|Problem))\**+:")
_ANSWERED = re.compile(r"answer(?: is|\**+:)|\\boxed|####", re.IGNORECASE)

_SENTENCE_END = re.compile(
    r"""\n | 。 | (?<!\b(?:Mr|Ms|Dr|St|Mt|Rs|vs))(?<!\bMrs)(?<!\be\.g)(?<!\bi\.e)(?<!\bapprox)
    [.!?] (?= [*_"”’']{0,4} (?:\s|\Z) )""",
    re.VERBOSE,
)
_TEXT_WRAPPERS = [
    *((mark, mark) for mark in ("**", "`", '"', "'")),
    *((rf"\{command}{{", "}") for command in ("boxed", "text", "textbf", "mathrm", "mathbf")),
    ("“", "”"),
    ("‘", "’"),
]
MATH_WRAPPERS = [*_TEXT_WRAPPERS, ("$", "$"), ("*", "*"), (r"\(", r"\)"), (r"\[", r"\]")]
# Not the period of "U.S.", "Acme Inc.", "Loading..." or "git add ."
_TRAILING_PERIOD = re.compile(
    r"(?<![\s./])(?<!\\\w[+*])"
    r"(?<!\.[A-Z])(?<![ .][ap]\.m)(?<!\bInc|\bLtd|\betc)(?<!\bCo|\bJr)[.。।]\Z"
)
_NULL = re.compile("null|none|n/a|(?:not|none) (?:specified|mentioned|provided|given)")
_BOLD = re.compile(r"\*\*([^*\n]++)\*\*")
_FILLER = re.compile(
    r"""(?: \\[A-Za-z]++ | [\W_] | \b(?:
        about|approximately|around|roughly|exactly|just|only|still|also|indeed|actually|clearly
        |simply|therefore|then|probably|most|likely|option|choice|letter|equal|to|Rs|USD|US
    )\b )*+""",
    re.VERBOSE | re.IGNORECASE,
)
_NEGATION = re.compile(
    r"""(?:\bnot|n['’]t|\bcannot|\bnever|\bneither|\bnor|\brather[ ]than|\binstead[ ]of|\bnon)
    (?:[ ](?:be|an?|the|very|really|entirely|option|choice))* [-\s*_"'“($]*\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_POSTSCRIPT = re.compile(
    r"""[\s*_(]*+ (?: (?:note|check|verification|confidence)[*_]{0,2}: | (?:i[ ])?hope\b
    | (?:please[ ])?(?:let[ ]me[ ]know|feel[ ]free)
    | if[ ]you[ ](?:have|need)[ ](?:any|more)\b )""",
    re.VERBOSE | re.IGNORECASE,
)
_BOX = re.compile(r"\\(?:boxed|fbox)[ ]?\{")
_BRACE = re.compile(r"\\.|[{}]")
MATH_SPAN = re.compile(
    r"""
      \\\[ ((?:(?!\\[\[\]]).)++) \\\]
    | \\\( ((?:(?!\\[()]).)++) \\\)
    | \$\$ ([^$]++) \$\$
    | (?<!\\)\$ ((?:\\\$|[^$\n])++) \$(?!\d)     # "$5 and $6" is money
    """,
    re.VERBOSE | re.DOTALL,
)
_MAX_WRAPPER_DEPTH = 8
_LOOKBEHIND_LENGTH = 40


@dataclass(frozen=True)
class Found:
    """An answer and its position in a reply.

    Args:
        value: The answer.
        span: The character offsets of the answer alone, in the original text.
        stated: Whether the text explicitly presents it as the final answer.
    """

    value: Any
    span: Span
    stated: bool = False


def mask_thinking(text: str, padding: str = " ") -> str:
    """Replace the thinking section with `padding`, which preserves offsets."""
    return split_thinking(text)[1].rjust(len(text), padding)


def strip_non_answer_text(text: str) -> str:
    """Mask the thinking and remove a generated follow-up question. Offsets are preserved."""
    text = mask_thinking(text).replace("\r\n", " \n")
    questions = list(_NEXT_QUESTION.finditer(text, len(text) - len(text.lstrip())))
    marker = _ANSWERED.search(text) if questions else None
    for question in questions:
        # Chat models restate the user's "Question:" before they answer it.
        if not question["full_word"] or (marker and marker.start() < question.start()):
            return text[: question.start()].rstrip()
    return text.rstrip()


def find_sentence_end(text: str, start: int, end: int) -> int:
    """Return the offset of the first sentence terminator from `start`, or else `end`."""
    terminator = _SENTENCE_END.search(text, start, end)
    return terminator.start() if terminator else end


def list_sentences_reversed(text: str, start: int) -> list[Span]:
    """List the sentences from `start`, last first. Notes and sign-offs sort after the others."""
    spans = []
    while start < len(text):
        end = find_sentence_end(text, start, len(text))
        spans.append((start, end))
        start = end + 1
    return sorted(spans, key=lambda span: (bool(_POSTSCRIPT.match(text, *span)), -span[0]))


def find_bold_spans(text: str, start: int, end: int) -> list[Span]:
    return [match.span(1) for match in _BOLD.finditer(text, start, end)]


def find_math_spans(text: str, start: int, end: int) -> list[Span]:
    return [match.span(match.lastindex or 0) for match in MATH_SPAN.finditer(text, start, end)]


def find_boxes(text: str) -> list[Span]:
    """Find the content of each outermost, non-empty box. An unclosed box extends to the end."""
    spans, position = [], 0
    while box := _BOX.search(text, position):
        position = _find_closing_brace(text, box.end())
        if position == len(text) or text[box.end() : position].strip(" \n.…"):
            spans.append((box.end(), position))
    return spans


def _find_closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return len(text)


def trim_span(text: str, start: int, end: int) -> Span:
    """Return the span without its leading and trailing whitespace."""
    content = text[start:end]
    start += len(content) - len(content.lstrip())
    return start, start + len(content.strip())


def trim_block(text: str, start: int, end: int) -> Span:
    """Like `trim_span`, but keep the first line's indentation in a multi-line span."""
    start, end = trim_span(text, start, end)
    indentation = text[text.rfind("\n", 0, start) + 1 : start]
    is_block = indentation.isspace() and "\n" in text[start:end]
    return start - len(indentation) * is_block, end


def strip_block(text: str) -> str:
    return text[slice(*trim_block(text, 0, len(text)))]


def trim_markup(text: str, start: int, end: int, wrappers: list[Any] = _TEXT_WRAPPERS) -> Span:
    """Return the span without surrounding whitespace, `wrappers` or a trailing period."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        start, end = trim_span(text, start, end)
        content = text[start:end]
        if wrapper := next((pair for pair in wrappers if _is_wrapped(content, *pair)), None):
            start, end = start + len(wrapper[0]), end - len(wrapper[1])
            if wrapper[0] == "`":  # Inline code is literal.
                break
        elif _TRAILING_PERIOD.match(text, max(start, end - 1), end):
            end -= 1
        elif content.endswith("**") and text.count("**", text.rfind("\n", 0, start) + 1, start) % 2:
            end -= 2  # **The answer is this**
        else:
            break
    return start, end


def strip_markup(text: str, wrappers: list[Any] = _TEXT_WRAPPERS) -> str:
    return text[slice(*trim_markup(text, 0, len(text), wrappers))]


def _is_wrapped(text: str, opener: str, closer: str) -> bool:
    if not (text.startswith(opener) and text.endswith(closer)):
        return False
    content = text[len(opener) : -len(closer)]
    if closer == "}":
        return content.find("{") <= content.find("}") and content.rfind("{") <= content.rfind("}")
    return bool(content) and closer not in content.strip(closer)


def is_null_text(text: str) -> bool:
    return bool(_NULL.fullmatch(strip_markup(text, MATH_WRAPPERS).casefold()))


def is_filler(text: str, start: int, end: int) -> bool:
    """Check that the span has only markup, punctuation and words such as "about"."""
    return _FILLER.fullmatch(text, start, end) is not None


def is_preceded_by(pattern: re.Pattern[str], text: str, position: int) -> bool:
    """Check that `pattern`, which must end in `\\Z`, matches directly before `position`."""
    return pattern.search(text, max(0, position - _LOOKBEHIND_LENGTH), position) is not None


def is_negated(text: str, position: int) -> bool:
    return is_preceded_by(_NEGATION, text, position)

"""The grammar of numbers, and their exact values.

Three grammars share one pattern for digits: `scan_numbers` for replies, which adds signs, scales,
LaTeX and words; `QUANTITY` for questions; and `normalize_number` for data files.

Beside a number, only listed markup and units leave its value unchanged. Any other word may be a
scale, a sign or a bound in some language.
"""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import Literal

from thinktwice.parsing.prose import Found

DecimalMark = Literal["point", "comma"]
CURRENCY = "[$€£₹¥₩]"

# Above these limits, computing the exact value of one number could block the process.
MAX_NUMBER_LENGTH = 10_000
_MAX_EXPONENT = 1_000

_MARKUP = r"""(?: \\(?:boxed|text|textbf|mathrm|approx) | \^\{?\\circ | \\[ ,;!%$()\[\]]
    | </?answer> | [\s*_`"'“”(){}$€£₹¥₩%°:.。~≈] )"""
_UNIT = r"""(?: (?:square[ ]|cubic[ ])? (?: (?:kilo|centi|milli)?(?:meter|metre|gram|liter|litre)
    |dollar|cent|euro|pound|yen|USD|EUR|percent|degree|second|minute|hour|day|week|month|year|inch
    |inches|foot|feet|yard|mile|ounce|gallon|cup|km|cm|mm|kg|lb|mph ) s?\b (?:\^\{?[23]|[²³])? )"""
_PREFIX = re.compile(
    rf"(?!.*(?<!\\)\([$€£])"  # Accounting writes a negative amount in parentheses.
    rf"(?:{_MARKUP}|[+,#]|\b(?:about|approximately|roughly|exactly|therefore|US|USD|Rs)\b)*+",
    re.VERBOSE | re.IGNORECASE,
)
_SUFFIX = re.compile(
    rf"""{_MARKUP}*+ (?: {_UNIT} {_MARKUP}*+
        (?P<tail> old | (?:per|an?|each|every|of|on|in|for|to|left)
        (?![a-z ]*\b(?:half|quarter|dozen|hundred|thousand|[a-z]+illion)) (?-i:[ ][a-z]++)*+ )?
    {_MARKUP}*+ )? (?: ,?[ ]?(?:because|since)[ ].* | ,[ ]?"\w+":.* )?""",
    re.VERBOSE | re.IGNORECASE,
)
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:\.|,|\{,\})\d{3}\Z")
_WORD = re.compile(r"(?<!\\)\b(?!(?:the|final|answer|is)\b)[^\W\d_]{2,}", re.IGNORECASE)
_ENGLISH_WORD = re.compile(
    r"(?i)\b(?:the(?! (?:final )?answer)|and|that|this|with|it|she|they|has|have|how|what|get)\b"
)
_CONTINUATION = re.compile(
    r"""(?:[.,'’]|\{,\})\d | (?:\\text\w*|[^\w.]){0,9}+
        (?:[mb]il+[ih]?[oóõaj]|m[ri]o\b|mil\b|trillion|thousand|lakh|crore)""",
    re.VERBOSE | re.IGNORECASE,
)
_SEPARATOR_BEFORE = re.compile(r"(?<=\d[.,'’])|(?<=\d\{,\})")
SCORE = re.compile(r"(?<![\d.])(?P<score>[\d.]++) ?/ ?(?P<scale>\d++)")


def _make_decimal_pattern(separator: str | None = ",", mark: str = r"\.", *groupings: str) -> str:
    """Match 1250, 1,250.50 and .5, with this thousands `separator` and decimal `mark`."""
    thousands = [rf"(?!0)\d{{1,3}}(?:(?:{separator})\d{{3}}(?!\d))++"] if separator else []
    integer = "|".join([*thousands, *groupings, r"\d++"])
    return rf"(?:(?:{integer})(?:{mark}\d++)?|(?<!(?u:\w)|\.){mark}\d++)"


EXPONENT = r"e(?P<exponent>[-+]?\d++)"
VULGAR = "[¼-¾⅐-⅞]"
UNGROUPED = rf"-?(?=\d){_make_decimal_pattern(None)}"

# An unsigned number in prose. Compile it with re.VERBOSE; `compute_magnitude` evaluates a match.
QUANTITY = rf"""(?a:
    (?: (?P<whole> \d{{1,3}}(?=[ -](?:\d/|{VULGAR})) | \d{{1,9}}(?={VULGAR}) ) [ -]? )?
    (?: (?P<numerator>\d{{1,9}}) / (?P<denominator>[1-9]\d{{0,8}}) (?![.,]?\d)  # 3/4, 2 1/2
      | (?P<vulgar>{VULGAR}) )  # 2½
  | (?P<digits>{_make_decimal_pattern()}) (?: (?=e-?\d\d?(?u:\b)) {EXPONENT} )?
)"""

_CELL_SEPARATORS = {"point": ("[, '’]", r"\."), "comma": ("[. '’]", ",")}
_CELLS = {
    # A leading zero marks an identifier, such as 007, and not a number.
    name: re.compile(
        rf"[-+]?(?=[1-9]|0(?!\d|{separator})|{mark}){_make_decimal_pattern(separator, mark)}"
        rf"(?:(?i:{EXPONENT})|/[1-9]\d*)?"
    )
    for name, (separator, mark) in _CELL_SEPARATORS.items()
}

_BELOW_20 = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_BELOW_20.split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 2)
}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3}
_SCALES |= {"million": 10**6, "billion": 10**9, "trillion": 10**12}
_CJK_SCALES = {"백": 100, "천": 10**3, "만": 10**4, "억": 10**8, "万": 10**4, "亿": 10**8}
_MONEY_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9}
_DENOMINATORS = {
    "half": 2,
    "third": 3,
    "quarter": 4,
    "fourth": 4,
    "fifth": 5,
    "eighth": 8,
    "tenth": 10,
}

_DIGITS = _make_decimal_pattern(
    r",|\{,\}|,\\!|\\[, ]|[\u2009\u202f\u00a0]",
    r"\.",
    r"\d{1,3}(?:(?:[ ]\d{3}(?!\d)){2,}+|[ ]0\d\d(?!\d))",  # 1 000 000, not "2 100 dollar bills"
    r"\d\d?(?:,\d\d){1,3},\d{3}(?!\d)",  # 1,00,000
)
_ONE_TO_NINE = "|".join(_BELOW_20.split()[1:10])
_BELOW_100 = (
    rf"(?:(?:{'|'.join(_TENS.split())})(?:[- ](?:{_ONE_TO_NINE})\b)?|{'|'.join(_WORD_VALUES)})\b"
)
_SCALE = rf"(?:[ ](?:{'|'.join(_SCALES)})\b)"
_CJK_SCALE = rf"[{''.join(_CJK_SCALES)}]{{1,2}}(?!큼)"
_GROUP = rf"(?:{_BELOW_100}|(?:half[ ])?a(?={_SCALE}))"
_WORD_STARTS = "|".join(sorted({word[:3] for word in (*_WORD_VALUES, "negative", "minus", "half")}))
_INITIALS = "".join(sorted({start[0] for start in _WORD_STARTS.split("|")}))

_NUMBER = re.compile(
    rf"""
    (?= [-−–‑.\\\d{VULGAR[1:-1]}a{_INITIALS}] )    # most positions fail here, quickly
    (?= [-−–‑.\\\d] | {VULGAR} | \b(?:{_WORD_STARTS}|a[ ]) )
    (?P<minus>
        (?: (?<![A-Za-z\d)\]}}%-])(?<![\d)][ ]) [-−–‑] | (?:(?<=[={{])|(?<==[ ])) [-−][ ]
          | \bnegative[ ] | (?:^|(?<=^[ ])|(?<=is[ ])) minus[ ] )
        (?:\\?{CURRENCY}[ ]?)? )?
    (?:
        (?: (?P<whole>(?<![\d.])\d++) (?:[ ]|\\,)? )?
        (?: \\[dtc]?frac [ ]?(?P<frac_numerator>\{{[ ]?-?{_DIGITS}[ ]?\}}|\d)
                         [ ]?(?P<frac_denominator>\{{[ ]?-?{_DIGITS}[ ]?\}}|\d)
          | (?P<vulgar>{VULGAR}) )
      | (?: (?<![A-Za-z\d^])(?<![A-Za-z]_)(?<![_^]\{{)      # not H2O, x_1 or m^2
          | (?<=\dx) | (?<=Rs) | (?<=\\approx) | (?<=\\times) | (?<=\\cdot) | (?<=\\div) )
        (?: (?: (?P<mixed>\d++) [ ](?:and[ ])? (?=\d\d?/\d) )?
            (?P<numerator>{_DIGITS}) (?:[/⁄]|[ ]/[ ]) (?P<denominator>{_DIGITS})
          | (?P<scaled> {_DIGITS}{_SCALE}{{1,2}}
                      | (?<={CURRENCY}) {_DIGITS} (?-i:[kKMB]|bn) (?![\w$])
                      | {_DIGITS}{_CJK_SCALE} (?:[ ]?\d++{_CJK_SCALE}){{0,3}} )
          | (?P<digits>{_DIGITS})
            (?: {EXPONENT}
              | [ ]?(?:[×x*·]|\\times|\\cdot)[ ]?10\^ (?P<power>\{{[-−+]?\d++\}}|[-−+]?\d++) )? )
      | \b(?P<words> {_GROUP} (?:{_SCALE}{{1,2}}(?:[ ]and)?[ ]{_BELOW_100}){{0,8}} {_SCALE}{{0,2}} )
        (?: (?P<and_half>[ ]and[ ]a[ ]half\b)
          | [ ]point(?P<decimals>(?:[ ](?:zero|{_ONE_TO_NINE})\b)++)
          | [- ](?P<part>{"|".join(_DENOMINATORS)})s?\b )?
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_TOKEN = re.compile(rf"{_DIGITS}|[a-z]+|\w", re.VERBOSE)


def normalize_number(text: str, mark: DecimalMark) -> str | None:
    """Return `text` in Python's notation, or None unless it is one number with this `mark`."""
    if not _CELLS[mark].fullmatch(text):
        return None
    return re.sub(_CELL_SEPARATORS[mark][0], "", text).replace(",", ".")


def strip_thousands_commas(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)


def scan_numbers(text: str) -> list[Found]:
    """Find every number as a Decimal or a Fraction. The value of 1/0 or 1e999999999 is None."""
    return [Found(_compute_value(match), match.span()) for match in _NUMBER.finditer(text)]


def _compute_value(match: re.Match[str]) -> Decimal | Fraction | None:
    try:
        magnitude = compute_magnitude(match)
    except ArithmeticError, KeyError:  # KeyError: "ſix" matches under re.IGNORECASE.
        return None
    if not match["minus"]:
        return magnitude
    return magnitude.copy_negate() if isinstance(magnitude, Decimal) else -magnitude


def compute_magnitude(match: re.Match[str]) -> Decimal | Fraction:
    """Compute the unsigned value of a match of `QUANTITY` or `_NUMBER`.

    Raises ArithmeticError for a zero denominator, or a number above the size limits.
    """
    if len(match[0]) > MAX_NUMBER_LENGTH:
        raise OverflowError(f"the number has more than {MAX_NUMBER_LENGTH} characters")
    groups = match.groupdict()

    def parse_group(*names: str) -> Decimal:
        return _parse_decimal(next(filter(None, map(groups.get, names)), "0"))

    if phrase := groups.get("scaled") or groups.get("words"):
        value = _parse_words(phrase) + (Fraction(1, 2) if groups["and_half"] else 0)
        for position, word in enumerate((groups["decimals"] or "").lower().split(), 1):
            value += Fraction(_WORD_VALUES[word], 10**position)
        return value / _DENOMINATORS[groups["part"].lower()] if groups["part"] else value
    if groups["digits"]:
        exponent = parse_group("exponent", "power")
        if abs(exponent) > _MAX_EXPONENT:
            raise OverflowError(f"the exponent {exponent} exceeds {_MAX_EXPONENT}")
        return Decimal(f"{parse_group('digits'):f}e{exponent}")
    if groups["vulgar"]:
        decomposed = unicodedata.normalize("NFKD", groups["vulgar"])
        groups["numerator"], groups["denominator"] = decomposed.split("⁄")
    numerator = Fraction(parse_group("numerator", "frac_numerator"))
    denominator = Fraction(parse_group("denominator", "frac_denominator"))
    return Fraction(parse_group("whole", "mixed")) + numerator / denominator


def _parse_decimal(digits: str) -> Decimal:
    """Parse digits with a decimal point and any thousands separator."""
    return Decimal(re.sub(r"[^\d.-]", "", digits.replace("−", "-")))


def _parse_words(phrase: str) -> Fraction:
    """Sum "two hundred and five thousand": each scale multiplies the smaller terms before it."""
    terms: list[tuple[Fraction, int]] = []
    for token in _TOKEN.findall(phrase.lower()):
        if scale := _SCALES.get(token) or _CJK_SCALES.get(token) or _MONEY_SCALES.get(token):
            subtotal = Fraction()
            while terms and terms[-1][1] < scale:
                subtotal += terms.pop()[0]
            terms.append(((subtotal or Fraction(1)) * scale, scale))
        elif token == "half":
            terms.append((Fraction(1, 2), 1))
        elif token not in ("a", "and"):
            value = _WORD_VALUES[token] if token.isalpha() else _parse_decimal(token)
            terms.append((Fraction(value), 1))
    return sum((value for value, _ in terms), Fraction())


def find_numbers(text: str) -> list[Found]:
    """Find each number. Digits that are only a part of one, as in 3,5 or 2 Mio, have no value."""
    numbers = scan_numbers(text)
    spans = [number.span for number in numbers]
    grouped_spans = {
        (start, end)
        for start, end in spans
        if "." in text[start:end] and _GROUPED.search(text, start, end)
    }
    is_foreign = grouped_spans and not is_english(text)
    for index, (start, end) in enumerate(spans):
        is_grouped = is_foreign and (start, end) in grouped_spans
        if is_grouped or _SEPARATOR_BEFORE.match(text, start) or _CONTINUATION.match(text, end):
            numbers[index] = Found(None, (start, end))
    return numbers


def is_bare_number(prefix: str, suffix: str) -> bool:
    match = _PREFIX.fullmatch(prefix) and _SUFFIX.fullmatch(suffix)
    return bool(match and not scan_numbers(match["tail"] or ""))


def has_ambiguous_separator(number: str, context: str) -> bool:
    """Check for 2.400, or for 1,125 or 1.125 where `context` is not in English."""
    is_round = "." in number and number.endswith("0")
    return bool(_GROUPED.search(number)) and (is_round or not is_english(context))


def is_english(text: str) -> bool:
    text = text[-5000:]
    word_count = len(_WORD.findall(text))
    return word_count < 2 or 25 * len(_ENGLISH_WORD.findall(text)) >= word_count


def parse_quantity(text: str) -> Decimal | Fraction | None:
    """Parse a text that is one number, with at most markup and a known unit beside it."""
    if len(numbers := scan_numbers(text)) != 1:
        return None
    start, end = numbers[0].span
    if re.search(r"\.\d{3}\Z", text[:end]) and re.search(r"(?i)€|eur", text):  # 2.400 €
        return None
    return numbers[0].value if is_bare_number(text[:start], text[end:]) else None

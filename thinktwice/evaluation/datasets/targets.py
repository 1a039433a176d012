"""Infer a type and a decimal mark from a column's values, and convert gold answers to that type."""

import re
import reprlib
import shlex
from collections import Counter
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any
from unicodedata import category, normalize

import pydantic

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.datasets.cells import format_cell
from thinktwice.parsing import DecimalMark, convert_answer, get_answer_type, normalize_number
from thinktwice.signatures import Math
from thinktwice.signatures.annotations import get_choice_names, get_choices, unwrap_type

_TEXT_FORMATS = {
    "zero padded": re.compile(r"0\d+"),
    "boolean": re.compile(r"(?i)(yes|no|true|false)\.?"),
    "letter": re.compile(r"[A-J]\)?|\([A-Z]\)?"),
    "math": re.compile(
        r".*(\\(d?frac|sqrt|pi|left|begin|infty|text|cdot)|\w\^|√|(?<![Ά-ώ])π(?![Ά-ώ])).*", re.S
    ),
    "words": re.compile(r"(?=.*[^\W\d_]{3})[^\\]*", re.S),
}
_NUMBER_FORMATS = frozenset(
    {"number", "big integer", "point", "comma", "ambiguous point", "ambiguous comma"}
)
# If this fraction of a column has one type, the other values are more likely to be typos.
_DOMINANT_FRACTION = 0.75
_MAX_LABELS = 200
_MAX_SUGGESTED_LABELS = 20
_UNIT_SUFFIX = re.compile(r"(?i)(?<=\d) \((?!.*(hundred|thousand|illion|dozen))[^\d()]+\)$")

_ASSERTION = re.compile(r"(not-)?(i?contains[\w-]*|equals|regex|starts-with|llm-rubric):")
# promptfoo's `__expected` column matches the name `expected`, and has many more assertions.
_PROMPTFOO_ASSERTION = re.compile(r"[a-z][\w-]*(\([\d.]+\))?:|(not-)?(is|contains)-[a-z-]+$")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|DIV/0!|VALUE!|NAME\?|NUM!)")
_PYTHON_LITERAL = re.compile(r"(\[\{?|\{)'.*[]}]", re.DOTALL)  # as pandas writes a list to CSV


@dataclass(frozen=True)
class TypeAdvice:
    """Formats the fix that sets an output's type. `--type` and `--choices` need a single output."""

    output_name: str
    is_only_output: bool

    def format_type(self, option_value: str, annotation: str) -> str:
        """Suggest `--type option_value`, or `annotation` in the signature."""
        if self.is_only_output:
            return f"pass --type {option_value}"
        return self._format_declaration(annotation)

    def format_choices(self, labels: list[str]) -> str | None:
        """Suggest `labels` as the choices, or return None if they cannot be passed as such."""
        if not 1 < len(labels) <= _MAX_SUGGESTED_LABELS or "," in "".join(labels):
            return None
        if self.is_only_output:
            return f"pass --choices {shlex.quote(','.join(labels))}"
        return self._format_declaration(f"Literal{labels}")

    def _format_declaration(self, annotation: str) -> str:
        return f'declare "{self.output_name}: {annotation}" in --signature'


class ScalarProfile:
    """Statistics of a column's scalar values: the count and the first example of each format."""

    def __init__(self) -> None:
        self.format_counts: Counter[str] = Counter()
        self.letter_count = 0  # 3 if the highest letter is C
        self.labels: dict[str, str] = {}  # {normalized value: its first occurrence}
        self._examples: dict[str, str] = {}
        self._padded_widths: set[int] = set()  # of the integers with a leading zero
        self._unpadded_widths: set[int] = set()

    def add_value(self, value: str | float, location: str) -> None:
        value_format, text = _classify_format(value), str(value)
        self.format_counts[value_format] += 1
        self._examples.setdefault(value_format, f"{location} has {value!r}")
        if text.isdecimal():
            is_padded = value_format == "zero padded"
            (self._padded_widths if is_padded else self._unpadded_widths).add(len(text))
        if len(self.labels) <= _MAX_LABELS:
            self.labels.setdefault(normalize("NFC", text).casefold(), text)
        if value_format == "letter":
            self.letter_count = max(self.letter_count, LETTERS.index(text.strip("()")) + 1)

    @property
    def class_labels(self) -> list[str]:
        """The distinct values, if they are few and repeated enough to be classes."""
        are_classes = 1 < len(self.labels) <= min(_MAX_LABELS, self.format_counts.total() / 3)
        return sorted(self.labels.values()) if are_classes else []

    @property
    def is_lettered(self) -> bool:
        """Whether nearly all values are option letters."""
        return self.format_counts["letter"] >= _DOMINANT_FRACTION * self.format_counts.total() > 0

    def infer_type(self, notes: list[str], advice: TypeAdvice, *, has_math_questions: bool) -> Any:
        """Return `Math`, `float`, `int`, `bool` or `str`. Raise if a few values are outliers."""
        counts, number_formats = self.format_counts, _NUMBER_FORMATS
        padded, unpadded = self._padded_widths, self._unpadded_widths
        # Identifiers have one width. Contest answers (204, 025, 73) only have a maximum width.
        is_maximum_width = len(unpadded) > 1 and {max(unpadded)} == padded
        if padded in ({2}, {3}) and (has_math_questions or is_maximum_width):
            number_formats |= {"zero padded"}
        formats = set(counts)
        if "math" in formats and counts["words"] <= counts.total() / 2:
            return Math
        for expected_formats, answer_type, description in (
            (number_formats, float, "numbers"),
            ({"boolean"}, bool, "yes/no"),
        ):
            if formats <= expected_formats:
                needs_int = formats - {"number", "zero padded"} == {"big integer"}
                return int if needs_int else answer_type
            fraction = sum(counts[name] for name in expected_formats) / counts.total()
            outlier = next(
                example for name, example in self._examples.items() if name not in expected_formats
            )
            if fraction >= _DOMINANT_FRACTION and "zero padded" not in formats:
                fix = "Correct it, or move such rows to a separate file."
                if answer_type is float:
                    text_fix = advice.format_type("text", "str")
                    fix += f" If all are identifiers that must match as written, {text_fix}."
                elif choices_fix := advice.format_choices(sorted(self.labels.values())):
                    fix += f" If it is a valid answer, {choices_fix}"
                raise ConfigError(f"most answers are {description}, but {outlier}. {fix}")
            if fraction:
                notes.append(
                    f"Some answers are {description}, but all are read as text: {outlier}."
                )
        return str

    def infer_decimal_mark(self, delimiter: str | None, notes: list[str]) -> DecimalMark:
        """Return the column's decimal mark. `delimiter` is that of its file."""
        point_example, comma_example = self._examples.get("point"), self._examples.get("comma")
        if point_example and comma_example:
            raise ConfigError(f"{point_example} but {comma_example}. Use one decimal mark.")
        if comma_example:
            notes.append(f"Commas are read as decimal marks: {comma_example}.")
            return "comma"
        # Spreadsheets delimit with semicolons in the locales where 1.234 means 1234.
        ambiguous_example = self._examples.get("ambiguous comma")
        if delimiter == ";":
            ambiguous_example = ambiguous_example or self._examples.get("ambiguous point")
        if ambiguous_example and not point_example and delimiter != ",":
            raise ConfigError(
                f"{ambiguous_example}, which may have a decimal mark or a thousands separator. "
                "Pass --decimal point or --decimal comma."
            )
        if ambiguous_example:
            notes.append(f"The decimal mark is read as a point: {ambiguous_example}.")
        return "point"


class StructureProfile:
    """The types of the values at one path of a column of records or lists."""

    def __init__(self) -> None:
        self._types: set[type] = set()
        self._fields: dict[str, StructureProfile] = {}
        self._items: StructureProfile | None = None

    @property
    def has_containers(self) -> bool:
        return bool(self._types & {list, dict})

    def add_value(self, value: Any) -> None:
        if value is not None:
            self._types.add(type(value))
        if isinstance(value, dict):
            for name, field_value in value.items():
                self._fields.setdefault(name, StructureProfile()).add_value(field_value)
        elif isinstance(value, list):
            self._items = self._items or StructureProfile()
            for item in value:
                self._items.add_value(item)

    def infer_type(self, name: str) -> Any:
        """Return an annotation for the values. A record becomes a pydantic model called `name`."""
        if self._types == {dict}:
            if not all(map(_is_valid_field_name, self._fields)):
                return dict[str, Any]
            fields: Any = {
                field_name: (profile.infer_type(field_name) | None, None)
                for field_name, profile in self._fields.items()
            }
            return pydantic.create_model(name.title().replace("_", ""), **fields)
        if self._items and self._types == {list}:
            return list[self._items.infer_type(name)]  # type: ignore[misc]
        if self.has_containers:
            return Any
        if self._types == {int, float}:
            return float
        return next(iter(self._types)) if len(self._types) == 1 else str


class UntypedGoldValidator:
    """Rejects the golds of `column` for which an inferred type would misgrade correct answers."""

    def __init__(self, column: str, advice: TypeAdvice) -> None:
        self._column, self._text_fix = column, advice.format_type("text", "str")
        self._assertion = _PROMPTFOO_ASSERTION if column == "__expected" else _ASSERTION
        self._example_by_container: dict[type | None, str] = {}

    def validate_gold(self, gold: Any, location: str) -> None:
        container = type(gold) if isinstance(gold, list | dict) else None
        if container not in self._example_by_container:
            self._example_by_container[container] = f"{location} has {reprlib.repr(gold)}"
        if len(self._example_by_container) > 1:
            raise ConfigError(
                f"the answers in {self._column!r} are not of one type: "
                f"{' but '.join(self._example_by_container.values())}. "
                "Convert them to one type, or move the rows of each type to a separate file."
            )
        if isinstance(gold, str) and (cause := self._describe_non_answer(gold)):
            raise ConfigError(f"{location} has {gold!r}, {cause}, {self._text_fix}.")

    def _describe_non_answer(self, gold: str) -> str | None:
        if self._assertion.match(gold):
            return "an assertion. Write the expected answer or, to score it with your own --metric"
        if _SPREADSHEET_ERROR.fullmatch(gold):
            return "a spreadsheet error. Correct it or, if that text is the answer"
        if _PYTHON_LITERAL.fullmatch(gold):
            return "a Python list or dict. Write it as JSON or, if it must match as written"
        return None


def format_type_name(answer_type: Any) -> str:
    """Return the name that run.json and messages use for a type, such as "choice of A, B"."""
    if choices := get_choices(answer_type):
        return f"choice of {', '.join(map(str, choices))}"
    return "whole number" if answer_type is int else get_answer_type(answer_type).name


def convert_gold(gold: Any, answer_type: Any, decimal_mark: DecimalMark) -> Any:
    """Convert `gold` to `answer_type`, or raise `ConfigError`."""
    if unwrap_type(answer_type) in (str, Math):
        return unwrap_type(answer_type)(format_cell(gold))
    normalized = gold
    if isinstance(gold, str) and get_answer_type(answer_type).is_numeric:
        normalized = int(gold) if gold.isdecimal() else parse_number_cell(gold, decimal_mark) or ""
    elif isinstance(gold, str):  # macOS may save an accent as a separate combining character.
        composed, choices = normalize("NFC", gold), get_choice_names(answer_type)
        normalized = next((name for name in choices if normalize("NFC", name) == composed), gold)
    value = convert_answer(normalized, answer_type)
    if value is None:
        raise ConfigError(
            f"the answer {gold!r} does not match the type ({format_type_name(answer_type)}). "
            "Correct it, or change the type."
        )
    return value


def list_unit_aliases(gold: Any) -> list[str]:
    """Return "9" and "9 apples" for "9 (apples)", and nothing for a gold without a unit."""
    unit = _UNIT_SUFFIX.search(gold) if isinstance(gold, str) else None
    if not unit or not parse_number_cell(gold, "point"):
        return []
    number = gold[: unit.start()]
    return [number, f"{number} {unit[0].strip(' ()')}"]


def parse_number_cell(text: str, decimal_mark: DecimalMark) -> str | None:
    """Return the number in Python's notation, without a currency, a percent sign or a unit."""
    text = _UNIT_SUFFIX.sub("", normalize("NFKC", text)).replace("−", "-")
    currency_signs = [character for character in text if category(character) == "Sc"]
    text = "".join(character for character in text if character not in currency_signs).strip()
    # Accounting notation has ($5.00) for -5 and $- for 0. Two dollar signs delimit LaTeX.
    if len(currency_signs) == 1:
        text = "0" if text == "-" else re.sub(r"^\((.*)\)$", r"-\1", text)
    return normalize_number(re.sub(r"%$|\.$", "", text).strip(), decimal_mark)


def _classify_format(value: str | float) -> str:
    """Return one of `_NUMBER_FORMATS`, a key of `_TEXT_FORMATS`, or "text"."""
    if not isinstance(value, str):
        return "big integer" if isinstance(value, int) and abs(value) > 2**53 else "number"
    with_point, with_comma = parse_number_cell(value, "point"), parse_number_cell(value, "comma")
    if with_point and with_point == with_comma:
        return _classify_format(int(with_point)) if with_point.lstrip("-").isdigit() else "number"
    if with_point and with_comma:
        return "ambiguous comma" if "," in value else "ambiguous point"
    if with_point or with_comma:
        return "point" if with_point else "comma"
    return next((name for name, regex in _TEXT_FORMATS.items() if regex.fullmatch(value)), "text")


def _is_valid_field_name(name: str) -> bool:
    return (
        name.isidentifier() and not name.startswith("_") and not hasattr(pydantic.BaseModel, name)
    )

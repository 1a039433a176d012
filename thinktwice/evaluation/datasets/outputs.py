"""The gold column of one output field: infer its type, then convert each row's gold answers."""

import shlex
from itertools import chain, takewhile
from string import ascii_uppercase as LETTERS
from typing import Any, Literal

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.datasets.columns import CLASS_COLUMNS, DEFAULT_COLUMN_ALIASES
from thinktwice.evaluation.datasets.options import (
    Numbering,
    NumberingDetector,
    Options,
    find_letter,
    find_letter_by_text,
    list_option_aliases,
    list_selections,
    make_letter_type,
    parse_inline_options,
)
from thinktwice.evaluation.datasets.record_parser import extract_final_answer
from thinktwice.evaluation.datasets.targets import (
    ScalarProfile,
    StructureProfile,
    TypeAdvice,
    UntypedGoldValidator,
    convert_gold,
    list_unit_aliases,
)
from thinktwice.parsing import DecimalMark, get_answer_type, normalize_field_name
from thinktwice.signatures.annotations import allows_none, get_choices

_LABEL_COLUMNS = {"label", "labels", *CLASS_COLUMNS}
_ANSWER_COLUMNS = set(map(normalize_field_name, DEFAULT_COLUMN_ALIASES["answer"])) - _LABEL_COLUMNS


class OutputColumn:
    """Reads one output's golds in two passes.

    Call `add_gold` for every row, then `resolve_type` and `resolve_number_format`. After that,
    `convert_golds` returns the accepted values of any row.

    Args:
        name: The output field.
        column: The column that contains its golds.
        annotation: Its declared type, or None to infer it.
        is_only_output: Whether the signature has no other output.
        appends_options: Whether options are appended to the question, and not a separate input.
    """

    def __init__(
        self,
        name: str,
        column: str,
        annotation: Any,
        *,
        is_only_output: bool,
        appends_options: bool,
    ) -> None:
        self.name, self.column, self.annotation = name, column, annotation
        self._advice, self._appends_options = TypeAdvice(name, is_only_output), appends_options
        self._validator = UntypedGoldValidator(column, self._advice)
        self._scalars, self._structure = ScalarProfile(), StructureProfile()
        self._numbering_detector = NumberingDetector()
        self._decimal_mark: DecimalMark = "point"
        self._numbering: Numbering = "text"
        self._row_count = self._blank_count = 0
        self._inline_options_row_count = self._latex_row_count = 0
        self._max_option_count = self._max_selection_count = self._max_inline_option_count = 0
        self._first_blank_location = ""
        self._answers_with_letter = annotation is None or not get_answer_type(annotation).is_numeric
        self._uses_inline_options = False
        # A list is several accepted answers, unless the type or the column name makes it one value.
        self._lists_are_alternatives = (
            normalize_field_name(column) in _ANSWER_COLUMNS
            if annotation is None
            else get_answer_type(annotation).is_scalar
        )

    @property
    def is_labelled(self) -> bool:
        return self._blank_count < self._row_count

    def add_gold(self, gold: Any, options: Options, question: str, location: str) -> None:
        """Add one row to the column's statistics."""
        self._row_count += 1
        self._max_option_count = max(self._max_option_count, len(options))
        if self._is_blank(gold):
            self._blank_count += 1
            self._first_blank_location = self._first_blank_location or location
        elif options and self._answers_with_letter:
            selections = list_selections(gold, options)
            self._max_selection_count = max(self._max_selection_count, len(selections))
            for selection in selections:
                self._numbering_detector.add_selection(selection, options, location)
        else:
            if options and self._appends_options:
                self._numbering_detector.add_selection(str(gold), options, location)
            self._add_values(gold, question, location)

    def resolve_type(
        self, notes: list[str], unused_list_lengths: dict[str, int], *, has_signature: bool
    ) -> None:
        """Infer `annotation` if it is None, and reject blank golds that it does not allow.

        Args:
            notes: Receives a sentence for each decision that the user should know.
            unused_list_lengths: The maximum list length in each column that is not read.
            has_signature: Whether the caller passed a signature that names this output.
        """
        has_blanks = self._blank_count and self.is_labelled
        if self.annotation is None:
            self._validate_golds_are_not_indexes(unused_list_lengths)
            self.annotation = self._infer_type(notes, has_signature)
            if has_blanks and not self._advice.is_only_output:
                self.annotation = self.annotation | None
        if has_blanks and not allows_none(self.annotation):
            raise ConfigError(
                f"{self._first_blank_location} has no {self.name}, though other rows do "
                f"({self._blank_count} lack one). Fill it in or delete the row."
            )

    def resolve_number_format(
        self,
        notes: list[str],
        delimiter: str | None,
        decimal_mark: DecimalMark | None,
        numbering: Numbering | None,
    ) -> None:
        """Set `decimal_mark` and `numbering`, and infer either if it is None."""
        self._numbering = numbering or self._numbering_detector.infer_numbering()
        if self._numbering != "text" and self._numbering_detector.has_numbers:
            if not self._answers_with_letter:
                raise ConfigError(
                    f"{self.column!r} contains indexes of options, but the options are sent with "
                    f"letters. Leave the type of {self.name} unset or, if these numbers are not "
                    "indexes, pass --gold-numbers text."
                )
            origin = self._numbering.replace("-", " ")
            notes.append(f"A gold answer is its option's index, counted {origin}.")
        if get_answer_type(self.annotation).is_numeric:
            self._decimal_mark = decimal_mark or self._scalars.infer_decimal_mark(delimiter, notes)

    def convert_golds(self, gold: Any, options: Options, question: str) -> list[Any]:
        """Return one row's accepted answers, as values of `annotation`."""
        if self._is_blank(gold):
            return [None]
        answer_type = get_answer_type(self.annotation)
        if options and self._answers_with_letter:
            letters: list[Any] = [
                self._get_letter(item, options) for item in list_selections(gold, options)
            ]
            values = letters if answer_type.is_scalar else [letters]
            if answer_type.is_free_text:
                aliases = (list_option_aliases(letter, options) for letter in letters)
                values = [*letters, *chain.from_iterable(aliases)]
        elif self._uses_inline_options and str(gold).strip("()") not in get_choices(
            self.annotation
        ):
            values = [_get_inline_label(str(gold), question)]
        else:
            values = self._list_alternatives(gold)
            if answer_type.is_free_text or answer_type.is_symbolic:
                values = [*values, *chain.from_iterable(map(list_unit_aliases, values))]
        return [convert_gold(value, self.annotation, self._decimal_mark) for value in values]

    def _add_values(self, gold: Any, question: str, location: str) -> None:
        values = self._list_alternatives(gold)
        numbers = {value for value in values if type(value) in (int, float)}
        if len(numbers) > 1 and self.annotation is None:
            raise ConfigError(
                f"{location} has {gold!r}, which may be one list or several correct answers. For "
                f'one list, declare it, as in --signature "question -> {self.name}: list[float]". '
                f"For several answers, {self._advice.format_type('number', 'float')}."
            )
        self._latex_row_count += "$" in question and "\\" in question
        if len(str(gold)) <= 3 and not str(gold).isdecimal():
            inline_options = parse_inline_options(question)
            self._inline_options_row_count += bool(inline_options)
            option_count = len(list(takewhile(inline_options.__contains__, LETTERS)))
            self._max_inline_option_count = max(self._max_inline_option_count, option_count)
        for value in values:
            self._structure.add_value(None if value == "[]" else value)
            if self.annotation is None and value != "[]":
                self._validator.validate_gold(value, location)
            if not isinstance(value, list | dict):
                self._scalars.add_value(value, location)

    def _get_letter(self, selection: str, options: Options) -> str:
        if self._numbering == "text" and self._numbering_detector.are_option_texts:
            letter = find_letter_by_text(selection, options)
        else:
            letter = find_letter(selection, options, self._numbering)
        if letter:
            return letter
        raise ConfigError(
            f"the answer {selection!r} is not among the options. "
            f"Write one of {', '.join(options)}, the option's text or its index."
        )

    def _is_blank(self, gold: Any) -> bool:
        return gold is None or not self._list_alternatives(gold)

    def _list_alternatives(self, gold: Any) -> list[Any]:
        if not (isinstance(gold, list) and self._lists_are_alternatives):
            return [gold]
        if any(isinstance(item, list | dict) for item in gold):
            return [gold]
        return [value for value in map(extract_final_answer, gold) if value is not None]

    def _infer_type(self, notes: list[str], has_signature: bool) -> Any:
        if self._max_option_count:
            letter_type = make_letter_type(self._max_option_count)
            return set[letter_type] if self._max_selection_count > 1 else letter_type  # type: ignore[valid-type]
        if not self.is_labelled:
            return str
        if self._structure.has_containers:
            return self._structure.infer_type(self.name)
        if self._scalars.format_counts.total() > self._row_count:
            notes.append(f"Any one of the answers in {self.column!r} counts as correct.")
        if self._scalars.is_lettered and (self._inline_options_row_count or not has_signature):
            return self._infer_inline_letter_type()
        answer_type = self._scalars.infer_type(
            notes, self._advice, has_math_questions=self._latex_row_count > self._row_count / 4
        )
        labels = self._scalars.class_labels
        is_label_column = normalize_field_name(self.column) in _LABEL_COLUMNS
        if answer_type is float and is_label_column and labels and all(map(str.isdecimal, labels)):
            raise ConfigError(
                f"{self.column!r} contains class numbers, whose meaning the model is not sent. "
                f"Write the class names instead, or {self._advice.format_type('int', 'int')} and "
                "explain the numbers with --instructions."
            )
        is_named_output = has_signature and self.name != "answer"
        if answer_type is str and labels and (is_label_column or is_named_output):
            return Literal[tuple(labels)]
        if answer_type is str and (fix := self._advice.format_choices(labels)):
            notes.append(
                f"The answers are {len(labels)} labels, which are not sent to the model. To send "
                f"them, {fix}"
            )
        return answer_type

    def _infer_inline_letter_type(self) -> Any:
        if self._inline_options_row_count < self._row_count / 2:
            labels = sorted(self._scalars.labels.values())
            fix = self._advice.format_choices(labels) or self._advice.format_type("text", "str")
            raise ConfigError(
                "the answers are letters, but the questions show no options. Select their column "
                f"with --options-column or, if the letters are the answers themselves, {fix}"
            )
        self._uses_inline_options = True
        return make_letter_type(max(self._scalars.letter_count, self._max_inline_option_count, 4))

    def _validate_golds_are_not_indexes(self, unused_list_lengths: dict[str, int]) -> None:
        """Reject golds that look like indexes into a list column that would not be sent."""
        labels = list(self._scalars.labels)
        indexes = [
            int(label) if label.isdecimal() else ord(label) - ord("a")
            for label in labels
            if label.isdecimal() or len(label) == 1
        ]
        if not (labels and len(indexes) == len(labels) < self._row_count / 2):
            return
        type_names = ("number", "float") if labels[0].isdecimal() else ("text", "str")
        for column, max_length in unused_list_lengths.items():
            if max_length > 1 and max_length >= max(indexes):
                raise ConfigError(
                    f"{self.column!r} seems to index {column!r}, which would not be sent to the "
                    f"model. Pass --options-column {shlex.quote(column)} or, if it does not, "
                    f"{self._advice.format_type(*type_names)}."
                )


def _get_inline_label(gold: str, question: str) -> str:
    for label, text in parse_inline_options(question).items():
        if gold == text or gold.strip("().").upper() == label:
            return label
    raise ConfigError(
        f"the answer {gold!r} is not among the options that its question lists. "
        "Write the option's letter, or delete the row."
    )

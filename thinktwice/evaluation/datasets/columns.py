"""Map a dataset's columns to the inputs, the options and the gold answers."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from textwrap import shorten
from typing import Any, Literal

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.datasets.cells import (
    decode_json_cell,
    ends_with_reply,
    get_cell,
    is_blank,
    is_subpath,
)
from thinktwice.metrics import same_answer
from thinktwice.parsing import normalize_field_name

type Role = Literal["question", "answer", "context", "options"]
type Rows = Sequence[Mapping[str, Any]]

# In order of precedence. They are compared after `normalize_field_name`.
DEFAULT_COLUMN_ALIASES: dict[Role, list[str]] = {
    "question": "question.stem question problem prompt query input questions question_text task "  # noqa: SIM905
    "text q message sentence utterance".split(),
    "answer": "answer final_answer final_ans correct_answer gold gold_answer expected_answer "  # noqa: SIM905
    "expected_output expected ground_truth answer_key target label correct extra_info.answer "
    "answers solution reference output result ideal golds references targets labels "
    "answer_index".split(),
    "context": ["context", "passage", "body"],
    "options": ["options", "choices", "answer_choices", "question.choices", "endings"],
}
# A class column is the gold only of a classification input. Beside a question, it is the topic.
CLASS_COLUMNS = ("category", "intent", "class")
_CLASSIFICATION_INPUTS = ("text", "message", "sentence", "utterance")
_OPTION_PREFIXES = ("", "option", "choice", "answer", "ans", "ending", "opt", "op", "sol")
_OPTION_SUFFIXES = (ascii_lowercase, range(26), range(1, 27))

HEAD_ROW_COUNT = 100  # The layout is inferred from this many rows.
MAX_HEADER_SCORE = 4
# Columns that are part of a question, but have no fixed position in it.
_QUESTION_PART_COLUMNS = {"premise", "hypothesis", "instruction", "article", "story", "paragraph"}
_SOLUTION_COLUMNS = {"explanation", "justification", "rationale", "reasoning", "solution"}
# Beside one of these, a column named `answer` may contain a model's answer or a worked solution.
_GOLD_COLUMNS = {
    normalize_field_name(name)
    for name in "final_answer correct_answer gold gold_answer expected expected_answer "  # noqa: SIM905
    "expected_output ground_truth reference ideal target".split()
}
_IDENTIFIER = re.compile(r"(?=.*\d)[!-~]+")


@dataclass(frozen=True)
class Layout:
    """The columns that are read.

    Args:
        inputs: The column of each input field.
        outputs: The column of each output field that has one.
        primary_input: The input field to which the context and the options are added.
        context: The column of the text that precedes the question.
        options: The column that contains all the options.
        option_columns: The columns that contain one option each, if `options` is None.
    """

    inputs: dict[str, str]
    outputs: dict[str, str]
    primary_input: str
    context: str | None
    options: str | None
    option_columns: tuple[str, ...]

    @property
    def question_column(self) -> str:
        return self.inputs[self.primary_input]

    @cached_property
    def options_input(self) -> str | None:
        """The input field that reads the options column, if there is one."""
        return next((name for name, column in self.inputs.items() if column == self.options), None)

    @cached_property
    def roles(self) -> dict[str, str]:
        """A description of each column that is read, by column."""
        roles: dict[str, str] = {}
        for name, column in {**self.inputs, **self.outputs}.items():
            roles[column] = f"{roles[column]} and {name}" if column in roles else name
        if self.context:
            roles[self.context] = "context"
        if self.options:
            roles[self.options] = "options"
        for letter, column in zip(ascii_uppercase, self.option_columns, strict=False):
            roles[column] = f"option {letter}"
        return roles

    @cached_property
    def overlaps(self) -> list[tuple[str, str]]:
        """The pairs of an input column and a gold column in which one contains the other."""
        input_columns = [*self.inputs.values(), self.context, self.options, *self.option_columns]
        return [
            (input_column, gold_column)
            for input_column in filter(None, input_columns)
            for gold_column in self.outputs.values()
            if is_subpath(input_column, gold_column) or is_subpath(gold_column, input_column)
        ]

    def validate_distinct_names(self, cells: Collection[tuple[str, Any]]) -> None:
        """Reject `(name, value)` pairs whose values differ, and whose names match one column."""
        for key in map(normalize_field_name, self.roles):
            matches = [cell for cell in cells if normalize_field_name(cell[0]) == key]
            for name, value in matches[1:]:
                if value != matches[0][1]:
                    raise ConfigError(
                        f"the columns {matches[0][0]!r} and {name!r} have the same normalized "
                        "name. Rename one."
                    )

    def list_unused_columns(self, columns: Iterable[str]) -> list[str]:
        """Return those of `columns` of which no part is read."""
        used_roots = {column.partition(".")[0] for column in self.roles}
        return [name for name in columns if name and name.partition(".")[0] not in used_roots]

    def describe_columns(self, columns: Iterable[str]) -> str:
        """Return a note on which of `columns` are read, and which are not."""
        sources = ", ".join(f"{role} from {column!r}" for column, role in self.roles.items())
        unused = ", ".join(map(repr, self.list_unused_columns(columns)))
        return f"Took the {sources}." + (f" Not used: {shorten(unused, 200)}." if unused else "")


@dataclass(frozen=True)
class ColumnSelector:
    """Finds a signature's fields among a dataset's columns.

    Args:
        requested: The column that the caller named for a role. Other roles use their aliases.
        inputs: The names of the input fields.
        outputs: The names of the output fields.
        optional_inputs: Those of `inputs` that need no column.
        reads_golds: If False, gold columns are only kept out of the inputs.
    """

    requested: Mapping[Role, str]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    optional_inputs: tuple[str, ...]
    reads_golds: bool = True

    @cached_property
    def primary_input(self) -> str:
        """The input field that is the question, as opposed to its context or options."""
        aliases = DEFAULT_COLUMN_ALIASES
        secondary_inputs = [*aliases["context"], *aliases["options"], *self.optional_inputs]
        candidates = [name for name in self.inputs if name not in secondary_inputs] or self.inputs
        return "question" if "question" in candidates else candidates[-1]

    def score_header(self, cells: Sequence[Any]) -> int:
        """Score a candidate header row, from 0 (no question column) to `MAX_HEADER_SCORE`.

        Further aliases do not raise the score. Otherwise a row of options such as "input", "output"
        and "text" would outscore the header above it.
        """
        keys = {normalize_field_name(str(cell)) for cell in cells if not is_blank(cell)}
        if keys.isdisjoint(self._list_keys("question", self.primary_input)):
            return 0
        has_answer = not keys.isdisjoint(self._list_keys("answer", self.outputs[0]))
        return 1 + (len(cells) > 1) + (len(keys) > 1) + has_answer

    def resolve_columns(self, columns: Collection[str], empty: Collection[str] = ()) -> Layout:
        """Assign `columns` to the fields. A column in `empty` has the lowest precedence."""
        by_key = {normalize_field_name(column): column for column in columns}
        by_key |= {
            normalize_field_name(column): column
            for column in self.requested.values()
            if column in columns
        }
        unassigned = dict(by_key)

        def assign_column(keys: list[str], required_name: str | None, fix: str) -> str | None:
            if matches := [key for key in keys if key in unassigned]:
                return unassigned.pop(min(matches, key=lambda key: unassigned[key] in empty))
            if required_name:
                raise ConfigError(
                    f"there is no column {required_name!r} among {list(by_key.values())}. {fix}, "
                    "or add a header row if there is none."
                )
            return None

        def assign_field(name: str, *, is_required: bool) -> str | None:
            required_name = name if is_required else None
            return assign_column([normalize_field_name(name)], required_name, "Rename a column")

        def assign_role(
            role: Role, field: str | None = None, extra_keys: Sequence[str] = ()
        ) -> str | None:
            fix = f"Select a column with --{role}-column"
            if requested_column := self.requested.get(role):
                key = normalize_field_name(requested_column)
                unassigned.pop(key, None)
                return by_key[key] if key in by_key else assign_column([], requested_column, fix)
            reserved_keys = set(map(normalize_field_name, self.requested.values()))
            keys = [*self._list_keys(role, field), *extra_keys]
            keys = [key for key in keys if key not in reserved_keys]
            return assign_column(keys, field if role == "question" else None, fix)

        inputs = {
            name: assign_field(name, is_required=name not in self.optional_inputs)
            for name in self.inputs
            if name != self.primary_input
        }
        outputs: dict[str, str | None] = {}
        if len(self.outputs) > 1:
            outputs = {name: assign_field(name, is_required=False) for name in self.outputs}
        inputs[self.primary_input] = question_column = assign_role("question", self.primary_input)
        if len(self.outputs) == 1:
            extra_keys: list[str] = []
            if normalize_field_name(question_column or "") in _CLASSIFICATION_INPUTS:
                extra_keys += CLASS_COLUMNS
            if list(by_key) == ["q", "a"]:
                extra_keys.append("a")
            outputs[self.outputs[0]] = assign_role("answer", self.outputs[0], extra_keys)
        gold_columns = {name: column for name, column in outputs.items() if column}
        # The fields of a gold record, such as answer.a and answer.b, are not options.
        for key, path in list(unassigned.items()):
            if any(is_subpath(path, column) for column in gold_columns.values()):
                del unassigned[key]
        has_context = "context" in self.requested or self.primary_input == "question"
        context = assign_role("context") if has_context else None
        option_inputs = (
            column
            for column in filter(None, inputs.values())
            if normalize_field_name(column) in self._list_keys("options")
        )
        options = next(option_inputs, None) or assign_role("options")
        layout = Layout(
            {name: column for name in self.inputs if (column := inputs[name])},
            gold_columns,
            self.primary_input,
            context,
            options,
            () if options else _find_option_columns(unassigned, has_gold=bool(gold_columns)),
        )
        # With an overlap, the golds are needed to reject the inputs that contain them.
        return layout if self.reads_golds or layout.overlaps else replace(layout, outputs={})

    def infer_layout(self, rows: Rows, *, is_text_question: bool) -> Layout:
        """Return the layout of `rows`, unless it would omit an input or score the wrong gold.

        A question or gold column in `requested` is not checked for that.
        """
        columns = dict.fromkeys(column for row in rows for column in row)
        empty = [column for column in columns if all(is_blank(row.get(column)) for row in rows)]
        layout = self.resolve_columns(columns, empty)
        for row in rows:
            layout.validate_distinct_names(row.items())
        unused, question_column = layout.list_unused_columns(columns), layout.question_column
        if self.inputs == ("question",) and self.requested.keys().isdisjoint(
            {"question", "context"}
        ):
            _validate_question_is_complete(question_column, unused, rows)
        if self.outputs == ("answer",) and "answer" not in self.requested and layout.outputs:
            _validate_gold_is_unique(layout.outputs["answer"], unused, rows)
        if self.outputs == ("answer",) and not layout.outputs and is_text_question:
            questions = (decode_json_cell(get_cell(row, question_column)) for row in rows)
            if any(map(ends_with_reply, questions)):
                return replace(layout, outputs={"answer": question_column})
        return layout

    def validate_new_columns(self, layout: Layout, new_columns: Sequence[str]) -> None:
        """Reject columns that appear only after `layout` was inferred, and would change it."""
        used_columns = self.resolve_columns([*layout.roles, *new_columns]).roles
        known_keys = set(map(normalize_field_name, layout.roles))
        for column in new_columns:
            if column in used_columns and normalize_field_name(column) not in known_keys:
                raise ConfigError(
                    f"the column {column!r} is missing from the first {HEAD_ROW_COUNT} records. "
                    "Move this record to the top, or rename that column."
                )

    def _list_keys(self, role: Role, field: str | None = None) -> list[str]:
        """Return the normalized column names that match `role`, in order of precedence."""
        if role in self.requested:
            return [normalize_field_name(self.requested[role])]
        field_names = [field] if field and field != role else []
        return [*map(normalize_field_name, field_names + DEFAULT_COLUMN_ALIASES[role])]


def _find_option_columns(by_key: dict[str, str], *, has_gold: bool) -> tuple[str, ...]:
    """Return a sequence of columns such as A, B, C or choice0, choice1, choice2."""
    for prefix in _OPTION_PREFIXES:
        # Without a gold that selects one of them, answer1 and answer2 need not be options.
        letters_only = prefix in ("", "answer") and not has_gold
        for suffixes in _OPTION_SUFFIXES[:1] if letters_only else _OPTION_SUFFIXES:
            candidate_keys = (f"{prefix}{suffix}" for suffix in suffixes)
            if len(keys := list(takewhile(by_key.__contains__, candidate_keys))) > 1:
                return tuple(by_key[key] for key in keys)
    return ()


def _validate_question_is_complete(column: str, unused_columns: list[str], rows: Rows) -> None:
    questions = _list_texts(rows, column)
    # A "question" with few distinct values, such as "cause" and "effect", only names the task.
    is_repeated = 0 < len(set(questions)) <= len(rows) / 2
    for other in unused_columns:
        if (key := normalize_field_name(other)) in _SOLUTION_COLUMNS:
            continue
        texts = _list_texts(rows, other)
        sentences = {text for text in texts if len(text.split()) > 2}
        is_input = key in _QUESTION_PART_COLUMNS and not all(map(_IDENTIFIER.fullmatch, texts))
        if is_input or (is_repeated and len(sentences) > len(rows) / 2):
            # The context may be empty, but the question may not.
            context, question = (other, column) if len(questions) == len(rows) else (column, other)
            raise ConfigError(
                f"{column!r} seems to be incomplete without {other!r}, which would not be sent. "
                f"To send both, pass --context-column {shlex.quote(context)} --question-column "
                f"{shlex.quote(question)}, or name them as inputs in --signature. To send only "
                f"{column!r}, pass --question-column {shlex.quote(column)}."
            )


def _validate_gold_is_unique(column: str, unused_columns: list[str], rows: Rows) -> None:
    if normalize_field_name(column) != "answer":
        return
    for other in (name for name in unused_columns if normalize_field_name(name) in _GOLD_COLUMNS):
        if any(_is_conflicting_gold(row.get(other), get_cell(row, column)) for row in rows):
            raise ConfigError(
                f"{column!r} and {other!r} differ, and either may contain the gold answer. Pass "
                f"--answer-column {shlex.quote(other)} or --answer-column {shlex.quote(column)}."
            )


def _is_conflicting_gold(cell: Any, answer: Any) -> bool:
    is_url = str(cell).startswith(("http://", "https://"))
    is_equal = str(cell) == str(answer) or same_answer(cell, answer, float)
    return not (is_blank(cell) or is_url or is_equal)


def _list_texts(rows: Rows, column: str) -> list[str]:
    cells = (get_cell(row, column) for row in rows)
    return [cell for cell in cells if isinstance(cell, str) and not is_blank(cell)]

"""`load_data`: read and validate a whole dataset before any request is sent."""

import hashlib
import json
import re
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from thinktwice.core.errors import ConfigError, validate_count, validate_option
from thinktwice.core.values import format_answer
from thinktwice.evaluation.datasets.builtin import BENCHMARKS, GENERATORS
from thinktwice.evaluation.datasets.cells import LocatedRecord, enumerate_records, flatten_record
from thinktwice.evaluation.datasets.columns import HEAD_ROW_COUNT, ColumnSelector, Role
from thinktwice.evaluation.datasets.files import FileReader
from thinktwice.evaluation.datasets.options import NUMBERINGS, Numbering
from thinktwice.evaluation.datasets.outputs import OutputColumn
from thinktwice.evaluation.datasets.record_parser import parse_record
from thinktwice.evaluation.datasets.targets import (
    ScalarProfile,
    format_type_name,
    parse_number_cell,
)
from thinktwice.parsing import DecimalMark, convert_answer, get_answer_type

if TYPE_CHECKING:
    import dspy

    from thinktwice.signatures.task import SignatureLike

type Source = str | Path | Iterable[Mapping[str, Any] | dspy.Example]


@dataclass(frozen=True)
class Question:
    """One example of a dataset.

    Args:
        id: Its position in the dataset, from 1.
        inputs: The value of each input field.
        golds: The accepted values of each labelled output field.
    """

    id: int
    inputs: dict[str, Any]
    golds: dict[str, list[Any]]

    @property
    def text(self) -> str:
        """The only input, or a `name: value` line for each of several."""
        if len(self.inputs) == 1:
            return format_answer(*self.inputs.values())
        return "\n".join(f"{name}: {format_answer(value)}" for name, value in self.inputs.items())

    @property
    def gold(self) -> Any:
        """The first accepted value, a dict of them for several outputs, or None if unlabelled."""
        return unwrap_single_output({name: values[0] for name, values in self.golds.items()})

    def to_example(self) -> dspy.Example:
        """Return a `dspy.Example`. An output with several golds is also in `accepted_answers`."""
        import dspy

        outputs = {name: values[0] for name, values in self.golds.items()}
        if alternatives := {name: values for name, values in self.golds.items() if len(values) > 1}:
            outputs["accepted_answers"] = alternatives
        return dspy.Example(**self.inputs, **outputs).with_inputs(*self.inputs)


def unwrap_single_output(outputs: dict[str, Any]) -> Any:
    """Return `outputs` if it has several items, its value if it has one, and otherwise None."""
    return outputs if len(outputs) > 1 else next(iter(outputs.values()), None)


@dataclass
class Fields:
    """The fields that a dataset must supply.

    Args:
        inputs: The type of each input.
        outputs: The type of each output, which is None until it is inferred.
        optional_inputs: The inputs that have a default.
        signature: The caller's signature, if there is one.
    """

    inputs: dict[str, Any]
    outputs: dict[str, Any]
    optional_inputs: tuple[str, ...] = ()
    signature: type[dspy.Signature] | None = None

    @classmethod
    def from_signature(cls, signature: SignatureLike | None) -> Fields:
        """Read the fields of `signature`. None is `question -> answer`, which needs no DSPy."""
        if signature is None:
            return cls({"question": str}, {"answer": None})
        from thinktwice.signatures.task import Task, list_required_inputs

        def has_declared_type(name: str) -> bool:
            if not isinstance(signature, str):
                return True
            return bool(re.search(rf"\b{name}\s*:", signature.rpartition("->")[2]))

        task = Task(signature)
        input_fields = task.signature.input_fields
        required_inputs = list_required_inputs(task.signature)
        return cls(
            {name: field.annotation for name, field in input_fields.items()},
            {name: task.outputs[name] if has_declared_type(name) else None for name in task.voted},
            tuple(name for name in input_fields if name not in required_inputs),
            task.signature,
        )

    def set_answer_type(self, answer_type: Any) -> None:
        """Replace the type of the only output, unless `answer_type` is None."""
        if answer_type is None:
            return
        if len(self.outputs) > 1:
            raise ConfigError(
                f"answer_type needs a single output, but the signature has {list(self.outputs)}. "
                "Declare their types in the signature."
            )
        self.outputs = dict.fromkeys(self.outputs, answer_type)

    def set_default_output_type(self, answer_type: Any) -> None:
        """Use `answer_type` for the outputs that have no declared type."""
        self.outputs = {name: declared or answer_type for name, declared in self.outputs.items()}

    def build_signature(self, instructions: str | None) -> type[dspy.Signature]:
        """Return the signature with the outputs' types and any `instructions`."""
        import dspy

        signature = self.signature or dspy.Signature("question -> answer")
        if instructions:
            signature = signature.with_instructions(instructions)
        for name, annotation in self.outputs.items():
            declared = signature.output_fields[name].rebuild_annotation()
            if annotation != declared or not self.signature:
                signature = signature.with_updated_fields(name, annotation)
        return signature

    def make_number_profiles(self) -> dict[str, ScalarProfile]:
        """Return an empty profile for each numeric input, from which to infer its decimal mark."""
        return {
            name: ScalarProfile()
            for name, annotation in self.inputs.items()
            if get_answer_type(annotation).is_numeric
        }

    def convert_inputs(
        self, cells: Mapping[str, Any], decimal_marks: Mapping[str, DecimalMark]
    ) -> dict[str, Any]:
        """Convert the inputs of a `ParsedRecord` to their types, or raise `ConfigError`."""
        return {
            name: self._convert_input(name, cell, decimal_marks.get(name))
            for name, cell in cells.items()
        }

    def _convert_input(self, name: str, cell: Any, decimal_mark: DecimalMark | None) -> Any:
        annotation = self.inputs[name]
        if annotation in (str, Any) or (cell is None and name in self.optional_inputs):
            return cell
        value = cell
        if decimal_mark and isinstance(cell, str):
            value = parse_number_cell(cell, decimal_mark) or cell
        if cell is None or (value := convert_answer(value, annotation)) is None:
            raise ConfigError(
                f"{name} is {cell!r}, which does not match its type "
                f"({format_type_name(annotation)}). Correct it."
            )
        return value


class Data:
    """A validated dataset, as `load_data` returns it. Iterating it yields each `Question`.

    The questions are stored in a temporary file, so memory use is 8 bytes per question.

    Attributes:
        name: The name of the benchmark, the generator or the file, or "data".
        fields: The types of the inputs and outputs.
        seed: The seed of the order in which `sample_questions` yields questions.
        notes: What was decided while reading: columns, skipped lines, the decimal mark.
        instructions: The instructions of `signature`. Set it to describe the task.
        fingerprint: The SHA-256 of the questions and golds.
    """

    def __init__(self, name: str, fields: Fields, seed: int) -> None:
        self.name, self.fields, self.seed = name, fields, seed
        self.notes: list[str] = []
        self.instructions = ""
        self.fingerprint = ""
        self._outputs: dict[str, OutputColumn] = {}
        self._primary_input = ""
        self._numeric_inputs = fields.make_number_profiles()
        self._input_decimal_marks: dict[str, DecimalMark] = {}
        self._offsets = array("q")
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Question]:
        return map(self.get_question, range(1, len(self) + 1))

    def __str__(self) -> str:
        return f"{self.name}: {len(self):,} questions; answer type: {self.type_name}"

    @property
    def labelled(self) -> bool:
        """Whether any output has gold answers."""
        return bool(self._outputs)

    @property
    def answer_type(self) -> Any:
        """The type of the first output."""
        return next(iter(self.fields.outputs.values()))

    @property
    def output_type_names(self) -> dict[str, str]:
        """The name of each output's type, such as "number" or "choice of A, B"."""
        outputs = self.fields.outputs
        return {name: format_type_name(annotation) for name, annotation in outputs.items()}

    @property
    def type_name(self) -> str:
        """`output_type_names` as one string, which is `answer_type` in run.json."""
        if len(self.fields.outputs) == 1:
            return format_type_name(self.answer_type)
        return "; ".join(f"{name}: {value}" for name, value in self.output_type_names.items())

    @property
    def signature(self) -> type[dspy.Signature]:
        """The signature with the outputs' types and any `instructions`."""
        return self.fields.build_signature(self.instructions)

    def sample_questions(self, limit: int | None = None) -> Iterator[Question]:
        """Yield questions in the seeded order. A larger sample starts with every smaller one.

        Args:
            limit: The maximum number of questions, or None for all.
        """
        if limit is not None:
            validate_count("limit", limit)
        order, random = array("q", range(len(self))), Random(self.seed)
        # Python guarantees a stable sequence for `random()` only, not for `shuffle`.
        for index in range(min(limit or len(self), len(self))):
            swap_index = index + int(random.random() * (len(self) - index))
            order[index], order[swap_index] = order[swap_index], order[index]
            yield self.get_question(order[index] + 1)

    def examples(self, limit: int | None = None) -> list[dspy.Example]:
        """Return the questions as `dspy.Example`s, for DSPy's optimizers.

        Args:
            limit: The size of a seeded sample, or None for all questions in the dataset's order.
        """
        questions = self if limit is None else self.sample_questions(limit)
        return [question.to_example() for question in questions]

    def get_question(self, question_id: int) -> Question:
        """Return the question whose `id` is `question_id`, from 1 to `len(self)`."""
        self._file.seek(self._offsets[question_id - 1])
        location, input_cells, gold_cells, options = json.loads(self._file.readline())
        with prefix_errors(location):
            question_text = str(input_cells[self._primary_input])
            golds = {
                name: output.convert_golds(gold_cells[name], options, question_text)
                for name, output in self._outputs.items()
            }
            inputs = self.fields.convert_inputs(input_cells, self._input_decimal_marks)
            return Question(question_id, inputs, golds)

    def _store_records(
        self, records: Iterable[LocatedRecord], selector: ColumnSelector
    ) -> dict[str, int]:
        """Parse and store `records`. Return the maximum list length in each unused column."""
        flat_records = _flatten_records(records, selector)
        head = list(islice(flat_records, HEAD_ROW_COUNT))
        if not head:
            raise ConfigError("the data contains no questions.")
        head_rows = [row for _, row in head]
        columns = dict.fromkeys(chain.from_iterable(head_rows))
        self._primary_input = selector.primary_input
        is_text_question = self.fields.inputs[self._primary_input] is str
        layout = selector.infer_layout(head_rows, is_text_question=is_text_question)
        self._outputs = {
            name: OutputColumn(
                name,
                layout.outputs.get(name, name),
                annotation,
                is_only_output=len(self.fields.outputs) == 1,
                appends_options=layout.options_input is None,
            )
            for name, annotation in self.fields.outputs.items()
        }
        for location, row in chain(head, flat_records):
            with prefix_errors(location):
                if new_columns := [column for column in row if column not in columns]:
                    selector.validate_new_columns(layout, new_columns)
                record = parse_record(row, layout, self.fields.inputs, self.fields.outputs)
            for name, profile in self._numeric_inputs.items():
                if isinstance(cell := record.inputs.get(name), str):
                    profile.add_value(cell, location)
            question_text = str(record.inputs[self._primary_input])
            for name, output in self._outputs.items():
                output.add_gold(record.golds.get(name), record.options, question_text, location)
            self._offsets.append(self._file.tell())
            line = json.dumps([location, record.inputs, record.golds, record.options])
            self._file.write(line.encode() + b"\n")
        self.notes.append(layout.describe_columns(columns))
        return {
            column: max(
                len(cell) if isinstance(cell := row.get(column), list) else 0 for row in head_rows
            )
            for column in layout.list_unused_columns(columns)
        }

    def _resolve_types(self, unused_list_lengths: dict[str, int]) -> None:
        has_signature = self.fields.signature is not None
        for name, output in self._outputs.items():
            output.resolve_type(self.notes, unused_list_lengths, has_signature=has_signature)
            self.fields.outputs[name] = output.annotation
        unlabelled = [name for name, output in self._outputs.items() if not output.is_labelled]
        for name in unlabelled:
            del self._outputs[name]
        if not self.labelled:
            self.notes.append("Found no gold answers (see --answer-column), so nothing is scored.")
        elif unlabelled:
            self.notes.append(f"Not scored, as they have no column: {', '.join(unlabelled)}.")

    def _resolve_number_formats(
        self, delimiter: str | None, decimal_mark: DecimalMark | None, numbering: Numbering | None
    ) -> None:
        for output in self._outputs.values():
            output.resolve_number_format(self.notes, delimiter, decimal_mark, numbering)
        self._input_decimal_marks = {
            name: decimal_mark or profile.infer_decimal_mark(delimiter, self.notes)
            for name, profile in self._numeric_inputs.items()
        }

    def _compute_fingerprint(self) -> str:
        """Hash every question. This converts every cell, so it raises for any invalid one."""
        digest = hashlib.sha256()
        is_structured = not get_answer_type(self.answer_type).is_scalar
        for question in self:
            is_scalar = sum(map(len, question.golds.values())) <= 1 and not is_structured
            gold = question.gold if is_scalar else format_answer(question.golds)
            digest.update(json.dumps([question.text, gold], default=str).encode())
        return digest.hexdigest()


def load_data(
    source: Source,
    *,
    signature: SignatureLike | None = None,
    answer_type: Any = None,
    seed: int = 0,
    split: str | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    context_column: str | None = None,
    options_column: str | None = None,
    decimal: DecimalMark | None = None,
    gold_numbers: Numbering | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
) -> Data:
    """Read and validate a dataset.

    Column names are matched without case, spaces or punctuation. These layouts need no option:

    - Options are a list, `red|blue`, or columns such as `A`, `B` or `choice0`, `choice1`. They are
      lettered and appended to the question. A gold is an option's label, text or index, or several.
    - Chat messages with `role` and `content` become one text. A final `assistant` message is the
      gold, and is not sent.
    - In SQuAD's nesting, each question has its paragraph as context.
    - In a list of golds, any is correct, unless the output's type or name says that it is a list.
    - In a worked solution, the gold follows `####` or is the boxed expression.
    - With several outputs, an empty cell is None.

    The inferred type is a number (`3/4`, `$1,200`, `9 (apples)`; `25%` is 25 and `($5.00)` is -5),
    a boolean, a choice of letters, a record or a list for JSON, `Math` for LaTeX, or else text, as
    for codes such as `02134`. A few repeated texts are a choice if their column is `label`,
    `category`, `intent` or an output of `signature`. Columns are selected from the first 100
    records.

    Args:
        source: A name in `BENCHMARKS` or `GENERATORS`; the path of a CSV, TSV, JSON, JSON Lines,
            Parquet or xlsx file; or an iterable of dicts or `dspy.Example`s.
        signature: Its fields are matched to columns by name. Defaults to `question -> answer`.
        answer_type: The type of the only output. An undeclared type is inferred from the golds.
        seed: The seed of the sampling order, and of a generator's questions.
        split: The split of a benchmark, such as "train". Defaults to the one that it is scored on.
        question_column: The column of the question. Any column may be a path, such as
            `outer.0.inner`, and is by default found by its common names.
        answer_column: The column of the gold answer.
        context_column: The column of text that precedes the question.
        options_column: The column of multiple-choice options.
        decimal: The decimal mark of numeric cells. Inferred by default.
        gold_numbers: Whether an integer gold is an option's index ("from-0" or "from-1") or its
            text ("text"). Inferred by default.
        sheet: The worksheet of an xlsx file. Defaults to the only one that has questions.
        encoding: The encoding of a text file.

    Returns:
        The questions, with their inputs and golds converted to the fields' types.

    Raises:
        ConfigError: The data is invalid or ambiguous. The message has the line and the fix.
    """
    validate_option("decimal", decimal, (None, "point", "comma"))
    validate_option("gold_numbers", gold_numbers, (None, *NUMBERINGS))
    fields = Fields.from_signature(signature)
    fields.set_answer_type(answer_type)
    columns: dict[Role, str | None] = {
        "question": question_column,
        "answer": answer_column,
        "context": context_column,
        "options": options_column,
    }
    selector = ColumnSelector(
        requested={role: column for role, column in columns.items() if column},
        inputs=tuple(fields.inputs),
        outputs=tuple(fields.outputs),
        optional_inputs=fields.optional_inputs,
    )
    data = Data(Path(source).name if isinstance(source, str | Path) else "data", fields, seed)
    records: Iterable[LocatedRecord]
    if is_benchmark := isinstance(source, str) and source in BENCHMARKS:
        benchmark = BENCHMARKS[data.name]
        records = benchmark.load_records(split, data.notes)
        fields.set_default_output_type(benchmark.answer_type)
    elif not isinstance(source, str | Path):
        records = enumerate_records(source)
    elif source in GENERATORS:
        generate_rows, default_type = GENERATORS[data.name]
        records = enumerate_records(generate_rows(Random(seed)))
        fields.set_default_output_type(default_type)
    elif Path(source).is_file():
        records = FileReader(Path(source), selector, sheet, encoding, data.notes)
    else:
        names = ", ".join([*BENCHMARKS, *GENERATORS])
        raise ConfigError(f"{str(source)!r} is neither a file nor one of: {names}.")
    with prefix_errors(data.name):
        if split and not is_benchmark:
            raise ConfigError(f"split is {split!r}, but only a benchmark has splits. Omit --split.")
        data._resolve_types(data._store_records(records, selector))
        delimiter = records.delimiter if isinstance(records, FileReader) else ","
        data._resolve_number_formats(delimiter, decimal, gold_numbers)
        data.fingerprint = data._compute_fingerprint()
    return data


def _flatten_records(
    records: Iterable[LocatedRecord], selector: ColumnSelector
) -> Iterator[LocatedRecord]:
    for location, record in records:
        with prefix_errors(location):
            cells = flatten_record(record, selector.requested.values())
        yield location, cells


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prepend `location` to the message of a `ConfigError`."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{location}: {error}") from error.__cause__

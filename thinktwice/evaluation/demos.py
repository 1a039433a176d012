"""Select the rows for `demos=N`, and compile them into programs with `dspy.LabeledFewShot`."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice

import dspy

from thinktwice.core.errors import ConfigError
from thinktwice.core.module_tree import list_predictors, list_submodules
from thinktwice.evaluation.configurations import Configuration
from thinktwice.evaluation.datasets.loading import Data, Question
from thinktwice.evaluation.records import MethodEntry, get_held_out_ids
from thinktwice.modules import ExecutionVote, MathPrompter, ProgramOfThought, RStar
from thinktwice.parsing import get_answer_type
from thinktwice.programs import Calibrated, get_signature
from thinktwice.signatures.task import Task


def add_demos(
    configurations: list[Configuration],
    data: Data,
    limit: int | None,
    stored_entries: list[MethodEntry],
) -> list[Configuration]:
    """Return `configurations`, with the demos that each requests compiled into its program.

    A run has one sequence of demos, and `demos=N` takes its first N. The sequence starts with the
    stored one, so it does not change when the run resumes with other methods or another `limit`.

    Args:
        configurations: The configurations of this call.
        data: The dataset.
        limit: The size of the scored sample, or None for all questions.
        stored_entries: The entries of run.json for the same `data`.
    """
    if not (count := max(configuration.demo_count for configuration in configurations)):
        return configurations
    ids_by_input = defaultdict(list)
    for question in data:
        ids_by_input[_hash_input(question)].append(question.id)
    demos = _select_demos(data, count, limit, stored_entries)
    if len(demos) < count or len(ids_by_input) <= count:
        max_count = min(len(demos), len(ids_by_input) - 1)
        raise ConfigError(
            f"demos={count} needs {count} distinct questions with gold answers, and another "
            f"question to score, but {data.name} allows at most demos={max_count}. Lower demos, "
            "or add labelled rows."
        )

    def compile_configuration(configuration: Configuration) -> Configuration:
        own_demos = demos[: configuration.demo_count]
        return replace(
            configuration,
            program=_compile_program(configuration, own_demos),
            demo_ids=[demo.id for demo in own_demos],
            held_out_ids=sorted(i for demo in own_demos for i in ids_by_input[_hash_input(demo)]),
        )

    return [compile_configuration(item) if item.demo_count else item for item in configurations]


def _select_demos(
    data: Data, count: int, limit: int | None, stored_entries: list[MethodEntry]
) -> list[Question]:
    """Extend the stored demos to at most `count` labelled questions with distinct inputs.

    The order of preference is: an input outside every scored sample, then a label
    that no demo has, then the end of the seeded order, which a larger sample reaches last.
    """
    stored_ids = max((entry.get("demos", []) for entry in stored_entries), key=len, default=[])
    held_out_ids = get_held_out_ids(stored_entries)
    sample_size = max([limit or len(data), *(entry["asked"] for entry in stored_entries)])
    demos = {_hash_input(demo): demo for demo in map(data.get_question, stored_ids)}
    label_names = [
        name
        for name, annotation in data.fields.outputs.items()
        if get_answer_type(annotation).is_categorical
    ]

    def get_labels(question: Question) -> set[tuple[str, object]]:
        return {(name, question.golds[name][0]) for name in label_names if name in question.golds}

    order = [(question.id, _hash_input(question)) for question in data.sample_questions()]
    scorable = (input_hash for question_id, input_hash in order if question_id not in held_out_ids)
    sampled_inputs = set(islice(scorable, sample_size))
    covered_labels = {label for demo in demos.values() for label in get_labels(demo)}
    for is_sampled in (False, True):
        for needs_new_label in (True, False) if label_names else (False,):
            for question_id, input_hash in reversed(order):
                if len(demos) >= count:
                    return list(demos.values())
                if input_hash in demos or (input_hash in sampled_inputs) != is_sampled:
                    continue
                question = data.get_question(question_id)
                is_labelled = any(golds[0] is not None for golds in question.golds.values())
                if is_labelled and not (needs_new_label and get_labels(question) <= covered_labels):
                    demos[input_hash] = question
                    covered_labels |= get_labels(question)
    return list(demos.values())


def _hash_input(question: Question) -> int:
    """Return a hash that is equal for inputs that differ only in case or whitespace."""
    return hash(tuple(question.text.casefold().split()))


def _compile_program(configuration: Configuration, demos: list[Question]) -> dspy.Module:
    program, label = configuration.program, configuration.method
    if any(isinstance(module, Calibrated) for module in list_submodules(program)):
        raise ConfigError(
            f"{label}: new demos would invalidate the program's calibration. Omit demos, or pass "
            "the uncalibrated method."
        )
    if isinstance(program, ExecutionVote | MathPrompter | ProgramOfThought | RStar):
        raise ConfigError(
            f"{label}: {type(program).__name__} needs worked solutions as demos, and the data has "
            "only answers. Omit demos, or compile it with dspy.BootstrapFewShot from Python."
        )
    examples = [_make_example(configuration, demo) for demo in demos]
    compiled: dspy.Module = dspy.LabeledFewShot(len(examples)).compile(
        program, trainset=examples, sample=False
    )
    predictors = list_predictors(compiled)
    for predictor, original in zip(predictors, list_predictors(program), strict=True):
        predictor.lm = original.lm  # The optimizer resets it.
    names = set(examples[0].keys())
    if not any(
        predictor.demos == examples
        and names & predictor.signature.input_fields.keys()
        and names & predictor.signature.output_fields.keys()
        for predictor in predictors
    ):
        raise ConfigError(
            f"{label} has no uncompiled predictor with an input and an output among the data's "
            f"fields ({', '.join(examples[0].keys())}), so it would ignore its demos. Omit demos, "
            "or pass its field names with --signature."
        )
    return compiled


def _make_example(configuration: Configuration, question: Question) -> dspy.Example:
    """Return `question` with its first golds, under the program's field names."""
    inputs = configuration.get_inputs(question)
    outputs = {name: golds[0] for name, golds in question.golds.items()}
    if signature := get_signature(configuration.program):
        names = Task(signature).voted
        if len(names) == len(outputs) == 1 and outputs.keys().isdisjoint(signature.output_fields):
            outputs = {names[0]: question.gold}
    return dspy.Example(**inputs, **outputs).with_inputs(*inputs)

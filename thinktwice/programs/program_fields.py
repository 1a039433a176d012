"""Infer a program's signature and inputs, and map a dataset's inputs to them."""

from collections.abc import Iterable
from inspect import Parameter
from typing import Any, ForwardRef

import dspy

from thinktwice.core.errors import ConfigError
from thinktwice.modules import MultiChainVote
from thinktwice.parsing import get_task_answer_type
from thinktwice.programs.calibrated import Calibrated
from thinktwice.programs.cascade import Cascade
from thinktwice.reasoning import Method, get_own_signature
from thinktwice.signatures.annotations import get_parameters
from thinktwice.signatures.task import Task, list_required_inputs


def get_signature(program: Any) -> type[dspy.Signature] | None:
    """Return the signature of `program`, or None if it has a user-defined `forward`."""
    if isinstance(program, Calibrated):
        return get_signature(program.program)
    if isinstance(program, Cascade):
        return get_signature(program.stages[0])
    if isinstance(program, Method) and (solvers := getattr(program, "solvers", None)):
        return get_own_signature(program) or get_signature(solvers[0])
    return get_own_signature(program)


def infer_signature(programs: Iterable[Any], first_record: Any) -> Any:
    """Infer the signature with which to read a dataset.

    Args:
        programs: The programs to evaluate. The first one that has a signature decides.
        first_record: The dataset's first record, whose fields are used otherwise.

    Returns:
        A signature or its text, or None for `question -> answer`.
    """
    for program in programs:
        if signature := get_signature(program):
            task = Task(signature)
            inputs, outputs = list(signature.input_fields), task.voted
            has_default_names = (inputs, outputs) == (["question"], ["answer"])
            is_default = has_default_names and get_task_answer_type(task).is_scalar
            return None if is_default else signature
    if getattr(first_record, "_input_keys", None):
        inputs, outputs = first_record.inputs().keys(), first_record.labels().keys()
        if inputs != ["question"] and outputs:
            outputs = ["answer"] if "answer" in outputs else outputs
            return f"{', '.join(inputs)} -> {', '.join(outputs)}"
    for program in programs:
        if (required := _inspect_inputs(program)[0]) and required != ["question"]:
            other_names = [
                name for name in getattr(first_record, "keys", list)() if name not in required
            ]
            return (
                f"{', '.join(required)} -> {other_names[0] if len(other_names) == 1 else 'answer'}"
            )
    return None


def map_input_names(label: str, program: Any, provided: list[str]) -> dict[str, str]:
    """Return the program's name for each input of a dataset, or raise `ConfigError`.

    DSPy's modules only warn of a missing input, and would be scored on an empty prompt.

    Args:
        label: The program's name, for messages.
        program: A DSPy module, or a function.
        provided: The names of the dataset's inputs.
    """
    required, accepted = _inspect_inputs(program)
    if {*required} <= {*provided} and (accepted is None or {*provided} <= {*accepted}):
        return {name: name for name in provided}
    if len(required) == len(provided) == 1:
        return {provided[0]: required[0]}
    raise ConfigError(
        f"{label} takes {', '.join(required) or 'no input'}, "
        f"but the data gives {', '.join(provided)}. "
        f'Pass a signature, as in --signature "{", ".join(required or provided)} -> answer".'
    )


def get_forward_types(program: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the types of the required, and of the optional, parameters of a user's `forward`.

    A parameter whose annotation is absent or cannot be resolved has the type `Any`.
    """
    if isinstance(program, Calibrated):
        return get_forward_types(program.program)
    if isinstance(program, Cascade):
        return get_forward_types(program.stages[0])
    if isinstance(program, MultiChainVote):
        return get_forward_types(program.solvers[0])
    required: dict[str, Any] = {}
    optional: dict[str, Any] = {}
    for p in [] if get_signature(program) else _list_parameters(program):
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            is_typed = not (p.annotation is p.empty or isinstance(p.annotation, str | ForwardRef))
            (required if p.default is p.empty else optional)[p.name] = (
                p.annotation if is_typed else Any
            )
    return required, optional


def _list_parameters(program: Any) -> list[Parameter]:
    forward = getattr(type(program), "forward", None) or getattr(type(program), "aforward", None)
    return [*get_parameters(forward or program).values()][bool(forward) :]


def _inspect_inputs(program: Any) -> tuple[list[str], list[str] | None]:
    """Return the required input names, and all accepted ones, or None if it accepts any."""
    if signature := get_signature(program):
        return list_required_inputs(signature), [*signature.input_fields]
    if not callable(program):
        return [], None
    parameters = _list_parameters(program)
    keyword_parameters = [
        p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    ]
    accepts_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    required = [p.name for p in keyword_parameters if p.default is p.empty]
    return required, None if accepts_any else [p.name for p in keyword_parameters]

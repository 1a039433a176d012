"""Build the program and the oracle of a job, each with the identity that resuming must match."""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

import dspy

from thinktwice.backends import get_model_identity, load_lm
from thinktwice.backends.identity import get_api_key
from thinktwice.core.errors import ConfigError, validate_type
from thinktwice.core.module_tree import list_predictors, list_submodules
from thinktwice.core.redaction import list_secrets, remove_credentials
from thinktwice.evaluation.batch.oracle_program import validate_lm_override
from thinktwice.evaluation.batch.values import has_json_schema
from thinktwice.evaluation.batch.variables import Variable
from thinktwice.evaluation.configurations import (
    MethodLike,
    ModelLike,
    build_program,
    is_program_file,
)
from thinktwice.evaluation.datasets.loading import Fields
from thinktwice.evaluation.store import LEGACY_DIGEST_KEY
from thinktwice.programs import Calibrated, get_revisions, get_signature, map_input_names
from thinktwice.programs.cascade import list_stages
from thinktwice.serialization.identity import (
    compute_digest,
    compute_program_digest,
    compute_run_digest,
)
from thinktwice.serialization.types import get_json_schema
from thinktwice.signatures.annotations import get_parameters
from thinktwice.signatures.task import SignatureLike, Task

_DSPY_ATTRIBUTES = ("history", "callbacks")


@dataclass(frozen=True)
class JobProgram:
    """A program on a model.

    Args:
        module: The module or function to call.
        lm: Its default model, or None if it needs none.
        overrides_lm: Whether `lm` also replaces the models that its predictors have.
        identity: What must be unchanged for stored answers to be reused.
        input_names: The module's name for each input of the job.
        variables: The variables and attributes of the user's code, which `identity` may omit.
    """

    module: Any
    lm: dspy.BaseLM | None
    overrides_lm: bool
    identity: dict[str, Any]
    input_names: dict[str, str]
    variables: list[Variable]

    @cached_property
    def stage_lms(self) -> list[list[dspy.BaseLM]]:
        """The models of each stage. A program that is not a `Cascade` has one stage."""
        if self.overrides_lm:
            return [[self.lm]]
        with dspy.context(lm=self.lm):
            stages = [stage.list_lms() for stage in list_stages(_unwrap_calibrated(self.module))]
        return [lms or [self.lm] * bool(self.lm) for lms in stages]

    @cached_property
    def lms(self) -> list[dspy.BaseLM]:
        """Each model that it is known to use, once."""
        return list({id(lm): lm for lms in self.stage_lms for lm in lms}.values())

    def get_model_name(self, stage_index: int = 0) -> str | None:
        """Return the names of the models of a stage, or None if it has none."""
        lms = self.stage_lms[stage_index if len(self.stage_lms) > 1 else 0]
        return ", ".join(dict.fromkeys(lm.model for lm in lms)) or None

    def to_entry(self) -> dict[str, Any]:
        """Return its unredacted entry of job.json."""
        models = [get_model_identity(lm) for lm in self.lms]
        lm, *other_lms = models or [{"model": None, "settings": {}}]
        lms = [*self.identity.get("lms", ()), *other_lms]
        return {"program": {**self.identity, "lms": lms}, "lm": lm}

    def list_secrets(self) -> list[str]:
        """Return the strings to remove from its errors before they are stored."""
        entries = [self.to_entry()]
        for lm in self.lms:  # An identity has no credentials, but a user's exception may.
            names = lm.kwargs.keys() - remove_credentials(lm.kwargs).keys()
            settings = {name: lm.kwargs[name] for name in names} | {"api_key": get_api_key(lm)}
            entries.append({"program": {}, "lm": {"settings": settings}})
        return list_secrets(entries)


def build_job_program(
    program: MethodLike,
    model: ModelLike | None,
    signature: SignatureLike | None,
    answer_type: Any,
    instructions: str | None,
) -> tuple[JobProgram, Fields]:
    """Return the program, and the fields of the job. An output of unknown type is `Any`."""
    if not callable(program):
        validate_type("program", program, str, "a DSPy module, a function or a method's name")
    fields = Fields.from_signature(signature)
    fields.set_answer_type(answer_type)
    untyped_names = [name for name, annotation in fields.outputs.items() if annotation is None]
    fields.set_default_output_type(str)
    fields.signature = fields.build_signature(instructions)
    module, identity, demo_count = build_program(program, fields.signature)
    if demo_count:
        raise ConfigError(
            f"demos={demo_count} needs labelled rows. Save a program with `thinktwice eval --save`."
        )
    own_signature = fields.signature if "name" in identity else get_signature(module)
    if instructions and instructions != getattr(own_signature, "instructions", None):
        raise ConfigError(
            "instructions cannot be applied to a program that is already built. Put them in its "
            "signature."
        )
    if signature is None and own_signature:
        fields = Fields.from_signature(own_signature)
        fields.set_answer_type(answer_type)
        untyped_names = []
    elif signature is None:
        fields.inputs, fields.signature = _get_parameter_types(module) or fields.inputs, None
    own_types = Task(own_signature).outputs if own_signature else {}
    fields.outputs |= {name: own_types.get(name, Any) for name in untyped_names}
    return _bind_model(module, identity, fields, model), fields


def build_oracle(oracle: Any, program: JobProgram, fields: Fields) -> JobProgram:
    """Return `oracle` if it is a module or its file, and otherwise `program` on that model."""
    is_file = isinstance(oracle, str) and is_program_file(oracle)
    if isinstance(oracle, str | dspy.BaseLM) and not is_file:
        # A calibration and a cascade's routing apply only to the models that they were built for.
        module = list_stages(_unwrap_calibrated(program.module))[-1].module
        validate_lm_override(module)
        return _bind_model(module, program.identity, fields, oracle, overrides_lm=True)
    if not (is_file or callable(oracle)):
        raise ConfigError(f"oracle must be a module, an LM or a model's name, not {oracle!r}.")
    module, identity, _ = build_program(oracle, fields.build_signature(None))
    return _bind_model(module, identity, fields, dspy.settings.lm or program.lm)


def _bind_model(
    module: Any,
    identity: dict[str, Any],
    fields: Fields,
    model: ModelLike | None,
    *,
    overrides_lm: bool = False,
) -> JobProgram:
    validate_type("model", model, str | dspy.BaseLM | None, "an LM or a model's name")
    lm = load_lm(model) if isinstance(model, str) else model or dspy.settings.lm
    stages = list_stages(_unwrap_calibrated(module))
    predictors = (
        item for stage in stages if not stage.lm for item in list_predictors(stage.module)
    )
    if lm is None and any(predictor.lm is None for predictor in predictors):
        lm = load_lm()
    annotations = {**fields.inputs, **fields.outputs}
    parts = list(_describe_code(module, set()))
    variables = [part for part in parts if isinstance(part, Variable)]
    definition = [part for part in parts if not isinstance(part, Variable)]
    identity = identity | {
        "revisions": get_revisions(module),
        "fields": _compute_short_digest({k: _describe_type(v) for k, v in annotations.items()}),
        "definition": _compute_short_digest(definition),
    }
    identity.pop(LEGACY_DIGEST_KEY, None)
    identity.pop("thinktwice", None)  # With equal revisions, the release does not affect answers.
    label = getattr(module, "__name__", type(module).__name__)
    input_names = map_input_names(label, module, list(fields.inputs))
    return JobProgram(module, lm, overrides_lm, identity, input_names, variables)


def _unwrap_calibrated(module: Any) -> Any:
    return module.program if isinstance(module, Calibrated) else module


def _get_parameter_types(program: Any) -> dict[str, Any]:
    """Return the type of each required parameter of a user's module or function."""
    function = program
    if not (inspect.isroutine(program) or isinstance(program, partial)):
        names = ("forward", "aforward", "__call__")
        name = next(name for name in names if hasattr(type(program), name))
        function = MethodType(getattr(type(program), name), program)
    annotations: dict[str, Any] = {}
    with suppress(NameError, TypeError):  # A name that is imported only for type checking
        annotations = inspect.get_annotations(function, eval_str=True)
        annotations = {name: item for name, item in annotations.items() if has_json_schema(item)}
    return {
        item.name: annotations.get(item.name, str if item.name == "question" else Any)
        for item in get_parameters(function).values()
        if item.default is item.empty and item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
    }


def _compute_short_digest(description: Any) -> str:
    return f"fingerprint:{compute_digest(description)[:32]}"


def _describe_type(annotation: Any) -> Any:
    return "any" if annotation is Any else get_json_schema(annotation)


def _describe_code(value: Any, visited_ids: set[int]) -> Iterator[Any]:
    """Yield what `compute_run_digest` omits: output types, and the user's code in `value`.

    For a function it covers the bytecode, and the functions, modules and constants that it names.
    It also yields a `Variable` for each name whose value may be data.
    """
    if isinstance(value, str | int | float | tuple):
        yield compute_run_digest(value)
        return
    if id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    children: list[Any] = []
    if isinstance(value, dspy.BaseLM | type(dspy.Signature)):
        yield compute_run_digest(value)
    elif isinstance(value, partial):
        yield compute_run_digest([value.args, value.keywords])
        children = [value.func]
    elif inspect.ismethod(value):
        children = [value.__func__, value.__self__]
    elif isinstance(value, dspy.Module):
        yield [compute_run_digest(value), compute_program_digest(value)]
        for module in list_submodules(value):
            values = (item for name, item in vars(module).items() if name[0] != "_")
            children += [type(module), *filter(inspect.isroutine, values)]
            if _is_users_code(module):
                yield from _list_public_attributes(module)
    elif not _is_users_code(value):
        return
    elif isinstance(value, type):
        yield from _list_public_attributes(value)
        members = map(_unwrap_descriptor, vars(value).values())
        children = [*filter(inspect.isfunction, members), *value.__bases__]
    elif isinstance(value, FunctionType):
        defaults = [value.__defaults__, value.__kwdefaults__]
        yield [_describe_constant(value.__code__), compute_run_digest(defaults)]
        variables = _list_referenced_variables(value)
        yield from variables
        children = _select_definitions(variables, value)
    else:  # An instance of the user's class, which is callable or has a bound method in use
        yield from _list_public_attributes(value)
        attributes = sorted(getattr(value, "__dict__", {}).items())
        children = [type(value), *(item for _, item in attributes if _is_definition(item))]
    for child in children:
        yield from _describe_code(child, visited_ids)


def _list_public_attributes(owner: Any) -> list[Variable]:
    namespace = getattr(owner, "__dict__", {})
    names = (name for name in namespace if name[0] != "_" and name not in _DSPY_ATTRIBUTES)
    return [Variable(namespace, name) for name in names]


def _unwrap_descriptor(member: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _list_referenced_variables(function: FunctionType) -> list[Variable]:
    """Return the outer variables that `function` reads and does not assign."""
    nonlocals = inspect.getclosurevars(function).nonlocals
    instructions = list(_iterate_instructions(function.__code__))

    def select_names(*opnames: str) -> set[str]:
        return {item.argval for item in instructions if item.opname in opnames}

    names = select_names("LOAD_GLOBAL") | set(function.__code__.co_freevars)
    names -= select_names("STORE_GLOBAL", "STORE_DEREF")
    variables = [
        Variable(nonlocals if name in nonlocals else function.__globals__, name)
        for name in sorted(names)
    ]
    attribute_names = sorted(select_names("LOAD_ATTR") - select_names("STORE_ATTR"))
    modules = set()
    for namespace, name in variables:  # It grows, to follow `package.helpers.clean(text)`.
        value = namespace.get(name)
        if inspect.ismodule(value) and not _is_installed(value) and value not in modules:
            modules.add(value)
            variables += [Variable(vars(value), key) for key in attribute_names]
    return [variable for variable in variables if variable.name in variable.namespace]


def _select_definitions(variables: list[Variable], function: FunctionType) -> list[Any]:
    """Return those values of `variables` that are constants, DSPy objects or the user's code."""
    values = [namespace[name] for namespace, name in variables]
    values = [inspect.unwrap(value) if inspect.isroutine(value) else value for value in values]
    return [
        value
        for value in values
        if _is_definition(value)
        or (isinstance(value, FunctionType | type) and not _is_installed(value))
        or (inspect.isfunction(value) and value.__module__ == function.__module__)
    ]


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code`, and of its lambdas, generators and inner functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _is_installed(value: Any) -> bool:
    """Return whether `value` is from thinktwice, the standard library or site-packages."""
    module = inspect.getmodule(value)
    if module is None:
        return False
    directories = Path(getattr(module, "__file__", None) or "").parts
    is_library = module.__name__.partition(".")[0] in {"thinktwice", *sys.stdlib_module_names}
    return is_library or not {"site-packages", "dist-packages"}.isdisjoint(directories)


def _is_definition(value: Any) -> bool:
    dspy_types = (dspy.Module, dspy.BaseLM, type(dspy.Signature))
    return isinstance(value, (str, int, float, tuple, *dspy_types))


def _is_users_code(value: Any) -> bool:
    package = str(getattr(value, "__module__", "builtins")).partition(".")[0]
    return package not in ("builtins", "dspy", "thinktwice")


def _describe_constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, *map(_describe_constant, value.co_consts)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

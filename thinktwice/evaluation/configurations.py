"""Build the (method, model) pairs of a run, each with the identity that resuming must match."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dspy

from thinktwice.backends import get_model_identity, load_lm
from thinktwice.core.errors import ConfigError, validate_count, validate_option
from thinktwice.evaluation.datasets.loading import Question
from thinktwice.evaluation.records import ConfigurationKey, MethodEntry
from thinktwice.evaluation.store import LEGACY_DIGEST_KEY, redact_method
from thinktwice.programs import (
    BASELINES,
    METHODS,
    build_method,
    get_revisions,
    hash_imported_files,
    hash_method_source,
    load,
    load_from_file,
    map_input_names,
    parse_setting_list,
)
from thinktwice.serialization.identity import compute_run_digest
from thinktwice.signatures.annotations import get_parameters
from thinktwice.signatures.task import GENERATION_SETTINGS, get_own_instructions

type OneOrMany[T] = T | Sequence[T] | Set[T] | Mapping[str, T]  # A mapping's keys are labels.
type MethodLike = str | Callable[..., Any]  # A DSPy module is callable.
type ModelLike = str | dspy.BaseLM

_FILE_REFERENCE = re.compile(r"(?P<file>.+\.py)(?::(?P<name>\w+))?(?::(?P<settings>.*))?")
_SAVED_PROGRAM = re.compile(r"(?P<file>.+\.json)(?::(?P<settings>demos=[^,]*))?")


@dataclass(frozen=True, eq=False)
class Configuration:
    """One method on one model.

    Args:
        method: The method's label.
        model: The model's label.
        program: The module or function to call.
        lm: The LM to call it with.
        program_identity: What must be unchanged for stored results of `program` to be reused.
        lm_identity: The same for `lm`.
        input_names: The program's name for each of the dataset's inputs.
        demo_count: The N of the method's `demos=N`.
        demo_ids: The questions that `add_demos` compiled into `program`, in prompt order.
        held_out_ids: Those questions, and their duplicates.
    """

    method: str
    model: str
    program: Any
    lm: Any
    program_identity: dict[str, Any]
    lm_identity: dict[str, Any]
    input_names: dict[str, str]
    demo_count: int = 0
    demo_ids: list[int] = field(default_factory=list)
    held_out_ids: list[int] = field(default_factory=list)

    @property
    def key(self) -> ConfigurationKey:
        return self.method, self.model

    def get_inputs(self, question: Question) -> dict[str, Any]:
        """Return the keyword arguments that `program` takes for `question`."""
        return {self.input_names[name]: value for name, value in question.inputs.items()}

    def to_entry(self, question_count: int) -> MethodEntry:
        """Return its unredacted entry of run.json, for a sample of `question_count` questions."""
        entry = MethodEntry(
            method=self.method,
            model=self.model,
            asked=question_count,
            program=self.program_identity,
            lm=self.lm_identity,
        )
        if self.demo_ids:
            entry["demos"], entry["held_out"] = self.demo_ids, self.held_out_ids
        return entry


def build_configurations(
    methods: OneOrMany[MethodLike], models: OneOrMany[ModelLike], signature: type[dspy.Signature]
) -> list[Configuration]:
    """Pair every method with every model. A method that is given by name gets `signature`."""
    lms = {
        label: load_lm(model) if isinstance(model, str) else model
        for label, model in _assign_labels("models", models, lambda lm: lm.model).items()
    }
    programs = {
        label: build_program(method, signature) for label, method in _label_methods(methods).items()
    }
    return [
        Configuration(
            method=method,
            model=model,
            program=program,
            lm=lm,
            program_identity=identity | {"revisions": get_revisions(program)},
            lm_identity=get_model_identity(lm),
            input_names=map_input_names(method, program, list(signature.input_fields)),
            demo_count=demo_count,
        )
        for model, lm in lms.items()
        for method, (program, identity, demo_count) in programs.items()
    ]


def list_prebuilt_programs(methods: OneOrMany[MethodLike]) -> list[Any]:
    """Return the programs in `methods` that need no signature: saved files, then objects."""
    values = _label_methods(methods).values()
    matches = (_SAVED_PROGRAM.fullmatch(method) for method in values if isinstance(method, str))
    paths = [match["file"] for match in matches if match]
    return [*map(load, paths), *(method for method in values if not isinstance(method, str))]


def is_program_file(method: str) -> bool:
    """Return whether `method` has the form `FILE.json` or `FILE.py:NAME`."""
    return bool(_SAVED_PROGRAM.fullmatch(method) or _FILE_REFERENCE.fullmatch(method))


def restore_model_labels(
    configurations: list[Configuration], stored_entries: list[MethodEntry]
) -> list[Configuration]:
    """Give each model the label that `stored_entries` has for it, such as its profile's name."""
    labels_in_use = {configuration.model for configuration in configurations}

    def restore_label(configuration: Configuration) -> Configuration:
        aliases = {configuration.lm.model, getattr(configuration.lm, "profile", None)}
        if configuration.lm.model.startswith("local/"):  # The default model differs by release.
            aliases.add("local")
        lm_identity = redact_method(configuration.to_entry(0))["lm"]
        stored_labels = [
            entry["model"]
            for entry in stored_entries
            if entry["lm"] == lm_identity and entry["model"] in aliases
        ]
        if (
            configuration.model in aliases
            and stored_labels
            and labels_in_use.isdisjoint(stored_labels)
        ):
            return replace(configuration, model=stored_labels[0])
        return configuration

    return [restore_label(configuration) for configuration in configurations]


def _label_methods(methods: OneOrMany[MethodLike]) -> dict[str, Any]:
    return _assign_labels("methods", methods, lambda program: type(program).__name__)


def _assign_labels(parameter: str, values: Any, get_label: Callable[[Any], str]) -> dict[str, Any]:
    """Return `values` by label. A string is its own label, and an object's is from `get_label`."""
    if isinstance(values, Mapping) and values:
        return dict(values)
    if isinstance(values, set | frozenset):
        values = sorted(values, key=str)
    items = list(values) if isinstance(values, list | tuple | Mapping) else [values]
    labels = [item if isinstance(item, str) else get_label(item) for item in items]
    if not labels or len(set(labels)) < len(labels):
        raise ConfigError(
            f"{parameter} must have at least one item, and each label only once, not {labels}. "
            "From Python, a dict such as {'before': a, 'after': b} sets the labels."
        )
    return dict(zip(labels, items, strict=True))


def build_program(method: MethodLike, signature: Any) -> tuple[Any, dict[str, Any], int]:
    """Return the program, its identity, and the number of demos to add to it."""
    identity: dict[str, Any] = {"thinktwice": version("thinktwice")}
    if instructions := get_own_instructions(signature):
        identity["instructions"] = instructions
    if not isinstance(method, str):
        return method, identity | _compute_digests(method), 0
    if match := _SAVED_PROGRAM.fullmatch(method):
        path, demo_count = (
            Path(match["file"]),
            _pop_demo_count(parse_setting_list(match["settings"])),
        )
        return load(path), identity | _compute_digests(path.read_bytes().hex()), demo_count
    if match := _FILE_REFERENCE.fullmatch(method):
        path, settings = Path(match["file"]), parse_setting_list(match["settings"])
        program, demo_count = _load_user_program(path, match["name"], signature, settings)
        identity["imports"] = hash_imported_files(path)
        return program, identity | _compute_digests([path.read_bytes().hex(), program]), demo_count
    name, _, settings_text = method.partition(":")
    settings = parse_setting_list(settings_text)
    demo_count = _pop_demo_count(settings)
    validate_option("The method", name, [*METHODS, *BASELINES])
    if name in BASELINES:
        for setting in settings:
            validate_option(f"A setting of {name}", setting, GENERATION_SETTINGS)
        program = BASELINES[name](signature, **settings)
    else:
        program = build_method(name, signature, **settings)
        if source_hashes := hash_method_source(name):  # Only a user's method has any.
            identity["imports"] = source_hashes
    # A setting may name a second model, whose profile can change between runs.
    attributes = (
        value for _, module in program.named_sub_modules() for value in vars(module).values()
    )
    lms = [get_model_identity(value) for value in attributes if isinstance(value, dspy.BaseLM)]
    return program, {**identity, "name": name, "settings": settings, "lms": lms}, demo_count


def _pop_demo_count(settings: dict[str, Any]) -> int:
    """Remove `demos=N` from `settings`, and return N. A list of demos is for the constructor."""
    if isinstance(settings.get("demos", []), list):
        return 0
    demo_count: int = settings.pop("demos")
    validate_count("demos", demo_count, minimum=0)
    return demo_count


def _load_user_program(
    path: Path, name: str | None, signature: Any, settings: dict[str, Any]
) -> tuple[dspy.Module, int]:
    """Return the program and its demo count, which is 0 if it defines its own `demos` parameter."""
    if not path.is_file() or not name:
        raise ConfigError(f"Pass your program as FILE.py:NAME; {path} must exist and define NAME.")
    definition = load_from_file(path, name)
    if isinstance(definition, dspy.Module):
        demo_count = _pop_demo_count(settings)
        if not settings:
            return definition, demo_count
    if inspect.isclass(definition) or inspect.isfunction(definition):
        function = definition.__init__ if inspect.isclass(definition) else definition
        parameters = get_parameters(function).values()
        is_inherited = function.__module__.startswith("thinktwice.")
        has_own_demos = "demos" in get_parameters(function) and not is_inherited
        demo_count = 0 if has_own_demos else _pop_demo_count(settings)
        first = next((item for item in parameters if item.name not in ("self", *settings)), None)
        takes_signature = first and (first.name == "signature" or first.default is first.empty)
        arguments = [signature] if takes_signature else []
        try:
            if isinstance(program := definition(*arguments, **settings), dspy.Module):
                return program, demo_count
        except TypeError as error:
            raise ConfigError(f"Cannot build {path}:{name}: {error}") from error
    raise ConfigError(
        f"{path} must define {name} as a DSPy module, a module class, or a function from a "
        "signature to a module. Only the last two take settings."
    )


def _compute_digests(program: Any) -> dict[str, str]:
    return {
        "content": compute_run_digest(program),
        LEGACY_DIGEST_KEY: compute_run_digest(program, include_credentials=True),
    }

"""Build a program from a method's name and settings, or from a saved file."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import dspy

from thinktwice.core.budget import Budget
from thinktwice.core.errors import ConfigError, validate_option
from thinktwice.modules import Discriminator, MultiChainVote, ProgramOfThought
from thinktwice.programs.calibrated import Calibrated
from thinktwice.programs.cascade import Cascade
from thinktwice.serialization.arguments import ArgumentLoader
from thinktwice.serialization.config import get_option_names, takes_extra_keywords
from thinktwice.serialization.files import SavedProgram
from thinktwice.serialization.registry import BASELINES, METHODS
from thinktwice.signatures.task import (
    GENERATION_SETTINGS,
    MAX_SENTENCE_LENGTH,
    SignatureLike,
    asks_for_number,
)
from thinktwice.voting import Judge

DEFAULT_METHOD = "auto"
_BUDGET_SETTINGS = ("tokens", "seconds", "cost")
_WRITING_REQUEST = re.compile(
    r"(?:\A|[.?!\n])\s*+(?:(?:please|can you|could you) )*+"
    r"(?:write|rewrite|draft|create|generate|implement|describe|explain|summari[sz]e|translate)\b"
    r"[^.?!]*+[.?!]?\Z",
    re.IGNORECASE,
)
"""A last sentence that asks for text even if it contains "how many", as a function's task may."""
_COMPONENT_CLASSES = (Calibrated, Cascade, Discriminator, Judge, MultiChainVote, ProgramOfThought)
"""The classes that a saved file may name, in addition to registered methods and baselines."""


def build_method(name: str, signature: SignatureLike, **settings: Any) -> dspy.Module:
    """Build a registered method.

    Args:
        name: A key of `METHODS`.
        signature: A DSPy signature, or its text.
        **settings: Keywords for the constructor. `tokens`, `seconds` and `cost` form a `Budget`.

    Returns:
        The new module.
    """
    validate_option("method", name, METHODS)
    if isinstance(demo_count := settings.get("demos"), int):
        raise ConfigError(
            f"demos={demo_count} takes its examples from labelled data, so it needs `eval`: run "
            f"thinktwice eval DATA --method {name}:demos={demo_count} --save program.json. Then "
            "use that file with thinktwice.load or `thinktwice serve --program`."
        )
    method_class = METHODS[name]
    allowed_names = get_option_names(method_class) - {"signature", "solver"}
    if takes_extra_keywords(method_class):
        allowed_names |= {*GENERATION_SETTINGS, "budget"}
    if "budget" in allowed_names:
        allowed_names.update(_BUDGET_SETTINGS)
    if unknown_names := sorted(settings.keys() - allowed_names):
        listed_names = ", ".join(sorted(allowed_names - {"budget"})) or "none"
        raise ConfigError(f"{name} has no setting '{unknown_names[0]}'. It has {listed_names}.")
    if limits := {key: settings.pop(key) for key in _BUDGET_SETTINGS if key in settings}:
        settings["budget"] = Budget(**limits)
    return method_class(signature, **settings)


def infer_answer_type(method_name: str, question: str) -> type:
    """Return the answer type with which `method_name` solves a `question` that has no signature."""
    if method_name == "execution-vote":
        return str
    if method_name == "mathprompter":
        return float
    suffix = question[-MAX_SENTENCE_LENGTH:]
    return float if asks_for_number(question) and not _WRITING_REQUEST.search(suffix) else str


def parse_settings(pairs: Iterable[str]) -> dict[str, Any]:
    """Return the settings in `pairs` such as `samples=16`. A value that is not JSON is a string."""
    settings = {}
    for pair in pairs:
        name, separator, value = (part.strip() for part in pair.partition("="))
        if not name or not separator:
            raise ConfigError(f"Write a setting as key=value, such as samples=8; got {pair!r}.")
        try:
            settings[name] = json.loads(value)
        except ValueError:
            settings[name] = value
    return settings


def parse_setting_list(text: str | None) -> dict[str, Any]:
    """Return the settings in a `text` such as `samples=8,actions=["step", "finish"]`."""
    return parse_settings(re.split(r",\s*(?=\w+=)", text) if text else [])


def load(
    path: str | Path,
    program: dspy.Module | None = None,
    *,
    types: Iterable[type] = (),
    models: Mapping[str, dspy.BaseLM] | None = None,
) -> dspy.Module:
    """Load a saved program. The file contains no code, and nothing that it names is imported.

    Args:
        path: A JSON file that a module's `save` wrote.
        program: A program of the same structure, if the saved one held your own code, other than
            a registered method. It is not modified.
        types: Your own records and enums, to use instead of copies that are built from the file.
        models: By name, the program's own models that were at an address that is in no profile.

    Returns:
        The program, with its signature, settings, demos and calibration.

    Example:
        ```python
        load("router.json")(ticket=text)
        ```
    """
    saved = SavedProgram(path)
    if saved.calibration and isinstance(program, Calibrated):
        program = program.program
    classes = (*METHODS.values(), *BASELINES.values(), *_COMPONENT_CLASSES)
    with saved.translate_errors():
        program = saved.build_program(ArgumentLoader(classes, types, models), program)
        if not saved.calibration:
            return program
        return Calibrated(program, saved.calibration["fit"], saved.calibration["subject"])

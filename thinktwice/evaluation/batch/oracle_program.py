"""Refuse a program that would keep its own model when it is run on the oracle's LM."""

from collections.abc import Mapping
from typing import Any

import dspy

from thinktwice.core.errors import ConfigError
from thinktwice.core.module_tree import list_submodules
from thinktwice.programs.calibrated import Calibrated


def validate_lm_override(program: Any) -> None:
    """Raise `ConfigError` if `override_lm` cannot replace the model of a part of `program`."""
    for module in list_submodules(program):
        if isinstance(module, Calibrated) or _has_own_lm(module):
            raise ConfigError(
                f"oracle cannot be a model here: the program's {type(module).__name__} selects its "
                "own model, and would not run on the oracle's. Pass a module as oracle, such as "
                "the uncalibrated program after set_lm(oracle_lm)."
            )


def _has_own_lm(module: dspy.Module) -> bool:
    """Detect an LM in an attribute, or in a collection such as the models of a `Cascade`."""
    return not isinstance(module, dspy.Predict) and any(
        isinstance(item, dspy.BaseLM)
        for value in vars(module).values()
        for item in _list_items(value)
    )


def _list_items(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]

"""Save and load a calibrated module as a part of any DSPy module.

DSPy leaves compiled parts out of a module's state and has no hook for them, so `install_hooks`
wraps two of its methods. They are unchanged for a module and a state without a calibrated part.
"""

from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from typing import Any

import dspy

from thinktwice.backends.dspy_internals import get_by_path, set_by_path
from thinktwice.core.module_tree import walk_submodules

_dump_dspy_state, _load_dspy_state = dspy.Module.dump_state, dspy.Module.load_state


class CalibratedPart:
    """The base of `Calibrated`, which is in a higher layer."""

    dump_state: Callable[..., dict[str, Any]]


def list_calibrated_parts(module: dspy.Module) -> list[tuple[str, Any]]:
    """Return the outermost calibrated modules in `module`, with their names in its state."""
    parts = walk_submodules(module, is_leaf=_is_calibrated)
    return [(name, part) for name, part in parts if _is_calibrated(part)]


def wrap_calibrated_parts(module: dspy.Module, state: dict[str, Any]) -> list[tuple[str, Any]]:
    """List the parts that `state` has a calibration for, and wrap those that have none yet."""
    parts = []
    for name, entry in state.items():
        match entry:
            case {"thinktwice": {"calibration": {"fit": fit, "subject": subject}}}:
                part = get_by_path(module, name, default=None)
                if isinstance(part, dspy.Module) and not isinstance(part, CalibratedPart):
                    part = resolve_name("thinktwice.programs:Calibrated")(part, fit, subject)
                    set_by_path(module, name, part)
                if isinstance(part, CalibratedPart):
                    parts.append((name, part))
    return parts


def install_hooks() -> None:
    """Make `dump_state` and `load_state` of every `dspy.Module` include calibrated parts."""

    @wraps(_dump_dspy_state)
    def dump_state(self: dspy.Module, json_mode: bool = True) -> dict[str, Any]:
        state: dict[str, Any] = _dump_dspy_state(self, json_mode)
        for name, part in walk_submodules(self, is_leaf=_is_calibrated):
            if isinstance(part, CalibratedPart):
                state[name] = part.dump_state()
            elif getattr(part, "_compiled", False) and list_calibrated_parts(part):
                own_state = _dump_dspy_state(part, json_mode)  # A new copy of it is not compiled.
                state |= {f"{name}.{key}": value for key, value in own_state.items()}
        return state

    @wraps(_load_dspy_state)
    def load_state(self: dspy.Module, state: dict[str, Any], **options: Any) -> Any:
        for name, part in wrap_calibrated_parts(self, state):
            part.load_state(state[name], **options)
        return _load_dspy_state(self, state, **options)

    dspy.Module.dump_state, dspy.Module.load_state = dump_state, load_state


def _is_calibrated(module: dspy.Module) -> bool:
    return isinstance(module, CalibratedPart)


install_hooks()

"""Prevent a method from running a solver's tools more than once."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback

from thinktwice.core.errors import ConfigError
from thinktwice.core.module_tree import list_submodules
from thinktwice.serialization.config import is_library_class


def validate_no_tools(owner: str, solvers: Iterable[dspy.Module]) -> None:
    """Raise `ConfigError` if a solver or any of its submodules has tools as attributes.

    Args:
        owner: The name of the class that would repeat the solvers, for the message.
        solvers: The modules to check.
    """
    for solver in solvers:
        if solver_holds_tools(solver):
            raise _make_tool_error(owner, f"{type(solver).__name__} holds tools")


@contextmanager
def forbid_tool_use(owner: str, solver: dspy.Module, inputs: Mapping[str, Any]) -> Iterator[None]:
    """Raise `ConfigError` before a tool runs in `solver`, even one that its `forward` creates.

    Args:
        owner: The name of the class that repeats `solver`, for the message.
        solver: The module that runs inside the `with` block.
        inputs: Its inputs. If they include tools, it may offer those to a model.
    """
    if all(map(_has_known_forward, list_submodules(solver))):  # A callback slows every request.
        yield
        return
    guard = _ToolGuard(is_agent_step=bool(list_tools(inputs)))
    try:
        with dspy.context(callbacks=[guard, *dspy.settings.callbacks]):
            yield
    except BaseException:
        if guard.violation is None:
            raise
    if guard.violation is not None:  # The solver may have caught the interrupt.
        raise _make_tool_error(owner, f"{type(solver).__name__} {guard.violation}")


def list_tools(inputs: Mapping[str, Any]) -> list[dspy.Tool]:
    """Return the tools in the values of `inputs`, including those inside containers."""
    members = (member for value in inputs.values() for member in _list_members(value))
    return [member for member in members if isinstance(member, dspy.Tool)]


def solver_holds_tools(solver: dspy.Module) -> bool:
    """Return whether `solver` or any of its submodules has tools as attributes."""
    return any(_holds_tools(vars(module)) for module in list_submodules(solver))


class _ToolInterrupt(BaseException):
    """Not an `Exception`, which DSPy's callback runner and `dspy.ReAct` would log and ignore."""


class _ToolGuard(BaseCallback):
    def __init__(self, *, is_agent_step: bool) -> None:
        """An agent step receives its tools as inputs, and returns calls for its caller to run."""
        self._is_agent_step = is_agent_step
        self.violation: str | None = None

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if not isinstance(instance, dspy.Predict) and _holds_tools(vars(instance)):
            self._interrupt_call(f"calls a {type(instance).__name__} that holds tools")
        # `ToolCall.execute` triggers no callback, so the request for its call is intercepted.
        if not self._is_agent_step and (tools := list_tools(inputs.get("kwargs", {}))):
            self._interrupt_call(f"offers its own tool '{tools[0].name}' to a model")

    def on_tool_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self._interrupt_call(f"calls the tool '{instance.name}'")

    def _interrupt_call(self, violation: str) -> None:
        self.violation = self.violation or violation
        raise _ToolInterrupt(violation)


def _make_tool_error(owner: str, violation: str) -> ConfigError:
    return ConfigError(
        f"{violation}, and {owner} would run its tools again for each sample. Vote on each step "
        "instead, with the tools as an input, so that only the winning call runs; in a ReAct, "
        "agent.react = SelfConsistency(agent.react). If the tools are safe to repeat, "
        "pass repeat_tools=True."
    )


def _has_known_forward(module: dspy.Module) -> bool:
    return is_library_class(type(module)) or type(module) in (dspy.Predict, dspy.ChainOfThought)


def _holds_tools(attributes: Mapping[str, Any]) -> bool:
    for name, value in attributes.items():
        is_tool = callable if "tool" in name else lambda member: isinstance(member, dspy.Tool)
        members = _list_members(value)
        if any(is_tool(member) and not isinstance(member, dspy.Module) for member in members):
            return True
    return False


def _list_members(value: Any) -> list[Any]:
    """Return a copy, as another sample's thread may be appending to the container."""
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple | set) else [value]

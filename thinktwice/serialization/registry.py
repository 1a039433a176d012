"""The methods by name, through which `eval`, `serve`, `solve` and `load` find them."""

import re
from collections.abc import Callable

import dspy

from thinktwice.core.errors import ConfigError
from thinktwice.serialization.config import is_library_class

METHODS: dict[str, type[dspy.Module]] = {}
BASELINES: dict[str, type[dspy.Module]] = {
    "predict": dspy.Predict,
    "chain-of-thought": dspy.ChainOfThought,
}
_LISTED_FIRST = (
    "direct",
    "zero-shot-cot",
    "self-consistency",
    "cot-decoding",
    "mathprompter",
    "rstar",
    "auto",
)
_METHOD_NAME = re.compile(r"[a-z][a-z0-9_-]*")


def register_method[T: type](name: str) -> Callable[[T], T]:
    """Register a subclass of `Method`, whose constructor takes a signature first, under a name.

    Args:
        name: The name in `--method`, in a request to `serve`, and in a saved program.

    Returns:
        A class decorator. Running it again for the same class name replaces the class.

    Example:
        ```python
        @register_method("plan-then-solve")
        class PlanThenSolve(TaskMethod): ...
        ```
    """
    if not (isinstance(name, str) and _METHOD_NAME.fullmatch(name)):
        raise ConfigError(
            f"name must be lowercase letters, digits, '-' and '_'; got name={name!r}. "
            "Write, for example, @register_method('plan-then-solve')."
        )

    def register_class(method_class: T) -> T:
        if not issubclass(method_class, dspy.Module):
            raise ConfigError(
                f"Cannot register {method_class.__name__} as {name!r}. Subclass TaskMethod."
            )
        if not _is_name_available(name, method_class):
            raise ConfigError(
                f"Cannot register {method_class.__name__}: name={name!r} is in use. Choose another."
            )
        method_class._registered_name = name  # type: ignore[attr-defined]
        METHODS[name] = method_class
        for listed_name in sorted(METHODS, key=_get_listing_index):  # whatever the import order
            METHODS[listed_name] = METHODS.pop(listed_name)
        return method_class

    return register_class


def get_registered_name(method_class: type) -> str | None:
    """Return the name under which `method_class` itself, not one of its bases, is registered."""
    return vars(method_class).get("_registered_name")


def _is_name_available(name: str, method_class: type) -> bool:
    if previous_class := METHODS.get(name):
        is_redefinition = previous_class.__qualname__ == method_class.__qualname__
        return is_redefinition and not is_library_class(previous_class)
    return is_library_class(method_class) or name not in (*_LISTED_FIRST, *BASELINES)


def _get_listing_index(name: str) -> int:
    return _LISTED_FIRST.index(name) if name in _LISTED_FIRST else len(_LISTED_FIRST)

"""Convert a constructor's arguments to JSON-compatible data, and back."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

import dspy

from thinktwice.core.budget import Budget
from thinktwice.core.errors import ConfigError
from thinktwice.core.redaction import get_safe_settings, remove_credentials
from thinktwice.serialization.config import Construction, get_construction, is_library_class
from thinktwice.serialization.models import dump_model, load_model
from thinktwice.serialization.registry import BASELINES, get_registered_name
from thinktwice.serialization.types import NeedsCodeError, TypeLoader, dump_signature
from thinktwice.signatures.annotations import get_parameters
from thinktwice.signatures.task import Task


def dump_argument(value: Any) -> Any:
    """Return the saved form of `value`, or raise `NeedsCodeError` if it has none."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, list):
        return [dump_argument(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": dump_argument(list(value))}
    if isinstance(value, dict):
        return {"dict": {name: dump_argument(item) for name, item in value.items()}}
    if isinstance(value, Budget):
        return {"budget": dump_budget(value)}
    if isinstance(value, dspy.BaseLM):
        return {"lm": dump_model(value)}
    if isinstance(value, type(dspy.Signature)):
        return {"signature": dump_signature(value)}
    if is_dataclass(type(value)) and is_library_class(type(value)):
        return dump_argument(asdict(value))  # `Calibrated` also takes its dataclasses as dicts.
    return _dump_object(value)


def dump_budget(budget: Budget) -> dict[str, Any]:
    """Return the limits of `budget`. Stored digests cover no `cost` unless it is set."""
    return {k: v for k, v in asdict(budget).items() if k != "cost" or v is not None}


def _dump_object(value: Any) -> dict[str, Any]:
    value_class = type(value)
    saved_name = _get_saved_class_name(value_class)
    if not saved_name or not (construction := get_construction(value)):
        raise NeedsCodeError(f"{getattr(value, '__name__', value_class.__name__)} is your own code")
    _validate_safe_settings(value_class, construction.named)
    if saved_name != value_class.__name__:
        _validate_no_credentials(value_class, construction)
    args, kwargs = list(construction.arguments), dict(construction.named)
    # DSPy resolves the types in a signature's text from its caller's variables, which are gone.
    if args and isinstance(args[0], str) and "->" in args[0]:
        args[0] = _get_parsed_signature(value) or args[0]
    for name in kwargs.keys() & {"signature", "solver"}:
        if isinstance(kwargs[name], str):
            kwargs[name] = _get_parsed_signature(value) or kwargs[name]
    settings = {name: dump_argument(setting) for name, setting in kwargs.items()}
    return {"class": saved_name, "arguments": dump_argument(args), "settings": settings}


def _get_saved_class_name(value_class: type) -> str | None:
    """A user's method is saved under its registered name, which no class of ours can have."""
    if is_library_class(value_class) or value_class in BASELINES.values():
        return value_class.__name__
    return get_registered_name(value_class)


def _get_parsed_signature(method: Any) -> type[dspy.Signature] | None:
    task = getattr(method, "task", None)
    return task.signature if isinstance(task, Task) else getattr(method, "signature", None)


def _validate_safe_settings(value_class: type, kwargs: Mapping[str, Any]) -> None:
    """A keyword that is not an option goes to the LM's client, and could be a key or an address."""
    constructors = filter(None, (vars(base).get("__init__") for base in value_class.__mro__[:-1]))
    option_names = {name for constructor in constructors for name in get_parameters(constructor)}
    settings = {name: value for name, value in kwargs.items() if name not in option_names}
    safe_settings = get_safe_settings(settings)
    for name, value in settings.items():
        if name not in safe_settings or safe_settings[name] != value:
            raise NeedsCodeError(f"the setting {name} is not known to be safe to store")


def _validate_no_credentials(method_class: type[Any], construction: Construction) -> None:
    """The constructor of a user's method may have a parameter such as `api_key`."""
    _, *names = get_parameters(method_class.__init__)
    arguments = dict(zip(names, construction.arguments, strict=False)) | construction.named
    for name, value in arguments.items():
        saved = {name: dump_argument(value)}
        if value is not None and remove_credentials(saved) != saved:
            raise NeedsCodeError(f"the setting {name} is not known to be safe to store")


class ArgumentLoader:
    """Builds values from their saved form.

    Args:
        classes: The only classes that a file may instantiate.
        types: The user's records and enums, which replace saved ones of the same name.
        models: The user's LMs, which replace saved ones of the same name.
    """

    def __init__(
        self,
        classes: Iterable[type] = (),
        types: Iterable[type] = (),
        models: Mapping[str, dspy.BaseLM] | None = None,
    ) -> None:
        self._classes = {_get_saved_class_name(item): item for item in classes}
        self._type_loader, self.models = TypeLoader(types), models or {}

    def load_argument(self, saved: Any) -> Any:
        """Return the value for which `dump_argument` returned `saved`."""
        match saved:
            case list():
                return [self.load_argument(item) for item in saved]
            case {"tuple": items}:
                return tuple(self.load_argument(items))
            case {"dict": items}:
                return {name: self.load_argument(item) for name, item in items.items()}
            case {"budget": limits}:
                return Budget(**limits)
            case {"lm": model}:
                return load_model(model, self.models)
            case {"signature": signature}:
                return self._type_loader.load_signature(signature)
            case {"class": name, "arguments": arguments, "settings": settings}:
                if name not in self._classes:
                    raise ConfigError(
                        f"There is no method {name!r}. If it is your own, first import the file "
                        "that registers it (--import FILE.py). Otherwise upgrade thinktwice."
                    )
                settings = self.load_argument({"dict": settings})
                _validate_safe_settings(self._classes[name], settings)
                return self._classes[name](*self.load_argument(arguments), **settings)
        return saved

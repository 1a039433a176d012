"""A module's configuration: the arguments of its constructor, validated and recorded.

The constructor's signature is the only declaration of the options. A type checker reads it, and
`_build_config_model` derives a pydantic model from it. That model only validates. Saved files
distinguish `1` from `1.0` and positional from keyword, so `Construction` keeps the arguments as
they were passed. Digests cover the resulting attributes, so that they reveal a later change.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, wraps
from typing import Annotated, Any, TypedDict, get_type_hints

import dspy
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from thinktwice.backends import PROVIDER_SETTINGS
from thinktwice.core.errors import ConfigError
from thinktwice.signatures.annotations import get_parameters

type Constructor = Callable[..., None]

PositiveInt = Annotated[int, Field(strict=True, ge=1)]
NonNegativeInt = Annotated[int, Field(strict=True, ge=0)]
NonNegativeFloat = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(strict=True, ge=0, le=1)]

MIN_SIMILARITY = 0.75
_PARSED_PARAMETERS = ("signature", "lm")  # `Task` and `load_lm` report their own errors.
_MESSAGE_FILLER = re.compile(r"^Input should be (a dictionary or )?|, unable to parse.*")
_CLASS_NAMES_BY_OPTION = {
    "seconds": ["Budget"],
    "tokens": ["Budget"],
    "cost": ["Budget"],
    "price": ["load_lm"],
    "capabilities": ["load_lm"],
    "max_concurrent": ["load_lm"],
    "api_key_env": ["load_lm"],
    "threshold": ["Cascade"],
    "max_error": ["Calibrate"],
}
"""`validate_config` adds the options of each class in `thinktwice.modules`."""


class CommonSettings(TypedDict, total=False):
    """The model settings that a type checker accepts, except `temperature`, `seed` and `stop`.

    Some methods have options with those names, which a `**config` must not repeat. Any other
    setting passes at run time, and passes a type checker inside `extra_body`.
    """

    max_tokens: int | None
    max_completion_tokens: int | None
    min_tokens: int
    top_p: float | None
    top_k: int | None
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[Any, float]
    reasoning_effort: str | None
    reasoning: Mapping[str, Any]
    thinking: Mapping[str, Any]
    thinking_budget: int
    think: bool | str
    verbosity: str
    num_ctx: int
    service_tier: str
    chat_template_kwargs: Mapping[str, Any]
    extra_body: Mapping[str, Any]
    extra_headers: Mapping[str, str]
    api_base: str
    api_key: str
    timeout: float
    cache: bool
    rollout_id: int | str


class SettingsWithSeed(CommonSettings, total=False):
    """The model settings of a method whose own options include `temperature` and `stop`."""

    seed: int | None


class SettingsWithoutSeed(CommonSettings, total=False):
    """The model settings of a method whose own options include `seed`."""

    temperature: float | None
    stop: str | list[str] | None


class ModelSettings(SettingsWithSeed, SettingsWithoutSeed):
    """All model settings, for `**config: Unpack[ModelSettings]`."""


@dataclass(frozen=True)
class Construction:
    """A constructor's arguments. It is not a dict, which DSPy would search for predictors.

    Args:
        arguments: The positional arguments.
        named: The keyword arguments.
        attributes: The attributes that the constructor set, which excludes an optimizer's.
    """

    arguments: tuple[Any, ...]
    named: dict[str, Any]
    attributes: tuple[str, ...] = ()


def get_construction(module: Any) -> Construction | None:
    """Return the arguments that rebuild `module`, or None if they are unknown."""
    if type(module) is dspy.Predict:
        return Construction((module.signature,), module.config)
    if type(module) is dspy.ChainOfThought:
        return Construction((module.predict.signature.delete("reasoning"),), module.predict.config)
    return getattr(module, "__dict__", {}).get("_construction")


def is_library_class(module_class: type) -> bool:
    """Return whether thinktwice defines `module_class`."""
    return module_class.__module__.startswith("thinktwice.")


def record_config[T](module_class: type[T]) -> type[T]:
    """Make the constructor of `module_class` store a `Construction`, and return the class.

    A subclass's constructor returns after those of its bases, so its record is the one that stays.
    """
    constructor = module_class.__init__

    @wraps(constructor)
    def construct_and_record(self: Any, /, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        kwargs.pop("demos", None)  # They are saved with their predictor, and may be a generator.
        self._construction = Construction(args, kwargs, tuple(vars(self)))

    module_class.__init__ = construct_and_record  # type: ignore[assignment]
    return module_class


def validate_config[T](module_class: type[T]) -> type[T]:
    """Make a constructor raise `ConfigError` for an argument that does not match its annotation.

    A constructor with `**config` sends other keywords to the provider, and most servers ignore a
    misspelt one. An unknown keyword therefore passes only if it resembles no option or setting.

    Args:
        module_class: A class that defines `__init__`.

    Returns:
        `module_class`, so that this is a class decorator.
    """
    constructor, option_names = module_class.__init__, get_option_names(module_class)
    _, *parameters = get_parameters(constructor).values()
    positional_names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    takes_settings = takes_extra_keywords(module_class)
    # thinktwice.programs is imported lazily, and validation must not depend on import order.
    if module_class.__module__.startswith("thinktwice.modules."):
        for name in option_names - PROVIDER_SETTINGS:
            _CLASS_NAMES_BY_OPTION.setdefault(name, []).append(module_class.__name__)

    @wraps(constructor)
    def validate_and_construct(self: Any, /, *args: Any, **kwargs: Any) -> None:
        class_name = type(self).__name__
        for name in sorted(kwargs.keys() - option_names):
            if advice := _get_rejection_advice(name, option_names, takes_settings):
                raise ConfigError(f"{class_name} has no option '{name}'. {advice}")
        # Validation would exhaust an iterator.
        kwargs = {name: list(v) if isinstance(v, Iterator) else v for name, v in kwargs.items()}
        arguments = dict(zip(positional_names, args, strict=False)) | kwargs
        _validate_arguments(class_name, _build_config_model(constructor), arguments)
        constructor(self, *args, **kwargs)

    module_class.__init__ = validate_and_construct  # type: ignore[assignment]
    return module_class


@cache
def _build_config_model(constructor: Constructor) -> type[BaseModel]:
    """Return a model with a field for each named parameter of `constructor`."""
    annotations = get_type_hints(constructor, include_extras=True)
    fields: dict[str, Any] = {
        # None means False in saved files. The call itself reports a missing argument.
        name: (bool | None if annotations[name] is bool else annotations[name], None)
        for name in _list_parameter_names(constructor)
        if name in annotations and name not in _PARSED_PARAMETERS
    }
    config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())
    return create_model("Config", __config__=config, **fields)


def get_option_names(module_class: type) -> set[str]:
    """Return the constructor's parameter names. `**options` stands for those of the base class."""
    names: set[str] = set()
    for base in module_class.__mro__:
        if constructor := vars(base).get("__init__"):
            names.update(_list_parameter_names(constructor))
            if list(get_parameters(constructor))[-1] != "options":
                break
    return names


def takes_extra_keywords(module_class: type[Any]) -> bool:
    """Return whether the constructor of `module_class` has a parameter such as `**config`."""
    return any(p.kind is p.VAR_KEYWORD for p in get_parameters(module_class.__init__).values())


def _list_parameter_names(constructor: Constructor) -> list[str]:
    _, *parameters = get_parameters(constructor).values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _validate_arguments(class_name: str, model: type[BaseModel], arguments: dict[str, Any]) -> None:
    try:
        model.model_validate(arguments)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        # A union has one error for each of its members.
        alternatives = dict.fromkeys(
            _MESSAGE_FILLER.sub("", detail["msg"])
            for detail in error.errors()
            if detail["loc"][0] == name
        )
        expected = model.model_fields[name].description or ", or ".join(alternatives)
        raise ConfigError(
            f"{class_name}: {name} must be {expected}; got {name}={arguments[name]!r}."
        ) from None


def _get_rejection_advice(
    name: str, option_names: Collection[str], takes_settings: bool
) -> str | None:
    """Return how to fix the unknown keyword `name`, or None if it is sent to the provider."""
    if name in ("lm", "model"):
        return "Choose the model with set_lm(lm), dspy.context(lm=lm), or lm= in a call."
    if name in ("n", "num_generations") and "samples" in option_names:
        return "Did you mean 'samples'?"
    if name in PROVIDER_SETTINGS:
        return None if takes_settings else "Pass this model setting to each module, or to the LM."
    if name in _CLASS_NAMES_BY_OPTION:
        return f"It is an option of {', '.join(sorted(_CLASS_NAMES_BY_OPTION[name]))}."
    if not takes_settings:
        match = _find_similar_name(name, option_names)
        listed_names = ", ".join(sorted(option_names))
        return f"Did you mean '{match}'?" if match else f"Its options are {listed_names}."
    match = _find_similar_name(name, option_names, PROVIDER_SETTINGS)
    return match and f"Did you mean '{match}'? If '{name}' is a provider's, put it in extra_body."


def _find_similar_name(
    name: str, option_names: Collection[str], setting_names: Iterable[str] = ()
) -> str | None:
    """Return the closest spelling, or else an option that is the last word, as in `max_depth`."""
    matches = get_close_matches(name.lower(), [*option_names, *setting_names], 1, MIN_SIMILARITY)
    last_word = name.rpartition("_")[2]
    return matches[0] if matches else last_word if last_word in option_names else None

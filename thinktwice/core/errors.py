"""The library's exceptions, and validators that raise `ConfigError`."""

import math
from collections.abc import Collection, Sequence
from typing import Any


class ThinkTwiceError(Exception):
    """The base class of every exception that this library defines."""


class ConfigError(ThinkTwiceError, ValueError):
    """A setting, profile, signature or input is invalid."""


class UnsupportedBackendError(ThinkTwiceError):
    """The model's server lacks a capability that the method requires, such as logprobs."""


class NoAnswerError(ThinkTwiceError, ValueError):
    """No chain produced an answer of the declared type.

    It is a `ValueError`, so that `dspy.ReAct` treats it as a step that could not be parsed.

    Args:
        message: The cause and the fix.
        chains: The chains that were generated, each with its `error`.
        spent: The usage of the call.
    """

    def __init__(self, message: str, chains: Sequence[Any] = (), spent: Any = None) -> None:
        super().__init__(message)
        self.chains = list(chains)
        self.spent = spent


class NoMajorityError(ThinkTwiceError):
    """A vote's winner contains a tool call that no majority of the samples made.

    It is not a `ValueError`, which `dspy.ReAct` would catch before submitting an outcome anyway.

    Args:
        message: The cause and the fix.
        chains: The vote's samples, each with its calls in `outputs`.
    """

    def __init__(self, message: str, chains: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.chains = list(chains)


class VerifierError(ThinkTwiceError):
    """A chain's `failure` if `verifier` raised, timed out or returned no verdict for it."""


def validate_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise `ConfigError` unless `value`, the parameter `name`, is an integer >= `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ConfigError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def validate_option(name: str, value: object, options: Collection[object]) -> None:
    """Raise `ConfigError` unless `value`, the parameter `name`, is one of `options`."""
    if value not in list(options):
        formatted_options = ", ".join(map(repr, options))
        raise ConfigError(f"{name} must be one of {formatted_options}, not {value!r}.")


def validate_number(name: str, value: object) -> None:
    """Raise `ConfigError` unless `value`, the parameter `name`, is finite and not negative."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ConfigError(f"{name} must be a number of 0 or more, not {value!r}.")


def validate_type(name: str, value: object, expected_type: Any, description: str) -> None:
    """Raise `ConfigError`, with `description` of the type, unless `value` is an `expected_type`."""
    if not isinstance(value, expected_type):
        raise ConfigError(f"{name} must be {description}, not {value!r}.")

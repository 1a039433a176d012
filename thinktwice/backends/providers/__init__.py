"""What is specific to each provider: capabilities, detection and error patterns.

To add a provider, add a file here that defines `PROVIDERS`, a list of `Provider`. Every file in
this package is imported, so nothing else has to change.
"""

import re
from collections import defaultdict
from importlib import import_module
from pkgutil import iter_modules

from thinktwice.backends.providers.base import Capabilities, Endpoint, ErrorKind, Provider

__all__ = [
    "ABORT_REASONS",
    "GENERIC",
    "OWNERS",
    "Capabilities",
    "Endpoint",
    "Provider",
    "find_provider",
    "matches_error",
]

GENERIC = Provider(
    prefixes=(),
    error_patterns={
        "context_overflow": r"context (length|size|window)",
        "token_limit": r"max_\w*tokens.{0,40}(too large|cannot be greater|exceed|at most)",
        "logprobs": r"logprob",
        "prefill": r"prefill|assistant (message|turn)|last (role|message)",
        "schema": r"response_?format|schema",
        "streaming": r"\bstream",
        "unknown_field": r"unknown|unrecognized|unexpected|extra inputs|not permitted",
        # These exclude a value that is out of range, which the caller has to correct.
        "unsupported": r"unsupported|unknown|unrecognized|unexpected|deprecated|only (be|the)"
        r"|not (support|permitted|allowed|enabled|available|accept)",
    },
    abort_reasons=("error",),
)
"""The provider of every prefix that has no file."""


def _load_providers() -> list[Provider]:
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    return [GENERIC, *(p for module in modules for p in getattr(module, "PROVIDERS", ()))]


def _compile_error_patterns() -> dict[ErrorKind, re.Pattern[str]]:
    patterns: defaultdict[ErrorKind, list[str]] = defaultdict(list)
    for provider in _PROVIDERS:
        for kind, pattern in provider.error_patterns.items():
            patterns[kind].append(pattern)
    return {kind: re.compile("|".join(patterns[kind])) for kind in patterns}


_PROVIDERS = _load_providers()
_PROVIDER_BY_PREFIX = {prefix: provider for provider in _PROVIDERS for prefix in provider.prefixes}
_ERROR_PATTERNS = _compile_error_patterns()
OWNERS = {owner: updates for provider in _PROVIDERS for owner, updates in provider.owners.items()}
ABORT_REASONS = tuple(reason for provider in _PROVIDERS for reason in provider.abort_reasons)


def find_provider(prefix: str) -> Provider:
    """Return the provider of the model names `prefix/...`, or `GENERIC` if it has no file."""
    return _PROVIDER_BY_PREFIX.get(prefix, GENERIC)


def matches_error(kind: ErrorKind, message: str) -> bool:
    """Return whether `message` matches the pattern of any provider for this `kind` of error.

    Every provider's patterns apply to every LM, because a gateway forwards upstream errors.
    """
    return _ERROR_PATTERNS[kind].search(message) is not None

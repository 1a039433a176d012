"""Convert an LM to a saved form that has no credentials, and back."""

from collections.abc import Mapping
from typing import Any

import dspy

from thinktwice.backends import get_model_identity, get_price, has_custom_url, load_lm, unwrap_lm
from thinktwice.core.errors import ConfigError
from thinktwice.core.redaction import (
    get_safe_settings,
    redact_settings,
    redact_urls,
    remove_credentials,
)


def describe_model(lm: dspy.BaseLM) -> dict[str, Any]:
    """Return what determines the answers of `lm`, which excludes its address and its key."""
    identity = get_model_identity(unwrap_lm(lm))
    return {
        "model": lm.model,
        "chat": identity["chat"],
        "settings": redact_settings(identity["settings"]),
    }


def dump_model(lm: dspy.BaseLM) -> dict[str, Any]:
    """Return the saved form of `lm`. `own_address` is true if its name does not locate it."""
    profile = getattr(lm, "profile", None)
    return {
        **describe_model(lm),
        "profile": profile,
        "own_address": has_custom_url(lm) and not profile,
        **({"price": dict(price)} if (price := get_price(lm)) else {}),
    }


def dump_dspy_lm_state(lm: dspy.BaseLM) -> dict[str, Any]:
    """Return the state from which DSPy restores `lm`, without settings that could be secret."""
    state = remove_credentials(lm.dump_state())
    unchecked_names = lm.kwargs.keys() - {"api_base", "base_url", "api_version", "timeout"}
    trusted_state = {
        name: value for name, value in state.items() if name not in unchecked_names or value is None
    }
    safe_settings = get_safe_settings(
        {name: state[name] for name in state.keys() - trusted_state.keys()}
    )
    return redact_urls(trusted_state | safe_settings)


def load_model(saved: dict[str, Any], models: Mapping[str, dspy.BaseLM]) -> dspy.BaseLM:
    """Return the LM in `models` with the saved name, or else load the one that `saved` names."""
    name = saved["profile"] or saved["model"]
    if name in models:
        return models[name]
    if not saved["own_address"]:
        settings = get_safe_settings(saved["settings"])
        lm = load_lm(name, chat=saved["chat"], **settings)
        if "price" in saved and not get_price(lm):  # A profile's current price takes precedence.
            lm = load_lm(name, chat=saved["chat"], price=saved["price"], **settings)
        if describe_model(lm).items() <= saved.items():
            return lm
    raise ConfigError(
        f"The model {name} had an address or settings that a saved program does not hold, or its "
        f"profile has changed. Pass it, as in models={{{name!r}: load_lm(...)}}."
    )

"""The current capabilities of each server.

They start from the provider's defaults. Discovery adds the model data, and after that only
`update_capabilities` changes them. Those that the user sets never change.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import dspy

from thinktwice.backends.identity import get_base_url, get_provider, get_server_id, unwrap_lm
from thinktwice.backends.model_data import find_hosted_entry, find_weights_entry
from thinktwice.backends.profiles import CapabilitySettings
from thinktwice.backends.providers import Capabilities, Endpoint, find_provider, self_hosted
from thinktwice.core.process_state import cache_server_state
from thinktwice.core.threads import run_in_thread

logger = logging.getLogger(__name__)

SET_BY_USER, FROM_MODEL_DATA, ASSUMED = "set by you", "model data", "assumed"
_THINKING_SETTINGS = ("enable_thinking", "think", "thinking", "reasoning_effort", "reasoning")
_NESTED_SETTINGS = ("extra_body", "chat_template_kwargs")
_THINKING_KEYS = frozenset({*_THINKING_SETTINGS, *_NESTED_SETTINGS})
_SAMPLING_SETTINGS = frozenset({"temperature", "top_p", "top_k"})


@dataclass
class _CapabilityRecord:
    capabilities: Capabilities
    sources: dict[str, str]
    confirmed_names: set[str] = field(default_factory=set)
    model_data: Mapping[str, Any] | None = None


def get_capabilities(lm: dspy.BaseLM) -> Capabilities:
    """Return what the server of `lm` is currently known to accept."""
    return _get_record(lm).capabilities


def get_capabilities_with_sources(lm: dspy.BaseLM) -> dict[str, tuple[Any, str]]:
    """Return the value and the source of each capability of `lm` that a profile can set."""
    record = _get_record(lm)
    return {
        name: (getattr(record.capabilities, name), record.sources.get(name, ASSUMED))
        for name in CapabilitySettings.__annotations__
    }


def get_model_data(lm: dspy.BaseLM) -> Mapping[str, Any]:
    """Return the entry of `lm` in DSPy's or LiteLLM's model data. It is empty until discovery.

    A self-hosted model's entry has no prices.
    """
    return _get_record(lm).model_data or {}


async def load_model_data(lm: dspy.BaseLM) -> None:
    """Look `lm` up in the model data once, and derive its capabilities. It sends no request."""
    lm = unwrap_lm(lm)
    record = _get_record(lm)
    if record.model_data is None and not record.capabilities.embedded:
        model_data = await run_in_thread(_find_model_data, lm, record.capabilities.self_hosted)
        if _get_record(lm) is record:
            set_model_data(lm, model_data)


def set_model_data(lm: dspy.BaseLM, model_data: Mapping[str, Any]) -> None:
    """Derive the capabilities of `lm` from `model_data`, which discards all that was learned."""
    _get_records()[get_capability_key(lm)] = replace(
        _create_record(lm, model_data), model_data=model_data
    )


def _find_model_data(lm: dspy.BaseLM, is_self_hosted: bool) -> dict[str, Any]:
    prefix = get_provider(lm)
    name = lm.model.removeprefix(f"{prefix}/")
    if not is_self_hosted:
        offline = not isinstance(lm.engine, str) or lm.model_type == "text"
        entry = find_hosted_entry(prefix, name, offline=offline)
        # The data omits many of the models that a provider such as OpenRouter or Groq serves.
        serves_own_models = find_provider(prefix).reasons_by_default is not None
        return entry if serves_own_models else find_weights_entry(name) | entry
    gateway_entry = find_hosted_entry(prefix, name, offline=True) if prefix == "openai" else {}
    return gateway_entry or find_weights_entry(name)


def is_set_by_user(lm: dspy.BaseLM, name: str) -> bool:
    return _get_record(lm).sources.get(name) == SET_BY_USER


def confirm_capability(lm: dspy.BaseLM, name: str) -> None:
    """Record that a response has shown the capability `name`, so that it is never disabled."""
    _get_record(lm).confirmed_names.add(name)


def update_capabilities(lm: dspy.BaseLM, reason: str, **updates: Any) -> None:
    """Update the capabilities of a server for the rest of this process, and log each change.

    Args:
        lm: An LM of that server.
        reason: The observation that justifies the change. It follows "because" in the log.
        updates: Fields of `Capabilities`. Those that are confirmed or set by the user are ignored.
    """
    record = _get_record(lm)
    for name, value in updates.items():
        if name in record.confirmed_names or is_set_by_user(lm, name):
            continue
        if name == "refused":
            value |= record.capabilities.refused
        if getattr(record.capabilities, name) != value:
            record.capabilities = replace(record.capabilities, **{name: value})
            record.sources[name] = f"learned: {reason}"
            logged_value = sorted(value) if name == "refused" else value
            logger.warning("%s: %s is now %s, because %s.", lm.model, name, logged_value, reason)


def get_capability_key(lm: dspy.BaseLM) -> tuple[Any, ...]:
    """Return a key that is equal for the LMs that share their capabilities."""
    engine, settings = lm.engine, lm.kwargs
    engine = engine if isinstance(engine, str) else type(engine)
    thinking = get_thinking_setting(settings), repr(settings.get("extra_body"))
    overrides = getattr(lm, "capabilities", {}).items()
    return (lm.model, lm.model_type, engine, get_server_id(lm), *thinking, *overrides)


def get_thinking_setting(settings: Mapping[str, Any]) -> bool | None:
    """Return whether the generation `settings` enable thinking, or None if they do not say."""
    if _THINKING_KEYS.isdisjoint(settings):
        return None
    for name in _NESTED_SETTINGS:
        nested = settings.get(name)
        if isinstance(nested, Mapping) and (thinks := get_thinking_setting(nested)) is not None:
            return thinks
    for name in _THINKING_SETTINGS:
        mode = settings.get(name)
        if isinstance(mode, Mapping):
            mode = mode.get("enabled", mode.get("type") or mode.get("effort"))
        if mode is not None:
            return mode not in (False, "none", "off", "disable", "disabled")
    return None


def apply_thinking_settings(lm: dspy.BaseLM, settings: Mapping[str, Any]) -> dspy.BaseLM:
    """Return `lm`, or a copy with the thinking settings of one call if `settings` has any.

    The copy has its own capabilities, and shares the history of `lm`.
    """
    if get_thinking_setting(settings) is None or not isinstance(lm, dspy.BaseLM):
        return lm
    names = settings.keys() & _THINKING_KEYS
    lm_copy = copy.copy(unwrap_lm(lm))
    lm_copy.kwargs = {**lm_copy.kwargs, **{name: settings[name] for name in names}}
    return lm_copy


@cache_server_state
def _get_records() -> dict[tuple[Any, ...], _CapabilityRecord]:
    return {}


def _get_record(lm: dspy.BaseLM) -> _CapabilityRecord:
    lm, records = unwrap_lm(lm), _get_records()
    key = get_capability_key(lm)
    return records.get(key) or records.setdefault(key, _create_record(lm, {}))


def _create_record(lm: dspy.BaseLM, model_data: Mapping[str, Any]) -> _CapabilityRecord:
    overrides = dict(getattr(lm, "capabilities", {}))
    setting = get_thinking_setting(lm.kwargs) if _is_chat_model(lm) else None
    if setting is not None:
        overrides.setdefault("thinks", setting)
    documented_thinks = _get_documented_thinking(model_data)
    if "thinks" in overrides:  # DSPy does not send `reasoning_effort="none"` to every provider.
        overrides["may_think"] = bool(documented_thinks) and setting is False
    thinks = documented_thinks if setting is None else setting
    capabilities = _get_default_capabilities(lm, model_data, thinks)
    without_data = vars(_get_default_capabilities(lm, {}, setting))
    names = (name for name, value in vars(capabilities).items() if value != without_data[name])
    return _CapabilityRecord(
        replace(capabilities, **overrides),
        dict.fromkeys(names, FROM_MODEL_DATA) | dict.fromkeys(overrides, SET_BY_USER),
        {"thinks"} if thinks else set(),
    )


def _get_documented_thinking(model_data: Mapping[str, Any]) -> bool | None:
    """Return whether the model thinks by default, or None if `model_data` does not state it."""
    if model_data.get("thinking_always_on") or model_data.get("thinking_on_by_default"):
        return True
    if effort := model_data.get("default_reasoning_effort"):
        return bool(effort != "none")
    cannot_be_disabled = model_data.get("supports_none_reasoning_effort") is False
    return True if cannot_be_disabled and model_data.get("supports_reasoning") else None


def _get_default_capabilities(
    lm: dspy.BaseLM, model_data: Mapping[str, Any], thinks: bool | None
) -> Capabilities:
    """Combine the provider's defaults with `model_data`. If `thinks` is None, it is inferred."""
    provider = find_provider(get_provider(lm))
    defaults, may_think = provider.capabilities, False
    if thinks is None and model_data.get("supports_reasoning"):
        thinks = defaults.self_hosted or provider.reasons_by_default
        may_think = thinks is None
    if provider.detect_capabilities:
        host = urlsplit(get_base_url(lm) or "").hostname
        endpoint = Endpoint(model_data, bool(thinks), host, lm.model_type)
        defaults = provider.detect_capabilities(endpoint)
    if getattr(lm.engine, "self_hosted", False):
        defaults = replace(self_hosted.CAPABILITIES, refused=defaults.refused)
    if not _is_chat_model(lm):
        return replace(defaults, chat=False, media=False, prefill=True, n=False, json_schema=False)
    is_unlisted = isinstance(lm.engine, str) and "litellm_provider" not in model_data
    if is_unlisted and provider.reasons_by_default is not None and not defaults.self_hosted:
        may_think = True  # It is newer than the data, or a deployment's own name.
    return replace(
        _apply_model_data(defaults, model_data), thinks=bool(thinks), may_think=may_think
    )


def _apply_model_data(capabilities: Capabilities, model_data: Mapping[str, Any]) -> Capabilities:
    """Disable what the model lacks. The data omits some flags if true, and others if false."""
    updates: dict[str, Any] = {}
    if model_data.get("supports_sampling_params") is False:
        updates["refused"] = capabilities.refused | _SAMPLING_SETTINGS
    if model_data.get("supports_assistant_prefill") is False:
        updates["prefill"] = False
    if model_data.get("supports_logprobs") is False:
        updates["top_logprobs"] = 0
    if "litellm_provider" in model_data and not model_data.get("supports_response_schema"):
        updates["json_schema"] = False
    return replace(capabilities, **updates)


def _is_chat_model(lm: dspy.BaseLM) -> bool:
    return lm.model_type != "text" and getattr(lm.engine, "chat", True)

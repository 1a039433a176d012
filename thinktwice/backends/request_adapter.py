"""The "adapt" stage: adapt a request to its server, and infer capabilities from its errors."""

import re
from typing import Any

import dspy
from dspy import lm15

from thinktwice.backends.errors import NoPrefillError, is_overflow, make_logprobs_error
from thinktwice.backends.providers import Capabilities, matches_error
from thinktwice.backends.request import has_prefill, replace_config
from thinktwice.core.errors import UnsupportedBackendError

OPTIONAL_SCHEMA_NAME = "final_answer"
"""Marks a JSON schema that the prompt also describes, so that the request can omit it."""
_PREFILL_FLAGS = {"continue_final_message": True, "add_generation_prompt": False}
_OPTIONAL_SETTINGS = ("temperature", "seed", "stop", "top_p", "top_k")
_COMMON_TOP_LOGPROBS_LIMITS = (20, 5, 2, 0)


def validate_capabilities(
    model: str, capabilities: Capabilities, *, logprobs: bool, prefill: bool
) -> None:
    """Raise `UnsupportedBackendError` if a server is known to lack a required feature.

    Args:
        model: The model name, for the error message.
        capabilities: The capabilities of its server.
        logprobs: Whether logprobs are required.
        prefill: Whether prefill is required.
    """
    if logprobs and capabilities.top_logprobs == 0:
        raise make_logprobs_error(model, "gives no logprobs")
    if prefill and (capabilities.prefill is False or capabilities.thinks):
        raise NoPrefillError(model, capabilities.thinks)


def adapt_request(request: lm15.Request, capabilities: Capabilities) -> lm15.Request:
    """Return `request` with the settings that the server needs, and none that it rejects."""
    config, prefill, refused = request.config, has_prefill(request), capabilities.refused
    validate_capabilities(
        request.model, capabilities, logprobs=config.logprobs is not None, prefill=prefill
    )
    if config.logprobs and not capabilities.raw_logprobs and config.temperature not in (0, 1):
        raise UnsupportedBackendError(
            f"The server of {request.model} scales logprobs by temperature={config.temperature}, "
            "which would distort the weights. Use temperature=1, or start SGLang with "
            "SGLANG_RETURN_ORIGINAL_LOGPROB=1 and set the capability raw_logprobs to true."
        )
    changes: dict[str, Any] = {
        name: () if name == "stop" else None for name in refused - {"prefill_flags"}
    }
    if config.response_format and _has_optional_schema(config):
        changes["response_format"] = adapt_response_format(config.response_format, capabilities)
    if config.logprobs is not None and capabilities.top_logprobs is not None:
        changes["logprobs"] = min(config.logprobs, capabilities.top_logprobs)
    extra_body: dict[str, Any] = {}
    if prefill and capabilities.self_hosted and "prefill_flags" not in refused:
        extra_body |= _PREFILL_FLAGS
    if config.max_tokens and "max_tokens" in refused:
        extra_body["max_completion_tokens"] = config.max_tokens
    if capabilities.keeps_model_prefix:
        extra_body["model"] = request.model
    if extra_body:
        extensions = dict(config.extensions or {})
        extensions["extra_body"] = {**extensions.get("extra_body", {}), **extra_body}
        changes["extensions"] = extensions
    return replace_config(request, **changes)


def adapt_response_format(
    response_format: dict[str, Any], capabilities: Capabilities
) -> dict[str, Any] | None:
    """Return `response_format` in the server's dialect, or None if the server cannot take it."""
    if not capabilities.json_schema:
        return None
    dialect = capabilities.schema_dialect
    return dialect.adapt_format(response_format) if dialect else response_format


def exceeds_token_limit(error: dspy.LMError, request: lm15.Request) -> bool:
    """Return whether `max_tokens` may exceed the remaining context or the model's output limit."""
    is_too_large = is_overflow(error) or matches_error("token_limit", str(error))
    return bool(request.config.max_tokens and is_too_large)


def infer_capability_updates(
    error: dspy.LMError, request: lm15.Request, capabilities: Capabilities, *, streamed: bool
) -> dict[str, Any]:
    """Return the capability values that would avoid `error`, or {} if it suggests none."""
    if streamed and isinstance(error, dspy.LMStreamAssemblyError) and error.partial is None:
        return {"stream": False}  # The response was a plain JSON body.
    is_unknown_model = isinstance(error, dspy.LMUnsupportedModelError)
    if is_unknown_model and capabilities.self_hosted and request.model.startswith("openai/"):
        return {} if capabilities.keeps_model_prefix else {"keeps_model_prefix": True}
    is_rejection = isinstance(error, dspy.LMInvalidRequestError | dspy.LMUnsupportedFeatureError)
    if not is_rejection or is_overflow(error):
        return {}

    message, config = str(error).replace(request.model, "").lower(), request.config
    if streamed and matches_error("streaming", message):
        return {"stream": False}
    sent_optional_schema = _has_optional_schema(config) and capabilities.json_schema
    if sent_optional_schema and matches_error("schema", message):
        return {"json_schema": False}
    if config.logprobs and matches_error("logprobs", message):
        lower_limits = [limit for limit in _COMMON_TOP_LOGPROBS_LIMITS if limit < config.logprobs]
        return {"top_logprobs": lower_limits[0]}

    mentioned_settings = {
        name
        for name in _OPTIONAL_SETTINGS
        if getattr(config, name) not in (None, ()) and re.search(rf"(?<![a-z]){name}", message)
    }
    if has_prefill(request) and matches_error("prefill_flags", message):
        if not matches_error("unknown_field", message):
            return {"prefill": False}  # The server recognizes the flags, but cannot apply them.
        mentioned_settings.add("prefill_flags")
    if config.max_tokens and capabilities.self_hosted and "max_completion_tokens" in message:
        mentioned_settings.add("max_tokens")
    if mentioned_settings - capabilities.refused and matches_error("unsupported", message):
        return {"refused": capabilities.refused | mentioned_settings}
    if has_prefill(request) and matches_error("prefill", message):
        return {"prefill": False}
    return {}


def _has_optional_schema(config: lm15.Config) -> bool:
    return (config.response_format or {}).get("name") == OPTIONAL_SCHEMA_NAME

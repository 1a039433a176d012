"""The requests that a provider rejects, by the flags in LiteLLM's model map and the SDKs' docs.

The `openai` SDK says that "newer models reject an explicit `n`", without naming them. Here they
are those with cache breakpoints. The messages imitate the providers', and are not recordings.
"""

from tests.scripted_apis.prompt_cache import MAX_BREAKPOINTS
from tests.scripted_apis.script import Failure


def find_refusal(api, entry):
    """Return the `Failure` with which the provider rejects the request, or None."""
    if entry is None:
        return Failure(404, f"The model `{api.model}` does not exist.", code="model_not_found")
    iterate_refusals = {
        "openai": _iterate_openai_refusals,
        "anthropic": _iterate_anthropic_refusals,
        "gemini": _iterate_gemini_refusals,
    }[api.provider]
    return next(iterate_refusals(api, entry), None)


def _iterate_openai_refusals(api, entry):
    body, unsupported = api.body, ["top_k"]
    if entry.get("supports_prompt_cache_breakpoint"):
        unsupported.append("n")
    else:
        unsupported.append("prompt_cache_options")
        if any(block.ttl for block in api.list_blocks()):
            yield _refuse_parameter("prompt_cache_breakpoint")
    if entry.get("supports_reasoning"):
        unsupported += ["max_tokens", "stop"]
        effort = body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort")
        if (effort or entry.get("default_reasoning_effort")) != "none":
            unsupported += ["top_p", "logprobs", "top_logprobs"]
            unsupported += ["temperature"] * (body.get("temperature") != 1)
    yield from (_refuse_parameter(name) for name in unsupported if body.get(name) is not None)
    if body.get("max_output_tokens", 16) < 16:
        message = "Invalid 'max_output_tokens': integer below minimum value. Expected >= 16."
        yield Failure(400, message, param="max_output_tokens", code="integer_below_min_value")
    output_format = (body.get("response_format") or {}).get("json_schema")
    if (output_format or (body.get("text") or {}).get("format") or {}).get("strict"):
        for node in _iterate_objects(api.schema):
            is_closed = node.get("additionalProperties") is False
            if not is_closed or set(node.get("required", [])) != set(node.get("properties", [])):
                message = (
                    "Invalid schema for response_format: 'additionalProperties' must be false, "
                    "and 'required' must include every key in properties."
                )
                yield Failure(400, message, param="response_format", code="invalid_json_schema")


def _iterate_anthropic_refusals(api, entry):
    body = api.body
    if entry.get("supports_sampling_params") is False:
        for name in ("temperature", "top_p", "top_k"):
            if name in body:
                yield Failure(400, f"`{name}` is deprecated for this model.")
    has_prefill = body["messages"][-1]["role"] == "assistant"
    if has_prefill and entry.get("supports_assistant_prefill") is False:
        yield Failure(400, "This model does not support assistant message prefill.")
    if entry.get("thinking_always_on") and (body.get("thinking") or {}).get("type") == "disabled":
        yield Failure(400, '"thinking.type.disabled" is not supported for this model.')
    if sum(bool(block.ttl) for block in api.list_blocks()) > MAX_BREAKPOINTS:
        yield Failure(400, "A maximum of 4 blocks with cache_control may be provided.")
    if any(node.get("additionalProperties") is not False for node in _iterate_objects(api.schema)):
        yield Failure(400, "output_config.format.schema: 'additionalProperties' must be false.")


def _iterate_gemini_refusals(api, entry):
    if api.config.get("responseLogprobs") and entry.get("supports_logprobs") is False:
        yield Failure(400, "Logprobs is not enabled for this model")


def _refuse_parameter(name):
    message = f"Unsupported parameter: '{name}' is not supported with this model."
    return Failure(400, message, param=name, code="unsupported_parameter")


def _iterate_objects(node):
    """Yield each object type in a JSON schema."""
    if isinstance(node, dict):
        if node.get("type") == "object":
            yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _iterate_objects(child)

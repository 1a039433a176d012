"""OpenAI and Azure OpenAI, and the other servers that an `openai/` model name can refer to."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from thinktwice.backends.providers import self_hosted
from thinktwice.backends.providers.base import Capabilities, Endpoint, PromptCacheRules, Provider
from thinktwice.backends.providers.schemas import SchemaDialect

_SCHEMA_DIALECT = SchemaDialect(
    frozenset(
        [
            "minimum",
            "maximum",
            "exclusiveMinimum",
            "exclusiveMaximum",
            "multipleOf",
            "minItems",
            "maxItems",
        ]
    ),
    requires_all_properties=True,
    allows_recursion=True,
    allows_non_strict=True,
)
CAPABILITIES = Capabilities(
    prefill=False,
    top_logprobs=20,
    n=True,
    stream=True,
    json_schema=True,
    schema_dialect=_SCHEMA_DIALECT,
)
_HOSTS = (".openai.com", ".openai.azure.com", ".ai.azure.com", ".cognitiveservices.azure.com")


def _detect_by_model(endpoint: Endpoint) -> Capabilities:
    capabilities = CAPABILITIES
    if endpoint.model_type not in ("chat", "text"):
        # On the Responses API, DSPy applies `stop` itself and then reports no usage.
        capabilities = replace(capabilities, refused=frozenset({"stop"}), min_max_tokens=16)
    if endpoint.model_data.get("supports_reasoning"):  # even while its reasoning is off
        capabilities = replace(capabilities, refused=frozenset({"stop"}), n=False)
    if endpoint.thinks:
        refused = frozenset({"temperature", "top_p", "stop"})
        capabilities = replace(capabilities, refused=refused, top_logprobs=0)
    return capabilities


def _detect_by_host(endpoint: Endpoint) -> Capabilities:
    if not endpoint.host or endpoint.host.endswith(_HOSTS):
        return _detect_by_model(endpoint)
    if endpoint.model_data.get("litellm_provider") != "openai":
        return self_hosted.CAPABILITIES
    model_type = "chat" if endpoint.model_type == "auto" else endpoint.model_type
    return replace(_detect_by_model(replace(endpoint, model_type=model_type)), gateway=True)


def _get_prompt_cache_rules(model_info: Mapping[str, Any]) -> PromptCacheRules | None:
    rules = PromptCacheRules(
        status_events=("response.created", "response.queued", "response.in_progress")
    )
    charges_for_writes = model_info.get("cache_creation_input_token_cost")
    if not (charges_for_writes or model_info.get("supports_prompt_cache_breakpoint")):
        return rules if model_info.get("supports_prompt_caching") else None
    fields = {"prompt_cache_breakpoint": {"mode": "explicit"}}
    return replace(rules, ttl_seconds=1800, breakpoint_fields=fields, edit_body=_set_cache_options)


def _set_cache_options(body: dict[str, Any], has_breakpoints: bool) -> None:
    if not body.get("tools"):  # The next step of a tool loop reads the implicit breakpoint.
        body["prompt_cache_options"] = {"mode": "explicit"}  # Otherwise every prompt is written.
        if not has_breakpoints:
            return
    messages = body.get("input") or body["messages"]
    if instructions := body.pop("instructions", None):  # This field cannot hold a breakpoint.
        messages.insert(0, {"role": "developer", "content": instructions})
    # Requests with one key are routed to one cache.
    prompt_start = json.dumps([message.get("content") for message in messages[:2]])[:1000]
    body["prompt_cache_key"] = hashlib.sha256(prompt_start.encode()).hexdigest()[:32]


PROVIDERS = [
    Provider(
        ("openai",),
        detect_capabilities=_detect_by_host,
        reasons_by_default=True,
        get_prompt_cache_rules=_get_prompt_cache_rules,
        default_path="/v1",
    ),
    Provider(
        ("azure",),
        detect_capabilities=_detect_by_model,
        reasons_by_default=True,
        get_prompt_cache_rules=_get_prompt_cache_rules,
    ),
]

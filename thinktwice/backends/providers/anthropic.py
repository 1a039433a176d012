"""Anthropic's Messages API."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from thinktwice.backends.providers.base import Capabilities, Endpoint, PromptCacheRules, Provider
from thinktwice.backends.providers.schemas import SchemaDialect

CAPABILITIES = Capabilities(
    top_logprobs=0, stream=True, json_schema=True, schema_dialect=SchemaDialect()
)


def _detect_by_thinking(endpoint: Endpoint) -> Capabilities:
    refused = frozenset({"temperature", "top_k"} if endpoint.thinks else ())
    return replace(CAPABILITIES, refused=refused)


def _get_prompt_cache_rules(model_info: Mapping[str, Any]) -> PromptCacheRules:
    return PromptCacheRules(
        min_tokens=int(model_info.get("prompt_cache_min_tokens") or 1024),
        breakpoint_fields={"cache_control": {"type": "ephemeral"}},
        status_events=("ping",),
    )


PROVIDERS = [
    Provider(
        ("anthropic",),
        CAPABILITIES,
        detect_capabilities=_detect_by_thinking,
        reasons_by_default=False,
        get_prompt_cache_rules=_get_prompt_cache_rules,
        error_patterns={
            "context_overflow": r"prompt is too long",
            "prefill": r"end with a user",
            "schema": r"output.(config.)?format",
            "unsupported": r"whitespace|cannot both",
        },
    )
]

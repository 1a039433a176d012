"""Google's Gemini API."""

from thinktwice.backends.providers.base import Capabilities, PromptCacheRules, Provider

PROVIDERS = [
    Provider(
        ("gemini",),
        Capabilities(top_logprobs=20, json_schema=True),
        reasons_by_default=True,
        get_prompt_cache_rules=lambda model_info: PromptCacheRules(),
    )
]

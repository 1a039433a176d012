"""Hosted providers that implement OpenAI's chat API."""

from thinktwice.backends.providers.base import Capabilities, PromptCacheRules, Provider

PROVIDERS = [
    Provider(
        ("deepseek",),
        Capabilities(prefill=False, top_logprobs=20, stream=True),
        get_prompt_cache_rules=lambda model_info: PromptCacheRules(),
        abort_reasons=("insufficient_system_resource",),
    ),
    Provider(
        ("fireworks_ai",), Capabilities(top_logprobs=5, n=True, stream=True, json_schema=True)
    ),
    Provider(("groq",), Capabilities(top_logprobs=0)),
    Provider(("openrouter",), Capabilities(stream=True)),
    Provider(("together_ai",), Capabilities(n=True, stream=True, logprobs_as_count=True)),
    Provider(("xai",), Capabilities(stream=True)),
]

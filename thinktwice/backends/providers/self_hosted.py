"""Servers that the user runs: vLLM, SGLang, TGI, LM Studio and llama.cpp, embedded or not."""

from thinktwice.backends.providers.base import Capabilities, Provider

DEFAULT_PREFIX = "hosted_vllm"
CAPABILITIES = Capabilities(prefill=True, json_schema=True, self_hosted=True)

PROVIDERS = [
    Provider(
        (DEFAULT_PREFIX, "lm_studio"),
        CAPABILITIES,
        owners={
            "vllm": {},
            "vllm-frontend-rs": {},
            "sglang": {"raw_logprobs": False},
            "llamacpp": {},
            "organization_owner": {},  # LM Studio
        },
        default_path="/v1",
        error_patterns={
            "logprobs": r"top_n_tokens",
            "prefill_flags": r"continu\w+.(a.)?final.message|add_generation",
            "schema": r"grammar",
        },
        abort_reasons=("abort",),
    ),
    Provider(("local",), Capabilities(prefill=True, json_schema=True, embedded=True, media=False)),
]

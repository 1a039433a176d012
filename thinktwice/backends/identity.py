"""The identity of a model: its name, its server or weights, and its generation settings.

DSPy's cache key omits the server. Every key and digest of ours is derived from this module.
"""

import os
from typing import Any

import dspy

from thinktwice.backends.dspy_internals import CLIENT_KEYS
from thinktwice.backends.providers import find_provider
from thinktwice.backends.providers.ollama import OLLAMA, OLLAMA_ADDRESS
from thinktwice.core.redaction import strip_url_credentials

CONNECTION_KEYS = frozenset({"api_key", "api_base", "base_url", "timeout"})
PLACEHOLDER_API_KEY = "none"


def get_model_identity(lm: dspy.BaseLM) -> dict[str, Any]:
    """Return everything that determines the replies of `lm`, as plain data.

    Client settings, such as the API key and the timeout, are omitted.
    """
    settings = {
        name: value
        for name, value in lm.kwargs.items()
        if name not in CLIENT_KEYS and value is not None
    }
    chat = lm.model_type != "text"
    return {"model": lm.model, "server": get_server_id(lm), "chat": chat, "settings": settings}


def get_server_id(lm: dspy.BaseLM) -> str | None:
    """Return the URLs or the weights' hash behind `lm`, or None for a provider's default URL."""
    if isinstance(lm.engine, str):
        url = get_base_url(lm)
        return strip_url_credentials(url) if url else None
    urls = getattr(getattr(lm.engine, "config", None), "base_urls", None)  # DSPy's native engine
    joined_urls = " ".join(map(strip_url_credentials, urls.values())) if urls else None
    return getattr(lm.engine, "identity", joined_urls)


def has_custom_url(lm: dspy.BaseLM) -> bool:
    """Return whether the model name of `lm` is insufficient to locate its server."""
    default_id = f"{OLLAMA_ADDRESS}/v1" if find_provider(get_provider(lm)) is OLLAMA else None
    return not lm.model.startswith("local/") and get_server_id(lm) not in (None, default_id)


def unwrap_lm(lm: dspy.BaseLM) -> dspy.BaseLM:
    """Return the LM inside a `SampledLM`, or `lm` itself if it is not wrapped."""
    return getattr(lm, "wrapped", lm)


def get_provider(lm: dspy.BaseLM) -> str:
    """Return the provider prefix of the model name of `lm`, which defaults to "openai"."""
    prefix, slash, _ = lm.model.partition("/")
    return prefix if slash else "openai"


def get_base_url(lm: dspy.BaseLM) -> str | None:
    """Return the URL that overrides the provider's default, from `lm` or the environment."""
    url: str | None = lm.kwargs.get("api_base") or lm.kwargs.get("base_url")
    if url:
        return url
    prefix = get_provider(lm).upper()
    return os.getenv(f"{prefix}_API_BASE") or os.getenv(f"{prefix}_BASE_URL")


def get_api_key(lm: dspy.BaseLM) -> Any:
    """Return the key that `lm` sends: a string, a callable that returns one, or None."""
    api_key = lm.kwargs.get("api_key") or getattr(lm.engine, "api_key", None)
    return api_key or os.getenv(f"{get_provider(lm).upper()}_API_KEY")


def get_api_key_for_custom_url(prefix: str) -> str:
    """Return the default key for a model `prefix/...` that has an `api_base`.

    A vendor's key is never sent to another host, unless `api_key_env` names it.
    """
    always_has_url = find_provider(prefix).capabilities.self_hosted or prefix.startswith("azure")
    provider_key = os.getenv(f"{prefix.upper()}_API_KEY") if always_has_url else None
    return (provider_key or os.getenv("THINKTWICE_API_KEY") or PLACEHOLDER_API_KEY).strip()

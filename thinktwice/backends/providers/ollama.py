"""Ollama."""

import os

from thinktwice.backends.providers.base import Capabilities, Provider

OLLAMA_ADDRESS = "http://localhost:11434"

OLLAMA = Provider(
    ("ollama", "ollama_chat"),
    # Support for prefill depends on the model's chat template.
    Capabilities(top_logprobs=20, json_schema=True, self_hosted=True),
    owners={"library": {}},
    get_default_url=lambda: os.getenv("OLLAMA_API_BASE", OLLAMA_ADDRESS),
    default_path="/v1",
)
PROVIDERS = [OLLAMA]

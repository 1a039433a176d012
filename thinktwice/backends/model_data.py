"""Look a model up in DSPy's and LiteLLM's model data. Every function here blocks."""

import json
from functools import cache
from importlib.metadata import distribution
from typing import Any

from thinktwice.backends.dspy_internals import get_model_info

_BUNDLED_FILE = "litellm/model_prices_and_context_window_backup.json"
"""Read directly, because importing LiteLLM takes seconds and opens a connection."""


def find_hosted_entry(prefix: str, name: str, *, offline: bool) -> dict[str, Any]:
    """Return the data of the model `prefix/name`, or {} if there is none.

    DSPy's data takes precedence, because DSPy downloads the current version once in each process.
    If `offline` is true, only the version that LiteLLM bundles is read.
    """
    entry: dict[str, Any] = {} if offline else get_model_info(prefix, name, namespaces=(prefix,))
    if "litellm_provider" in entry:
        return entry
    entries = _find_bundled_entries(name)
    bare_entry = entries.get(name, {})
    # LiteLLM subdivides some providers, as in "bedrock_converse".
    is_same_provider = bare_entry.get("litellm_provider", "").startswith(prefix)
    return entry | entries.get(f"{prefix}/{name}", bare_entry if is_same_provider else {})


def find_weights_entry(name: str) -> dict[str, Any]:
    """Return whether any provider lists the weights `name` as a reasoning model, with no prices."""
    entries = _find_bundled_entries(name.removesuffix(":free")).values()  # OpenRouter's free tier
    return {"supports_reasoning": True} if any(e.get("supports_reasoning") for e in entries) else {}


@cache
def _find_bundled_entries(name: str) -> dict[str, dict[str, Any]]:
    """Return the entries whose key has the same last path segment as `name`, in any case."""
    segment = name.rpartition("/")[2].lower()
    content = distribution("litellm").locate_file(_BUNDLED_FILE).read_text(encoding="utf-8")
    lower_content = content.lower()
    if f'/{segment}"' not in lower_content and f'"{segment}"' not in lower_content:
        return {}  # This takes a tenth of the time of parsing.
    # A hook written in Python lets the event loop's thread acquire the GIL during the parsing.
    entries = json.loads(content, object_hook=lambda entry: entry)
    return {
        key: entries.get(entry.get("alias_of"), entry)
        for key, entry in entries.items()
        if key.rpartition("/")[2].lower() == segment
    }

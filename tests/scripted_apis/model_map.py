"""LiteLLM's model map, read from its file so that no code of the library interprets it."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path


def find_model_entry(api):
    """Return the prices and flags of the model that `api` names, or None."""
    model_map = _load_model_map()
    return model_map.get(f"{api.provider}/{api.model}") or model_map.get(api.model)


@cache
def _load_model_map():
    directory = Path(find_spec("litellm").origin).parent
    return json.loads((directory / "model_prices_and_context_window_backup.json").read_bytes())

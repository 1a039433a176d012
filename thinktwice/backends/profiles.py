"""Profiles: the named models in `thinktwice.toml`."""

import os
import tomllib
from collections.abc import Collection
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Required, TypedDict

import pydantic

from thinktwice.backends.dspy_internals import CLIENT_KEYS, REQUEST_KEYS
from thinktwice.core.errors import ConfigError

CONFIG_FILE_NAME = "thinktwice.toml"
_PROJECT_ROOT_MARKERS = (".git", "pyproject.toml")
_SCHEMA_CONFIG = pydantic.ConfigDict(extra="forbid", hide_input_in_errors=True)

_DSPY_CALL_SETTINGS = "cache rollout_id prompt_cache callbacks extra_body n num_generations"
_SERVER_SETTINGS = """min_p top_a typical_p top_n_sigma best_of beam_width min_tokens ignore_eos
max_output_tokens max_new_tokens stop_token_ids stop_sequences stop_regex random_seed sampling_seed
samplers repetition_penalty repeat_penalty length_penalty prompt_logprobs num_ctx think
thinking_budget thinking_token_budget reasoning_budget chat_template cache_prompt
safety_settings"""
_GENERATION_SETTINGS = REQUEST_KEYS.union(_SERVER_SETTINGS.split())
PROVIDER_SETTINGS = _GENERATION_SETTINGS.union(CLIENT_KEYS, _DSPY_CALL_SETTINGS.split())
"""The known names of model settings. `extra_body` sends any other."""

type Dollars = Annotated[float, pydantic.Field(strict=True, ge=0, allow_inf_nan=False)]
type OptionalSetting = Literal[
    "temperature", "seed", "stop", "top_p", "top_k", "max_tokens", "prefill_flags"
]
_AS_FROZENSET = pydantic.GetPydanticSchema(
    lambda _, get_schema: get_schema(frozenset[OptionalSetting])
)


@pydantic.with_config(_SCHEMA_CONFIG)
class CapabilitySettings(TypedDict, total=False):
    """The keys of `load_lm(capabilities=)`. None keeps the provider's default.

    A value that you set never changes. Any other is updated when the server rejects or ignores
    the feature, except `n` and `stream` once they have worked.

    Attributes:
        prefill: Whether the model continues a reply that the client has begun. If not, the
            instruction goes in the user's message.
        top_logprobs: The maximum number of alternative tokens at each position, or 0 for none.
        raw_logprobs: False if logprobs are scaled by the temperature, as on SGLang. Weighted votes
            then need `temperature=1`. Set it to True if SGLang runs with
            `SGLANG_RETURN_ORIGINAL_LOGPROB=1`.
        refused: The settings to omit from requests: "temperature", "seed", "stop", "top_p", "top_k"
            or "prefill_flags". "max_tokens" sends that setting as `max_completion_tokens`.
        n: Whether up to 64 equal requests of one call, made within 25 ms, are sent as one. Each
            sample keeps its own entry in DSPy's cache, history and trace: the first has the prompt
            tokens and the cost, and the completion tokens are split equally. If the request fails,
            or is silent for 30 s, each sample is requested alone. So is a sample with its own
            budget, tools, temperature 0, a thinking model, an OpenAI reasoning model,
            `model_type="responses"`, or a setting that only LiteLLM sends, such as `api_version`.
            It is off for self-hosted servers, which have no bill to reduce; llama.cpp also reports
            the tokens of only one choice.
        stream: Whether replies are streamed, so that cancelling one stops a hosted provider.
        json_schema: Whether a reply can be constrained to a schema. It is on for self-hosted
            servers, OpenAI, Azure, Anthropic, Gemini and Fireworks. OpenAI's schema is strict
            unless the type has a `dict`, a `tuple`, `Any`, a `default_factory` or a `NotRequired`
            key. Anthropic receives none for a `dict`, a `tuple`, `Any` or a recursive type. A
            constraint that the provider cannot enforce is checked when the reply is parsed.
        thinks: Whether the model thinks before it replies. It then receives no prefill, and no
            default `stop` or `max_tokens`. It is detected from a reply or a probe.
    """

    prefill: bool | None
    top_logprobs: pydantic.NonNegativeInt | None
    raw_logprobs: bool | None
    refused: Annotated[Collection[OptionalSetting], _AS_FROZENSET] | None
    n: bool | None
    stream: bool | None
    json_schema: bool | None
    thinks: bool | None


@pydantic.with_config(_SCHEMA_CONFIG)
class Price(TypedDict, total=False):
    """US dollars per million tokens. Reading and writing the prompt cache default to `input`."""

    input: Required[Dollars]
    output: Required[Dollars]
    cache_read: Dollars
    cache_write: Dollars


@pydantic.with_config(_SCHEMA_CONFIG)
class Profile(TypedDict, total=False):
    """A model and its settings, as `load_lm` documents them.

    A profile also takes every other generation setting, with a value of any type.
    """

    model: Required[str]
    api_base: str | list[str]
    api_key_env: Annotated[str, pydantic.Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
    chat: bool
    max_concurrent: pydantic.PositiveInt
    capabilities: CapabilitySettings
    price: Price
    timeout: float
    num_retries: int
    cache: bool
    api_version: str
    temperature: float
    max_tokens: int
    top_p: float
    top_k: int
    seed: int
    stop: list[str]
    frequency_penalty: float
    presence_penalty: float
    reasoning_effort: str
    service_tier: str
    thinking: dict[str, Any]
    extra_body: dict[str, Any]


def read_profiles() -> dict[str, dict[str, Any]]:
    """Return the profiles in THINKTWICE_CONFIG, or else in the nearest trusted thinktwice.toml."""
    explicit_path = os.getenv("THINKTWICE_CONFIG")
    path = Path(explicit_path) if explicit_path else _find_trusted_config_file()
    if path is None:
        return {}
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path} as UTF-8 TOML: {error}") from None
    profiles = config.pop("profiles", {})
    if config or not isinstance(profiles, dict):
        invalid_keys = ", ".join(config) or "profiles"
        raise ConfigError(
            f"{path} has the invalid top-level key '{invalid_keys}'. "
            "Write each model as [profiles.NAME]."
        )
    return {
        name: validate_settings(Profile, table, f"{path}, profile '{name}'", _GENERATION_SETTINGS)
        for name, table in profiles.items()
    }


def list_config_files() -> list[Path]:
    """List each thinktwice.toml in the working directory and its ancestors, nearest first."""
    paths = (directory / CONFIG_FILE_NAME for directory in (Path.cwd(), *Path.cwd().parents))
    return [path for path in paths if path.is_file()]


def _find_trusted_config_file() -> Path | None:
    return next(filter(_is_trusted, list_config_files()), None)


def _is_trusted(path: Path) -> bool:
    """A profile can send any environment variable to any URL, so the user must own its file."""
    if hasattr(os, "getuid") and {path.lstat().st_uid, path.stat().st_uid} != {os.getuid()}:
        return False
    working_directory = Path.cwd()
    project_roots = [
        directory
        for directory in (working_directory, *working_directory.parents)
        if any((directory / marker).exists() for marker in _PROJECT_ROOT_MARKERS)
    ]
    # The file system root is never trusted, even if a container uses it as the home directory.
    roots = [root for root in (*project_roots, Path.home().resolve()) if root != root.parent]
    return path.parent == working_directory or any(path.is_relative_to(root) for root in roots)


def validate_settings(
    schema: type, table: Any, location: str, untyped_names: Collection[str] = ()
) -> dict[str, Any]:
    """Validate `table` against the TypedDict `schema`, and return its values other than None.

    `table` may also have the keys in `untyped_names`, whose values are returned unchanged.

    Raises:
        ConfigError: It names `location` and the first invalid key. It omits the value, which could
            be a secret.
    """
    typed_names, untyped_settings = schema.__annotations__.keys(), {}
    if isinstance(table, dict):
        untyped_settings = {k: v for k, v in table.items() if k in set(untyped_names) - typed_names}
        table = {name: value for name, value in table.items() if name not in untyped_settings}
    try:
        settings = untyped_settings | _get_type_adapter(schema).validate_python(table)
    except pydantic.ValidationError as error:
        # A misspelled key explains a missing one.
        problem = min(error.errors(), key=lambda detail: detail["type"] == "missing")
        key = str(problem["loc"][0]) if problem["loc"] else ""
        if schema is Profile and key in ("capabilities", "price"):
            validate_settings(schema.__annotations__[key], table[key], f"{location}, {key}")
        fix = f"{problem['msg']}."
        if key in ("api_key", "api_key_env"):
            fix = "Keep the key in an environment variable, and give its name as api_key_env."
        elif problem["type"] == "extra_forbidden":
            fix = f"It is not one of {', '.join(typed_names)}."
            if untyped_names:
                advice = format_unknown_setting(key, [*typed_names, *untyped_names])
                fix = f"It is not a setting of a profile. {advice}"
        raise ConfigError(f"{location}{key and f', {key!r}'}: {fix}") from None
    return {name: value for name, value in settings.items() if value is not None}


def format_unknown_setting(name: str, known_names: Collection[str]) -> str:
    """Return how to correct `name`, which is not one of the model settings in `known_names`."""
    if "cost" in name or "pric" in name:
        return 'Did you mean \'price\', as in {"input": 0.2, "output": 0.6} per million tokens?'
    matches = get_close_matches(name.lower(), known_names, 1)
    suggestion = f"Did you mean '{matches[0]}'? " if matches else ""
    return f"{suggestion}If '{name}' is a field of the server's API, put it in extra_body."


_get_type_adapter = cache(pydantic.TypeAdapter)

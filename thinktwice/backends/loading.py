"""`load_lm`: from a model name or a profile to a `dspy.LM`."""

import inspect
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from types import MappingProxyType
from typing import Any, Literal
from urllib.parse import urlsplit

import dspy

from thinktwice.backends import dspy_internals
from thinktwice.backends.capabilities import get_thinking_setting
from thinktwice.backends.engines.embedded import EmbeddedEngine
from thinktwice.backends.engines.openai_compatible import DEFAULT_TIMEOUT_SECONDS
from thinktwice.backends.engines.replicas import ReplicaEngine
from thinktwice.backends.identity import get_api_key_for_custom_url, get_server_id
from thinktwice.backends.limiter import get_limiter
from thinktwice.backends.profiles import (
    CONFIG_FILE_NAME,
    PROVIDER_SETTINGS,
    CapabilitySettings,
    Price,
    format_unknown_setting,
    list_config_files,
    read_profiles,
    validate_settings,
)
from thinktwice.backends.providers import GENERIC, find_provider, self_hosted
from thinktwice.backends.tracing import isolate_callbacks
from thinktwice.core.context import get_run_context
from thinktwice.core.errors import ConfigError, validate_count, validate_type
from thinktwice.core.event_loop import await_on_background_loop
from thinktwice.core.threads import run_in_thread

DEFAULT_LOCAL = "local/HuggingFaceTB/SmolLM3-3B:Q4_0"

_LITELLM_SETTINGS = ("drop_params", "additional_drop_params", "allowed_openai_params", "ssl_verify")
"""LiteLLM reads these for a hosted model. A self-hosted server would receive them in its body."""
_CLOUD_SETTING_PREFIXES = {
    "azure": ("azure_", "tenant_id", "client_id", "client_secret", "base_model"),
    "bedrock": ("aws_",),
    "sagemaker": ("aws_",),
    "vertex": ("vertex_",),
    "watsonx": ("project_id", "space_id", "watsonx_"),
}
"""By provider family, the connection settings that LiteLLM reads and does not send in a body."""


def load_lm(
    name: str | None = None,
    *,
    api_base: str | Sequence[str] | None = None,
    api_key: str | None = None,
    api_key_env: str | None = None,
    chat: bool | None = None,
    model_type: Literal["auto", "chat", "responses", "text"] | None = None,
    max_concurrent: int | None = None,
    capabilities: CapabilitySettings | None = None,
    price: Price | None = None,
    timeout: float | None = None,
    num_retries: int | None = None,
    cache: bool | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    reasoning_effort: str | None = None,
    service_tier: str | None = None,
    extra_body: dict[str, Any] | None = None,
    **provider_settings: Any,
) -> dspy.LM:
    """Create an LM for an embedded model, a hosted model, a self-hosted server or a profile.

    Nothing is downloaded or started before the first request. Each keyword overrides the profile's
    value, and None keeps the profile's value or the default.

    **Embedded models.** `local/OWNER/REPO` takes a GGUF file from a Hugging Face repository: the
    8-bit one if there is one, which must not be sharded. It converts a SmolLM2 or SmolLM3
    checkpoint to `Q8_0`. Append `/FILE.gguf` to select a file, or a suffix such as `:Q4_0` to
    select a quantization; a checkpoint also converts to `Q5_0` and `Q4_0`. Weights with no chat
    template are used as a base model. Replies are cached by the SHA-256 of the weights. SmolLM3
    thinks under every name except `local`; to choose, pass
    `extra_body={"chat_template_kwargs": {"enable_thinking": True}}`.

    **Gateways.** `openai/NAME` with an `api_base` is a gateway to OpenAI if the model data lists
    NAME as OpenAI's, and otherwise a self-hosted server. A server whose model name includes the
    prefix, such as `openai/gpt-oss-20b`, works too.

    **Retries.** A retry waits for the server's `Retry-After`. A wait of over five minutes, or a
    refused first connection, raises at once. A request that receives a 429 while others are in
    flight is retried up to ten times. A reply that is empty, refused, filtered or aborted is a
    failure. So is a stream with an error event or no finish reason, which is retried and whose
    tokens are estimated. Failures are not cached. Stock DSPy modules keep DSPy's own retries.

    **Cost.** The sources, in order, are `price`, `litellm.register_model`, the cost that the server
    reports (as OpenRouter does, too late for `Budget(cost=)`), and the model data.

    Args:
        name: `local`, `local/<GGUF file or hub repo>`, `provider/model`, the name of a profile in
            thinktwice.toml, or with `api_base` the server's name for the model. The default is
            THINKTWICE_MODEL, or else `local`.
        api_base: The server's base URL, such as `http://localhost:8000/v1`. A list of URLs names
            replicas of one model, which share cached replies. A request goes to the replica that
            has seen its prefix, unless that one is much busier, and fails over to another.
        api_key: The API key. The default is the provider's environment variable. With `api_base`,
            a vendor's key is never used: the default is the server's own variable, such as
            HOSTED_VLLM_API_KEY or AZURE_API_KEY, or else THINKTWICE_API_KEY.
        api_key_env: The name of the environment variable that holds the API key.
        chat: False for a base model, which takes raw `Q: ... A:` text on `/v1/completions`, or on
            Ollama's `/api/generate`, where `top_k` applies. The default is True.
        model_type: The API that DSPy calls. `chat=False` sets it to "text".
        max_concurrent: The maximum number of requests in flight to the server, across all calls in
            this process. The default is 256, or a quarter of the open file limit if that is lower.
            It also limits stock DSPy modules. If two LMs of one server differ, the value of the
            one that was used last applies.
        capabilities: What the server accepts, such as `{"prefill": False}`. These values replace
            the provider's defaults, and are never changed by detection.
        price: US dollars per million tokens, such as `{"input": 0.2, "output": 0.6}`. The optional
            "cache_read" and "cache_write" default to "input". It replaces any published price,
            whatever the `service_tier`, and also applies to replies that are already cached.
        timeout: The timeout of each request, in seconds.
        num_retries: The number of retries after a transient error. The default is 3.
        cache: Whether to store responses in DSPy's cache. The default is True.
        temperature: The sampling temperature. A vote uses its own for its samples.
        max_tokens: The maximum number of completion tokens in each request. By default, a chain
            may take 1,024, and a thinking model has no limit; a text or a record that is truncated
            at the default is requested again with no limit. A value that exceeds the remaining
            context is omitted, so that the server's own limit applies.
        top_p: The cumulative probability for nucleus sampling.
        top_k: The number of most probable tokens to sample from.
        seed: The random seed, from which each sample derives its own.
        stop: Strings that end a reply. At most four are sent, yours before the method's. The
            method's others are applied to the reply.
        reasoning_effort: The provider's level of thinking, such as "low", or "none" to disable it.
        service_tier: The provider's tier of price and latency, such as "flex" or "priority".
        extra_body: Fields to add to each request body, such as `chat_template_kwargs`.
        provider_settings: Any other generation setting, argument of `dspy.LM`, or connection
            setting of a cloud, such as `aws_region_name`. An unknown name is an error;
            `extra_body` sends any field.

    Returns:
        A `dspy.LM`, which stock DSPy modules can also use.

    Raises:
        ConfigError: `name` is unknown, a setting or a profile is invalid, or the variable that
            `api_key_env` names is not set.

    Example:
        ```python
        dspy.configure(lm=load_lm("Qwen/Qwen3-8B", api_base="http://localhost:8000/v1"))
        ```
    """
    overrides = {
        "api_base": api_base,
        "api_key": api_key,
        "api_key_env": api_key_env,
        "chat": chat,
        "model_type": model_type,
        "max_concurrent": max_concurrent,
        "capabilities": capabilities,
        "price": price,
        "timeout": timeout,
        "num_retries": num_retries,
        "cache": cache,
        "temperature": temperature,
        "max_tokens": max_tokens,
        "top_p": top_p,
        "top_k": top_k,
        "seed": seed,
        "stop": stop,
        "reasoning_effort": reasoning_effort,
        "service_tier": service_tier,
        "extra_body": extra_body,
        **provider_settings,
    }
    name = name or os.getenv("THINKTWICE_MODEL") or "local"
    return _create_lm(_resolve_settings(name, overrides))


def load_lm_if_named(lm: dspy.BaseLM | str | None) -> dspy.BaseLM | None:
    """Return `load_lm(lm)` if `lm` is a string, and otherwise `lm` itself."""
    validate_type("lm", lm, dspy.BaseLM | str | None, "a model, or its name")
    return load_lm(lm) if isinstance(lm, str) else lm


def _resolve_settings(name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge the profile `name`, if there is one, with `overrides`, and resolve the defaults."""
    profiles = {} if "/" in name else read_profiles()
    if name == "local" and not os.getenv("THINKTWICE_CONFIG") and name in profiles:
        del profiles[name]
        warnings.warn(
            f"A discovered {CONFIG_FILE_NAME} cannot redefine 'local', so the embedded model is "
            "used. Rename that profile, or set THINKTWICE_CONFIG to the file's path.",
            stacklevel=3,
        )
    settings = {**profiles.get(name, {"model": name})}
    if name in profiles and not overrides["api_base"]:
        settings["profile"] = name
    settings.update({key: value for key, value in overrides.items() if value is not None})
    if variable := settings.pop("api_key_env", None):
        settings.setdefault("api_key", os.getenv(variable, "").strip())
        if not settings["api_key"]:
            raise ConfigError(
                f"The model '{name}' has api_key_env='{variable}', but that environment variable "
                "is empty. Set it to the API key."
            )
    model = settings["model"]
    prefix, slash, _ = model.partition("/")
    if model == "local":
        settings |= {"model": DEFAULT_LOCAL, "extra_body": _make_default_extra_body(settings)}
    elif slash and (get_default_url := find_provider(prefix).get_default_url):
        settings.setdefault("api_base", get_default_url())
    elif not slash and not settings.get("api_base"):
        raise _make_unknown_model_error(model, profiles)
    is_hosted = prefix != "local" and not settings.get("api_base")
    names = [name for name in overrides if not (is_hosted and name in _LITELLM_SETTINGS)]
    _validate_setting_names(names, prefix if slash else "")
    return settings


def _validate_setting_names(names: Iterable[str], provider: str) -> None:
    """DSPy would send a keyword that it does not know in every request body."""
    known_names = _get_setting_names()
    cloud_prefixes = _CLOUD_SETTING_PREFIXES.get(provider.partition("_")[0], ())
    for name in names:
        if name not in known_names and not name.startswith(cloud_prefixes):
            advice = format_unknown_setting(name, known_names)
            raise ConfigError(f"A model has no setting '{name}'. {advice}")


@cache
def _get_setting_names() -> frozenset[str]:
    parameters = (
        *inspect.getfullargspec(load_lm).kwonlyargs,
        *inspect.getfullargspec(dspy.LM).args,
    )
    return PROVIDER_SETTINGS.union(parameters) - {"self"}


def _make_default_extra_body(settings: dict[str, Any]) -> dict[str, Any]:
    """The default model's template enables thinking. Disable it, unless `settings` enable it."""
    extra_body = settings.get("extra_body", {})
    thinks = get_thinking_setting(settings) or settings.get("capabilities", {}).get("thinks")
    template_settings = {
        "enable_thinking": bool(thinks),
        **extra_body.get("chat_template_kwargs", {}),
    }
    return {**extra_body, "chat_template_kwargs": template_settings}


def _make_unknown_model_error(model: str, profiles: dict[str, Any]) -> ConfigError:
    profile_names = ", ".join(profiles) or f"none found in {CONFIG_FILE_NAME}"
    message = (
        f"Unknown model '{model}'. Use 'local', a provider/model name such as "
        f"'openai/gpt-5.4-mini', or a profile ({profile_names})."
    )
    if not profiles and (paths := list_config_files()):
        message += (
            f" {paths[0]} is read only if you own it and it is inside your project or home "
            "directory, or if THINKTWICE_CONFIG names it."
        )
    return ConfigError(message)


def _create_lm(settings: dict[str, Any]) -> ServerLM:
    model, chat = settings.pop("model"), settings.pop("chat", True)
    profile, max_concurrent = settings.pop("profile", None), settings.pop("max_concurrent", None)
    if max_concurrent is not None:
        validate_count("max_concurrent", max_concurrent)
    capabilities = settings.pop("capabilities", {})
    capabilities = validate_settings(CapabilitySettings, capabilities, "capabilities")
    if (price := settings.pop("price", None)) is not None:
        price = validate_settings(Price, price, "price")
    # `dspy.LM` rejects these by the name of an OpenAI model, even of one that accepts them.
    names = ("temperature", "max_tokens", "max_completion_tokens")
    sampling_settings = {name: settings.pop(name) for name in names if name in settings}
    if not chat:
        settings["model_type"] = "text"
    if model.startswith("local/"):
        if connection_names := ", ".join(sorted(settings.keys() & dspy_internals.CLIENT_KEYS)):
            raise ConfigError(
                f"The embedded model '{model}' takes no {connection_names}. Remove "
                f"{connection_names}, or use a server's name for the model."
            )
        lm = ServerLM(model, engine=EmbeddedEngine(model.removeprefix("local/"), chat), **settings)
    elif settings.get("api_base"):
        lm = _create_lm_with_custom_url(_add_provider_prefix(model), chat, settings)
    else:
        lm = ServerLM(model, **settings)
    lm.max_concurrent, lm.capabilities, lm.profile = max_concurrent, capabilities, profile
    lm.price = price
    for name, value in sampling_settings.items():
        is_renamed = name == "max_tokens" and name not in lm.kwargs
        lm.kwargs["max_completion_tokens" if is_renamed else name] = value
    return lm


def _create_lm_with_custom_url(model: str, chat: bool, settings: dict[str, Any]) -> ServerLM:
    api_base, prefix = settings.pop("api_base"), model.partition("/")[0]
    urls = [api_base] if isinstance(api_base, str) else api_base
    urls = [_normalize_url(url, prefix) for url in urls]
    if not settings.get("api_key"):
        settings["api_key"] = get_api_key_for_custom_url(prefix)
    if len(urls) > 1:
        api_key, timeout = settings.pop("api_key"), settings.pop("timeout", DEFAULT_TIMEOUT_SECONDS)
        engine = ReplicaEngine(urls, api_key, timeout, chat, prefix)
        return ServerLM(model, engine=engine, **settings)
    if prefix == "openai":
        settings.setdefault("model_type", "chat")  # Few servers implement the Responses API.
    return ServerLM(model, api_base=urls[0], **settings)


def _add_provider_prefix(model: str) -> str:
    """A name with no provider prefix, such as `Qwen/Qwen3-8B`, refers to a self-hosted server."""
    prefix, slash, _ = model.partition("/")
    # Importing LiteLLM takes seconds, so its list is the last resort.
    has_provider = slash and (
        find_provider(prefix) is not GENERIC
        or prefix in dspy_internals.load_litellm(feature="This model").provider_list
    )
    return model if has_provider else f"{self_hosted.DEFAULT_PREFIX}/{model}"


def _normalize_url(url: str, prefix: str) -> str:
    """Validate `url` and add the default path. Errors omit `url`, which may contain a key."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError("api_base must be a URL such as http://localhost:8000/v1.")
    if parts.username:
        raise ConfigError("api_base must not contain credentials. Set THINKTWICE_API_KEY instead.")
    if parts.path.rstrip("/").endswith("/completions"):
        raise ConfigError(
            "api_base ends in the route /completions. Use the base URL, which ends in /v1."
        )
    default_path = find_provider(prefix).default_path
    if default_path and parts.path in ("", "/"):
        return parts._replace(path=default_path).geturl()
    return url


class ServerLM(dspy_internals.RolloutAtAnyTemperature):
    """The LM that `load_lm` returns.

    When a stock DSPy module calls it, the cache key includes the server, the request counts towards
    `max_concurrent`, and a forked process opens its own connections.
    """

    max_concurrent: int | None = None
    capabilities: Mapping[str, Any] = MappingProxyType({})
    price: Mapping[str, float] | None = None
    profile: str | None = None
    _process_id: int | None = None

    def __call__(self, prompt: Any = None, **options: Any) -> Any:
        options = self._prepare_call(options)
        has_slot = get_run_context().holds_request_slot
        with nullcontext() if has_slot else get_limiter(self).acquire_slot_blocking():
            return super().__call__(prompt, **options)

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        has_custom_engine = not isinstance(self.engine, str)
        if has_custom_engine and self.async_engine is None:
            return await await_on_background_loop(run_in_thread(self, prompt, **options))
        call = self._acall_with_slot(prompt, options)
        if has_custom_engine or dspy.settings.send_stream:
            return await call
        # There, the call releases its slot even while a synchronous call blocks the caller's loop.
        return await await_on_background_loop(call)

    async def _acall_with_slot(self, prompt: Any, options: dict[str, Any]) -> Any:
        has_slot = get_run_context().holds_request_slot
        async with nullcontext() if has_slot else get_limiter(self).acquire_slot_from_any_loop():
            call = super().acall(prompt, **self._prepare_call(options))
            return await isolate_callbacks(call, self)

    def _prepare_call(self, options: dict[str, Any]) -> dict[str, Any]:
        """Reset inherited connections, and return `options` with the server in the rollout id."""
        if self._process_id != os.getpid():
            dspy_internals.reset_connections(self)
            self._process_id = os.getpid()
        if (server_id := get_server_id(self)) is None:
            return options
        rollout_id = options.get("rollout_id")
        if rollout_id is None:
            rollout_id = self.kwargs.get("rollout_id")
        return {**options, "rollout_id": (server_id, rollout_id)}

    def dump_state(self) -> dict[str, Any]:
        state = super().dump_state()
        return dspy_internals.mark_as_plain_lm(state) if isinstance(self.engine, str) else state

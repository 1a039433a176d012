"""The types with which a provider's file describes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from thinktwice.backends.providers.schemas import SchemaDialect

type ErrorKind = Literal[
    "context_overflow", "token_limit", "logprobs", "prefill", "prefill_flags", "schema",
    "streaming", "unknown_field", "unsupported",
]  # fmt: skip


@dataclass(frozen=True)
class Capabilities:
    """What a server accepts. The defaults apply to a provider that has no file."""

    prefill: bool | None = None
    """True: always used. None: tried only by a method that requires it. False: never sent."""
    top_logprobs: int | None = None
    """The maximum number of top logprobs per token: 0 for none, None for no known limit."""
    raw_logprobs: bool = True
    """False if the server scales logprobs by the temperature."""
    logprobs_as_count: bool = False
    """Whether it takes an integer where OpenAI takes `logprobs=true` and `top_logprobs`."""
    refused: frozenset[str] = frozenset()
    """The request settings to omit."""
    n: bool = False
    """Whether to batch several samples into one request."""
    stream: bool | None = None
    """True: always, as a disconnect stops only a stream. None: under a deadline. False: never.

    A request that DSPy routes through LiteLLM is never streamed.
    """
    json_schema: bool = False
    """Whether a reply can be constrained to a JSON schema."""
    schema_dialect: SchemaDialect | None = None
    """The subset of JSON Schema that it enforces. None if it takes a schema unchanged."""
    min_max_tokens: int = 1
    """The lowest `max_tokens` that it accepts."""
    thinks: bool = False
    """Whether the model generates thinking before its reply."""
    may_think: bool = False
    """Whether a hosted model that is able to think has not been seen to do so."""
    prompt_cache: bool = True
    """False if the server rejects the cache breakpoints of its provider."""
    self_hosted: bool = False
    embedded: bool = False
    gateway: bool = False
    """Whether it serves one of OpenAI's models from another host."""
    keeps_model_prefix: bool = False
    """Whether the server's model name includes the prefix, as in `openai/gpt-oss-20b`."""
    chat: bool = True
    """False for a base model, which takes raw text completions."""
    media: bool = True
    """Whether a prompt can contain images, audio or files."""

    @property
    def run_by_user(self) -> bool:
        """Whether the user runs the server. Such a server never withholds thinking."""
        return self.self_hosted or self.embedded

    @property
    def can_limit_reply(self) -> bool:
        """Whether to send a default `max_tokens` or `stop`, which would truncate any thinking."""
        return not (self.thinks or self.may_think)

    @property
    def can_constrain_reply(self) -> bool:
        """Whether to send a JSON schema.

        Without a reasoning parser, a self-hosted server would apply it to the thinking too.
        """
        return self.json_schema and not (self.thinks and self.run_by_user)


@dataclass(frozen=True)
class Endpoint:
    """The properties of an LM that are known before any request."""

    model_data: Mapping[str, Any]
    """The model's entry in DSPy's or LiteLLM's model data, which is empty if it has none."""
    thinks: bool
    """Whether the model thinks, according to its settings or else `model_data`."""
    host: str | None
    """The host of a custom base URL."""
    model_type: str
    """DSPy's API selection: "auto", "chat", "responses" or "text"."""


@dataclass(frozen=True)
class PromptCacheRules:
    """How a provider caches the prompts of one model."""

    min_tokens: int = 1024
    """The shortest prefix that it caches."""
    ttl_seconds: float = 300
    breakpoint_fields: Mapping[str, Any] = field(default_factory=dict)
    """Added to the text block that ends a prefix. Empty if every prefix is cached at no charge."""
    edit_body: Callable[[dict[str, Any], bool], None] | None = None
    """Changes a request's body in place, given whether the request has breakpoints."""
    status_events: tuple[str, ...] = ()
    """The types of the stream events that may arrive before the prompt is cached."""


@dataclass(frozen=True)
class Provider:
    """Everything that is specific to one provider."""

    prefixes: tuple[str, ...]
    """The `prefix` in the model names `prefix/model` that select it."""
    capabilities: Capabilities = Capabilities()
    detect_capabilities: Callable[[Endpoint], Capabilities] | None = None
    """Replaces `capabilities` if they depend on the model, the host or the API."""
    reasons_by_default: bool | None = None
    """Whether its reasoning models think, if the model data states no default. None: it varies."""
    get_prompt_cache_rules: Callable[[Mapping[str, Any]], PromptCacheRules | None] | None = None
    """Given a model's entry in DSPy's model data, returns its rules, or None if it has no cache."""
    owners: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Each `owned_by` value of `GET /models` that identifies it, with its capability updates."""
    get_default_url: Callable[[], str] | None = None
    """Returns the base URL for an LM that has no `api_base`, if DSPy's default does not apply."""
    default_path: str = ""
    """Appended to an `api_base` that has no path."""
    error_patterns: Mapping[ErrorKind, str] = field(default_factory=dict)
    """Lower-case regular expressions for its error messages."""
    abort_reasons: tuple[str, ...] = ()
    """The finish reasons with which it reports an incomplete reply."""

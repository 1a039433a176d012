"""Everything between a prompt and a model's reply.

Read `client.py` first: each request passes through its stages in order. Above it, `completion.py`
builds requests from plain text, and `tracking.py` intercepts those of stock DSPy modules. Below it,
`providers/` describes each provider, and `engines/` sends requests. `loading.py` has `load_lm`.
"""

from thinktwice.backends.cache import CachedVote, load_cached_vote, store_cached_vote
from thinktwice.backends.capabilities import (
    apply_thinking_settings,
    get_capabilities,
    get_capabilities_with_sources,
    update_capabilities,
)
from thinktwice.backends.client import (
    is_thinking_model,
    sample_response,
    wait_until_ready,
)
from thinktwice.backends.completion import (
    DEFAULT_MAX_TOKENS,
    Completion,
    CompletionOptions,
    Conversation,
    parse_completion,
    request_completion,
)
from thinktwice.backends.errors import (
    NoPrefillError,
    RefusalError,
    format_error,
    is_fatal,
    is_overflow,
    make_logprobs_error,
)
from thinktwice.backends.fairness import run_in_thread_if_large
from thinktwice.backends.identity import (
    get_model_identity,
    has_custom_url,
    unwrap_lm,
)
from thinktwice.backends.limiter import get_limiter
from thinktwice.backends.loading import DEFAULT_LOCAL, load_lm, load_lm_if_named
from thinktwice.backends.pricing import compute_token_cost, get_price, validate_price
from thinktwice.backends.profiles import PROVIDER_SETTINGS
from thinktwice.backends.request_adapter import adapt_response_format, validate_capabilities
from thinktwice.backends.tracking import (
    forbid_untracked_calls,
    override_lm,
    resolve_lm,
    track_usage,
)

__all__ = [
    "DEFAULT_LOCAL",
    "DEFAULT_MAX_TOKENS",
    "PROVIDER_SETTINGS",
    "CachedVote",
    "Completion",
    "CompletionOptions",
    "Conversation",
    "NoPrefillError",
    "RefusalError",
    "adapt_response_format",
    "apply_thinking_settings",
    "compute_token_cost",
    "forbid_untracked_calls",
    "format_error",
    "get_capabilities",
    "get_capabilities_with_sources",
    "get_limiter",
    "get_model_identity",
    "get_price",
    "has_custom_url",
    "is_fatal",
    "is_overflow",
    "is_thinking_model",
    "load_cached_vote",
    "load_lm",
    "load_lm_if_named",
    "make_logprobs_error",
    "override_lm",
    "parse_completion",
    "request_completion",
    "resolve_lm",
    "run_in_thread_if_large",
    "sample_response",
    "store_cached_vote",
    "track_usage",
    "unwrap_lm",
    "update_capabilities",
    "validate_capabilities",
    "validate_price",
    "wait_until_ready",
]

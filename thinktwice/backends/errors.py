"""Classify and format the errors of requests, and detect failures in HTTP 200 responses."""

import re
import zlib

import dspy
from dspy import lm15

from thinktwice.backends.providers import ABORT_REASONS, matches_error
from thinktwice.backends.request import has_prefill
from thinktwice.core.errors import ConfigError, UnsupportedBackendError

MIN_COMPRESSION_RATIO = 0.08
"""Text that compresses to less than this fraction of its length is repetitive."""
_CONNECTION_FAILURE = re.compile(r"failed to connect|timed out connecting|connection refused", re.I)
_FIX_BY_FATAL_ERROR = {
    dspy.LMAuthError: (
        "Check the key: the provider's variable or, with an api_base, THINKTWICE_API_KEY or the "
        "profile's api_key_env."
    ),
    dspy.LMBillingError: "Check the account's credit.",
    dspy.LMUnsupportedModelError: "Check the model's name, and that api_base ends in /v1.",
    dspy.LMConfigurationError: "Set the provider's key, or use the model 'local'.",
}
_UNSUPPORTED_FIX = (
    "Use SelfConsistency without weights, or serve the model with vLLM, SGLang or llama.cpp."
)


class RefusalError(dspy.LMProviderError):
    """The model refused the input, or the provider's content filter blocked the reply."""


class NoPrefillError(UnsupportedBackendError):
    """The method requires a prefill, and the server does not continue one.

    Args:
        model: The model name.
        thinks: Whether the cause is that the model generates thinking first.
    """

    def __init__(self, model: str, thinks: bool = False) -> None:
        problem = "thinks first, so it takes no" if thinks else "does not continue a"
        super().__init__(
            f"{model} {problem} prefill, and this method needs one. {_UNSUPPORTED_FIX}"
        )


def make_logprobs_error(model: str, problem: str) -> UnsupportedBackendError:
    """Return the error for a `model` that lacks logprobs. `problem` follows the model name."""
    return UnsupportedBackendError(
        f"{model} {problem}, and this method needs them. {_UNSUPPORTED_FIX}"
    )


def is_unreachable(error: BaseException | None) -> bool:
    """Return whether `error` is a failure to connect.

    DSPy uses the same class for timeouts and dropped connections, so this inspects the causes.
    """
    while error is not None:
        if _CONNECTION_FAILURE.search(str(error)) or type(error).__name__ == "ConnectError":
            return True
        error = error.__cause__ or error.__context__
    return False


def is_timeout(error: BaseException) -> bool:
    return isinstance(error, dspy.LMTimeoutError) or "timed out" in str(error)


def is_overflow(error: BaseException) -> bool:
    """Return whether `error` reports that the request exceeds the model's context length."""
    return isinstance(error, dspy.ContextWindowExceededError) or matches_error(
        "context_overflow", str(error).lower()
    )


def is_fatal(error: BaseException) -> bool:
    """Return whether every further request would also fail with `error`."""
    if isinstance(error, (*_FIX_BY_FATAL_ERROR, dspy.LMUnsupportedFeatureError)):
        return True
    if isinstance(error, dspy.LMError):
        return is_unreachable(error)
    return isinstance(error, ConfigError | UnsupportedBackendError)


def format_error(error: BaseException) -> str:
    """Return one line with the cause of `error` and, if it is known, the fix."""
    cause = " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__
    fix = next((fix for cls, fix in _FIX_BY_FATAL_ERROR.items() if isinstance(error, cls)), "")
    if isinstance(error, dspy.LMError) and is_unreachable(error):
        fix = "Start the server, or correct api_base."
    elif isinstance(error, dspy.LMError) and is_overflow(error):
        fix = "Shorten the input, or give the server a larger context."
    elif isinstance(error, dspy.LMRateLimitError):
        fix = "Try again later, or raise num_retries."
    return f"{cause.rstrip('.')}. {fix}" if fix else cause


def validate_response(response: lm15.Response, request: lm15.Request, *, chat: bool) -> None:
    """Raise if an HTTP 200 `response` is refused, filtered, aborted or empty."""
    model, parts = request.model, response.message.parts
    raw_choices = (response.provider_data or {}).get("choices")
    if refusal := next((part.text for part in parts if isinstance(part, lm15.RefusalPart)), None):
        raise RefusalError(f"The model refused: {refusal}", model=model)
    # DSPy converts an unknown finish reason to "stop", so check the raw one too.
    raw_reason = raw_choices[0].get("finish_reason") if raw_choices else None
    for reason in (response.finish_reason, raw_reason):
        if reason == "content_filter":
            message = "The provider's content filter blocked the reply. Check the input."
            raise RefusalError(message, model=model)
        if reason in ABORT_REASONS:
            message = f"The server aborted the reply, with finish_reason='{reason}'."
            raise dspy.LMProviderError(message, model=model)
    is_empty = all(isinstance(part, lm15.TextPart) and not part.text for part in parts)
    if not is_empty or response.finish_reason == "length":
        return
    if raw_choices == []:
        message = "The server's reply had no choices. Check the server's log."
        raise dspy.LMProviderError(message, model=model)
    # An empty continuation is valid, and so is a reply that begins with a stop string.
    if chat and not has_prefill(request) and not request.config.stop:
        message = (
            "The server's reply was empty. Check the model's chat template and the server's log."
        )
        raise dspy.LMProviderError(message, model=model)


def is_repetitive(text: str) -> bool:
    return len(zlib.compress(text.encode(errors="replace"))) < MIN_COMPRESSION_RATIO * len(text)

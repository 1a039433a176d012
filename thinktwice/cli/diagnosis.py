"""Probe a model with a few short requests, to find which methods it supports."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dspy

from thinktwice.backends import (
    Completion,
    CompletionOptions,
    Conversation,
    NoPrefillError,
    get_capabilities,
    get_capabilities_with_sources,
    get_limiter,
    get_model_identity,
    make_logprobs_error,
    request_completion,
    track_usage,
)
from thinktwice.core.errors import NoAnswerError, UnsupportedBackendError
from thinktwice.core.event_loop import run_on_background_loop
from thinktwice.modules import CoTDecoding
from thinktwice.programs import METHODS

PROBE_CONVERSATION = Conversation("Count from one to ten in words, separated by commas.")
PROBE_PREFILL = "one, two, three, four, five, six,"
NO_CACHE: dict[str, Any] = {"cache": False}


@dataclass(frozen=True)
class Diagnosis:
    """The result of probing `model`. `thinktwice doctor --json` prints these fields."""

    model: str
    features: dict[str, str]
    """The observed behaviour, formatted for display."""
    methods: dict[str, str | None]
    """For each method, why it will not run and the fix; None if it will."""
    capabilities: dict[str, dict[str, Any]]
    """The `value` and `source` of each capability that requests are adapted to."""


def diagnose_model(lm: dspy.BaseLM) -> Diagnosis:
    """Probe `lm`, and return its capabilities and the methods that it supports."""
    get_model_identity(lm)  # downloads the embedded model
    with track_usage() as tracker:
        _send_probe(lm, CompletionOptions(max_tokens=8), temperature=0.7, seed=1)
    model_capabilities = get_capabilities(lm)
    top_logprob_count, logprobs_error = _probe_logprobs(lm)
    prefill_error = _probe_prefill(lm) if logprobs_error else _probe_cot_decoding(lm)
    features = {
        "kind": "chat model" if model_capabilities.chat else "base model, raw completions",
        "thinking": _format_boolean(model_capabilities.thinks),
        "prefill": _format_boolean(not prefill_error),
        "logprobs": "no"
        if logprobs_error
        else f"yes, {top_logprob_count} alternatives of 20 requested",
        "token counts": _format_boolean(tracker.spent.completion_tokens is not None),
        "refused settings": ", ".join(sorted(model_capabilities.refused)) or "none",
        "max_concurrent": str(get_limiter(lm).max_concurrent),
    }
    problems = {"cot-decoding": logprobs_error or prefill_error}
    methods = {name: problems.get(name) for name in METHODS}
    methods["weighted votes"] = logprobs_error
    capabilities = {
        name: {"value": sorted(value) if name == "refused" else value, "source": source}
        for name, (value, source) in get_capabilities_with_sources(lm).items()
    }
    return Diagnosis(lm.model, features, methods, capabilities)


def _send_probe(lm: dspy.BaseLM, options: CompletionOptions, **settings: Any) -> Completion:
    return run_on_background_loop(
        request_completion(lm, PROBE_CONVERSATION, options, {**NO_CACHE, **settings})
    )


def _probe_logprobs(lm: dspy.BaseLM) -> tuple[int, str | None]:
    """Return the number of top logprobs received, and an error message if there were none."""
    try:
        reply = _send_probe(lm, CompletionOptions(max_tokens=4, top_logprobs=20))
        if not reply.token_logprobs:
            raise make_logprobs_error(lm.model, "sent no logprobs")
    except UnsupportedBackendError as error:
        return 0, str(error)
    return len(reply.get_top_tokens(0)), None


def _probe_cot_decoding(lm: dspy.BaseLM) -> str | None:
    """Return an error message if `CoTDecoding` cannot run on `lm`."""
    method = CoTDecoding("question -> answer: int", k=4, max_tokens=6, stop_early=False, **NO_CACHE)
    try:
        with dspy.context(lm=lm), suppress(NoAnswerError):
            method(question="Ann has 6 bags with 3 pears in each. How many pears does she have?")
    except UnsupportedBackendError as error:
        return str(error)
    return None


def _probe_prefill(lm: dspy.BaseLM) -> str | None:
    """Return an error message if the server rejects a prefill, or replies as if it had none."""
    try:
        prefilled = _send_probe(
            lm, CompletionOptions(prefill_text=PROBE_PREFILL, request=None, max_tokens=4)
        )
    except UnsupportedBackendError as error:
        return str(error)
    if prefilled.text == _send_probe(lm, CompletionOptions(max_tokens=4)).text:
        return str(NoPrefillError(lm.model))
    return None


def _format_boolean(value: bool) -> str:
    return "yes" if value else "no"

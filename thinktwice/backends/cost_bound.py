"""The worst-case cost of a request, which `Budget(cost=)` reserves before the request starts."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from dspy import lm15

from thinktwice.backends import dspy_internals
from thinktwice.backends.capabilities import get_model_data
from thinktwice.backends.fairness import estimate_request_size, run_in_thread_if_large
from thinktwice.backends.pricing import CostCalculator
from thinktwice.backends.request import PendingRequest
from thinktwice.core.budget import CostBound
from thinktwice.core.errors import ConfigError

MIN_OUTPUT_TOKENS = 16
"""The lowest `max_tokens` that OpenAI's Responses API accepts."""
TEMPLATE_TOKENS = 64
"""What a chat template adds to a prompt, including its default system message."""
MESSAGE_TOKENS = 8
TOOL_INSTRUCTION_TOKENS = 600
"""The instructions that a provider adds for tools or a JSON schema."""
ATTACHMENT_TOKENS = 8192
LONG_PROMPT_BYTES = 2048
MAX_REFERENCE_PROMPTS = 4
"""How many long prompts of a call are kept for each model, to bound those with the same text."""
_WORD = re.compile(rb" ?\S+|\s+")
"""Tokenizers split text at spaces first, so a word has the same tokens in every prompt."""
_BILLING_FIELDS = """max_tokens max_completion_tokens max_output_tokens maxOutputTokens
max_new_tokens n_predict num_predict n best_of candidateCount service_tier"""
"""The fields of a request body that would override what the bound assumes."""


async def prepare_cost_bound(pending: PendingRequest) -> Callable[[], CostBound] | None:
    """Return a function for the current bound of `pending`, or None if no budget limits cost.

    A prompt counts as one token per byte, which holds for any text and tokenizer. The bound falls
    once the server has reported the length of a prefix, or of a prompt with the same text.

    Raises:
        ConfigError: The model has no known price, or a setting would bypass the bound.
    """
    request, tracker = pending.request, pending.budget_tracker
    if not tracker.has_cost_limit:
        return None
    extensions = request.config.extensions or {}
    _validate_extensions(extensions)
    calculator = await CostCalculator.create(pending.lm, request)
    thinking_tokens = _get_added_thinking_tokens(request, calculator)
    thinking = extensions.get("thinking")
    budget_tokens = thinking.get("budget_tokens", 0) if isinstance(thinking, dict) else 0
    min_tokens = max(MIN_OUTPUT_TOKENS, budget_tokens + 1)  # Anthropic rejects a lower limit.
    max_tokens = get_model_data(pending.lm).get("max_output_tokens") or math.inf
    get_max_prompt_tokens = await _prepare_prompt_bound(pending)

    @cache
    def compute_bound(prompt_tokens: int) -> CostBound:
        """The rates depend on `prompt_tokens`, since some providers surcharge a long prompt."""

        def compute_cost(output_tokens: int = 0, **counts: int) -> float:
            usage = lm15.Usage(input_tokens=prompt_tokens, output_tokens=output_tokens, **counts)
            return calculator.compute_known_cost(usage)

        input_cost = compute_cost()
        prompt_cost = max(input_cost, compute_cost(cache_write_tokens=prompt_tokens))
        output_rate = max(compute_cost(1), compute_cost(1, reasoning_tokens=1)) - input_cost
        fixed_cost = prompt_cost + thinking_tokens * output_rate
        return CostBound(fixed_cost, output_rate, min_tokens, max_tokens)

    compute_bound(get_max_prompt_tokens())  # An unknown price raises before any probe.
    return lambda: compute_bound(get_max_prompt_tokens())


async def _prepare_prompt_bound(pending: PendingRequest) -> Callable[[], int]:
    """Return a function for the most tokens that the prompt can have, given those reported."""
    request, tracker = pending.request, pending.budget_tracker.outermost
    size, prefix_keys = estimate_request_size(request), list_prefix_keys(request)
    lengths = await run_in_thread_if_large(size, _list_lengths, request)
    words = await run_in_thread_if_large(size, _count_words, request)
    references = tracker.prompt_words.setdefault(request.model, {})
    if sum(lengths) >= LONG_PROMPT_BYTES and len(references) < MAX_REFERENCE_PROMPTS:
        references.setdefault(prefix_keys[-1], words)

    @cache
    def count_unshared_bytes(key: int) -> int:
        shared_words = words & references[key]
        return sum(lengths) - sum(len(word) * count for word, count in shared_words.items())

    def get_max_tokens() -> int:
        usages, token_counts = tracker.prompt_usages, [sum(lengths)]
        for index, key in enumerate(prefix_keys):
            if key in usages:
                token_counts = [usages[key].input_tokens + sum(lengths[index + 2 :])]
        for key in references.keys() & usages.keys():
            token_counts.append(usages[key].input_tokens + count_unshared_bytes(key))
        return min(token_counts)

    return get_max_tokens


def _count_words(request: lm15.Request) -> Counter[bytes]:
    contents = (request.system, *(message.parts for message in request.messages))
    texts = (text for parts in contents for text in _iterate_texts(parts) if isinstance(text, str))
    return Counter(
        word for text in texts for word in _WORD.findall(text.encode(errors="surrogatepass"))
    )


def _validate_extensions(extensions: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if `extensions`, which are sent unchanged, have a billing field."""
    for name, value in extensions.items():
        if name in _BILLING_FIELDS.split():
            raise ConfigError(
                f"Budget(cost=) cannot limit a request whose body has {name}={value!r}. Remove "
                "it from the model's settings or extra_body, and use the model's own max_tokens= "
                "or service_tier=."
            )
        if name in ("extra_body", "generationConfig", "options") and isinstance(value, Mapping):
            _validate_extensions(value)


def list_prefix_keys(request: lm15.Request) -> list[int]:
    """Return for each message a hash of the model and of the prompt up to that message."""
    key, keys = hash((request.model, *_iterate_texts(request.system), *_list_schemas(request))), []
    for message in request.messages:
        keys.append(key := hash((key, *_iterate_texts(message.parts))))
    return keys


def _list_lengths(request: lm15.Request) -> list[int]:
    """Return the maximum number of tokens before the first message, and then in each message."""

    def count_all(texts: Iterable[str | int]) -> int:
        return sum(
            len(text.encode(errors="surrogatepass")) if isinstance(text, str) else ATTACHMENT_TOKENS
            for text in texts
        )

    schemas = _list_schemas(request)
    preamble_tokens = TEMPLATE_TOKENS + TOOL_INSTRUCTION_TOKENS * bool(schemas)
    return [
        preamble_tokens + count_all([*_iterate_texts(request.system), *schemas]),
        *(MESSAGE_TOKENS + count_all(_iterate_texts(item.parts)) for item in request.messages),
    ]


def _iterate_texts(parts: Any) -> Iterator[str | int]:
    """Yield the text of each part, or the hash of a part that is an attachment."""
    if isinstance(parts, str):
        yield parts
        return
    for part in parts or ():
        if isinstance(part, lm15.ToolResultPart):
            yield from _iterate_texts(part.content)
        elif hasattr(part, "media_type"):
            yield hash((part.data, part.url, part.file_id, part.path))
        else:
            yield part.text if isinstance(part, lm15.TextPart) else repr(part)


def _list_schemas(request: lm15.Request) -> list[str]:
    response_format = request.config.response_format
    return [*map(repr, request.tools), *([json.dumps(response_format)] if response_format else [])]


def _get_added_thinking_tokens(request: lm15.Request, calculator: CostCalculator) -> int:
    """DSPy adds the thinking budget to `max_tokens` for a Claude without adaptive thinking."""
    is_anthropic = "anthropic" in (calculator.provider or "")
    if not is_anthropic or dspy_internals.has_adaptive_thinking(calculator.model_name):
        return 0
    return dspy_internals.get_thinking_budget(request) or 0

"""The usage of a call: requests, tokens, time and cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    """The usage of a call, counted as if nothing had been cached. `+` adds two of them.

    A server reports no usage for a cancelled request, so its tokens are counted from the stream, or
    else estimated from its duration. Hidden reasoning is estimated at the model's observed speed,
    or at 50 tokens per second before its first reply.

    Args:
        samples: The number of completions received. A chain with a second stage counts as two.
        cached: The number of those that came from the cache.
        requests: The number of requests, including failed ones and excluding retries. Several
            samples may share one request.
        prompt_tokens: The number of input tokens, or None if a server did not report it.
        completion_tokens: The number of generated tokens, or None if a server did not report it.
        seconds: The elapsed time.
        cost: The cost in US dollars, with the provider's prompt cache and `service_tier`, or None
            if a price or a token count is unknown.
        cancelled: The number of cancelled requests. The tokens and the cost include them.
        estimated: Whether the tokens and the cost include an estimate for an unfinished request.
    """

    samples: int = 0
    cached: int = 0
    requests: int = 0
    prompt_tokens: int | None = 0
    completion_tokens: int | None = 0
    seconds: float = 0.0
    cost: float | None = 0.0
    cancelled: int = 0
    estimated: bool = False

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.samples + other.samples,
            self.cached + other.cached,
            self.requests + other.requests,
            _add_if_known(self.prompt_tokens, other.prompt_tokens),
            _add_if_known(self.completion_tokens, other.completion_tokens),
            self.seconds + other.seconds,
            _add_if_known(self.cost, other.cost),
            self.cancelled + other.cancelled,
            self.estimated or other.estimated,
        )


def _add_if_known[T: (int, float)](a: T | None, b: T | None) -> T | None:
    return None if a is None or b is None else a + b

"""The usage of one attempt: reported by the server, or estimated if the attempt did not finish."""

import time
from dataclasses import dataclass

from dspy import lm15

from thinktwice.backends.capabilities import get_capabilities
from thinktwice.backends.cost_bound import list_prefix_keys
from thinktwice.backends.engines.base import CHARACTERS_PER_TOKEN, Engine, StreamProgress
from thinktwice.backends.identity import get_server_id
from thinktwice.backends.pricing import CostCalculator
from thinktwice.backends.request import PendingRequest
from thinktwice.core.process_state import cache_server_state
from thinktwice.core.usage import Usage

SPEED_SMOOTHING = 0.2
"""The weight of the latest response in the moving average of a model's speed."""
DEFAULT_REASONING_SPEED = 50
"""The tokens per second that are assumed for hidden reasoning, until a response has finished."""


@dataclass
class _ModelStatistics:
    speed: float = 0
    """The completion tokens per second, or 0 before the first response."""
    cost_per_token: float | None = None
    """Of the latest response. It prices an estimate where only the server knows the price."""


@cache_server_state
def _get_statistics(model: str, server_id: str | None) -> _ModelStatistics:
    return _ModelStatistics()


class UsageMeter:
    """Measures one attempt at `request`, which is the adapted form of `pending.request`."""

    def __init__(self, pending: PendingRequest, request: lm15.Request, engine: Engine) -> None:
        self._pending, self._request = pending, request
        self._calculator = CostCalculator(pending.lm, request, engine)
        self._statistics = _get_statistics(pending.lm.model, get_server_id(pending.lm))
        self._prompt_usages = pending.budget_tracker.outermost.prompt_usages
        self._start_time = time.monotonic()
        monitor = pending.context.token_monitor
        self.progress = StreamProgress(pending.context.on_text, monitor.add if monitor else None)

    def record_response(self, response: lm15.Response) -> Usage:
        """Update the model's statistics, and return the usage that `response` reports."""
        usage, statistics = response.usage, self._statistics
        self._pending.budget_tracker.outermost.reported_usages.append(usage)
        if usage.output_tokens:
            tokens_per_choice = usage.output_tokens / self._pending.choice_count
            speed = tokens_per_choice / max(self._elapsed_seconds, 1e-3)
            average = statistics.speed or speed
            statistics.speed = average + SPEED_SMOOTHING * (speed - average)
            self.progress.add_tokens(usage.output_tokens - self.progress.token_count)
        if usage.input_tokens:
            self._prompt_usages[list_prefix_keys(self._pending.request)[-1]] = usage
        cost = self._calculator.compute_cost(usage, response)
        if cost is not None and usage.total_tokens:
            statistics.cost_per_token = cost / usage.total_tokens
        return Usage(
            prompt_tokens=usage.input_tokens, completion_tokens=usage.output_tokens, cost=cost
        )

    def estimate_usage(self, *, streamed: bool) -> Usage:
        """Estimate the usage of an attempt that did not finish, and so reported none."""
        output_tokens = self._estimate_output_tokens(streamed=streamed)
        input_tokens, cached_tokens = self._estimate_input_tokens()
        usage = lm15.Usage(input_tokens, output_tokens, cache_read_tokens=cached_tokens)
        cost, cost_per_token = self._calculator.compute_cost(usage), self._statistics.cost_per_token
        if cost is None and cost_per_token is not None:
            cost = cost_per_token * (input_tokens + output_tokens)
        return Usage(
            prompt_tokens=input_tokens, completion_tokens=output_tokens, cost=cost, estimated=True
        )

    def _estimate_output_tokens(self, *, streamed: bool) -> int:
        """Count the tokens of a stream. For those that no stream shows, use the model's speed."""
        capabilities, choice_count = get_capabilities(self._pending.lm), self._pending.choice_count
        hides_reasoning = capabilities.thinks and not capabilities.run_by_user
        token_count = self.progress.token_count
        if hides_reasoning or not streamed:
            speed = self._statistics.speed or DEFAULT_REASONING_SPEED * hides_reasoning
            token_count = max(token_count, choice_count * int(self._elapsed_seconds * speed))
        return min(token_count, choice_count * (self._request.config.max_tokens or token_count))

    def _estimate_input_tokens(self) -> tuple[int, int]:
        """Return the prompt's tokens and its cached ones, as reported for its longest prefix."""
        request = self._pending.request
        token_count, cached_tokens = len(str(request.system or "")) // CHARACTERS_PER_TOKEN, 0
        for message, key in zip(request.messages, list_prefix_keys(request), strict=True):
            token_count += len(message.text or "") // CHARACTERS_PER_TOKEN
            if usage := self._prompt_usages.get(key):
                token_count = usage.input_tokens
                cached_tokens = (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0)
        return token_count, cached_tokens

    @property
    def _elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

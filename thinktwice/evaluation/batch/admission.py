"""Decide whether another call may start: within `max_cost`, and not during an outage."""

import dspy

from thinktwice.core.errors import ConfigError, ThinkTwiceError
from thinktwice.core.usage import Usage
from thinktwice.evaluation.calls import MAX_CONSECUTIVE_FAILURES

MAX_INITIAL_FAILURES = 100
"""A program that has failed this many inputs, and finished none, is assumed to be broken."""
_SERVER_ERRORS = (
    dspy.LMServerError,
    dspy.LMRateLimitError,
    dspy.LMTimeoutError,
    dspy.LMTransportError,
)


class CostEstimator:
    """Estimates the cost of a program's next call from its finished ones."""

    def __init__(self) -> None:
        self.call_count = 0
        self._total_cost = self._max_cost = 0.0
        self._max_size = 1

    def add_call(self, cost: float, input_size: int) -> None:
        self.call_count += 1
        self._total_cost += cost
        self._max_cost = max(self._max_cost, cost)
        self._max_size = max(self._max_size, input_size)

    def estimate_mean(self) -> float:
        return self._total_cost / max(self.call_count, 1)

    def estimate_maximum(self, input_size: int) -> float:
        """Return the highest cost so far, scaled up for an input longer than any so far."""
        return self._max_cost * max(1, input_size / self._max_size)


class Admission:
    """Tracks the calls in flight of one phase of a job.

    Args:
        estimator: Has the finished calls of the same program.
        has_cost_limit: Whether every call must have a known cost.

    Attributes:
        fatal_error: Set once no further call may start.
    """

    def __init__(self, estimator: CostEstimator, *, has_cost_limit: bool) -> None:
        self.fatal_error: Exception | None = None
        self.in_flight_count = 0
        self._estimator, self._has_cost_limit = estimator, has_cost_limit
        self._reserved_cost = 0.0
        self._server_failure_count = self._initial_failure_count = 0
        self._last_error = ""

    def can_start(self, input_size: int, remaining_cost: float) -> bool:
        """Return whether a call may start. If not, and none is in flight, the phase must end."""
        if self.fatal_error or self._is_failing:
            return False
        if not self._has_cost_limit:
            return True
        if not self.in_flight_count:
            return remaining_cost > 0 and self._estimator.estimate_mean() <= remaining_cost
        # The calls in flight never outnumber those on which their estimate is based.
        required_cost = self._reserved_cost + self._estimator.estimate_maximum(input_size)
        return self.in_flight_count < self._estimator.call_count and required_cost <= remaining_cost

    def start_call(self, input_size: int) -> float:
        """Return the cost that is reserved for the call."""
        self.in_flight_count += 1
        self._reserved_cost += (cost := self._estimator.estimate_maximum(input_size))
        return cost

    def finish_call(self, reserved_cost: float, usage: Usage) -> None:
        self.in_flight_count -= 1
        self._reserved_cost -= reserved_cost
        if self._has_cost_limit and usage.cost is None and usage.samples:
            self.fatal_error = self.fatal_error or ConfigError(
                "max_cost cannot be enforced, because a model has no known price or reported no "
                "token counts. Set the model's price=, or remove max_cost."
            )

    def record_success(self) -> None:
        self._server_failure_count = self._initial_failure_count = 0

    def record_failure(self, error: Exception, message: str) -> None:
        """Count the first failure of an input. Retries must not block the inputs after them."""
        causes = [error, *(chain.failure for chain in getattr(error, "chains", ()))]
        self._server_failure_count += any(isinstance(cause, _SERVER_ERRORS) for cause in causes)
        self._initial_failure_count += not self._estimator.call_count
        self._last_error = message

    def raise_if_failed(self) -> None:
        """Call it with nothing in flight: failures return sooner than answers, and so cluster."""
        if self.fatal_error:
            raise self.fatal_error
        if self._is_failing:
            count = max(self._server_failure_count, self._initial_failure_count)
            raise ThinkTwiceError(
                f"{count} consecutive inputs failed, last with {self._last_error.rstrip('.')}. "
                "Fix that, then run again to resume."
            )

    @property
    def _is_failing(self) -> bool:
        return (
            self._server_failure_count >= MAX_CONSECUTIVE_FAILURES
            or self._initial_failure_count >= MAX_INITIAL_FAILURES
        )

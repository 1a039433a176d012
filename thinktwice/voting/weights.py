"""Score an answer from its chains: Table 1 of Wang et al. (2203.11171), and Δ.

Saved programs refer to the weight functions and to `combined` by name.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from statistics import fmean, mean
from typing import Any, Literal

from thinktwice.core.budget import BudgetExceededError, run_blocking
from thinktwice.core.chain import Chain
from thinktwice.core.errors import validate_option

Scoring = Callable[[list[Chain]], Any]
"""`len`, or a partial of `combined`."""
Weight = (
    Literal["majority", "sum", "normalized-sum", "average", "normalized-average", "delta"]
    | Callable[[Chain], float]
)


def likelihood(chain: Chain) -> Decimal:
    """Return the probability of `chain`'s tokens, as a Decimal because a float would underflow."""
    if not chain.tokens:
        return Decimal()
    return Decimal(sum(token.logprob for token in chain.tokens)).exp()


def normalized_likelihood(chain: Chain) -> float:
    """Return the geometric mean of the probabilities of `chain`'s tokens."""
    return math.exp(fmean(token.logprob for token in chain.tokens)) if chain.tokens else 0.0


def delta(chain: Chain) -> float:
    """Return `chain`'s Δ, or 0 if it has none."""
    return chain.delta or 0.0


def combined(
    combine: Callable[..., Any], get_weight: Callable[[Chain], Any], group: list[Chain]
) -> Any:
    """Return `combine`, such as `sum`, of the result of `get_weight` for each chain in `group`."""
    return combine(map(get_weight, group))


SCORINGS: dict[str, Scoring] = {
    "majority": len,
    "sum": partial(combined, sum, likelihood),
    "normalized-sum": partial(combined, sum, normalized_likelihood),
    "average": partial(combined, mean, likelihood),
    "normalized-average": partial(combined, mean, normalized_likelihood),
    "delta": partial(combined, sum, delta),
}


def resolve_scoring(weight: Weight) -> Scoring:
    """Return the scoring for `weight`: its name, or a function whose results are summed."""
    if callable(weight):
        return partial(combined, sum, weight)
    validate_option("weight", weight, SCORINGS)
    return SCORINGS[weight]


class GroupScorer:
    """Applies `scoring` to groups of chains, computing each chain's weight only once."""

    def __init__(self, scoring: Scoring) -> None:
        self.is_weighted = scoring is not len
        functions: tuple[Any, Any] = getattr(scoring, "args", (sum, None))
        self._combine, self._get_weight = functions
        self._weights: dict[Chain, Any] = {}

    async def compute_weight(self, chain: Chain) -> None:
        """Compute and store the weight of `chain`, unless it is already known."""
        if chain in self._weights:
            return
        self._weights[chain] = 0
        if self._get_weight in (likelihood, normalized_likelihood, delta):
            self._weights[chain] = self._get_weight(chain)
        elif self._get_weight:
            # A user's function may call a model. If that exceeds the budget, the weight stays 0.
            with suppress(BudgetExceededError):
                self._weights[chain] = await run_blocking(self._get_weight, chain)

    def count_votes(self, chains: list[Chain]) -> int:
        """Count the `chains` that support their answer. One with a weight of 0 abstains."""
        return sum(not self.is_weighted or self._weights.get(chain, 0) != 0 for chain in chains)

    def compute_score(self, chains: list[Chain]) -> Any:
        """Return the combined weight of `chains`, or their number if the vote is unweighted."""
        if not (self.is_weighted and chains):
            return len(chains)
        return self._combine([self._weights.get(chain, 0) for chain in chains])

"""Bound how many rows of a batch differ from an oracle's answers, from a random sample of them.

The procedure. Let B = floor(max_error * rows). Rank the distinct inputs by confidence. Sample each
row independently with probability p, and send an input to the oracle if any of its rows is
sampled. The cutoff is the r-th ranked input that is sampled and disagrees. Every input from the
cutoff on also goes to the oracle. So the output differs only on unsampled inputs before the cutoff.

Why it is valid. The ranking and the disagreements are fixed before the draw. Visit the rows of the
disagreeing inputs in rank order, and skip the rest of an input once one of its rows is sampled.
Each visit is an independent trial that succeeds with probability p, the cutoff is the r-th success,
and each row that differs in the output is a failure before it. The number of those failures is at
most negative binomial (r, p), whatever the confidences, ties and duplicates are. p is chosen so
that it exceeds B with probability alpha. That is one event, so the choice of a cutoff needs no
correction for multiple tests. Counting an extra disagreement, such as a failed oracle call, can
only move the cutoff earlier. A row whose oracle call failed is not corrected, so it is not
accepted, and the bound excludes it.

Repeated runs. An input's draw is a hash of the seed and its key, so a resumed or reordered job has
the same sample, and added rows leave the other draws unchanged. Each further `max_error` that is
tried on the same draw is another test. Their alphas sum to less than 1 - `CONFIDENCE_LEVEL`, so the
bound holds for whichever of them the user keeps. Other rows are another event, with its own alpha.
"""

import hashlib
import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from thinktwice.metrics.thresholds import CONFIDENCE_LEVEL

FIRST_TEST_SHARE = 0.8
"""The share of the significance level for a job's first `max_error`. Later values get the rest."""

type Rank = tuple[float, str]
"""An input's sort key. The most confident input has the lowest."""

NO_CUTOFF: Rank = (math.inf, "")


@dataclass(frozen=True)
class SamplingPlan:
    """The parameters of one test.

    Args:
        rate: p, the probability that a row is sampled.
        cutoff_count: r, the number of sampled disagreements up to and including the cutoff.
    """

    rate: float
    cutoff_count: int

    def find_cutoff(self, disagreements: Iterable[Rank]) -> Rank:
        """Return the first rank that goes to the oracle, from the sample's `disagreements`."""
        ranks = heapq.nsmallest(self.cutoff_count, disagreements)
        return ranks[-1] if len(ranks) == self.cutoff_count else NO_CUTOFF


def plan_sample(row_count: int, max_error: float, test_index: int = 0) -> SamplingPlan:
    """Return the plan for `row_count` rows, after `test_index` other values of `max_error`."""
    from scipy.special import betaincinv

    later_share = (1 - FIRST_TEST_SHARE) / (test_index * (test_index + 1) or 1)
    alpha = (1 - CONFIDENCE_LEVEL) * (later_share if test_index else FIRST_TEST_SHARE)
    violation_count = math.floor(Fraction(str(max_error)) * row_count) + 1
    # The sample costs about r / B of the rows, and the safety margin about 1 / sqrt(r) of B.
    # Their sum is smallest for an r of this order. Any r is valid.
    cutoff_count = math.ceil(violation_count ** (2 / 3) / 2)
    # The negative binomial's distribution function at B is the beta function I_p(r, B + 1).
    return SamplingPlan(float(betaincinv(cutoff_count, violation_count, 1 - alpha)), cutoff_count)


def draw_input(seed: int, key: str, row_count: int) -> float:
    """Return the minimum of `row_count` uniform draws. The input is sampled if it is below p."""
    digest = hashlib.blake2b(f"{seed}:{key}".encode(), digest_size=6).digest()
    return -math.expm1(math.log1p(-int.from_bytes(digest) / 2**48) / row_count)


def get_rank(confidence: float | None, key: str) -> Rank:
    """Rank by descending `confidence`, with None last. `key` breaks ties."""
    return (1.0 if confidence is None else -confidence, key)

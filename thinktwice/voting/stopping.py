"""Stopping rules, which decide from the vote counts whether more samples are required.

Saved programs refer to the rule functions by name.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, NamedTuple

from thinktwice.core.errors import validate_count, validate_option

StoppingRule = Callable[[int, int, int], bool]
"""(the leader's votes, the runner-up's votes, the sample count) -> whether to stop."""
Stop = Literal["lead", "quick", "beta", "never"] | int | StoppingRule

CLOSE_VOTE_COUNT = 5


class VoteCounts(NamedTuple):
    """The state of one decision: a whole answer, or one field of a record."""

    leader: int
    """The votes for the leading answer."""
    runner_up: int
    """The most votes for any other answer."""
    sample_count: int
    sample_limit: int | None = None
    """For an open-ended answer, the sample count at which to stop without agreement."""
    is_weighted: bool = False
    """Whether weights decide the ranking, so that no lead in votes is final."""
    missing_samples: int | None = None
    """For a mean or a median, the samples to add before its interval can be narrow enough."""


def lead_of(margin: int, leader: int, runner_up: int, samples: int) -> bool:
    """Stop when `leader` exceeds `runner_up` by `margin`."""
    return leader - runner_up >= margin


def lead(leader: int, runner_up: int, samples: int) -> bool:
    """Stop at a margin of 3, or of 2 once `runner_up` reaches 5 and further samples gain little."""
    return leader - runner_up >= (3 if runner_up < CLOSE_VOTE_COUNT else 2)


def quick(leader: int, runner_up: int, samples: int) -> bool:
    """Stop if the first 2 `samples` agree, or at a margin of 3."""
    return leader == samples == 2 or leader - runner_up >= 3


def beta(leader: int, runner_up: int, samples: int) -> bool:
    """Stop at a 95% posterior that the leader wins: Adaptive-Consistency (2305.11860)."""
    trials = leader + runner_up + 1
    return sum(math.comb(trials, k) for k in range(leader + 1)) / 2**trials >= 0.95


def never(leader: int, runner_up: int, samples: int) -> bool:
    """Draw the maximum number of samples."""
    return False


STOPPING_RULES: dict[str, StoppingRule] = {
    "lead": lead,
    "quick": quick,
    "beta": beta,
    "never": never,
}


def resolve_stopping_rule(stop: Stop) -> StoppingRule:
    """Return the rule for `stop`: a rule's name, a margin of votes, or the rule itself."""
    if callable(stop):
        return stop
    if isinstance(stop, int):
        validate_count("stop", stop)
        return partial(lead_of, stop)
    validate_option("stop", stop, STOPPING_RULES)
    return STOPPING_RULES[stop]


def is_settled(decisions: Iterable[VoteCounts], rule: StoppingRule) -> bool:
    """Return whether all `decisions` satisfy `rule`."""
    return all(
        rule(counts.leader, counts.runner_up, counts.sample_count) and not counts.missing_samples
        for counts in decisions
    )


def count_required_samples(
    decisions: Iterable[VoteCounts], rule: StoppingRule, remaining: int
) -> int:
    """Return the fewest of the `remaining` samples that could end all `decisions` under `rule`."""
    return max(_count_required_for_decision(counts, rule, remaining) for counts in decisions)


def _count_required_for_decision(counts: VoteCounts, rule: StoppingRule, remaining: int) -> int:
    if rule is never:
        return remaining
    if counts.sample_limit:
        remaining = max(0, min(remaining, counts.sample_limit - counts.sample_count))
    can_be_final = not counts.is_weighted and counts.missing_samples is None
    for extra in range(counts.missing_samples or 0, remaining + 1):
        leader = counts.leader + extra
        is_lead_final = can_be_final and leader - counts.runner_up > remaining - extra
        if leader and (
            is_lead_final or rule(leader, counts.runner_up, counts.sample_count + extra)
        ):
            return extra
    return remaining

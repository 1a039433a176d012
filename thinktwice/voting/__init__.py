"""Sample chains, aggregate their answers, and decide when to stop. Start at `run_vote`."""

from thinktwice.voting.aggregator import Aggregator, VoteAggregator, compute_laplace_confidence
from thinktwice.voting.agreement import AnswerComparator, Judge, Same
from thinktwice.voting.field_aggregator import AdaptiveAggregator
from thinktwice.voting.rating_aggregator import Aggregate, RatingAggregator, validate_aggregate
from thinktwice.voting.scheduler import (
    DEFAULT_SAMPLES,
    MAX_CONSECUTIVE_FAILURES,
    SampleScheduler,
    run_vote,
)
from thinktwice.voting.stopping import (
    Stop,
    VoteCounts,
    is_settled,
    lead,
    lead_of,
    never,
    quick,
    resolve_stopping_rule,
)
from thinktwice.voting.tool_calls import has_tool_calls, validate_tool_call_majority
from thinktwice.voting.verification import (
    ChainChecker,
    Check,
    Timeout,
    VerdictDetails,
    is_rejected,
    validate_check,
)
from thinktwice.voting.verified_aggregator import VerifiedAggregator, has_passing_sample
from thinktwice.voting.weights import Weight, combined, delta, resolve_scoring

__all__ = [
    "DEFAULT_SAMPLES",
    "MAX_CONSECUTIVE_FAILURES",
    "AdaptiveAggregator",
    "Aggregate",
    "Aggregator",
    "AnswerComparator",
    "ChainChecker",
    "Check",
    "Judge",
    "RatingAggregator",
    "Same",
    "SampleScheduler",
    "Stop",
    "Timeout",
    "VerdictDetails",
    "VerifiedAggregator",
    "VoteAggregator",
    "VoteCounts",
    "Weight",
    "combined",
    "compute_laplace_confidence",
    "delta",
    "has_passing_sample",
    "has_tool_calls",
    "is_rejected",
    "is_settled",
    "lead",
    "lead_of",
    "never",
    "quick",
    "resolve_scoring",
    "resolve_stopping_rule",
    "run_vote",
    "validate_aggregate",
    "validate_check",
    "validate_tool_call_majority",
]

"""The aggregator for chains on which a `ChainChecker` has recorded verdicts."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from thinktwice.core.chain import Chain, ChainStatus
from thinktwice.core.result import MethodResult, StopReason
from thinktwice.reasoning import FieldDetails
from thinktwice.voting.aggregator import Aggregator, compute_laplace_confidence
from thinktwice.voting.stopping import VoteCounts
from thinktwice.voting.verification import CheckOutcome, VerdictDetails, is_rejected

SINGLE_PASS_CONFIDENCE = compute_laplace_confidence(2, 2)
"""The verifier is the second opinion on an only sample that passes."""


def has_passing_sample(leader: int, runner_up: int, samples: int) -> bool:
    """The rule for `stop=1` with a verifier. Concurrent samples that pass may tie at no margin."""
    return leader > 0


class VerifiedAggregator:
    """Lets only the chains that passed the verifier vote. If none did, those that came closest do.

    Args:
        aggregator: Combines the chains that passed. Its counts and sample limits exclude the
            others, so sampling continues until enough chains pass.
        make_fallback: Returns an empty aggregator for rejected chains that have equal scores.
    """

    def __init__(self, aggregator: Aggregator, make_fallback: Callable[[], Aggregator]) -> None:
        self._passed, self.prefers_batches = aggregator, aggregator.prefers_batches
        self._rejected_by_priority: dict[float, Aggregator] = defaultdict(make_fallback)
        self._indexes: dict[Chain, int] = {}

    @property
    def chains(self) -> list[Chain]:
        """All added chains, in order of sample index."""
        return sorted(self._indexes, key=self._indexes.__getitem__)

    async def add_chains(self, indexes: Mapping[Chain, int]) -> None:
        """Add the chains in `indexes`, which maps each to its sample index."""
        self._indexes |= indexes
        answered = {chain: index for chain, index in indexes.items() if chain.answered}
        if passed := {chain: index for chain, index in answered.items() if not is_rejected(chain)}:
            await self._passed.add_chains(passed)
        if not self._passed.chains:
            for chain, index in answered.items():
                await self._rejected_by_priority[_get_priority(chain)].add_chains({chain: index})

    def get_counts(self) -> list[VoteCounts]:
        """Return the counts among the chains that passed."""
        return self._passed.get_counts()

    def get_result(self, stopped: StopReason = "ceiling") -> MethodResult:
        """Return the winner with its `VerdictDetails`, and `stopped` as the stop reason."""
        if self._passed.chains or not self._rejected_by_priority:
            result = self._passed.get_result(stopped)
            if result.winner and result.confidence is None:
                _set_confidence(result, SINGLE_PASS_CONFIDENCE)
        else:
            result = self._rejected_by_priority[max(self._rejected_by_priority)].get_result(stopped)
            rejected_count = sum(chain.answered for chain in self._indexes)
            _set_confidence(result, compute_laplace_confidence(0, rejected_count))
        if winner := result.winner:
            result.set_details(winner.get_details(VerdictDetails) or VerdictDetails(True, 1.0))
            if winner.failure:  # An enclosing method must not count the winner as a lost chain.
                result.winner = replace(winner, status=ChainStatus.ANSWERED, failure=None)
        return replace(result, chains=self.chains)


def _get_priority(chain: Chain) -> float:
    """An answer that the budget left unchecked may be correct, unlike one that did not pass."""
    if (outcome := chain.get_details(CheckOutcome)) and outcome.error:
        return -1
    score: float | None = chain.verifier_score
    return 1 if score is None else score


def _set_confidence(result: MethodResult, confidence: float) -> None:
    result.confidence = confidence
    if details := result.get_details(FieldDetails):
        result.set_details(FieldDetails(dict.fromkeys(details.field_confidence, confidence)))

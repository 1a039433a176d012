"""The `Aggregator` protocol, and the aggregator that votes on whole answers.

Chains are processed in order of sample index, so completion order affects neither groups nor ties.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, Self

from thinktwice.core.chain import Chain
from thinktwice.core.event_loop import gather_or_cancel
from thinktwice.core.result import MethodResult, StopReason, get_vote_key
from thinktwice.core.values import format_answer
from thinktwice.voting.agreement import AnswerComparator, has_text_answer, is_computed
from thinktwice.voting.stopping import VoteCounts
from thinktwice.voting.text import CentralityScorer, are_sentences
from thinktwice.voting.weights import GroupScorer, Scoring


class Aggregator(Protocol):
    """Combines chains into a result. This is all that `run_vote` requires of one."""

    @property
    def chains(self) -> list[Chain]:
        """All added chains, in order of sample index."""

    @property
    def prefers_batches(self) -> bool:
        """Whether adding chains out of order costs extra requests."""

    async def add_chains(self, indexes: Mapping[Chain, int]) -> None:
        """Add the chains in `indexes`, which maps each to its sample index."""

    def get_counts(self) -> list[VoteCounts]:
        """Return the counts of each decision that must satisfy the stopping rule; at least one."""

    def get_result(self, stopped: StopReason = "ceiling") -> MethodResult:
        """Return the winner, the votes and the confidence, with `stopped` as the stop reason."""


class SampleLimits(NamedTuple):
    """The sample counts at which a vote on an open-ended answer stops without a winner."""

    if_some_agree: int
    if_none_agree: int


PHRASE_LIMITS = SampleLimits(10, 8)
SENTENCE_LIMITS = SampleLimits(7, 5)


def compute_laplace_confidence(agreeing: float, samples: float) -> float:
    """Return the probability that one more sample agrees, given that `agreeing` of `samples` did.

    This is Laplace's rule of succession: 3 of 3 gives 0.8.
    """
    return (agreeing + 1) / (samples + 2)


class RankingAggregator(ABC):
    """Base class of the aggregators that rank groups of agreeing chains.

    Args:
        scorer: Scores a group of chains.
        question: The question, whose words are ignored when texts are ranked by centrality.
    """

    def __init__(self, scorer: GroupScorer, question: str) -> None:
        self.scorer, self._centrality = scorer, CentralityScorer(question)
        self.indexes: dict[Chain, int] = {}
        self.chains: list[Chain] = []
        self.answered_chains: list[Chain] = []
        self.sample_count = 0
        """Includes chains without an answer, but not those that failed or exceeded the budget."""
        self.ranking: list[list[Chain]] = []
        """The groups of agreeing chains, best first."""
        self._counts = [self._count_votes([])]

    async def add_chains(self, indexes: Mapping[Chain, int]) -> None:
        """Add the chains in `indexes`, which maps each to its sample index."""
        self.indexes |= indexes
        self.chains = sorted(self.indexes, key=self.indexes.__getitem__)
        self.answered_chains = [chain for chain in self.chains if chain.answered]
        self.sample_count = sum(not chain.is_interrupted for chain in self.chains)
        if self.scorer.is_weighted:
            await gather_or_cancel(self.scorer.compute_weight(c) for c in indexes if c.answered)
        self._counts = await self._update_ranking()

    def get_counts(self) -> list[VoteCounts]:
        """Return the counts of each decision that must satisfy the stopping rule."""
        return self._counts

    @abstractmethod
    async def _update_ranking(self) -> list[VoteCounts]:
        """Set `ranking` from `answered_chains`, and return the new counts."""

    def _count_votes(
        self, ranking: list[list[Chain]], limits: SampleLimits | None = None
    ) -> VoteCounts:
        leader, *others = map(self.scorer.count_votes, ranking or [[]])
        limit = limits and (limits.if_some_agree if leader > 1 else limits.if_none_agree)
        runner_up = max(others, default=0)
        return VoteCounts(leader, runner_up, self.sample_count, limit, self.scorer.is_weighted)

    def _get_text_limits(self) -> SampleLimits:
        texts = (format_answer(chain.answer) for chain in self.answered_chains)
        return SENTENCE_LIMITS if are_sentences(texts) else PHRASE_LIMITS

    def _compute_centrality(self, chain: Chain) -> float:
        return self._centrality.compute_score(chain, self.answered_chains)

    def _compute_confidence(self, vote_count: int) -> float | None:
        if self.sample_count < 2:
            return None
        return compute_laplace_confidence(vote_count, self.sample_count)

    def _build_result(self, representatives: list[Chain], stopped: StopReason) -> MethodResult:
        """Build the result from one chain for each group in `ranking`."""
        scores = map(self.scorer.compute_score, self.ranking)
        votes = {
            get_vote_key(chain.answer): score if isinstance(score, int) else float(score)
            for chain, score in zip(representatives, scores, strict=True)
        }
        confidence = self._compute_confidence(min(counts.leader for counts in self._counts))
        return MethodResult(representatives[0], self.chains, votes, confidence, stopped)


class VoteAggregator(RankingAggregator):
    """Votes on whole answers: the group of agreeing chains with the highest score wins.

    Args:
        scoring: Scores a group of chains; see `resolve_scoring`. By default, its size.
        comparator: Decides which answers agree. By default, those with equal values.
        is_open_ended: Returns whether a chain's answer is of a kind on which samples may never
            agree. Such a vote has a lower sample limit, and centrality breaks its ties.
    """

    def __init__(
        self,
        scoring: Scoring = len,
        comparator: AnswerComparator | None = None,
        *,
        is_open_ended: Callable[[Chain], bool] = has_text_answer,
    ) -> None:
        self._comparator, self._is_open_ended = comparator or AnswerComparator(), is_open_ended
        self.prefers_batches = self._comparator.uses_judge
        super().__init__(GroupScorer(scoring), self._comparator.question)

    @classmethod
    async def from_chains(cls, chains: Iterable[Chain]) -> Self:
        """Return an unweighted aggregator that holds `chains`, indexed from 0."""
        aggregator = cls()
        await aggregator.add_chains({chain: index for index, chain in enumerate(chains)})
        return aggregator

    @property
    def leader_count(self) -> int:
        """The number of votes for the leading answer."""
        return self._counts[0].leader

    @property
    def scores(self) -> list[Any]:
        """The score of each group in `ranking`."""
        return [self.scorer.compute_score(group) for group in self.ranking]

    def get_group(self, chain: Chain) -> list[Chain]:
        """Return the group in `ranking` that contains `chain`, or an empty list."""
        return next((group for group in self.ranking if chain in group), [])

    def get_result(self, stopped: StopReason = "ceiling") -> MethodResult:
        """Return the winner, the votes and the confidence, with `stopped` as the stop reason."""
        if not self.ranking:
            return MethodResult(None, self.chains, stopped=stopped)
        if any(map(self._is_open_ended, self.chains)):
            representatives = [max(group, key=self._compute_centrality) for group in self.ranking]
        else:  # Prefer a number as the model wrote it to a program's, which has float noise.
            representatives = [min(group, key=is_computed) for group in self.ranking]
        return self._build_result(representatives, stopped)

    async def _update_ranking(self) -> list[VoteCounts]:
        groups: list[list[Chain]] = []
        for chain in self.answered_chains:
            if group := await self._comparator.find_group(chain, groups):
                group.append(chain)
            else:
                groups.append([chain])
        # The sorts are stable, so each earlier one only breaks the ties of the later ones.
        limits = None
        if any(map(self._is_open_ended, self.chains)):
            limits = self._get_text_limits()
            groups.sort(key=lambda group: max(map(self._compute_centrality, group)), reverse=True)
        if any(chain.thinking for chain in self.chains):  # Shorter thinking is more often correct.
            groups.sort(key=lambda group: min(chain.completion_tokens for chain in group))
        self.ranking = sorted(groups, key=self.scorer.compute_score, reverse=True)
        return [self._count_votes(self.ranking, limits)]

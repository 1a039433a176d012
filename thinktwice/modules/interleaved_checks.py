"""The checks of an interleaved search: which solutions to check, and when one is verified.

A search that continues until a check passes gives a wrong answer many chances. So every completion
of the checker counts, whichever solution it continued: for its own answer, and against the others.
"""

from typing import NamedTuple

from thinktwice.core.chain import Chain
from thinktwice.core.result import MethodResult, StopReason
from thinktwice.modules.candidates import (
    CheckDetails,
    count_checks,
    rank_candidates,
    record_candidates,
    run_fallback_vote,
    select_by_score,
)
from thinktwice.modules.discriminator import CandidateChecker
from thinktwice.voting import MAX_CONSECUTIVE_FAILURES, VoteAggregator, compute_laplace_confidence

RECHECK_FACTOR = 3
"""An answer with n rejections is checked again once it has this factor to the n solutions."""


class CheckCounts(NamedTuple):
    """The evidence on one answer."""

    solution_count: int
    support: int
    """The completions that reached this answer."""
    rejections: int
    """The completions of this answer's solutions that did not reach it."""
    rival_support: int
    """The largest `support` of any other answer."""

    @property
    def needs_check(self) -> bool:
        """Whether one passing check would outnumber the rejections, or the answer is frequent."""
        is_frequent: bool = self.solution_count >= RECHECK_FACTOR**self.rejections
        return self.support >= self.rejections or is_frequent

    @property
    def is_accepted(self) -> bool:
        return self.support > self.rejections and self.support >= self.rival_support

    @property
    def opposition(self) -> int:
        return max(self.rejections, self.rival_support)


class InterleavedChecks:
    """Checks the solutions of one question as the search finds them, and selects the winner."""

    def __init__(self, checker: CandidateChecker) -> None:
        self._checker = checker
        self._candidates: list[Chain] = []
        self._unchecked: set[Chain] = set()
        self._answers = VoteAggregator()
        """Groups the candidates and the checker's completions by answer."""

    async def check_candidates(self, candidates: list[Chain]) -> StopReason | None:
        """Check the unchecked `candidates` by descending score, if their answers need a check.

        Args:
            candidates: All solutions so far, each with a `reward` and a `confidence`.

        Returns:
            The reason to end the search, or None if it should continue.
        """
        for chain in candidates[len(self._candidates) :]:
            chain.set_details(CheckDetails(None))
            self._unchecked.add(chain)
        self._candidates = candidates
        ranked, _, _ = await rank_candidates(candidates)
        while True:
            await self._group_answers()
            if stop_reason := self._get_stop_reason():
                return stop_reason
            eligible = (
                chain
                for chain in ranked
                if chain in self._unchecked and self._count_checks(chain).needs_check
            )
            if not (candidate := next(eligible, None)):
                return None
            self._unchecked.remove(candidate)
            await self._checker.check_candidates([candidate])

    async def select_winner(self) -> MethodResult:
        """Return the verified candidate with the largest score, or else the fallback vote's."""
        ranked, candidate_votes, _ = await rank_candidates(self._candidates)
        completions = self._checker.completions
        if verified := [chain for chain in ranked if self._is_verified(chain)]:
            result = select_by_score(verified, candidate_votes)
            assert result.winner
            counts = self._count_checks(result.winner)
            result.confidence = compute_laplace_confidence(
                counts.support, counts.support + counts.opposition
            )
        else:
            result = await run_fallback_vote(self._list_voters(ranked), (), completions)
        record_candidates(result, self._candidates, completions)
        return result

    def _list_voters(self, ranked: list[Chain]) -> list[Chain]:
        """Return `ranked` with only the best solution of each answer that failed a check."""
        return [
            chain
            for index, chain in enumerate(ranked)
            if not self._count_checks(chain).rejections
            or set(ranked[:index]).isdisjoint(self._answers.get_group(chain))
        ]

    async def _group_answers(self) -> None:
        indexes = self._answers.indexes
        chains = (*self._candidates, *self._checker.completions)
        new_chains = [chain for chain in chains if chain not in indexes]
        await self._answers.add_chains(
            {chain: index for index, chain in enumerate(new_chains, len(indexes))}
        )

    def _count_checks(self, candidate: Chain) -> CheckCounts:
        completions, group = set(self._checker.completions), self._answers.get_group(candidate)
        solutions = [chain for chain in group if chain not in completions]
        other_groups = (other for other in self._answers.ranking if other is not group)
        return CheckCounts(
            len(solutions),
            len(group) - len(solutions),
            count_checks([chain for chain in solutions if chain.check and not chain.check.agrees]),
            max((len(completions.intersection(other)) for other in other_groups), default=0),
        )

    def _is_verified(self, candidate: Chain) -> bool:
        has_passed = bool(candidate.check and candidate.check.agrees)
        return has_passed and self._count_checks(candidate).is_accepted

    def _get_stop_reason(self) -> StopReason | None:
        verified_counts = map(self._count_checks, filter(self._is_verified, self._candidates))
        if any(counts.support > counts.opposition for counts in verified_counts):
            return "settled"
        if self._checker.budget_exceeded:
            return "budget"
        latest = self._checker.completions[-MAX_CONSECUTIVE_FAILURES:]
        failure_count = sum(chain.failure is not None for chain in latest)
        return "failures" if failure_count == MAX_CONSECUTIVE_FAILURES else None

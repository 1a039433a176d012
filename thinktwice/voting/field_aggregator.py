"""The aggregator that votes on records field by field, and the choice of when to use it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pydantic

from thinktwice.core.chain import Chain
from thinktwice.core.result import MethodResult, StopReason
from thinktwice.core.threads import run_in_thread
from thinktwice.metrics import same_answer
from thinktwice.parsing import get_answer_type
from thinktwice.reasoning import FieldDetails
from thinktwice.signatures.annotations import get_type_at
from thinktwice.signatures.records import replace_value_at
from thinktwice.voting.aggregator import (
    SENTENCE_LIMITS,
    RankingAggregator,
    SampleLimits,
    VoteAggregator,
)
from thinktwice.voting.agreement import AnswerComparator, KeyComparator, Same, has_text_answer
from thinktwice.voting.record_merge import FieldVote, RecordMerger, is_record
from thinktwice.voting.stopping import VoteCounts
from thinktwice.voting.weights import GroupScorer, Scoring

_LIMITS_BY_KIND = {
    "label": SampleLimits(10, 5),
    "value": SampleLimits(10, 5),
    "item": SampleLimits(6, 6),
    "free text": SENTENCE_LIMITS,
}


class AdaptiveAggregator:
    """Delegates to a `VoteAggregator`, and to a `FieldVoteAggregator` once an answer is a record.

    The choice depends on the values, because a user's module need not declare its output types.

    Args:
        scoring: Scores a group of chains; see `resolve_scoring`.
        output_types: The annotation of each output for which it is known.
        question: The question that the chains answer.
        same: Decides which answers agree. With any but the default, records are compared whole.
        fields: The paths that the user chose to vote on, which are never treated as free text.
        by_key: Whether chains agree if their keys are equal. Records are then compared whole, and
            no answer has the sample limits of an open-ended one.
        require_sample: Whether the winner must be a sample, and never a merged record.
    """

    def __init__(
        self,
        scoring: Scoring = len,
        output_types: dict[str, Any] | None = None,
        question: str = "",
        same: Same = same_answer,
        fields: Sequence[str] = (),
        *,
        by_key: bool = False,
        require_sample: bool = False,
    ) -> None:
        self._output_types, self._by_key = output_types or {}, by_key
        self._can_merge = same is same_answer and not by_key
        self._whole = VoteAggregator(
            scoring,
            KeyComparator(question) if by_key else AnswerComparator(question, same),
            is_open_ended=lambda chain: has_text_answer(chain) or is_record(chain.answer),
        )
        self._by_field = FieldVoteAggregator(
            self._whole.scorer, self._output_types, question, fields, require_sample
        )
        self._delegate: VoteAggregator | FieldVoteAggregator = self._whole

    @property
    def chains(self) -> list[Chain]:
        """All added chains, in order of sample index."""
        return self._delegate.chains

    @property
    def prefers_batches(self) -> bool:
        """Whether adding chains out of order costs extra requests."""
        return self._delegate.prefers_batches

    async def add_chains(self, indexes: Mapping[Chain, int]) -> None:
        """Add the chains in `indexes`, which maps each to its sample index."""
        can_switch = self._can_merge and self._delegate is self._whole
        if can_switch and any(is_record(chain.answer) for chain in indexes):
            self._delegate, indexes = self._by_field, {**self._whole.indexes, **indexes}
        await self._delegate.add_chains(indexes)

    def get_counts(self) -> list[VoteCounts]:
        """Return the counts of each decision that must satisfy the stopping rule."""
        decisions = self._delegate.get_counts()
        return [c._replace(sample_limit=None) for c in decisions] if self._by_key else decisions

    def get_result(self, stopped: StopReason = "ceiling") -> MethodResult:
        """Return the winner, the votes and the confidence, with `stopped` as the stop reason."""
        result = self._delegate.get_result(stopped)
        if self._delegate is self._whole and result.winner:
            # Records that were all None, or were compared whole, also have a `field_confidence`.
            paths = result.winner.voted
            if len(paths) > 1 or any(map(self._is_structured, paths)):
                result.set_details(FieldDetails(dict.fromkeys(paths, result.confidence)))
        return result

    def _is_structured(self, path: str) -> bool:
        annotation = get_type_at(self._output_types, path)
        return bool(annotation) and not get_answer_type(annotation).is_scalar


class FieldVoteAggregator(RankingAggregator):
    """Votes on each field and list item of a record separately, and merges the winning values.

    Args:
        scorer: Scores a group of chains.
        output_types: The annotation of each output for which it is known.
        question: The question that the chains answer.
        fields: The paths that the user chose to vote on, which are never treated as free text.
        require_sample: Whether the medoid wins in place of the merged record.
    """

    prefers_batches = False

    def __init__(
        self,
        scorer: GroupScorer,
        output_types: dict[str, Any],
        question: str = "",
        fields: Sequence[str] = (),
        require_sample: bool = False,
    ) -> None:
        super().__init__(scorer, question)
        self._require_sample = require_sample
        self._output_types, self._question = output_types, question
        self._required_paths = {"answer", *fields}
        self._field_votes: list[FieldVote] = []
        self._winner: Chain | None = None

    def get_result(self, stopped: StopReason = "ceiling") -> MethodResult:
        """Return the merged record and its `field_confidence`, with `stopped` as the reason."""
        if self._winner is None:
            return MethodResult(None, self.chains, stopped=stopped)
        min_counts: dict[str, int] = {}
        for vote in self._field_votes:
            vote_count = self.scorer.count_votes(vote.ranking[0])
            min_counts[vote.path] = min(vote_count, min_counts.get(vote.path, self.sample_count))
        result = self._build_result([self._winner, *(g[0] for g in self.ranking[1:])], stopped)
        confidences = {path: self._compute_confidence(count) for path, count in min_counts.items()}
        result.set_details(FieldDetails(confidences))
        return result

    async def _update_ranking(self) -> list[VoteCounts]:
        if not self.answered_chains:
            return [self._count_votes([])]
        await run_in_thread(self._merge_records)
        return [
            self._count_votes(vote.ranking, _LIMITS_BY_KIND[vote.kind])
            for vote in _select_decisive_votes(self._field_votes)
        ] or [self._count_votes(self.ranking, self._get_text_limits())]

    def _merge_records(self) -> None:
        """Merge once to find the medoid, and again with the medoid breaking the ties."""
        values = {chain: _get_voted_values(chain) for chain in self.answered_chains}
        first_pass = RecordMerger(self.scorer, self._question, self._required_paths)
        first_pass.merge_values(values, self._output_types, "")
        medoid = max(
            values,
            key=lambda c: (self._count_wins(c, first_pass.votes), self._compute_centrality(c)),
        )
        label_votes = [vote for vote in first_pass.votes if vote.kind == "label"]
        merger = RecordMerger(
            self.scorer, self._question, self._required_paths, medoid, label_votes
        )
        merged = merger.merge_values(values, self._output_types, "")
        can_merge = merger.is_valid and not self._require_sample
        outputs = self._apply_merged_values(medoid, merged) if can_merge else None
        self._field_votes = [vote if outputs else vote.rank_first(medoid) for vote in merger.votes]

        decisive_votes = _select_decisive_votes(merger.votes)
        groups = defaultdict(list)
        for chain in values:
            groups[tuple(vote.get_rank(chain) for vote in decisive_votes)].append(chain)
        if outputs is None or merged == values[medoid]:
            winning_group = next(group for group in groups.values() if medoid in group)
            self._winner = medoid
        else:
            winning_group = groups.get((0,) * len(decisive_votes), [])
            answer = merged if len(merged) > 1 else next(iter(merged.values()), None)
            # If the medoid reached a different result, its trace must not become a demo.
            trace = medoid.trace if medoid in winning_group else []
            self._winner = replace(medoid, outputs=outputs, trace=trace)
            self._winner.set_answer(answer, allow_none=medoid.answer is None)
        others = (group for group in groups.values() if group is not winning_group)
        self.ranking = [winning_group, *sorted(others, key=self.scorer.compute_score, reverse=True)]

    def _count_wins(self, chain: Chain, votes: list[FieldVote]) -> list[int]:
        """Count the votes that `chain` wins or ties, by kind, in order of priority."""
        compute_score = self.scorer.compute_score

        def has_top_score(vote: FieldVote) -> bool:
            top_score = compute_score(vote.ranking[0])
            return any(chain in g and compute_score(g) == top_score for g in vote.ranking)

        kinds = ("label", "value", "item")
        return [sum(has_top_score(vote) for vote in votes if vote.kind == kind) for kind in kinds]

    def _apply_merged_values(self, chain: Chain, merged: dict[str, Any]) -> dict[str, Any] | None:
        """Return `chain`'s outputs with the `merged` values, or None if they fail validation."""
        outputs = chain.outputs
        try:
            for path, value in merged.items():
                outputs = replace_value_at(outputs, path, value)
                if isinstance(value, list | dict) and (annotation := self._output_types.get(path)):
                    pydantic.TypeAdapter(annotation).validate_python(value)
        except ValueError, TypeError:
            return None
        return outputs


def _get_voted_values(chain: Chain) -> dict[str, Any]:
    if len(chain.voted) == 1:
        return {chain.voted[0]: chain.answer}
    return chain.answer or dict.fromkeys(chain.voted)


def _select_decisive_votes(votes: list[FieldVote]) -> list[FieldVote]:
    """Exclude free text, unless the record has nothing else."""
    return [vote for vote in votes if vote.kind != "free text"] or votes

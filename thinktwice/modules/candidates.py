"""The candidates of a `Discriminator`: their conversion, details, ranking and selection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import dspy

from thinktwice.core.chain import Chain
from thinktwice.core.errors import ConfigError
from thinktwice.core.result import MethodResult
from thinktwice.parsing import (
    convert_answer,
    extract_answer,
    get_task_answer_type,
)
from thinktwice.reasoning import (
    Details,
)
from thinktwice.signatures.task import Task
from thinktwice.voting import (
    VoteAggregator,
    compute_laplace_confidence,
)

CHECK_BATCH_SIZE = 4


@dataclass(frozen=True)
class Check:
    """The result of checking one candidate."""

    visible: str
    """The unmasked prefix that the checker received."""
    completion: str
    answer: Any
    """The checker's answer."""
    agrees: bool


@dataclass(frozen=True)
class CheckDetails(Details):
    """A candidate's check, or None if it was not checked."""

    check: Check | None


@dataclass(frozen=True)
class ScoreDetails(Details):
    """A candidate's scores. `score` is `reward` × `confidence`, if all candidates have both."""

    reward: float | None = None
    confidence: float | None = None
    score: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class SelectionDetails(Details):
    """How the winner was selected. `other_voters` exists only if no candidate was kept."""

    selected_by: Literal["score", "vote", "fallback"]
    other_voters: list[Chain] | None
    verified: bool

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class TruncationDetails(Details):
    """The number of chains that reached max_tokens, including the checker's."""

    truncated_count: int


def convert_candidate(task: Task, candidate: Any) -> Chain:
    """Return `candidate` as a new chain with no trace, so that checking cannot mutate it."""
    is_label = get_task_answer_type(task).is_label
    if isinstance(candidate, Chain):
        return replace(candidate, trace=[], is_label=is_label)
    fields: Any = {"reasoning": candidate} if isinstance(candidate, str) else candidate
    if not isinstance(fields, Mapping | dspy.Example):
        raise ConfigError(
            "Each item of candidates must be a chain, a prediction, a dict or a string, "
            f"not {candidate!r:.120}."
        )
    text = str(fields.get("reasoning") or fields.get("text") or "")
    answer_field, answer_type = task.answer_field, task.answer_annotation
    if answer_field in fields:
        answer = convert_answer(fields[answer_field], answer_type)
    else:
        answer = extract_answer(text, answer_type)
    scores = ScoreDetails(fields.get("reward"), fields.get("confidence"))
    outputs = {name: fields[name] for name in task.outputs if name in fields}
    outputs[answer_field] = answer
    return Chain(text, answer, outputs, reasoning=text, details=(scores,), is_label=is_label)


async def rank_candidates(candidates: list[Chain]) -> tuple[list[Chain], VoteAggregator, bool]:
    """Return the answered candidates, best first, their vote, and whether they have scores.

    The order is by score, and then by the number of candidates with the same answer.
    """
    answered = [chain for chain in candidates if chain.answered]
    votes = await VoteAggregator.from_chains(answered)
    ranked = [chain for group in votes.ranking for chain in group]
    if has_scores := _record_scores(answered):
        ranked.sort(key=lambda chain: -chain.score)
    return ranked, votes, has_scores


def _record_scores(candidates: list[Chain]) -> bool:
    """Set each `score` to reward × confidence and return True, if all have both."""
    # A user's method may provide these two values in its own `Details` class.
    if not all({"reward", "confidence"} <= chain.flatten_details().keys() for chain in candidates):
        return False
    for chain in candidates:
        score = chain.reward * chain.confidence
        chain.set_details(ScoreDetails(chain.reward, chain.confidence, score))
    return True


def select_by_score(verified: list[Chain], candidate_votes: VoteAggregator) -> MethodResult:
    """Return the result whose winner has the largest reward × confidence among `verified`."""
    result = candidate_votes.get_result()
    result.winner = max(verified, key=lambda chain: chain.score)
    result.confidence = result.winner.confidence
    result.set_details(SelectionDetails("score", other_voters=None, verified=True))
    return result


def record_candidates(
    result: MethodResult, candidates: list[Chain], completions: list[Chain]
) -> None:
    """Set the `truncated_count` of `result`, and its `chains`: `candidates` and the winner."""
    result.chains = candidates
    truncated_count = sum(chain.truncated for chain in (*candidates, *completions))
    result.set_details(TruncationDetails(truncated_count))
    if result.winner and result.winner not in candidates:
        result.chains = [*candidates, result.winner]
        result.winner.set_details(CheckDetails(None))
        if all("score" in chain.flatten_details() for chain in candidates if chain.answered):
            result.winner.set_details(ScoreDetails(0.0, 0.0, 0.0))


def count_checks(candidates: list[Chain]) -> int:
    """Candidates with equal prefixes share one check, which counts once."""
    return len({chain.check.visible for chain in candidates if chain.check})


async def run_fallback_vote(
    candidates: list[Chain], outvoted: Sequence[Chain], completions: list[Chain]
) -> MethodResult:
    """Vote over all chains, for when no candidate is kept.

    Chains that failed a check or lost an earlier vote have one vote per distinct answer. The first
    candidate wins unless the checker produced an answer and some answer has two votes.
    """
    rejected = await VoteAggregator.from_chains(
        [*(chain for chain in candidates if chain.check), *outvoted]
    )
    duplicates = {chain for group in rejected.ranking for chain in group[1:]}
    voters = (*candidates, *outvoted, *completions)
    aggregator = await VoteAggregator.from_chains(
        chain for chain in voters if chain not in duplicates
    )
    result = aggregator.get_result()
    is_decisive = any(chain.answered for chain in completions) and aggregator.leader_count > 1
    if candidates and not is_decisive:
        result.winner = candidates[0]
    result.confidence = compute_laplace_confidence(0, count_checks(candidates) or len(candidates))
    reported_chains = (*candidates, result.winner)
    other_voters = [chain for chain in aggregator.answered_chains if chain not in reported_chains]
    result.set_details(
        SelectionDetails("vote" if is_decisive else "fallback", other_voters, verified=False)
    )
    return result


def get_score_batch_size(verified_votes: VoteAggregator, unchecked: list[Chain]) -> int:
    """Candidates are sorted by descending score, so the first one that is kept wins."""
    return 0 if verified_votes.chains else 1


def get_vote_batch_size(
    candidate_votes: VoteAggregator, verified_votes: VoteAggregator, unchecked: list[Chain]
) -> int:
    """Return 0 if no other answer could reach the leader's vote count."""
    if not verified_votes.chains:
        return CHECK_BATCH_SIZE
    leading_group = verified_votes.ranking[0]
    eligible = {*verified_votes.chains, *unchecked}
    other_groups = (group for group in candidate_votes.ranking if leading_group[0] not in group)
    max_other_count = max((len(eligible.intersection(group)) for group in other_groups), default=0)
    return 0 if len(leading_group) > max_other_count else CHECK_BATCH_SIZE

"""Replay a finished vote on its first 1, 2, ... chains, without calling a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback

from thinktwice.core.chain import Chain
from thinktwice.core.result import Prediction
from thinktwice.metrics import same_answer
from thinktwice.modules import MultiChainVote
from thinktwice.programs import Calibrated
from thinktwice.voting.stopping import never


def find_replayable_vote(program: Any) -> MultiChainVote | None:
    """Return the vote that `program` is, if its first k chains are those of `samples=k`.

    An adaptive rule draws further chains only for hard questions, and may cancel slow ones. A
    user's `same` or `weight` may call a model.
    """
    vote = program.program if isinstance(program, Calibrated) else program
    if not (isinstance(vote, MultiChainVote) and vote.rule is never and vote.same is same_answer):
        return None
    return vote if vote.scoring is len or vote.needs_logprobs else None


async def replay_vote(
    vote: MultiChainVote, inputs: dict[str, Any], chains: list[Chain]
) -> list[Prediction | None]:
    """Return the prediction of `vote` after each of `chains`, or None while none has an answer."""
    aggregator = vote.make_aggregator(inputs)
    predictions = []
    for index, chain in enumerate(chains):
        await aggregator.add_chains({chain: index})
        result = aggregator.get_result()
        predictions.append(Prediction.from_result(result) if result.winner else None)
    return predictions


class _ModelCallBlocked(BaseException):
    """DSPy logs and ignores a callback's `Exception`, so only this class prevents the request."""


class _ModelCallBlocker(BaseCallback):
    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        raise _ModelCallBlocked


@contextmanager
def forbid_model_calls() -> Iterator[None]:
    """Raise `RuntimeError`, before any request is sent, if the block calls a DSPy LM."""
    try:
        with dspy.context(callbacks=[_ModelCallBlocker()]):
            yield
    except _ModelCallBlocked:
        raise RuntimeError("The metric calls a model.") from None

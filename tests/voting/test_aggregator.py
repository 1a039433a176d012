"""The `Aggregator` protocol, and the choice between whole answers and fields."""

import asyncio
from statistics import fmean

from thinktwice.core.chain import Chain
from thinktwice.core.event_loop import run_on_background_loop
from thinktwice.core.result import MethodResult
from thinktwice.voting import AdaptiveAggregator, VoteCounts, resolve_scoring, run_vote


class MeanAggregator:
    """Implements only the protocol."""

    prefers_batches = False

    def __init__(self):
        self.chains = []

    async def add_chains(self, indexes):
        self.chains += indexes

    def get_counts(self):
        return [VoteCounts(len(self.chains), 0, len(self.chains))]

    def get_result(self, stopped="ceiling"):
        winner = Chain(answer=fmean(chain.answer for chain in self.chains))
        return MethodResult(winner, self.chains, stopped=stopped)


def test_run_vote_accepts_any_implementation_of_the_protocol():
    async def make_chain(index):
        return Chain(answer=index)

    result = run_on_background_loop(run_vote(make_chain, stop=4, aggregator=MeanAggregator()))
    assert (result.winner.answer, len(result.chains), result.stopped) == (1.5, 4, "settled")


def test_adaptive_aggregator_keeps_earlier_chains_and_weights_when_a_record_arrives():
    weighted_chains = []
    chains = [Chain(voted=("answer",)) for _ in range(3)]
    for chain, answer in zip(chains, [None, ["a"], ["a"]], strict=True):
        chain.set_answer(answer, allow_none=True)

    def get_weight(chain):
        weighted_chains.append(chain)
        return 1

    async def aggregate_chains():
        aggregator = AdaptiveAggregator(resolve_scoring(get_weight))
        for index, chain in enumerate(chains):
            await aggregator.add_chains({chain: index})
        return aggregator.get_result()

    result = asyncio.run(aggregate_chains())
    assert result.chains == weighted_chains == chains
    assert result.winner.answer == ["a"]
    assert result.flatten_details()["field_confidence"]["answer"] == 0.6

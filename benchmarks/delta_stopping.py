"""Can Δ end a vote sooner than counts can? Replays the chains of the `delta` study.

python -m benchmarks.delta_stopping runs/delta
"""

import sys
from functools import partial
from itertools import permutations, product
from statistics import fmean, median

from thinktwice.core.event_loop import run_on_background_loop
from thinktwice.evaluation import Run
from thinktwice.modules import Chain
from thinktwice.voting import VoteAggregator, is_settled, lead_of, quick


async def replay_vote(chains, rule, delta_threshold):
    """Return the answer and the sample count. A first Δ of `delta_threshold` ends the vote."""
    aggregator = VoteAggregator()
    for sample_count, chain in enumerate(chains, 1):
        await aggregator.add_chains({chain: sample_count - 1})
        is_confident = sample_count == 1 and chain.delta >= delta_threshold
        if is_settled(aggregator.get_counts(), rule) or is_confident:
            break
    winner = aggregator.get_result().winner
    return winner and winner.answer, sample_count


def parse_chains(row):
    return [
        Chain(answer=chain["answer"], delta=chain.get("delta") or 0)
        for chain in row["evidence"]["chains"]
    ]


def main(run_directory):
    questions = [(float(row["gold"]), parse_chains(row)) for row in Run(run_directory).rows()]
    scored = [(chain.answer == gold, chain.delta) for gold, chains in questions for chain in chains]
    correct_deltas, incorrect_deltas = (
        [delta for is_correct, delta in scored if is_correct is expected]
        for expected in (True, False)
    )
    auroc = fmean((a > b) + (a == b) / 2 for a, b in product(correct_deltas, incorrect_deltas))
    for name, deltas in {"correct": correct_deltas, "incorrect": incorrect_deltas}.items():
        print(f"{len(deltas)} {name} chains, median Δ {median(deltas):.4f}")
    print(f"A correct chain has a higher Δ than an incorrect one {auroc:.0%} of the time.")

    rules = {"one chain": (quick, 0), "lead of 2": (partial(lead_of, 2), 2), "quick": (quick, 2)}
    rules |= {
        f"quick, or Δ of {delta_threshold}": (quick, delta_threshold)
        for delta_threshold in (0.99, 0.999, 0.9999)
    }
    for name, (rule, delta_threshold) in rules.items():
        outcomes = [
            (answer == gold, sample_count)
            for gold, chains in questions
            for answer, sample_count in (
                run_on_background_loop(replay_vote(order, rule, delta_threshold))
                for order in permutations(chains)
            )
        ]
        accuracy, samples = map(fmean, zip(*outcomes, strict=True))
        print(f"| {name} | {accuracy:.1%} | {samples:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

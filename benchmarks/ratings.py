"""Recorded ratings, replayed through SelfConsistency, against people's scores. No model runs.

python -m benchmarks.ratings DIRECTORY [--half 0|1] [--shuffles N]

Each row of DIRECTORY/*.jsonl has `dimension`, `human_score` and `ratings`. The figures are Spearman
correlations, averaged over shuffles of each row's ratings. Coverage is the share of intervals that
contain the statistic of all of the row's ratings. `--half` selects a seeded random half, since
adjacent rows differ systematically in their human scores.
"""

import argparse
import json
import random
import statistics
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import dspy
import pydantic
from scipy.stats import spearmanr

import thinktwice as tt
from benchmarks.pools import Replay

POOL_SIZE = 20
MAX_RATING = 5
CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "one sample": {"samples": 1},
    "mode of 20": {"samples": POOL_SIZE, "stop": "never"},
    "mean of 4": {"samples": 4, "stop": "never", "aggregate": "mean"},
    "median of 4": {"samples": 4, "stop": "never", "aggregate": "median"},
    "mean, default stop": {"samples": POOL_SIZE, "aggregate": "mean"},
    "median, default stop": {"samples": POOL_SIZE, "aggregate": "median"},
}


class Rate(dspy.Signature):
    question: str = dspy.InputField()
    answer: Annotated[float, pydantic.Field(ge=1, le=MAX_RATING)] = dspy.OutputField()


class ReplayRatings(Replay):
    """The predictor only declares the output's type."""

    def __init__(self, ratings: list[float]) -> None:
        super().__init__(ratings)
        self.predict = dspy.Predict(Rate)


def replay_row(row: dict[str, Any], seed: str, options: dict[str, Any]) -> tt.Prediction:
    pool = random.Random(seed).sample(row["ratings"], len(row["ratings"]))
    options = options | {"samples": min(options["samples"], len(pool))}
    return tt.SelfConsistency(ReplayRatings(pool), **options)(question="")


def measure_configuration(
    rows: list[dict[str, Any]], options: dict[str, Any], shuffle_count: int
) -> list[str]:
    """Return the correlation in each dimension, their mean, the mean samples and the coverage."""
    pairs, sample_counts, is_covered = defaultdict(list), [], []
    for seed in range(shuffle_count):
        for index, row in enumerate(rows):
            prediction = replay_row(row, f"{seed} {index}", options)
            pairs[row["dimension"], seed].append((prediction.answer, row["human_score"]))
            sample_counts.append(len(prediction.chains))
            if interval := prediction.get("interval"):
                expected = getattr(statistics, options["aggregate"])(row["ratings"])
                is_covered.append(interval[0] <= expected <= interval[1])
    correlations = defaultdict(list)
    for (dimension, _), values in sorted(pairs.items()):
        correlations[dimension].append(spearmanr(values).statistic)
    means = list(map(fmean, correlations.values()))
    cells = [f"{value:.3f}" for value in (*means, fmean(means))]
    return [*cells, f"{fmean(sample_counts):.1f}", f"{fmean(is_covered):.1%}" if is_covered else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--half", type=int, choices=(0, 1))
    parser.add_argument("--shuffles", type=int, default=3)
    arguments = parser.parse_args()
    texts = [path.read_text("utf-8") for path in sorted(arguments.directory.glob("*.jsonl"))]
    rows = [json.loads(line) for text in texts for line in text.splitlines()]
    if arguments.half is not None:
        rows = random.Random(0).sample(rows, len(rows))[arguments.half :: 2]
    dimensions = sorted({row["dimension"] for row in rows})
    print(f"| {len(rows)} rows | {' | '.join(dimensions)} | average | samples | coverage |")
    for name, options in CONFIGURATIONS.items():
        cells = measure_configuration(rows, options, arguments.shuffles)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

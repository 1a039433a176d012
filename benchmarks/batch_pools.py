"""The bound with no labels on recorded answers, beside the BARGAIN package.

python -m benchmarks.batch_pools DIRECTORY [SEEDS]

Each row of each JSON Lines file has `answer`, `confidence` and `oracle_answer`. Each seed shuffles
the rows, since a row's index is its input and so decides ties in both methods. Every seed goes
through the selection that `run_batch` uses, and the first also through `run_batch` itself, which
must send the same rows to the oracle.
"""

import json
import sys
from pathlib import Path
from random import Random
from statistics import fmean

import dspy
import numpy as np
from BARGAIN import BARGAIN_A, Oracle, Proxy

import thinktwice as tt
from thinktwice.metrics.disagreement import draw_input, get_rank, plan_sample

MAX_ERRORS, END_TO_END_SEED_COUNT = (0.05, 0.1), 1


class RecordedModule(dspy.Module):
    def __init__(self, rows, column):
        super().__init__()
        self.outputs = [{"answer": row[column], "confidence": row["confidence"]} for row in rows]

    def forward(self, index):
        return dspy.Prediction(**self.outputs[index])


class RecordedProxy(Proxy):
    """Replaces only BARGAIN's thread pool, as does `RecordedOracle`. A record is a row index."""

    def __init__(self, rows):
        super().__init__(verbose=False)
        self.answers = np.array([row["answer"] for row in rows])
        self.confidences = np.array([row["confidence"] for row in rows])

    def get_preds_and_scores(self, indexes, records):
        return self.answers[indexes], self.confidences[indexes]


class RecordedOracle(Oracle):
    def __init__(self, rows):
        super().__init__(verbose=False)
        self.answers = np.array([row["oracle_answer"] for row in rows])

    def get_pred(self, records, indexes=None):
        return self.answers[records]

    def is_answer_correct(self, indexes, records, proxy_answers):
        return self.answers[records] == proxy_answers


def run_end_to_end(rows, max_error, seed):
    """Return the output rows of `run_batch`."""
    result = tt.run_batch(
        RecordedModule(rows, "answer"),
        [{"index": index} for index in range(len(rows))],
        oracle=RecordedModule(rows, "oracle_answer"),
        max_error=max_error,
        seed=seed,
        signature="index: int -> answer",
    )
    return list(result.iterate_rows())


def select_oracle_rows(rows, keys, max_error, seed):
    """Return whether each row goes to the oracle."""
    plan = plan_sample(len(rows), max_error)
    ranks = [get_rank(row["confidence"], key) for row, key in zip(rows, keys, strict=True)]
    sampled = [draw_input(seed, key, 1) < plan.rate for key in keys]
    cutoff = plan.find_cutoff(
        rank
        for row, rank, is_sampled in zip(rows, ranks, sampled, strict=True)
        if is_sampled and row["answer"] != row["oracle_answer"]
    )
    return [is_sampled or rank >= cutoff for rank, is_sampled in zip(ranks, sampled, strict=True)]


def run_thinktwice(rows, keys, max_error, seed):
    selection = select_oracle_rows(rows, keys, max_error, seed)
    if seed < END_TO_END_SEED_COUNT:
        output = run_end_to_end(rows, max_error, seed)
        if [row.role == "oracle" for row in output] != selection:
            raise RuntimeError("run_batch and select_oracle_rows sent different rows.")
    return selection


def run_bargain(rows, keys, max_error, seed):
    proxy, oracle = RecordedProxy(rows), RecordedOracle(rows)
    bargain = BARGAIN_A(proxy, oracle, 1 - max_error, delta=0.1, verbose=False, seed=seed)
    return bargain.process(list(range(len(rows))), return_oracle_usage=True)[1]


def evaluate_seed(run_method, rows, keys, max_error, seed):
    """Return whether the bound is violated, and the fraction of rows without the oracle."""
    rows = Random(seed).sample(rows, len(rows))
    is_accepted = ~np.array(run_method(rows, keys, max_error, seed))
    differs = np.array([row["answer"] != row["oracle_answer"] for row in rows])
    return (is_accepted & differs).mean() > max_error, is_accepted.mean()


def main(directory, seed_count="500"):
    pools = {
        path.stem: [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        for path in sorted(Path(directory).glob("*.jsonl"))
    }
    keys = [row.key for row in run_end_to_end(max(pools.values(), key=len), MAX_ERRORS[0], 0)]
    print("| Method | Bound | File | Bound violated | Rows without the oracle |")
    for method, run_method in {"thinktwice": run_thinktwice, "BARGAIN": run_bargain}.items():
        for max_error in MAX_ERRORS:
            results = {}
            for name, rows in pools.items():
                outcomes = [
                    evaluate_seed(run_method, rows, keys[: len(rows)], max_error, seed)
                    for seed in range(int(seed_count))
                ]
                results[name] = np.mean(outcomes, axis=0)
            results["mean"] = tuple(map(fmean, zip(*results.values(), strict=True)))
            for name, (violated, accepted) in results.items():
                print(f"| {method} | {max_error:.0%} | {name} | {violated:.1%} | {accepted:.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Recorded solutions, replayed through `verifier=` and through `dspy.BestOfN`. No model runs.

python -m benchmarks.verifier_pools DIRECTORY [--half even|odd]

Each row of the directory's .jsonl files has one verdict per solution in `passes_examples`, which is
all that the verifier sees, and in `is_correct`. A row is replayed once from each starting solution.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, stdev

import dspy

import thinktwice as tt


class Replay(dspy.Module):
    """Returns the solution indexes in `order`. The closure shares its state with deep copies."""

    def __init__(self, order):
        super().__init__()
        self.get_next_index = lambda: order.pop(0)

    def get_lm(self):
        return dspy.utils.DummyLM([])  # `dspy.BestOfN` copies an LM for each attempt.

    def forward(self, row_index):
        return dspy.Prediction(solution=self.get_next_index())


def make_verified_vote(solver, count, verifier):
    return tt.SelfConsistency(solver, count, verifier=verifier, stop=1)


def make_best_of_n(solver, count, verifier):
    return dspy.BestOfN(solver, count, reward_fn=verifier, threshold=1)


def replay_rows(rows, make_program):
    """Yield, for each row, a list of (is_correct, sample_count, verified) by starting solution."""

    def passes_examples(inputs, prediction):
        return rows[inputs["row_index"]]["passes_examples"][prediction.solution]

    for row_index, row in enumerate(rows):
        count, runs = len(row["is_correct"]), []
        for start in range(count):
            order = [(start + offset) % count for offset in range(count)]
            p = make_program(Replay(order), count, passes_examples)(row_index=row_index)
            runs.append((row["is_correct"][p.solution], count - len(order), p.get("verified")))
        yield runs


def print_results(name, rows, runs_by_row):
    baselines = [fmean(row["is_correct"]) for row in rows]
    accuracies = [fmean(run[0] for run in runs) for runs in runs_by_row]
    gains = [100 * (a - b) for a, b in zip(accuracies, baselines, strict=True)]
    runs = [run for runs in runs_by_row for run in runs]
    by_verdict = [[run[0] for run in runs if run[2] is verdict] for verdict in (True, False)]
    print(
        f"| {name} | {len(rows)} | {100 * fmean(baselines):.1f} | {100 * fmean(accuracies):.1f} | "
        f"{fmean(gains):+.1f} ± {1.96 * stdev(gains) / len(gains) ** 0.5:.1f} | "
        f"{fmean(run[1] for run in runs):.2f} | "
        + " | ".join(f"{100 * fmean(values):.1f}" if values else "-" for values in by_verdict)
        + " |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--half", choices=("even", "odd"))
    options = parser.parse_args()
    print("| method | rows | one sample | accuracy | gain | samples | if verified | if not |")
    for file in sorted(options.directory.glob("*.jsonl")):
        rows = [json.loads(line) for line in file.read_text("utf-8").splitlines()]
        rows = {"even": rows[::2], "odd": rows[1::2], None: rows}[options.half]
        for name, factory in {"verifier=": make_verified_vote, "BestOfN": make_best_of_n}.items():
            print_results(f"{file.stem}, {name}", rows, list(replay_rows(rows, factory)))

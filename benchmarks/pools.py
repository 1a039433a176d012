"""Recorded texts and records, replayed through MultiChainVote with its defaults. No model runs.

python -m benchmarks.pools FILE.jsonl ... [--half even|odd]

Each row has `answers`, and either `question` and `golds` (texts) or `text` and `gold` (a list, or a
dict of lists). A text is correct if it contains a gold answer as whole words. The rules were tuned
on the even rows.
"""

import argparse
import json
import random
import re
from pathlib import Path
from statistics import fmean

import dspy

import thinktwice as tt
from thinktwice.core.context import get_sample_context

SHUFFLE_COUNT = 5


class Replay(dspy.Module):
    def __init__(self, answers):
        super().__init__()
        self.answers = answers

    def forward(self, question):
        return dspy.Prediction(answer=self.answers[get_sample_context().path[-1]])


def normalize_words(text):
    return " ".join(re.findall(r"\w+", text.casefold()))


def flatten_record(record):
    if isinstance(record, dict):
        return {(name, item) for name, values in record.items() for item in values}
    return set(record)


def compute_score(pairs):
    """Return accuracy for texts, or micro-averaged F1 for records, over (row, answer) `pairs`."""
    if "golds" in pairs[0][0]:
        return fmean(
            any(
                f" {normalize_words(gold)} " in f" {normalize_words(answer)} "
                for gold in row["golds"]
            )
            for row, answer in pairs
        )
    sets = [(flatten_record(row["gold"]), flatten_record(answer)) for row, answer in pairs]
    return (
        2
        * sum(len(expected & actual) for expected, actual in sets)
        / sum(len(expected) + len(actual) for expected, actual in sets)
    )


def replay_pool(path, half):
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    rows = {"even": rows[::2], "odd": rows[1::2], None: rows}[half]
    voted_pairs, sample_counts = [], []
    for seed in range(SHUFFLE_COUNT):
        for index, row in enumerate(rows):
            pool = random.Random(f"{seed} {index}").sample(row["answers"], len(row["answers"]))
            vote = tt.MultiChainVote(Replay(pool), samples=len(pool))
            prediction = vote(question=row.get("question") or row["text"])
            voted_pairs.append((row, prediction.answer))
            sample_counts.append(len(prediction.chains))
    single_sample_score = 100 * compute_score(
        [(row, answer) for row in rows for answer in row["answers"]]
    )
    vote_score = 100 * compute_score(voted_pairs)
    print(
        f"| {path.stem} | {len(rows)} | {single_sample_score:.1f} | {vote_score:.1f} | "
        f"{vote_score - single_sample_score:+.1f} | {fmean(sample_counts):.1f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--half", choices=("even", "odd"))
    options = parser.parse_args()
    print("| pool | rows | one sample | vote | gain | samples |")
    for file in options.files:
        replay_pool(file, options.half)

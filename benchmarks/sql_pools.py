"""Recorded SQL queries, replayed through a vote on their text and on their rows. No model runs.

python -m benchmarks.sql_pools DIRECTORY

DIRECTORY has SQLite files, and JSON lines with `database` (a file's stem), `question`, `gold` and
`answers`. A query is correct if it returns the gold query's rows, each as many times, and in the
same order if the gold query contains ORDER BY. The gold query is used only for grading.
"""

import argparse
import json
import random
import re
from collections import Counter
from functools import cache
from pathlib import Path
from statistics import fmean

import thinktwice as tt
from benchmarks.pools import SHUFFLE_COUNT, Replay


@cache
def fetch_rows(database_path, query):
    try:
        return tt.sandbox.run_sql(database_path, query).rows
    except tt.sandbox.SandboxError:
        return None


def is_correct(database_path, query, gold_query):
    actual, expected = (fetch_rows(database_path, sql) for sql in (query, gold_query))
    if expected is None:
        raise ValueError(f"The gold query failed: {gold_query}")
    collect = list if re.search(r"(?i)\border\s+by\b", gold_query) else Counter
    return actual is not None and collect(actual) == collect(expected)


def replay_question(directory, index, row):
    """Return each measure for one question, as a mean over the shuffles of its pool."""
    database_path, answers = directory / f"{row['database']}.sqlite", row["answers"]

    def get_result(inputs, prediction):
        return tt.sandbox.run_sql(database_path, prediction.answer)

    def run_vote(seed, key):
        pool = random.Random(f"{seed} {index}").sample(answers, len(answers))
        vote = tt.MultiChainVote(Replay(pool), samples=len(pool), key=key)
        try:
            prediction = vote(question=row["question"])
        except tt.NoAnswerError as error:
            return False, len(error.chains)
        return is_correct(database_path, prediction.answer, row["gold"]), len(prediction.chains)

    grades = [is_correct(database_path, answer, row["gold"]) for answer in answers]
    text_votes, row_votes = (
        [run_vote(seed, key) for seed in range(SHUFFLE_COUNT)] for key in (None, get_result)
    )
    return {
        "one sample": 100 * fmean(grades),
        "vote by text": 100 * fmean(grade for grade, _ in text_votes),
        "vote by rows": (accuracy := 100 * fmean(grade for grade, _ in row_votes)),
        "gain": accuracy - 100 * fmean(grades),
        "samples": fmean(sample_count for _, sample_count in row_votes),
        "any sample": 100 * any(grades),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    lines = [
        line
        for path in sorted(directory.glob("*.jsonl"))
        for line in path.read_text("utf-8").splitlines()
    ]
    results = [
        replay_question(directory, index, json.loads(line)) for index, line in enumerate(lines)
    ]
    print("| rows | n |", " | ".join(results[0]), "|")
    for name, subset in {"even": results[::2], "odd": results[1::2], "all": results}.items():
        means = (f"{fmean(result[measure] for result in subset):.1f}" for measure in results[0])
        print(f"| {name} | {len(subset)} |", " | ".join(means), "|")

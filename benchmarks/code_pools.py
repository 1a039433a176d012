"""Recorded functions and tests, replayed through ExecutionVote. No model runs.

python -m benchmarks.code_pools DIRECTORY [--half even|odd] [--shuffles N] [--stop RULE ...]

Each row of DIRECTORY/*.jsonl has `prompt`, `entry_point`, `reference`, `hidden_test`, `solutions`
and `generated_tests`. The hidden tests only grade, in the sandbox. The method was tuned on the even
rows. "confident" counts the correct answers among those with a confidence of 0.7 or more.
"""

import argparse
import json
import random
import zlib
from collections import defaultdict
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from statistics import fmean, stdev

import dspy

import thinktwice as tt
from tests.scripted_server import ScriptedServer
from thinktwice.sandbox import SandboxError, parse_function, run_python

SAMPLE_COUNT = 8
# The seed that the client derives for each sample, so that arrival order does not matter.
INDEX_BY_SEED = {
    zlib.crc32(f"0 {(None, (index,))!r}".encode()) >> 1: index for index in range(SAMPLE_COUNT)
}


@cache
def passes_hidden_test(code, hidden_test, entry_point):
    with suppress(SandboxError):
        return run_python(f"{code}\n{hidden_test}\ncheck({entry_point})", "True", seconds=2)
    return False


def is_correct(row, code):
    return passes_hidden_test(code, row["hidden_test"], row["entry_point"])


def is_correct_after_extraction(row, reply):
    """Grade one sample as the method would return it: without examples, and with its imports."""
    with suppress(SandboxError):
        return is_correct(row, parse_function(reply, row["prompt"])[0])
    return False


def reply_from_pool(solutions, tests, request):
    index = INDEX_BY_SEED[request.body["seed"]]
    if request.prefill.endswith("assert"):
        return " " + tests[index].removeprefix("assert ")
    return "\n" + solutions[index]


def replay_row(server, row, shuffle, stop):
    """Return the vote's correctness, sample count and confidence."""
    rng = random.Random(f"{shuffle} {row['prompt']}")
    pools = [rng.sample(row[name], SAMPLE_COUNT) for name in ("solutions", "generated_tests")]
    server.script = partial(reply_from_pool, *pools)
    server.requests.clear()
    try:
        prediction = tt.ExecutionVote("task -> code", stop=stop)(task=row["prompt"])
    except tt.NoAnswerError:
        return False, SAMPLE_COUNT, 0
    assert not prediction.lost
    return is_correct(row, prediction.code), len(prediction.chains), prediction.confidence


def print_results(label, rows, results):
    single = [fmean(is_correct(row, code) for code in row["solutions"]) for row in rows]
    extracted = fmean(
        is_correct_after_extraction(row, reply) for row in rows for reply in row["solutions"]
    )
    voted = [fmean(correct for correct, _, _ in results[row["prompt"]]) for row in rows]
    gains = [100 * (after - before) for before, after in zip(single, voted, strict=True)]
    runs = [run for row in rows for run in results[row["prompt"]]]
    confident = [correct for correct, _, confidence in runs if confidence >= 0.7]
    print(
        f"| {label} | {len(rows)} | {100 * fmean(single):.1f} | {100 * extracted:.1f} | "
        f"{100 * fmean(voted):.1f} | "
        f"{fmean(gains):+.1f} ± {stdev(gains) / len(gains) ** 0.5:.1f} | "
        f"{fmean(count for _, count, _ in runs):.1f} | "
        f"{sum(confident)} of {len(confident)} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--half", choices=("even", "odd"))
    parser.add_argument("--shuffles", type=int, default=5)
    parser.add_argument("--stop", nargs="+", default=["lead"])
    options = parser.parse_args()
    paths = sorted(options.directory.glob("*.jsonl"))
    rows = [json.loads(line) for path in paths for line in path.read_text("utf-8").splitlines()]
    subsets = {"even": rows[::2], "odd": rows[1::2], "all": rows}
    if options.half:
        rows = subsets[options.half]
        subsets = {options.half: rows}
    failed = [row["entry_point"] for row in rows if not is_correct(row, row["reference"])]
    print(f"{len(rows) - len(failed)} of {len(rows)} references pass; failed: {failed}")
    print("| rows | count | one sample | extracted | vote | gain ± SE | samples | confident |")
    with (
        closing(ScriptedServer(ignores_n=True)) as server,
        dspy.context(lm=server.lm(seed=0, cache=False)),
    ):
        for stop in options.stop:
            results = defaultdict(list)
            for row in rows:
                for shuffle in range(options.shuffles):
                    results[row["prompt"]].append(replay_row(server, row, shuffle, stop))
            for name, subset in subsets.items():
                print_results(f"{name}, stop={stop}", subset, results)


if __name__ == "__main__":
    main()

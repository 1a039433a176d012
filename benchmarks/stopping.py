"""Stopping rules and confidence on recorded pools of answers, counted at a scripted server.

python -m benchmarks.stopping POOL.jsonl [SHUFFLES]

Each row has `gold` and 40 or more `answers`, where "" is no answer.
"""

import json
import random
import sys
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import dspy

import thinktwice as tt
from benchmarks import SIGNATURE
from tests.scripted_server import ScriptedServer
from thinktwice.core.event_loop import run_on_background_loop
from thinktwice.metrics import extract_answer, same_answer
from thinktwice.modules import Chain
from thinktwice.voting import VoteAggregator


def shuffle_answers(row, seed, index):
    return random.Random(f"{seed} {index}").sample(row["answers"], 40)


def measure_fixed_count(rows, shuffle_count):
    """Vote on all 40 answers. The request count is known, so no server is needed."""
    results = []
    for seed in range(shuffle_count):
        for index, row in enumerate(rows):
            chains = (
                Chain(answer=parse_number(answer)) for answer in shuffle_answers(row, seed, index)
            )
            result = run_on_background_loop(VoteAggregator.from_chains(chains)).get_result()
            answer = result.winner and result.winner.answer
            results.append((same_answer(answer, row["gold"], float), result.confidence or 0))
    print_row("never", results, 40 * len(results))


@cache
def parse_number(answer):
    return extract_answer(f"The answer is {answer}.", float)


def measure_stopping_rule(rows, stop, shuffle_count):
    vote = tt.SelfConsistency(SIGNATURE, stop=stop)
    results = []
    # This route has no prefill, so a blank reply is not retried.
    with closing(ScriptedServer()) as server, dspy.context(lm=server.lm("ollama/m", cache=False)):
        request_count = 0
        for seed in range(shuffle_count):
            for index, row in enumerate(rows):
                pool = shuffle_answers(row, seed, index)
                server.script = [f" The answer is {answer}." if answer else " " for answer in pool]
                result = (False, 0)
                with suppress(tt.NoAnswerError):
                    prediction = vote(question="?")
                    result = (
                        same_answer(prediction.answer, row["gold"], float),
                        prediction.confidence,
                    )
                results.append(result)
                request_count += len(server.requests)
                server.requests.clear()
    print_row(stop, results, request_count)


def print_row(stop, results, request_count):
    confident_results = [is_correct for is_correct, confidence in results if confidence >= 0.9]
    accuracy = 100 * sum(is_correct for is_correct, _ in results) / len(results)
    calibration = (
        f"{100 * sum(confident_results) / len(confident_results):.1f}% of {len(confident_results)}"
        if confident_results
        else "none"
    )
    print(f"| {stop} | {accuracy:.2f} | {request_count / len(results):.2f} | {calibration} |")


def main(path, shuffle_count="12"):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    print("| stop | accuracy | samples | correct at confidence 0.9 or more |")
    measure_fixed_count(rows, int(shuffle_count))
    with dspy.context(disable_history=True, trace=None):
        for stop in ("lead", "quick", "beta"):
            measure_stopping_rule(rows, stop, int(shuffle_count))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Votes on recorded thinking traces, compared with its-hub, on a timed replay server.

pip install 'its-hub[lm]'
python -m benchmarks.thinking POOL.jsonl ... [--shuffles 2]

Each row has `gold`, and 64 `answers` with their `tokens`; "" is no answer. Only odd rows are used,
as the rules were tuned on the even ones. Answers are mapped to integers, so that both libraries
group them identically.
"""

import argparse
import asyncio
import json
import logging
import random
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import fmean, geometric_mean

import aiohttp
import dspy
from its_hub import OpenAICompatibleLanguageModel
from its_hub.core.algorithms.beta_self_consistency import BetaSelfConsistency

import thinktwice as tt
from thinktwice.voting import lead

MODEL, SIGNATURE = "Qwen3-replay", "question -> answer: int"
TOKENS_PER_SECOND = 10_000


def load_questions(path, shuffle_count):
    """Return a (gold answer, traces in request order) pair for each question and shuffle."""
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()][1::2]
    questions = []
    for seed in range(shuffle_count):
        for row_index, row in enumerate(rows):
            answer_ids = {
                text: index for index, text in enumerate(dict.fromkeys(["", *row["answers"]]))
            }
            traces = [
                [answer_ids[answer], max(tokens, 1)]
                for answer, tokens in zip(row["answers"], row["tokens"], strict=True)
            ]
            random.Random(f"{seed} {row_index}").shuffle(traces)
            questions.append((answer_ids.get(row["gold"], -1), traces))
    return questions


def make_thinktwice_solver(address, **options):
    lm = tt.load_lm(
        MODEL, api_base=address, cache=False, max_concurrent=1000, capabilities={"thinks": True}
    )
    vote = tt.SelfConsistency(SIGNATURE, **options)

    async def solve(question):
        with dspy.context(lm=lm, disable_history=True):
            try:
                return (await vote.acall(question=question)).answer
            except tt.NoAnswerError:
                return None

    return solve


def extract_boxed_answer(text):
    match = re.search(r"boxed\{(\d+)", text or "")
    return int(match[1]) if match else None


def make_its_hub_solver(address):
    async def solve(question):
        lm = OpenAICompatibleLanguageModel(f"{address}/v1", "none", MODEL)
        vote = BetaSelfConsistency(consistency_space_projection_func=extract_boxed_answer)
        try:
            return extract_boxed_answer((await vote.ainfer(lm, question, 32))["content"])
        finally:
            await lm.close()

    return solve


def get_majority_answer(traces):
    votes = Counter(answer for answer, _ in traces if answer)
    return max(votes, key=votes.get, default=None)


def simulate_wave_latency(traces):
    """Return the latency of a vote in synchronous waves, up to a lead of 3 or 40 samples."""
    sample_count = latency = 0
    while True:
        counts = Counter(answer for answer, _ in traces[:sample_count] if answer)
        leader, runner_up, *_ = [*sorted(counts.values(), reverse=True), 0, 0]
        remaining = 40 - sample_count
        stopping_counts = (
            count
            for count in range(remaining)
            if lead(leader + count, runner_up, 0) or leader + 2 * count - runner_up > remaining
        )
        if not (wave_size := next(stopping_counts, remaining)):
            return latency
        latency += max(tokens for _, tokens in traces[sample_count : sample_count + wave_size])
        sample_count += wave_size


async def measure_solver(address, questions, solve, concurrency):
    """Return accuracy, mean completion tokens, and mean latency in tokens' generation time."""
    semaphore = asyncio.Semaphore(concurrency)

    async def time_question(index, gold):
        async with semaphore:
            start = time.perf_counter()
            is_correct = await solve(f"Question #{index}#") == gold
            return is_correct, (time.perf_counter() - start) * TOKENS_PER_SECOND

    async with aiohttp.ClientSession(address) as session:
        await session.post(
            "/pools", json={index: traces for index, (_, traces) in enumerate(questions)}
        )
        results = await asyncio.gather(
            *(time_question(index, gold) for index, (gold, _) in enumerate(questions))
        )
        await asyncio.sleep(0.5)  # for the last disconnects
        tokens = await (await session.get("/tokens")).json()
    accuracy, latency = map(fmean, zip(*results, strict=True))
    return 100 * accuracy, fmean(tokens.values()), latency


async def compare_solvers(address, options):
    solvers = {
        "its-hub, Beta at 32": (make_its_hub_solver(address), 4),
        "default": (make_thinktwice_solver(address), 24),
        'in_flight=20, stop="quick"': (
            make_thinktwice_solver(address, in_flight=20, stop="quick"),
            6,
        ),
    }
    table = {name: [] for name in ("majority of 64", "waves", *solvers)}
    for path in options.pools:
        questions = load_questions(path, options.shuffles)
        accuracy = 100 * fmean(get_majority_answer(traces) == gold for gold, traces in questions)
        lengths = [[tokens for _, tokens in traces] for _, traces in questions]
        table["majority of 64"].append(
            (accuracy, fmean(map(sum, lengths)), fmean(map(max, lengths)))
        )
        table["waves"].append(fmean(simulate_wave_latency(traces) for _, traces in questions))
        for name, (solve, concurrency) in solvers.items():
            table[name].append(await measure_solver(address, questions, solve, concurrency))
            print(path.stem, name, *(f"{value:.1f}" for value in table[name][-1]), flush=True)
    print_report(table)


def print_report(table):
    wave_latencies, its_hub_rows = table.pop("waves"), table["its-hub, Beta at 32"]
    print("| vote | accuracy | tokens / its-hub's | latency / its-hub's | latency / waves' |")
    for name, rows in table.items():
        ratios = [
            geometric_mean(
                row[column] / baseline for row, baseline in zip(rows, baselines, strict=True)
            )
            for column, baselines in (
                (1, [row[1] for row in its_hub_rows]),
                (2, [row[2] for row in its_hub_rows]),
                (2, wave_latencies),
            )
        ]
        cells = [
            name,
            f"{fmean(row[0] for row in rows):.1f}%",
            *(f"{ratio:.2f}" for ratio in ratios),
        ]
        print("|", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pools", nargs="+", type=Path)
    parser.add_argument("--shuffles", type=int, default=2)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    server_command = [sys.executable, "-m", "benchmarks.thinking_server", str(TOKENS_PER_SECOND)]
    with subprocess.Popen(server_command, stdout=subprocess.PIPE, text=True) as server:
        try:
            asyncio.run(compare_solvers(server.stdout.readline().strip(), options))
        finally:
            server.kill()


if __name__ == "__main__":
    main()

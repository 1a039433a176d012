"""Time and peak memory of an evaluation as the rows grow, with a program that calls no model.

python -m benchmarks.eval_scale [ROWS ...]
"""

import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

import dspy

from thinktwice.evaluation import evaluate, load_data


class Adder(dspy.Module):
    def forward(self, question: str) -> dspy.Prediction:
        total = sum(int(word) for word in question.split() if word.isdigit())
        reasoning = "Add the two numbers. " * 50
        return dspy.Prediction(answer=total, reasoning=reasoning, confidence=total % 10 / 10)


def measure_evaluation(row_count: int) -> str:
    timestamps = [time.perf_counter()]
    with tempfile.TemporaryDirectory() as directory:
        source, lm = Path(directory, "sums.jsonl"), dspy.LM("openai/never-called")
        with source.open("w") as file:
            for index in range(row_count):
                print(
                    json.dumps({"question": f"Add {index} and 7 .", "answer": index + 7}), file=file
                )
        data = load_data(source)
        timestamps.append(time.perf_counter())
        for _ in ("run", "resume"):
            run = evaluate(data, Adder(), lm, out=Path(directory, "run"))
            timestamps.append(time.perf_counter())
        assert run.summaries[0].correct == row_count
        timestamps.append(time.perf_counter())
    seconds = " | ".join(f"{end - start:.1f}" for start, end in pairwise(timestamps))
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"| {row_count:,} | {seconds} | {peak_megabytes:.0f} |"


if __name__ == "__main__":
    print("| Rows | Read, s | Run, s | Resume, s | Summarise, s | Peak memory, MB |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for line in pool.map(measure_evaluation, map(int, sys.argv[1:] or [1000, 10_000, 100_000])):
            print(line, flush=True)

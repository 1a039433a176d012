"""Speed and peak memory of a batch job as the rows grow, with a program that calls no model.

python -m benchmarks.batch_scale [ROWS ...]
"""

import csv
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

import dspy

import thinktwice as tt


class Adder(dspy.Module):
    def forward(self, question: str) -> dspy.Prediction:
        total = sum(int(word) for word in question.split() if word.isdigit())
        return dspy.Prediction(answer=total, confidence=total % 10 / 10)


def measure_job(row_count: int) -> str:
    """Return a row of the table. All inputs are distinct, so each is one call."""
    with tempfile.TemporaryDirectory() as directory:
        source, job_directory = Path(directory, "sums.csv"), Path(directory, "job")
        with source.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "question", "note"])
            writer.writerows((f"{n:08}", f"Add {n} and 7 .", "a remark") for n in range(row_count))
        run_batch = tt.run_batch  # The import is not timed.
        timestamps, start_cpu_seconds = [time.perf_counter()], time.process_time()
        run_batch(Adder(), source, output_directory=job_directory)
        cpu_seconds = time.process_time() - start_cpu_seconds
        timestamps.append(time.perf_counter())
        result = run_batch(Adder(), source, output_directory=job_directory)
        timestamps.append(time.perf_counter())
        assert sum(item.answer == n + 7 for n, item in enumerate(result.predictions)) == row_count
        timestamps.append(time.perf_counter())
        assert result.totals["program"].rows == row_count
    rates = " | ".join(f"{row_count / (end - start):,.0f}" for start, end in pairwise(timestamps))
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"| {row_count:,} | {rates} | {cpu_seconds / row_count * 1e3:.2f} | {peak_megabytes:.0f} |"
    )


if __name__ == "__main__":
    print("| Rows | Run, rows/s | Resume, rows/s | Read back, rows/s | CPU, ms/row | Peak, MB |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for line in pool.map(measure_job, map(int, sys.argv[1:] or [10_000, 1_000_000])):
            print(line, flush=True)

"""How many model-written programs return their recorded result in the sandbox, and how fast.

python -m benchmarks.sandbox_programs DIRECTORY

DIRECTORY contains JSON Lines files whose rows have `source`, `expression` and `result`.
"""

import json
import math
import sys
import time
from pathlib import Path
from statistics import fmean, median

from thinktwice.sandbox import SandboxError, run_python


def matches_recorded_result(row):
    try:
        value = run_python(row["source"], row["expression"])
        return value == row["result"] or math.isclose(value, float(row["result"]), rel_tol=1e-6)
    except SandboxError, TypeError, ValueError:
        return False


def main(directory):
    paths = sorted(Path(directory).glob("*.jsonl"))
    rows = [json.loads(line) for path in paths for line in path.read_text("utf-8").splitlines()]
    run_python("", "0")
    match_count, milliseconds = 0, []
    for row in rows:
        start = time.perf_counter()
        match_count += matches_recorded_result(row)
        milliseconds.append(1000 * (time.perf_counter() - start))
    print(f"{match_count} of {len(rows)} ({match_count / len(rows):.2%})")
    print(f"ms per program: median {median(milliseconds):.2f}, mean {fmean(milliseconds):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

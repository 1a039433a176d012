"""The accuracy of `same_math` on equal and unequal pairs, compared with Math-Verify alone.

Usage: python -m benchmarks.math_pairs DIRECTORY

DIRECTORY contains JSON Lines files whose rows have `gold`, `answer` and `same`.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from math_verify import parse, verify

from thinktwice.sandbox import same_math


def compare_with_math_verify(gold: str, answer: str) -> bool:
    return verify(*(parse(text if "$" in text else f"${text}$") for text in (gold, answer)))


def measure_comparator(
    title: str, is_equal: Callable[[str, str], bool], rows: list[dict[str, Any]]
) -> None:
    start = time.perf_counter()
    is_equal("x + 1", "1 + x")
    print(f"{title} (first call {time.perf_counter() - start:.1f} s)")
    matched, milliseconds = [], []
    for row in rows:
        start = time.perf_counter()
        if is_equal(row["gold"], row["answer"]):
            matched.append(row)
        milliseconds.append(1000 * (time.perf_counter() - start))
    false_matches = [row for row in matched if not row["same"]]
    equal_count = sum(row["same"] for row in rows)
    print(f"  equal pairs found: {len(matched) - len(false_matches)} of {equal_count}")
    print(f"  ms/pair: median {statistics.median(milliseconds):.0f}, max {max(milliseconds):.0f}")
    print(f"  false matches: {len(false_matches)} of {len(rows) - equal_count}")
    for row in false_matches:
        print(f"    {row['gold']}   and   {row['answer']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    files = sorted(parser.parse_args().directory.glob("*.jsonl"))
    rows = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    if not rows:
        parser.error("the directory contains no .jsonl rows")
    measure_comparator("same_math", same_math, rows)
    measure_comparator("Math-Verify", compare_with_math_verify, rows)


if __name__ == "__main__":
    main()

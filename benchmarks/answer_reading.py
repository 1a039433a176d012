"""Answer extraction on recorded chat replies. No model is called.

python -m benchmarks.answer_reading REPLIES.jsonl

Each row has `reply`, `gold` and `upstream_right`.
"""

import json
import sys
from pathlib import Path

from thinktwice.metrics import extract_answer, find_answer, same_answer


def main(path):
    rows = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    correct_count = sum(
        same_answer(extract_answer(row["reply"], float), row["gold"]) for row in rows
    )
    upstream_correct_count = sum(row["upstream_right"] for row in rows)
    matches = (find_answer(row["reply"], float) for row in rows)
    explicit_count = sum(bool(match and match.stated) for match in matches)
    print(
        f"{correct_count} of {len(rows)} correct, and {explicit_count} need no second request; "
        f"upstream {upstream_correct_count}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The Zero-shot-CoT paper's own GPT-3 replies, replayed through ZeroShotCoT by a scripted server.

python -m benchmarks.zero_shot_replay DIRECTORY

Each file's rows have `question`, `kind`, `reasoning`, `second_reply`, `paper_answer` and `gold`.
"""

import json
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

import dspy

import thinktwice as tt
from tests.scripted_server import ScriptedServer
from thinktwice.metrics import same_answer

ANSWER_TYPES = {
    "number": float,
    "choice": Literal["A", "B", "C", "D", "E"],
    "yes/no": bool,
    "text": str,
}


def replay_task(path, server):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    answer_type = ANSWER_TYPES[rows[0]["kind"]]
    module = tt.ZeroShotCoT(
        dspy.Signature("question -> answer").with_updated_fields("answer", answer_type)
    )
    correct_count = request_count = 0
    for row in rows:
        server.script = lambda request, row=row: row[
            "second_reply" if request.number else "reasoning"
        ]
        with suppress(tt.NoAnswerError):
            correct_count += same_answer(
                module(question=row["question"]).answer, row["gold"], answer_type
            )
        request_count += len(server.requests)
        server.requests.clear()
    paper_correct_count = sum(row["paper_answer"] == row["gold"] for row in rows)
    row_count = len(rows)
    print(
        f"| {path.stem} | {row_count} | {correct_count / row_count:.1%} | "
        f"{paper_correct_count / row_count:.1%} | {request_count / row_count:.2f} |"
    )


def main(directory):
    print("| task | n | ZeroShotCoT | paper | requests |")
    with closing(ScriptedServer()) as server:
        lm = server.lm(model_type="text", cache=False)
        with dspy.context(lm=lm, disable_history=True, trace=None):
            for path in sorted(Path(directory).glob("*.jsonl")):
                replay_task(path, server)


if __name__ == "__main__":
    main(*sys.argv[1:])

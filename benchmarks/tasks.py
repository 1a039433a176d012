"""The tasks of the benchmarks on real models, each split into tuning rows and test rows.

These JSON Lines files are searched for recursively in a directory:
    gsm8k_test.jsonl, svamp.jsonl    as published                    (Cobbe et al., Patel et al.)
    aqua_test.jsonl                  as published                    (Ling et al.)
    intents.jsonl   `message`, `intent`                              (clinc/oos-eval, banking)
    passages.jsonl  `context`, `question`, `answers`                 (google-deepmind/xquad)
    bookings.jsonl  `message`, `booking`, a dict of its slots        (sonos/nlu-benchmark)
    mmlu.jsonl      `question`, `choices`, `answer`, an index        (Hendrycks et al.)

`coin_flips` (yes or no), `coin_sides` (heads or tails) and `year_parity` are generated.

Each task is shuffled. Prompts, thresholds and parsing rules are chosen on its tuning rows only.
"""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from thinktwice.evaluation import load_data
from thinktwice.evaluation.datasets.loading import Data
from thinktwice.evaluation.records import Row


class BenchmarkTask(NamedTuple):
    signature: str | None = None
    instructions: str = ""
    tuning_indexes: tuple[int, ...] = tuple(range(10))
    """Indexes into the shuffled rows. A negative one counts from the end."""


TASKS = {
    "gsm8k_test": BenchmarkTask(tuning_indexes=tuple(range(-20, 10))),
    "svamp": BenchmarkTask(),
    "intents": BenchmarkTask(
        "message -> intent", "Classify a bank customer's message.", tuple(range(-50, 10))
    ),
    "passages": BenchmarkTask(
        "context, question -> answer: str",
        "Answer with a short phrase from the context.",
        tuple(range(-50, 10)),
    ),
    "bookings": BenchmarkTask(
        "message -> booking",
        "Extract the booking in the message's own words. Leave out what it does not say.",
        (*range(10), 22, 27, 32, 40, 43),
    ),
    "mmlu": BenchmarkTask(None, "Choose the answer.", tuple(range(-70, 10))),
    "aqua_test": BenchmarkTask(None, "Choose the answer.", tuple(range(-20, 10))),
    "coin_flips": BenchmarkTask("question -> answer: bool"),
    "coin_sides": BenchmarkTask("question -> answer: Literal['heads', 'tails']"),
    "year_parity": BenchmarkTask("question -> answer: Literal['even', 'odd']"),
}


def read_rows(directory: Path, name: str) -> list[dict[str, Any]]:
    if name == "coin_sides":
        return [
            {
                "question": row["question"].replace("Is it still heads up?", "Which side is up?"),
                "answer": "heads" if row["answer"] else "tails",
            }
            for row in read_rows(directory, "coin_flips")
        ]
    if generator := {"coin_flips": "coin-flip", "year_parity": "year-parity"}.get(name):
        return [example.toDict() for example in load_data(generator).examples()]
    text = next(directory.rglob(f"{name}.jsonl")).read_text("utf-8")
    return [json.loads(line) for line in text.splitlines()]


def load_task_data(directory: Path, name: str, *, tuning: bool = False) -> Data:
    """Return the test rows of the task `name`, or its tuning rows."""
    task, rows = TASKS[name], read_rows(directory, name)
    random.Random(0).shuffle(rows)
    tuning_indexes = {index % len(rows) for index in task.tuning_indexes}
    test_rows = [row for index, row in enumerate(rows) if index not in tuning_indexes]
    data = load_data(test_rows, signature=task.signature)
    if tuning:  # too few rows to infer the types, so reuse the signature
        tuning_rows = [rows[index] for index in sorted(tuning_indexes)]
        data = load_data(tuning_rows, signature=data.signature)
    data.instructions = task.instructions
    return data


def get_score(row: Row) -> float:
    """Return the row's F1 if it has one, and otherwise 1 or 0."""
    return row.get("f1") or float(row["outcome"] == "correct")

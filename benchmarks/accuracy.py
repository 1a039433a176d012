"""Accuracy, tokens and time on real models, through `thinktwice eval`. Each study resumes.

python -m benchmarks.accuracy DATA_DIRECTORY [STUDY ...]

DATA_DIRECTORY contains multiarith.jsonl, gsm8k_test.jsonl and gsm8k_train500.jsonl. Methods run
sequentially and share DSPy's cache, so each stopping rule replays the chains of `stop=never`.
"""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import NUMERIC_METHODS, SMOLLM2
from thinktwice.evaluation import load_data

STOCK_CHAIN_OF_THOUGHT = "benchmarks/stock.py:chain_of_thought"
STOCK_MAJORITY = "benchmarks/stock.py:Majority"
VOTE_OF_16 = "self-consistency:samples=16"


@dataclass
class Study:
    dataset: str
    question_count: int
    concurrency_by_method: dict[str, int]
    options: tuple[str, ...] = (f"--model={SMOLLM2}",)
    held_out: bool = False


STUDIES = {
    "tuning": Study("multiarith", 100, {
        f"{VOTE_OF_16},stop=never": 3, f"{VOTE_OF_16},stop=beta": 3, VOTE_OF_16: 3,
        "auto": 20, "auto:samples=12": 20, "auto:samples=12,stop=2": 20,
    }),
    "held-out": Study("multiarith", 100, {
        "zero-shot-cot": 32, "auto": 20, STOCK_CHAIN_OF_THOUGHT: 32,
    }, held_out=True),
    "thirty": Study("multiarith", 30, {
        "direct": 32, "zero-shot-cot": 32, "auto": 20, "mathprompter": 10, VOTE_OF_16: 3,
        STOCK_CHAIN_OF_THOUGHT: 32, STOCK_MAJORITY: 30, "cot-decoding": 10, "rstar": 10,
    }),
    "gsm8k": Study("gsm8k_test", 100, {
        "zero-shot-cot": 30, STOCK_CHAIN_OF_THOUGHT: 30, "auto": 30,
    }),
    "time": Study(
        "multiarith", 5,
        dict.fromkeys([*NUMERIC_METHODS, STOCK_CHAIN_OF_THOUGHT, STOCK_MAJORITY], 1),
        (f"--model={SMOLLM2}", "--model-setting=cache=false"),
    ),
    "delta": Study("gsm8k_train500", 40, {"self-consistency:samples=6,stop=never,weight=delta": 6}),
    "decoding": Study("multiarith", 40, {
        "cot-decoding": 10, "cot-decoding:k=1": 32, "self-consistency:samples=6,stop=never": 8,
    }),
    "rstar-cost": Study("gsm8k_test", 5, {"rstar:stop=lead": 5}),
}  # fmt: skip


def write_held_out_file(source):
    """Write the distinct questions of `source` that were not used in tuning; return the path."""
    examples = load_data(source).examples(600)
    golds = {example.question: float(example.answer) for example in examples}
    for example in examples[:100] + examples[-40:]:
        golds.pop(example.question, None)
    path = Path("runs/held-out.jsonl")
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(json.dumps({"question": q, "answer": a}) for q, a in golds.items()))
    return path


def main(data_directory, *study_names):
    for name in study_names or STUDIES:
        study = STUDIES[name]
        source = Path(data_directory, f"{study.dataset}.jsonl")
        data = write_held_out_file(source) if study.held_out else source
        command = [sys.executable, "-m", "thinktwice", "eval", data]
        command += ["--type=float", f"--limit={study.question_count}", f"--out=runs/{name}"]
        for method, concurrency in study.concurrency_by_method.items():
            options = [*study.options, f"--method={method}", f"--concurrency={concurrency}"]
            subprocess.run([*command, *options], check=False)


if __name__ == "__main__":
    main(*sys.argv[1:])

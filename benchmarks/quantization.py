"""The accuracy of the default model's weights in each quantization, on tuning rows.

python -m benchmarks.quantization DIRECTORY [QUANTIZATION ...]

See `benchmarks.tasks` for DIRECTORY. `benchmarks.embedded` measures their speed. An interrupted run
resumes from runs/quantization.
"""

import sys
from pathlib import Path
from statistics import fmean

import thinktwice as tt
from benchmarks import NO_THINKING
from benchmarks.tasks import get_score, load_task_data
from thinktwice.evaluation import evaluate

REPOSITORY = "local/HuggingFaceTB/SmolLM3-3B"
METHOD_BY_TASK = {"intents": "direct", "gsm8k_test": "zero-shot-cot"}


def main(directory: str, *quantizations: str) -> None:
    print(f"| Weights | {' | '.join(METHOD_BY_TASK)} |")
    for quantization in quantizations or ("Q8_0", "Q4_0"):
        lm = tt.load_lm(f"{REPOSITORY}:{quantization}", **NO_THINKING)
        cells = []
        for task, method in METHOD_BY_TASK.items():
            data = load_task_data(Path(directory), task, tuning=True)
            output_directory = Path("runs/quantization", quantization, task)
            rows = list(evaluate(data, method, lm, out=output_directory, concurrency=16).rows())
            cells.append(f"{fmean(map(get_score, rows)):.0%} of {len(rows)}")
        print(f"| {quantization} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

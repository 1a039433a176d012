"""Auto against stock DSPy and its-hub's self-consistency, on arithmetic and on general tasks.

pip install its-hub
python -m benchmarks.headline DIRECTORY [--model NAME] [--api-base URL] [--rows 100] [--help]

See `benchmarks.tasks` for DIRECTORY. An interrupted run resumes from runs/headline.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import thinktwice as tt
from benchmarks.intervals import compute_mean_interval, format_paired_difference
from benchmarks.its_hub_vote import ItsHubVote
from benchmarks.tasks import get_score, load_task_data
from thinktwice.evaluation import evaluate
from thinktwice.metrics.statistics import accuracy_interval
from thinktwice.programs import parse_settings

STOCK_SETTINGS = "temperature=0,max_tokens=1024"
METHODS = {
    "Predict": f"predict:{STOCK_SETTINGS}",
    "ChainOfThought": f"chain-of-thought:{STOCK_SETTINGS}",
    "its-hub": ItsHubVote,
    "Auto": "auto",
}
TASKS = ("gsm8k_test", "svamp", "intents", "passages", "bookings", "mmlu")


def instantiate_method(method, signature):
    return method if isinstance(method, str) else method(signature)


def format_cell(rows):
    scores = [*map(get_score, rows)]
    if set(scores) <= {0, 1}:
        mean = accuracy_interval(int(sum(scores)), len(scores))
    else:
        mean = compute_mean_interval(scores)
    tokens = fmean(row["spent"]["completion_tokens"] for row in rows)
    low, high = 100 * max(0, mean.low), 100 * min(1, mean.high)
    return f"{mean.value:.0%} ({low:.0f}–{high:.0f}), {tokens:,.0f}"


def print_row(task, rows_by_method):
    (count,) = {len(rows) for rows in rows_by_method.values()}
    print(
        f"| {task} | {count} | {' | '.join(map(format_cell, rows_by_method.values()))} |",
        flush=True,
    )


def print_gains(rows_by_method):
    """Print Auto's difference from each baseline, paired by question."""
    for baseline, rows in rows_by_method.items():
        if baseline != "Auto" and "Auto" in rows_by_method:
            difference = format_paired_difference(
                map(get_score, rows_by_method["Auto"]), map(get_score, rows)
            )
            print(f"Auto minus {baseline}: {difference}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--out", type=Path, default=Path("runs/headline"))
    parser.add_argument("--tuning", action="store_true", help="use the tuning rows instead")
    parser.add_argument("--model")
    parser.add_argument("--api-base")
    parser.add_argument("--setting", action="append", default=[], help="key=value for the model")
    options = parser.parse_args()
    lm = tt.load_lm(options.model, api_base=options.api_base, **parse_settings(options.setting))

    def run_task(task):
        data = load_task_data(options.directory, task, tuning=options.tuning)
        methods = {
            name: instantiate_method(METHODS[name], data.signature) for name in options.methods
        }
        run = evaluate(data, methods, lm, out=options.out / task, limit=options.rows)
        sampled_ids = {
            question.id for question in data.sample_questions(options.rows)
        }  # the run may have more
        return {
            name: [row for row in run.rows(name) if row["id"] in sampled_ids] for name in methods
        }

    print(f"| Task | n | {' | '.join(options.methods)} |")
    all_rows = {name: [] for name in options.methods}
    with ThreadPoolExecutor(len(TASKS)) as pool:  # concurrent, to keep a server's batch full
        for task, rows in zip(options.tasks, pool.map(run_task, options.tasks), strict=True):
            print_row(task, rows)
            for name in rows:
                all_rows[name] += rows[name]
    print_row("All", all_rows)
    print_gains(all_rows)


if __name__ == "__main__":
    main()

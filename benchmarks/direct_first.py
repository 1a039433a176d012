"""`Auto`'s accuracy and tokens, and how well the confidence of one request ranks its answers.

python -m benchmarks.direct_first DIRECTORY [--tasks intents passages] [--baseline RUNS] [--help]

See `benchmarks.tasks` for DIRECTORY. `Direct` makes the request that `Auto` starts with, so DSPy's
cache answers it. RUNS is the --out of this script with `--methods auto` on another version of the
package. An interrupted run resumes.
"""

import argparse
from pathlib import Path
from statistics import fmean

from sklearn.metrics import roc_auc_score

import thinktwice as tt
from benchmarks.intervals import format_paired_difference
from benchmarks.tasks import get_score, load_task_data
from thinktwice.evaluation import Run, evaluate
from thinktwice.evaluation.records import Row
from thinktwice.programs import parse_settings

ROW_COUNTS = {"intents": 100, "passages": 60} | dict.fromkeys(
    ("bookings", "mmlu", "aqua_test", "coin_flips", "coin_sides", "year_parity"), 30
)
HIGH_CONFIDENCE = 0.9


def format_usage(rows: list[Row]) -> str:
    tokens = fmean(row["spent"]["completion_tokens"] or 0 for row in rows)
    one_request = fmean(row["spent"]["requests"] == 1 for row in rows)
    score = fmean(map(get_score, rows))
    return f"{score:.1%} of {len(rows)}, {tokens:.0f} tokens, {one_request:.0%} in one request"


def list_outcomes(row: Row) -> list[tuple[float, bool]]:
    """Return the confidence and correctness of the answer, or of each field that it fills."""
    if "fields" not in row:
        return [(row["confidence"] or 0, row["outcome"] == "correct")]
    [chain] = row["evidence"]["chains"]
    return [
        (confidence, row["fields"][path])
        for path, confidence in chain.get("field_confidence", {}).items()
        if chain["answer"][path.partition(".")[2]] is not None
    ]


def format_confidence(rows: list[Row]) -> str:
    outcomes = [outcome for row in rows for outcome in list_outcomes(row)]
    confidences, labels = zip(*outcomes, strict=True)
    high = [confidence >= HIGH_CONFIDENCE for confidence, is_correct in outcomes if is_correct]
    auroc = f"{roc_auc_score(labels, confidences):.2f}" if len(set(labels)) > 1 else "undefined"
    return f"AUROC {auroc} on {len(outcomes)}; {sum(high)} of {len(high)} correct ones reach 0.9"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=ROW_COUNTS, default=ROW_COUNTS)
    parser.add_argument("--methods", nargs="+", default=["direct", "auto"])
    parser.add_argument("--out", type=Path, default=Path("runs/direct-first"))
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--tuning", action="store_true", help="use the tuning rows instead")
    parser.add_argument("--model")
    parser.add_argument("--setting", action="append", default=[], help="key=value for the model")
    options = parser.parse_args()
    lm = tt.load_lm(options.model, **parse_settings(options.setting))
    for task in options.tasks:
        data = load_task_data(options.directory, task, tuning=options.tuning)
        for method in options.methods:
            run = evaluate(
                data, method, lm, out=options.out / task, limit=ROW_COUNTS[task], concurrency=15
            )
            rows = sorted(run.rows(method), key=lambda row: row["id"])
            print(f"{task}, {method}: {format_usage(rows)}", flush=True)
            if method.startswith("direct"):
                print(f"  {format_confidence(rows)}", flush=True)
            elif options.baseline and (options.baseline / task).exists():
                baseline = sorted(Run(options.baseline / task).rows(), key=lambda row: row["id"])
                difference = format_paired_difference(
                    map(get_score, rows), map(get_score, baseline)
                )
                print(f"  baseline: {format_usage(baseline)}; difference {difference}", flush=True)


if __name__ == "__main__":
    main()

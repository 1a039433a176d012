"""Calibrations fitted to 300 or 100 recorded answers, and validated on the remaining ones.

python -m benchmarks.calibration FILE.jsonl [SPLITS]

Each row has, under each model's name, its answer's `right`, `confidence` and `cost`.
"""

import json
import sys
from pathlib import Path
from random import Random
from statistics import fmean, stdev
from typing import get_args

from thinktwice.metrics import calibration
from thinktwice.metrics.calibrations import Observation, OutcomeTable, fit_calibration
from thinktwice.metrics.statistics import count_accepted_by_threshold
from thinktwice.metrics.thresholds import Guarantee

TRAIN_SIZE, SMALL_TRAIN_SIZE, MAX_ERROR = 300, 100, 0.1


def exceeds_max_error(accepted):
    return bool(accepted) and 1 - fmean(accepted) > MAX_ERROR


def evaluate_single_model(train_set, test_set):
    fit = fit_calibration([[observation] for observation in train_set], MAX_ERROR)
    calibrated = [(fit.models[0](features), is_correct) for features, is_correct, _ in test_set]
    uncalibrated = [(features["confidence"], is_correct) for features, is_correct, _ in test_set]
    accepted = [
        observation.is_correct for observation in test_set if fit.accepts(observation.features, 0)
    ]
    valid_counts = (
        counts.total
        for counts in count_accepted_by_threshold(uncalibrated).values()
        if counts.incorrect <= MAX_ERROR * counts.total
    )
    return {
        "bound violated": exceeds_max_error(accepted),
        "accepted": len(accepted) / len(test_set),
        "accepted in hindsight": max(valid_counts, default=0) / len(test_set),
        "calibration error": calibration(calibrated).error,
        "calibration error, unfitted": calibration(uncalibrated).error,
    }


def evaluate_cascade(train_set, test_set):
    fit = fit_calibration(train_set, MAX_ERROR)
    outcomes = OutcomeTable.from_observations(test_set, fit.models)
    routed = outcomes.apply_route(fit.route)
    best_index = outcomes.is_correct.mean(axis=0).argmax()
    best_accuracy = outcomes.is_correct[:, best_index].mean()
    best_cost = outcomes.cost[:, best_index].mean()
    accepted = [
        is_correct
        for probability, is_correct in zip(routed.probability, routed.is_correct, strict=True)
        if fit.accepts({}, probability)
    ]
    return {
        "cascade: accuracy minus the best model's": routed.is_correct.mean() - best_accuracy,
        "cascade: cost over the best model's": routed.cost.mean() / best_cost,
        "cascade: bound violated": exceeds_max_error(accepted),
        "cascade: accepted": len(accepted) / len(test_set),
    }


def evaluate_guarantee(train_set, test_set, guarantee):
    """Return the fractions of `test_set` that are accepted, and that are accepted and wrong."""
    fit = fit_calibration([[item] for item in train_set], MAX_ERROR, guarantee=guarantee)
    accepted = [item.is_correct for item in test_set if fit.accepts(item.features, 0)]
    return len(accepted) / len(test_set), accepted.count(False) / len(test_set)


def compute_pooled_error(results):
    return sum(wrong for _, wrong in results) / (sum(accepted for accepted, _ in results) or 1)


def print_guarantee(guarantee, results_by_split):
    results = [result for split in results_by_split for result in split]
    errors = [wrong / accepted if accepted else 0 for accepted, wrong in results]
    pooled_error = compute_pooled_error(results)
    coverage = fmean(accepted for accepted, _ in results)
    residuals = [fmean(w - pooled_error * a for a, w in split) for split in results_by_split]
    figures = {
        "accepted": coverage,
        "fits that accept nothing": fmean(not accepted for accepted, _ in results),
        "bound violated": fmean(error > MAX_ERROR for error in errors),
        "mean error of a fit": fmean(errors),
        "pooled error": pooled_error,
        "pooled error, standard error": stdev(residuals) / len(residuals) ** 0.5 / (coverage or 1),
    }
    for name, value in figures.items():
        print(f"| {SMALL_TRAIN_SIZE} labels, {guarantee}: {name} | {value:.4f} |")


def main(path, split_count="200"):
    rows = [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]
    models = sorted(rows[0], key=lambda model: sum(row[model]["cost"] for row in rows))
    questions = [
        [
            Observation({"confidence": answer["confidence"]}, answer["right"], answer["cost"])
            for answer in map(row.get, models)
        ]
        for row in rows
    ]
    single_model_results, cascade_results = [], []
    guarantee_results = {guarantee: [] for guarantee in get_args(Guarantee)}
    for seed in range(int(split_count)):
        shuffled = Random(seed).sample(questions, len(questions))
        single_model_results += [
            evaluate_single_model(column[:TRAIN_SIZE], column[TRAIN_SIZE:])
            for column in zip(*shuffled, strict=True)
        ]
        cascade_results.append(evaluate_cascade(shuffled[:TRAIN_SIZE], shuffled[TRAIN_SIZE:]))
        for guarantee, results in guarantee_results.items():
            results.append(
                [
                    evaluate_guarantee(
                        column[:SMALL_TRAIN_SIZE], column[SMALL_TRAIN_SIZE:], guarantee
                    )
                    for column in zip(*shuffled, strict=True)
                ]
            )
    for results in (single_model_results, cascade_results):
        for name in results[0]:
            print(f"| {name} | {fmean(result[name] for result in results):.3f} |")
    for guarantee, results in guarantee_results.items():
        print_guarantee(guarantee, results)


if __name__ == "__main__":
    main(*sys.argv[1:])

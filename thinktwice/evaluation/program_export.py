"""Save a run's recommended program, calibrated on the run's own rows."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import dspy

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.configurations import Configuration
from thinktwice.evaluation.datasets.loading import Data
from thinktwice.evaluation.records import SavedProgramEntry, is_incomplete
from thinktwice.evaluation.reports.advice import select_recommended
from thinktwice.evaluation.run import Run
from thinktwice.metrics.calibrations import FittedCalibration, Observation
from thinktwice.metrics.field_calibration import FieldCalibration, FieldObservation
from thinktwice.metrics.thresholds import CONFIDENCE_LEVEL, DEFAULT_GUARANTEE, Guarantee
from thinktwice.programs import (
    INTERRUPTED,
    Calibrated,
    ProgramFingerprint,
    fit_program,
    select_examples,
    validate_output_names,
)
from thinktwice.serialization.files import write_program


def save_recommended_program(
    run: Run,
    data: Data,
    configurations: Iterable[Configuration],
    path: Path,
    max_error: float | None,
    *,
    guarantee: Guarantee = DEFAULT_GUARANTEE,
    per_field: bool = False,
) -> SavedProgramEntry:
    """Write one of `configurations` to `path`, and return its entry for run.json.

    With `max_error` it is the one with the highest coverage, and otherwise the recommended one.
    """
    by_key = {configuration.key: configuration for configuration in configurations}
    summaries = [summary for summary in run.summaries if summary.key in by_key]
    by_label = {summary.label: by_key[summary.key] for summary in summaries}
    if not (recommended := select_recommended(summaries, run.comparisons)):
        raise ConfigError(f"No result was scored, so there is no program to save to {path}.")
    candidates = [
        summary.label
        for summary in summaries
        if summary.calibration
        and not isinstance(by_key[summary.key].program, Calibrated)
        and (max_error is not None or summary is recommended)
    ]
    if (max_error is not None or per_field) and not candidates:
        raise ConfigError(
            f"None of {list(by_label)} has a confidence to calibrate. Add --method auto, or omit "
            "--max-error and --per-field."
        )
    label, calibration = recommended.label, None
    if candidates:
        # A Bonferroni correction, because the best candidate is selected on the same rows.
        confidence_level = 1 - (1 - CONFIDENCE_LEVEL) / len(candidates)
        fit = partial(
            _fit_calibration, run, data, max_error, confidence_level, guarantee, per_field
        )
        # An expectation has no such correction, so other rows select the candidate.
        is_split = guarantee == "expectation" and len(candidates) > 1
        fits = {name: fit(by_label[name], half=0 if is_split else None) for name in candidates}
        label = max(fits, key=lambda name: (fits[name].coverage, name == recommended.label))
        calibration = fits[label]
        if is_split:
            selection_count, calibration = calibration.labels, fit(by_label[label], half=1)
            if calibration.labels_needed:  # State both counts for the whole file.
                label_count = selection_count + calibration.labels
                required_count = calibration.labels_needed * label_count // calibration.labels
                calibration = replace(calibration, labels=label_count, labels_needed=required_count)
    _write_calibrated_program(by_label[label], calibration, path)
    entry = SavedProgramEntry(
        file=path.name,
        label=label,
        calibration=str(calibration) if calibration else None,
        coverage=calibration.coverage if calibration else None,
    )
    if isinstance(calibration, FieldCalibration) and max_error is not None:
        entry["by_field"] = {
            pattern: {"total": counts.total, "accepted": counts.accepted, "wrong": counts.wrong}
            for pattern, counts in calibration.by_field.items()
        }
    return entry


def _fit_calibration(
    run: Run,
    data: Data,
    max_error: float | None,
    confidence_level: float,
    guarantee: Guarantee,
    per_field: bool,
    configuration: Configuration,
    half: int | None = None,
) -> FittedCalibration:
    """Fit to the rows of `configuration`: all, or those in `half` 0 or 1 of the questions."""
    rows = select_examples(
        configuration.program,
        run.rows(configuration.method, configuration.model),
        lambda row: configuration.get_inputs(data.get_question(row["id"])),
    )
    if half is not None:
        rows = (row for row in rows if Random(row["id"]).getrandbits(1) == half)
    observations, fields, errors = [], [], []
    for row in rows:
        if is_incomplete(row) or (per_field and "field_observations" not in row):
            errors.append(row["error"] or INTERRUPTED)
            continue
        # A user's module stores no `signals`, so its confidence is its only feature.
        fallback = {} if row["confidence"] is None else {"confidence": row["confidence"]}
        features = row.get("signals", fallback) if row["answer"] is not None or fallback else None
        observations.append([Observation(features, row["outcome"] == "correct")])
        fields.append([FieldObservation(**item) for item in row.get("field_observations", ())])
    if not (observations or errors):
        raise ConfigError(
            f"guarantee={guarantee!r} selects a method on half of the questions, and "
            f"{configuration.method} has too few. Add questions, or pass one method and one model."
        )
    return fit_program(
        configuration.method,
        observations,
        errors,
        max_error,
        fields=fields if per_field else None,
        certainty=confidence_level,
        guarantee=guarantee,
    )


def _write_calibrated_program(
    configuration: Configuration, calibration: FittedCalibration | None, path: Path
) -> None:
    program = configuration.program
    if not isinstance(program, dspy.Module):
        raise ConfigError(f"{configuration.method} is not a dspy.Module, so it cannot be saved.")
    if calibration:
        validate_output_names(program)
        with dspy.context(lm=configuration.lm):
            program = Calibrated(program, calibration, ProgramFingerprint.from_program(program))
    write_program(program, path)

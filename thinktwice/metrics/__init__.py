"""Answer comparison, grading, DSPy metrics and statistics. Nothing here calls a model."""

from thinktwice.core.values import format_answer
from thinktwice.metrics.comparison import same_answer
from thinktwice.metrics.dspy_metrics import AnswerMatch, answer_match
from thinktwice.metrics.grading import grade_answers
from thinktwice.metrics.statistics import (
    accuracy_interval,
    auroc,
    calibration,
    coverage_curve,
    paired_difference,
    significant,
)
from thinktwice.metrics.thresholds import threshold_for
from thinktwice.parsing import (
    Found,
    convert_answer,
    extract_answer,
    find_answer,
    find_first,
    find_mentions,
    read_fields,
)

__all__ = [
    "AnswerMatch",
    "Found",
    "accuracy_interval",
    "answer_match",
    "auroc",
    "calibration",
    "convert_answer",
    "coverage_curve",
    "extract_answer",
    "find_answer",
    "find_first",
    "find_mentions",
    "format_answer",
    "grade_answers",
    "paired_difference",
    "read_fields",
    "same_answer",
    "significant",
    "threshold_for",
]

"""Compare methods and models on a dataset, by accuracy and by cost.

`runner.evaluate` pairs methods with models (`configurations`), grades each answer (`scoring`) and
appends it to a run directory (`store`, `records`). `run.Run` reads that directory for `reports`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinktwice.evaluation.datasets.builtin import BENCHMARKS, GENERATORS
from thinktwice.evaluation.datasets.loading import Data, Question, load_data
from thinktwice.evaluation.records import Row
from thinktwice.evaluation.reports.summary import Comparison, Summary
from thinktwice.evaluation.run import Run

if TYPE_CHECKING:
    from thinktwice.evaluation.batch.review_file import ReviewFile
    from thinktwice.evaluation.runner import evaluate

__all__ = [
    "BENCHMARKS",
    "GENERATORS",
    "Comparison",
    "Data",
    "Question",
    "ReviewFile",
    "Row",
    "Run",
    "Summary",
    "evaluate",
    "load_data",
]
_LAZY_MODULE_BY_NAME = {"evaluate": "runner", "ReviewFile": "batch.review_file"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that reading data or a stored run does not import DSPy."""
    if name not in _LAZY_MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULE_BY_NAME[name]}"), name)

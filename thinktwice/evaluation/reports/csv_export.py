"""Write a run's rows as CSV for spreadsheets."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from thinktwice.core.terminal_text import sanitize_terminal_text
from thinktwice.evaluation.records import USAGE_AMOUNT_KEYS, Row
from thinktwice.evaluation.spreadsheet_text import is_formula

_ROW_KEYS = (
    "id",
    "method",
    "model",
    "question",
    "gold",
    "answer",
    "outcome",
    "confidence",
    "error",
)
_OPTIONAL_KEYS = ("f1", "score", "accepted")


def write_csv(rows: Iterable[Row], path: Path) -> None:
    """Write a header and one line per row to `path`."""
    # Excel needs the byte-order mark to read UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*_ROW_KEYS, *USAGE_AMOUNT_KEYS, "cached", "reasoning", *_OPTIONAL_KEYS])
        for row in rows:
            cells = [
                *map(row.get, _ROW_KEYS),
                *(row["spent"][key] for key in USAGE_AMOUNT_KEYS),
                row["spent"]["cached"],
                row["evidence"].get("reasoning"),
                *map(row.get, _OPTIONAL_KEYS),
            ]
            writer.writerow(map(_escape_cell, cells))


def _escape_cell(cell: Any) -> Any:
    """Replace control codes, and prefix an apostrophe to text that would run as a formula."""
    if not isinstance(cell, str):
        return cell
    return ("'" if is_formula(cell) else "") + sanitize_terminal_text(cell)

"""The rows of a query, compared so that equivalent queries have equal results."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

SIGNIFICANT_DIGITS = 14  # Equivalent arithmetic can differ in the last digits of a float.


@dataclass(frozen=True, eq=False)
class QueryResult:
    """The complete result of a query. It is hashable, so it can be a vote's key.

    Two results are equal if they have the same rows, each as many times. Column names are ignored.
    An ordered result equals only one that is ordered alike, unless all its rows are equal.
    Column order counts, and floats are compared to 14 digits. Blobs and invalid UTF-8 are `bytes`.

    Attributes:
        columns: The column names.
        rows: The rows, in the order that SQLite returned them.
        ordered: Whether the order of `rows` is significant.
    """

    columns: tuple[str, ...]
    rows: tuple[tuple[Any, ...], ...]
    ordered: bool

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QueryResult):
            return NotImplemented
        return self._make_key() == other._make_key()

    def __hash__(self) -> int:
        return hash(self._make_key())

    def _make_key(self) -> Hashable:
        rows = tuple(tuple(map(_round_float, row)) for row in self.rows)
        row_counts = Counter(rows)
        return rows if self.ordered and len(row_counts) > 1 else frozenset(row_counts.items())


def _round_float(value: Any) -> Any:
    if isinstance(value, float) and not value.is_integer():
        return float(f"{value:.{SIGNIFICANT_DIGITS}g}")
    return value

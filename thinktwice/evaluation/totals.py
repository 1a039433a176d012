"""The total usage of a run."""

from collections.abc import Iterable
from dataclasses import dataclass

from thinktwice.evaluation.records import StoredUsage


@dataclass(frozen=True)
class Total:
    """The usage of all rows, including failures that were retried. Cached replies count as fresh.

    Args:
        rows: The number of rows.
        cost: The US dollars of the rows that have a cost, or None if no row has one.
        tokens: The prompt and completion tokens, or None if a server did not report them.
        unpriced_rows: The number of rows whose cost is unknown, and is not in `cost`.
        estimated: Whether the amounts include an estimate.
    """

    rows: int
    cost: float | None
    tokens: int | None
    unpriced_rows: int
    estimated: bool

    @classmethod
    def from_usages(cls, usages: Iterable[tuple[StoredUsage, float]]) -> Total:
        """Sum `usages`, each of which has the number of rows that it stands for."""
        row_count = unpriced_count = cost = 0.0
        tokens: float | None = 0
        is_estimated = False
        for usage, weight in usages:
            row_count += weight
            cost += weight * (usage["cost"] or 0)
            unpriced_count += weight * (usage["cost"] is None)
            row_tokens = count_tokens(usage)
            tokens = None if tokens is None or row_tokens is None else tokens + weight * row_tokens
            is_estimated |= usage.get("estimated", False) or weight != 1
        return cls(
            round(row_count),
            None if unpriced_count and not cost else cost,
            None if tokens is None else round(tokens),
            round(unpriced_count),
            is_estimated,
        )


def count_tokens(usage: StoredUsage) -> int | None:
    """Return the prompt and completion tokens of `usage`, or None if either is unknown."""
    prompt_tokens, completion_tokens = usage["prompt_tokens"], usage["completion_tokens"]
    if prompt_tokens is None or completion_tokens is None:
        return None
    return prompt_tokens + completion_tokens

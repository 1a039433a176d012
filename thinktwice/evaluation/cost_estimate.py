"""Estimate the costs that a run has not stored: of its unpriced rows and its remaining ones."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import dspy

from thinktwice.backends import compute_token_cost
from thinktwice.core.event_loop import run_on_background_loop
from thinktwice.evaluation.records import ConfigurationKey, Row, StoredUsage, get_configuration_key
from thinktwice.evaluation.totals import Total


def fill_in_cost(usage: StoredUsage, lm: dspy.BaseLM | None) -> StoredUsage:
    """Price the tokens of a row that was stored with no cost, if `lm` now has a known price."""
    if usage["cost"] is not None or lm is None:
        return usage
    cost = compute_token_cost(lm, usage["prompt_tokens"], usage["completion_tokens"])
    return {**usage, "cost": run_on_background_loop(cost), "estimated": True}


def estimate_total(
    read_rows: Callable[[], Iterable[Row]],
    remaining_counts: Mapping[ConfigurationKey, int],
    lms: Mapping[ConfigurationKey, dspy.BaseLM],
) -> Total | None:
    """Return the total once the remaining rows have run, each at its configuration's mean.

    Args:
        read_rows: Returns the stored rows.
        remaining_counts: The number of rows that each configuration has yet to run.
        lms: The model of each configuration.

    Returns:
        The estimate, or None if a configuration has remaining rows and no finished one.
    """
    finished_counts = Counter(
        get_configuration_key(row) for row in read_rows() if row["outcome"] != "failed"
    )
    if any(count and not finished_counts[key] for key, count in remaining_counts.items()):
        return None

    def weigh_usage(row: Row) -> tuple[StoredUsage, float]:
        key, weight = get_configuration_key(row), 1.0
        if row["outcome"] != "failed":  # An incomplete call would lower the mean.
            weight += remaining_counts.get(key, 0) / finished_counts[key]
        return fill_in_cost(row["spent"], lms.get(key)), weight

    return Total.from_usages(map(weigh_usage, read_rows()))

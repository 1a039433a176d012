"""95% confidence intervals for mean scores."""

from statistics import fmean, stdev

from thinktwice.metrics.statistics import Z_95, Estimate


def compute_mean_interval(values):
    margin = Z_95 * stdev(values) / len(values) ** 0.5
    return Estimate(fmean(values), fmean(values) - margin, fmean(values) + margin)


def format_paired_difference(scores, baseline_scores):
    """Format the mean difference in percentage points, for paired scores between 0 and 1."""
    difference = compute_mean_interval(
        [100 * (a - b) for a, b in zip(scores, baseline_scores, strict=True)]
    )
    return f"{difference.value:+.0f} ({difference.low:+.0f} to {difference.high:+.0f})"

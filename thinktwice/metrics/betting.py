"""Test that a bounded random variable has a negative mean, by betting against it.

If its mean is not negative, wealth is a nonnegative supermartingale for any bets that depend only
on earlier values. By Ville's inequality it then reaches 1 / alpha with probability at most alpha.
"""

import math

import numpy as np

MAX_BET = 0.95
"""The fraction of the wealth that one loss of 1 may take."""


def has_negative_mean(losses: np.ndarray, prior_moments: np.ndarray, alpha: float) -> np.ndarray:
    """Return whether the test passes for each column of `losses`.

    Args:
        losses: Independent, identically distributed rows, whose values are at most 1.
        prior_moments: An estimate of each column's mean square, from other data.
        alpha: The probability of passing for a column whose mean is 0 or more.
    """
    deficits = np.full(losses.shape[1], -math.log(alpha))  # the log wealth that is still required
    sums, square_sums = np.zeros(losses.shape[1]), prior_moments + 1e-9
    for index, row in enumerate(losses):
        # The variance if losses of 1 brought the mean up to 0. The sample's own is too small.
        variances = (square_sums - sums.clip(max=0)) / (index + 1)
        # This bet reaches the target on the remaining rows with the smallest advantage.
        bets = np.sqrt(2 * deficits.clip(0) / ((len(losses) - index) * variances)).clip(max=MAX_BET)
        deficits -= np.log1p(-bets * row)
        sums, square_sums = sums + row, square_sums + row**2
    return deficits <= 0


def estimate_growth_rates(losses: np.ndarray) -> np.ndarray:
    """Return each column's gain in log wealth per row, with its best constant bet."""
    bets = np.geomspace(0.01, MAX_BET, 16)
    rates: np.ndarray = np.max([np.log1p(-bet * losses).mean(axis=0) for bet in bets], axis=0)
    return rates

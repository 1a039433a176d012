"""The mean or median of one numeric output, its confidence interval and its samples' agreement.

The arithmetic is on fractions, so a `Decimal` or a large integer loses no digit.
"""

import math
import statistics
import sys
from collections.abc import Sequence
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any, Literal

from thinktwice.parsing import convert_answer, convert_to_fraction
from thinktwice.signatures.annotations import get_choices
from thinktwice.signatures.numbers import get_bounds

Statistic = Literal["mean", "median"]

TAIL_PROBABILITY = 0.025
DEFAULT_RELATIVE_WIDTH = Fraction(1, 4)
PRIOR_SUM_OF_SQUARES = Fraction(1, 16)
"""In squared steps of the scale. A few equal ratings do not show that the variance is 0."""
MAX_EXACT_FLOAT = 2**53


def parse_sample(value: Any) -> Fraction | None:
    """Return a finite number, or the number of an `Enum` member; None for other values."""
    return convert_to_fraction(value.value if isinstance(value, Enum) else value)


class NumericSummary:
    """Summarizes the samples of one output.

    Args:
        values: One or more values that `parse_sample` accepts, in order of sample index.
        annotation: The output's type, or None if it is unknown.
        statistic: The statistic to estimate.
        max_width: The interval width at which sampling may stop. By default, a quarter of the
            type's range, or of the samples' magnitude if it is unbounded.
    """

    def __init__(
        self, values: Sequence[Any], annotation: Any, statistic: Statistic, max_width: float | None
    ) -> None:
        if not annotation or any(convert_answer(v, annotation) != v for v in set(values)):
            # The type is unknown, or a user's module has converted its predictor's output.
            value_classes = set(map(type, values))
            annotation = value_classes.pop() if len(value_classes) == 1 else float
        self._values, self._annotation = values, annotation
        self.numbers = [number for number in map(parse_sample, values) if number is not None]
        self.mean, self.median = statistics.mean(self.numbers), statistics.median(self.numbers)
        self.estimate = self.mean if statistic == "mean" else self.median
        bounds = get_bounds(annotation)
        magnitude = getattr(statistics, statistic)(list(map(abs, self.numbers)))
        self._scale = bounds[1] - bounds[0] if bounds else magnitude
        default_width = self._scale * DEFAULT_RELATIVE_WIDTH
        is_integral = all(number.is_integer() for number in self.numbers)
        step = min(Fraction(1), default_width) if is_integral else Fraction(0)
        self.max_width = default_width if max_width is None else Fraction(str(max_width))
        self.interval: tuple[Fraction, Fraction] | None = None
        if len(self.numbers) > 1 and statistic == "median":
            self.interval = _compute_median_interval(self.numbers)
        elif len(self.numbers) > 1:
            margin = _compute_mean_margin(self.numbers, step)
            lower, upper = self.mean - margin, self.mean + margin
            minimum, maximum = bounds or (lower, upper)
            self.interval = max(lower, minimum), min(upper, maximum)

    def count_missing_samples(self) -> int:
        """Return how many samples to add before the next check, or 0 if the interval is narrow."""
        if self.interval is None:
            return 1
        width, count = self.interval[1] - self.interval[0], len(self.numbers)
        if width <= self.max_width:
            return 0
        # A few samples overestimate the width, so the sample grows by at most a half at a time.
        shortfall = count * ((width / self.max_width) ** 2 - 1) if self.max_width else count
        return max(1, math.floor(min(shortfall, count) / 2))

    def compute_distance(self, value: Any) -> Fraction:
        """Return the distance from `value` to `estimate`, as a share of half the scale, up to 1."""
        if (number := parse_sample(value)) == self.estimate:
            return Fraction(0)
        if number is None or not self._scale:
            return Fraction(1)
        return min(Fraction(1), 2 * abs(number - self.estimate) / self._scale)

    def get_output(self) -> Any:
        """Return the valid value that is nearest to `estimate`. The mean breaks a tie."""
        nearby = (self.estimate, math.floor(self.estimate), math.ceil(self.estimate))
        converted = (convert_answer(number, self._annotation) for number in nearby)
        candidates = (*self._values, *(get_choices(self._annotation) or converted))

        def get_rank(value: Any) -> tuple[Fraction, ...]:
            number = parse_sample(value) or 0
            return tuple(abs(number - x) for x in (self.estimate, self.mean, self.median))

        return min((value for value in candidates if value is not None), key=get_rank)

    def convert_number(self, number: Fraction) -> float | Decimal | Fraction:
        """Return `number` as a float, unless the samples are more precise than one."""
        value_class = type(self._values[0])
        if value_class in (Decimal, Fraction):
            converted: Decimal | Fraction = convert_answer(number, value_class)
            return converted
        limit = sys.float_info.max if issubclass(value_class, float) else MAX_EXACT_FLOAT
        return float(number) if abs(number) <= limit else number


def _compute_mean_margin(numbers: Sequence[Fraction], step: Fraction) -> Fraction:
    """Return half the width of Student's t interval."""
    from scipy.special import stdtrit

    count = len(numbers)
    variance = statistics.variance(numbers) + PRIOR_SUM_OF_SQUARES * step**2 / (count - 1)
    standard_error = (Decimal(variance.numerator) / variance.denominator / count).sqrt()
    return Fraction(float(stdtrit(count - 1, 1 - TAIL_PROBABILITY))) * Fraction(standard_error)


def _compute_median_interval(numbers: Sequence[Fraction]) -> tuple[Fraction, Fraction]:
    """Return the distribution-free interval, which is the samples' range up to 8 samples."""
    count, excluded_count, tail = len(numbers), 0, 1
    while (tail := tail + math.comb(count, excluded_count + 1)) / 2**count <= TAIL_PROBABILITY:
        excluded_count += 1
    ordered = sorted(numbers)
    return ordered[excluded_count], ordered[-1 - excluded_count]

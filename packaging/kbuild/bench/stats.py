"""Intervals that assume nothing about the shape of timing noise, which is skewed and has outliers."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def over(self, other: "Estimate") -> "Estimate":
        """The ratio, with the widest bounds that the two intervals allow."""
        high = self.high / other.low if other.low else math.inf
        return Estimate(self.value / other.value, self.low / other.high, high)

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.high) and self.low > 0


@functools.cache
def _ranks_to_drop(count: int, confidence: float) -> int:
    """How many values may go from each end, by the sign test, with the rest still holding the median."""
    tail, dropped = 1, 0
    while (tail := tail + math.comb(count, dropped + 1)) / 2**count <= (1 - confidence) / 2:
        dropped += 1
    return dropped


def median(samples: Sequence[float], confidence: float = 0.95) -> Estimate:
    """The median and its interval: the whole range if samples are few, and unbounded below three."""
    ordered = sorted(samples)
    middle = statistics.median(ordered)
    if len(ordered) < 3:
        return Estimate(middle, 0.0, math.inf)
    dropped = _ranks_to_drop(len(ordered), confidence)
    return Estimate(middle, ordered[dropped], ordered[-1 - dropped])


def noise(samples: Sequence[float]) -> float:
    """Half the width of the median's interval, as a share of the median."""
    estimate = median(samples)
    return (estimate.high - estimate.low) / 2 / estimate.value

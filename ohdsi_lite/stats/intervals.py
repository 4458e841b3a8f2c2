"""An estimate with its 95% limits, and the ways of getting them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ohdsi_lite.core import Z_95, Floats, Integers

MIN_RESAMPLES = 100  # for percentile limits
MAX_RESAMPLES = 100_000


@dataclass(frozen=True)
class Interval:
    """NaN stands for a part that cannot be estimated."""

    estimate: float = math.nan
    lb: float = math.nan
    ub: float = math.nan

    @classmethod
    def normal(cls, estimate: float, se: float) -> "Interval":
        return cls(float(estimate), float(estimate - Z_95 * se), float(estimate + Z_95 * se))

    @classmethod
    def log_normal(cls, estimate: float, se_of_log: float) -> "Interval":
        factor = math.exp(Z_95 * se_of_log)
        return cls(float(estimate), float(estimate / factor), float(estimate * factor))

    @classmethod
    def percentile(cls, estimate: float, draws: ArrayLike) -> "Interval":
        """Draws that gave no value are left out."""
        values = np.asarray(draws, dtype=np.float64)
        values = values[np.isfinite(values)]
        if values.size < 2:
            return cls(float(estimate))
        return cls(float(estimate), *np.quantile(values, [0.025, 0.975]).tolist())

    def within(self, low: float, high: float) -> "Interval":
        lb, ub = (float(min(max(end, low), high)) for end in (self.lb, self.ub))  # NaN stays
        return Interval(self.estimate, lb, ub)

    def as_record(self) -> dict[str, float]:
        return {"estimate": self.estimate, "lb": self.lb, "ub": self.ub}


@dataclass(frozen=True)
class Measure:
    """An estimate and each person's influence on it, whose squares sum to its variance.

    Two measures of the same people subtract to a paired difference. The influence is worked out
    only on request, since a bootstrap has no use for it.
    """

    estimate: float
    influence: Callable[[], Floats]

    def __sub__(self, other: "Measure") -> "Measure":
        return Measure(self.estimate - other.estimate, lambda: self.influence() - other.influence())

    def se(self) -> float:
        return math.sqrt(np.square(self.influence()).sum())

    def interval(self) -> Interval:
        return Interval.normal(self.estimate, self.se())


def quantiles(values: Floats | Integers, shares: Floats) -> Floats:
    """As `np.quantile` gives them, to the last bit, in a fifth of the time. No value is NaN."""
    if not values.size:
        return np.full(shares.size, np.nan)
    if values.dtype.kind == "i" and 0 <= values.min() <= values.max() < 2**15:
        # Days fit in two bytes, and those are sorted in linear time.
        return quantiles_of_sorted(np.sort(values.astype(np.int16), kind="stable"), shares)
    ordered = values.copy()
    ordered.sort()
    return quantiles_of_sorted(ordered, shares)


def quantiles_of_sorted(ordered: Floats | Integers, shares: Floats) -> Floats:
    past, place = np.modf((ordered.size - 1) * shares)
    low = place.astype(np.int64)
    below, above = ordered[low], ordered[np.minimum(low + 1, ordered.size - 1)]
    gap = above - below
    return np.where(past < 0.5, below + gap * past, above - gap * (1 - past))


def wilson_limits(share: Floats | float, size: Floats | float) -> tuple[Floats, Floats]:
    """Wilson's 95% limits, which hold with no event too. `size` may be an effective number."""
    reach = Z_95 * np.sqrt(size * share * (1 - share) + Z_95**2 / 4)
    centre, total = size * share + Z_95**2 / 2, size + Z_95**2
    return (centre - reach) / total, (centre + reach) / total

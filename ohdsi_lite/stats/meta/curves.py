"""A site's log-likelihood at every effect, from the few points of its profile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from ohdsi_lite.core import Floats, Integers, LikelihoodProfile
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.profile import cubic

FLAT = 1e-6  # a profile that varies less has seen no event
_TURNS = 1.2  # 1, with a margin for the error in the curvature
_BEYOND = np.array([0.5, 1, 2, 3, 4, 6, 8, 10])
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(11)
_LOG_WEIGHTS = np.log(_WEIGHTS / _WEIGHTS.sum()) + _NODES**2 / 2


@dataclass(frozen=True)
class Curve:
    """Rows of log ratio, log-likelihood and slope: cubic between them, and straight beyond."""

    knots: Floats

    @classmethod
    def normal(cls, log_rr: float, se: float) -> Self:
        z = np.array([-1.0, 0.0, 1.0]) * max(50 / se, 50)
        return cls(np.column_stack([log_rr + se * z, -z * z / 2, -z / se]))

    @classmethod
    def through(cls, log_rr: Floats, values: Floats, slopes: Floats | None = None) -> Self | None:
        """None if the profile says nothing. Unknown slopes are those of a spline."""
        if len(log_rr) < 3 or np.ptp(values) < FLAT:
            return None
        order = np.argsort(log_rr)
        x, y = log_rr[order], values[order]
        known = slopes is not None and np.isfinite(slopes).all()
        slope = (
            slopes[order]
            if slopes is not None and known
            else scipy.interpolate.CubicSpline(x, y)(x, 1)
        )
        knots, mirror = np.column_stack([x, y, slope]), np.array([-1, 1, -1])
        below = _continued(knots[1] * mirror, knots[0] * mirror)[::-1] * mirror
        return cls(np.vstack([below, knots, _continued(knots[-2], knots[-1])]))

    @property
    def peak(self) -> float:
        """The highest log-likelihood, which with an empty arm lies at one end."""
        return max(at(self.knots, self.likeliest)[0], self.knots[:, 1].max())

    @property
    def likeliest(self) -> float:
        return _likeliest(self.knots)

    def profile(self, grid: Floats, shift: float) -> LikelihoodProfile:
        """Of the curve when it is moved to the right."""
        values, slopes = np.array([at(self.knots, x - shift)[:2] for x in grid.tolist()]).T
        return LikelihoodProfile(grid, values, slopes)

    def without_bias(self, mean: float, slope: float, sd: float) -> "Curve":
        """The likelihood of the true effect t, if the estimate aims at Normal(mean + slope t)."""
        x = self.knots[:, 0]
        values, slopes = np.array([blurred(self.knots, centre, sd)[:2] for centre in x]).T
        return Curve(np.column_stack([(x - mean) / slope, values, slopes * slope]))


def _continued(before: Floats, last: Floats) -> Floats:
    """Knots beyond the last. The curvature of a likelihood of counts dies away exponentially."""
    x, value, slope = last
    fading = np.exp(-_BEYOND)
    bend = min((slope - before[2]) / math.expm1(min(x - before[0], 30)), 0)
    if bend > -_TURNS * slope:  # it does not turn down again, as when one arm is empty
        bend = -slope
    rise = (slope + bend) * _BEYOND - bend * (1 - fading)
    return np.column_stack([x + _BEYOND, value + rise, slope + bend * (1 - fading)])


def packed(curves: Sequence[Curve]) -> tuple[Floats, Integers]:
    """All knots, and where each curve's start."""
    return np.vstack([c.knots for c in curves]), np.cumsum([0, *(len(c.knots) for c in curves)])


@kernel(error_model="numpy")
def at(knots: Floats, x: float) -> tuple[float, float, float]:
    """The log-likelihood, its slope, and how fast the slope falls."""
    low, high = 0, len(knots) - 1
    if not knots[low, 0] < x < knots[high, 0]:
        end = low if x <= knots[low, 0] else high
        slope = max(knots[end, 2], 0.0) if end == low else min(knots[end, 2], 0.0)
        return knots[end, 1] + slope * (x - knots[end, 0]), slope, 0.0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if knots[middle, 0] <= x else (low, middle)
    heights, slopes = (knots[low, 1], knots[high, 1]), (knots[low, 2], knots[high, 2])
    return cubic(x - knots[low, 0], knots[high, 0] - knots[low, 0], heights, slopes)


@kernel(error_model="numpy")
def blurred(knots: Floats, mean: float, sd: float) -> tuple[float, float, float]:
    """`at`, of the likelihood averaged over Normal(mean, sd). The last value is approximate.

    Gauss-Hermite quadrature about the integrand's mode suits sharp and flat curves alike.
    """
    value, slope, bend = at(knots, mean)
    if sd < 1e-9:
        return value, slope, bend
    variance, mode = sd * sd, mean
    low, high = min(mean, mean + variance * slope), max(mean, mean + variance * slope)
    for _ in range(60):
        pull, precision = slope - (mode - mean) / variance, bend + 1 / variance
        if pull * pull < 1e-4 * precision:
            break
        low, high = (mode, high) if pull > 0 else (low, mode)
        mode += pull / precision
        mode = mode if low <= mode <= high else (low + high) / 2
        value, slope, bend = at(knots, mode)
    scale, top = 1 / math.sqrt(bend + 1 / variance), value - (mode - mean) ** 2 / (2 * variance)
    mass = mean_slope = 0.0
    for i in range(len(_NODES)):
        x = mode + scale * _NODES[i]
        value, slope, _ = at(knots, x)
        share = math.exp(_LOG_WEIGHTS[i] + value - (x - mean) ** 2 / (2 * variance) - top)
        mass += share
        mean_slope += share * slope
    return top + math.log(mass * scale / sd), mean_slope / mass, bend / (1 + bend * variance)


@kernel(error_model="numpy")
def together(knots: Floats, starts: Integers, mean: float, sd: float) -> tuple[float, float, float]:
    """`blurred`, summed over packed curves."""
    value = slope = bend = 0.0
    for site in range(len(starts) - 1):
        one = blurred(knots[starts[site] : starts[site + 1]], mean, sd)
        value, slope, bend = value + one[0], slope + one[1], bend + one[2]
    return value, slope, bend


@kernel(error_model="numpy")
def _likeliest(knots: Floats) -> float:
    best = int(np.argmax(knots[:, 1]))
    low, high = knots[max(best - 1, 0), 0], knots[min(best + 1, len(knots) - 1), 0]
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if at(knots, middle)[1] > 0 else (low, middle)
    return low

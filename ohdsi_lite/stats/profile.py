"""An estimate and its profile-likelihood interval from any concave log-likelihood."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import scipy

from ohdsi_lite.core import Z_95, Estimate, LikelihoodProfile
from ohdsi_lite.stats.compiled import kernel

# A log effect gives the log-likelihood and its slope, with other parameters at their best.
Likelihood = Callable[[float], tuple[float, float]]

DROP_95 = Z_95**2 / 2
GRID = np.linspace(-3, 3, 25)
# At the last step a ratio is zero or infinite for every purpose.
STEPS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
LEVEL = 1e-7
NO_COMPARISON = "No event has both exposed and unexposed people to compare."


def find_peak(at: Likelihood) -> float:
    """Infinite where the likelihood only rises or only falls, and NaN where it is level."""
    rising = next((-step for step in STEPS if at(-step)[1] > LEVEL), None)
    falling = next((step for step in STEPS if at(step)[1] < -LEVEL), None)
    if rising is None:
        return math.nan if falling is None else -math.inf
    if falling is None:
        return math.inf
    return float(scipy.optimize.brentq(lambda log_rr: at(log_rr)[1], rising, falling, xtol=1e-10))


def maximise(likelihood: Likelihood) -> Estimate:
    at = cache(likelihood)
    peak = find_peak(at)
    if math.isfinite(peak):
        top = at(peak)[0]
        return Estimate(peak, _bound(at, peak, top, -1), _bound(at, peak, top, 1), _grid(at, top))
    if math.isnan(peak):
        return Estimate(reason=NO_COMPARISON)
    if peak > 0:
        top = at(STEPS[-1])[0]
        lower, upper, side = _bound(at, STEPS[-1], top, -1), math.inf, "exposed"
    else:
        top = at(-STEPS[-1])[0]
        lower, upper, side = -math.inf, _bound(at, -STEPS[-1], top, 1), "unexposed"
    reason = f"Every informative event is on the {side} side, so only one bound is finite."
    return Estimate(math.nan, lower, upper, _grid(at, top), reason)


def _bound(at: Likelihood, peak: float, top: float, direction: int) -> float:
    """Where the log-likelihood has fallen far enough for a 95% interval."""
    inside = peak
    for step in (*STEPS, 2 * STEPS[-1]):
        outside = peak + direction * step
        if at(outside)[0] < top - DROP_95:
            return scipy.optimize.brentq(
                lambda x: at(x)[0] - top + DROP_95, inside, outside, xtol=1e-10
            )
        inside = outside
    return direction * math.inf


def _grid(at: Likelihood, top: float) -> LikelihoodProfile:
    values = np.array([at(log_rr) for log_rr in GRID.tolist()])
    return LikelihoodProfile(GRID, values[:, 0] - top, values[:, 1])


@kernel(error_model="numpy", inline="always")
def cubic(
    past: float, step: float, heights: tuple[float, float], slopes: tuple[float, float]
) -> tuple[float, float, float]:
    """A profile's height, its slope, and how fast that falls, `past` the first of two points."""
    u, chord, (first, second) = past / step, (heights[1] - heights[0]) / step, slopes
    square, cube = 3 * chord - 2 * first - second, first + second - 2 * chord
    value = heights[0] + step * u * (first + u * (square + u * cube))
    bend = -(2 * square + 6 * u * cube) / step
    return value, first + u * (2 * square + 3 * u * cube), max(bend, 0.0)

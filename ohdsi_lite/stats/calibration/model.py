"""The distribution of bias, with no effect (the null) and as the true effect grows.

It says where a new estimate falls at each true effect; p-values and intervals follow from that.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.metrics import ALPHA

Form = Literal["sd", "variance", "log-sd"]

SD, VARIANCE, LOG_SD = range(3)
FORM_CODES: dict[Form, int] = {"sd": SD, "variance": VARIANCE, "log-sd": LOG_SD}

SMALLEST_SD = 1e-6  # stands in for zero on the log scale
STRIDE_GROWTH = 1.25
STRIDES = 60  # half a million standard errors; a bound further out than that is infinite
MAX_REFINEMENTS = 60
TOLERANCE = 1e-10


@dataclass(frozen=True)
class Null:
    """The normal distribution of bias when there is no effect."""

    mean: float
    sd: float

    @property
    def ease(self) -> float:
        """Expected absolute systematic error: the mean of a folded normal distribution."""
        if self.sd == 0:
            return abs(self.mean)
        z = self.mean / self.sd / math.sqrt(2)
        return self.sd * math.sqrt(2 / math.pi) * math.exp(-z * z) + self.mean * math.erf(z)


@dataclass(frozen=True)
class ErrorModel:
    """Two lines in the true log ratio: the estimates' mean, and the spread of their bias.

    The spread is an SD, a variance or a log SD, as the form says. Without bias the mean has
    intercept 0 and slope 1.
    """

    mean_intercept: float
    mean_slope: float
    spread_intercept: float
    spread_slope: float


def spread_of(sd: Floats, form: Form) -> Floats:
    if form == "log-sd":
        return np.log(np.maximum(sd, SMALLEST_SD))
    return sd**2 if form == "variance" else sd


def sd_of(spread: Floats, form: Form) -> Floats:
    if form == "log-sd":
        return np.exp(spread)
    return np.sqrt(np.maximum(spread, 0)) if form == "variance" else np.abs(spread)


@kernel()
def variance_of(spread: float, form_code: int) -> float:
    if form_code == SD:
        return spread * spread
    if form_code == VARIANCE:
        return max(spread, 0.0)
    return math.exp(2 * spread)


class Predictive(NamedTuple):
    """A mixture of normal distributions, one for each null that the controls leave plausible.

    Maximum likelihood is the case of one component with no uncertainty.
    """

    weights: Floats
    means: Floats
    mean_variances: Floats
    spreads: Floats
    mean_intercept: float
    mean_slope: float
    mean_slope_variance: float
    spread_slope: float
    form_code: int
    signed: bool  # the spread follows the effect itself, not its size


@kernel(error_model="numpy")
def _tails(model: Predictive, log_rr: float, se: float, effect: float) -> tuple[float, float]:
    """The chance of a higher estimate and of a lower one, if the true log ratio is `effect`."""
    shifted = log_rr - model.mean_slope * effect
    # Summing the far tail keeps tiny p-values from rounding to zero.
    side = 1.0 if shifted > model.mean_intercept else -1.0
    growth = model.spread_slope * (effect if model.signed else abs(effect))
    common = se * se + model.mean_slope_variance * effect * effect
    tail = 0.0
    for k in range(len(model.weights)):
        bias = variance_of(model.spreads[k] + growth, model.form_code)
        scale = math.sqrt(2 * (bias + model.mean_variances[k] + common))
        tail += model.weights[k] * math.erfc(side * (shifted - model.means[k]) / scale) / 2
    return (tail, 1 - tail) if side > 0 else (1 - tail, tail)


@kernel(error_model="numpy")
def components(model: Predictive, effect: float) -> tuple[Floats, Floats]:
    """The means and SDs of the true log ratio plus its bias."""
    growth = model.spread_slope * (effect if model.signed else abs(effect))
    variances = model.mean_variances + model.mean_slope_variance * effect * effect
    for k in range(len(variances)):
        variances[k] += variance_of(model.spreads[k] + growth, model.form_code)
    return model.means + model.mean_slope * effect, np.sqrt(variances)


@kernel(error_model="numpy")
def _p_value(model: Predictive, log_rr: float, se: float, effect: float) -> float:
    higher, lower = _tails(model, log_rr, se, effect)
    return 2 * min(higher, lower)


@kernel(error_model="numpy")
def tails(model: Predictive, log_rr: Floats, se: Floats, effect: Floats) -> Floats:
    rows = np.empty((len(log_rr), 2))
    for i in range(len(log_rr)):
        rows[i, 0], rows[i, 1] = _tails(model, log_rr[i], se[i], effect[i])
    return rows


@kernel(error_model="numpy")
def _excess(p: float) -> float:
    """Above 0 where p is significant, and nearly a straight line in the distance."""
    return math.sqrt(abs(math.log(max(p, 1e-300)))) - math.sqrt(-math.log(ALPHA))


@kernel(error_model="numpy")
def _distance_to_significance(
    model: Predictive, log_rr: float, se: float, effect: float, by_log_rr: float, by_effect: float
) -> float:
    """How many steps of (by_log_rr, by_effect) lead to the nearest point where p is ALPHA."""
    # The spread has a corner at no effect, and there the interval must agree with the p-value.
    corner = -effect / by_effect
    inside, outside, at_inside = 0.0, 1.0, _excess(1.0)
    for _ in range(STRIDES):
        if inside < corner < outside:
            outside = corner
        at_outside = _excess(
            _p_value(model, log_rr + outside * by_log_rr, se, effect + outside * by_effect)
        )
        if at_outside > 0:
            break
        inside, outside, at_inside = outside, max(outside * STRIDE_GROWTH, 1.0), at_outside
    else:
        return math.inf
    # Regula falsi, in its Illinois form: an end that stays put twice counts for half.
    moved = 0
    for _ in range(MAX_REFINEMENTS):
        middle = inside + (outside - inside) * at_inside / (at_inside - at_outside)
        at = _excess(_p_value(model, log_rr + middle * by_log_rr, se, effect + middle * by_effect))
        if abs(at) < TOLERANCE:
            break
        if at > 0:
            outside, at_outside, at_inside = middle, at, at_inside / (2 if moved > 0 else 1)
        else:
            inside, at_inside, at_outside = middle, at, at_outside / (2 if moved < 0 else 1)
        moved = 1 if at > 0 else -1
    return middle


@kernel(error_model="numpy")
def _typical_error(model: Predictive, se: float) -> float:
    heaviest = 0
    for k in range(len(model.weights)):
        if model.weights[k] > model.weights[heaviest]:
            heaviest = k
    return math.sqrt(se * se + variance_of(model.spreads[heaviest], model.form_code))


@kernel(error_model="numpy")
def calibrate(null: Predictive, model: Predictive, log_rr: Floats, se: Floats) -> Floats:
    """A row for each estimate: the calibrated log ratio, its two bounds, and p."""
    rows = np.empty((len(log_rr), 4))
    for i in range(len(log_rr)):
        effect = (log_rr[i] - model.mean_intercept) / model.mean_slope
        step = _typical_error(model, se[i]) / abs(model.mean_slope)
        down = _distance_to_significance(model, log_rr[i], se[i], effect, 0.0, -step)
        up = _distance_to_significance(model, log_rr[i], se[i], effect, 0.0, step)
        rows[i, 0] = effect
        rows[i, 1] = effect - down * step
        rows[i, 2] = effect + up * step
        rows[i, 3] = _p_value(null, log_rr[i], se[i], 0.0)
    return rows


@kernel(error_model="numpy")
def significance_bound(null: Predictive, se: Floats, side: float) -> Floats:
    """The estimates below (side -1) or above (side 1) the null at which p is ALPHA."""
    bounds = np.empty(len(se))
    for i in range(len(se)):
        step = side * _typical_error(null, se[i])
        bounds[i] = null.mean_intercept
        if step != 0:
            steps = _distance_to_significance(null, null.mean_intercept, se[i], 0.0, step, 0.0)
            bounds[i] += steps * step
    return bounds

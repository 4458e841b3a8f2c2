"""Where a new estimate falls at each true effect; p-values and intervals follow from that."""

import math
from typing import NamedTuple

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.stats.calibration.model import variance_of
from ohdsi_lite.stats.compiled import kernel

ALPHA = 0.05
STRIDE_GROWTH = 1.25
STRIDES = 60  # half a million standard errors; a bound further out than that is infinite
BISECTIONS = 30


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
def _p_value(model: Predictive, log_rr: float, se: float, effect: float) -> float:
    """Two-sided, for the hypothesis that the true log ratio is `effect`."""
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
    return 2 * min(tail, 1 - tail)


@kernel(error_model="numpy")
def _distance_to_significance(
    model: Predictive, log_rr: float, se: float, effect: float, by_log_rr: float, by_effect: float
) -> float:
    """How many steps of (by_log_rr, by_effect) lead to the nearest point where p is ALPHA."""
    # The spread has a corner at no effect, and there the interval must agree with the p-value.
    corner = -effect / by_effect
    inside, outside = 0.0, 1.0
    for _ in range(STRIDES):
        if inside < corner < outside:
            outside = corner
        if _p_value(model, log_rr + outside * by_log_rr, se, effect + outside * by_effect) < ALPHA:
            break
        inside, outside = outside, max(outside * STRIDE_GROWTH, 1.0)
    else:
        return math.inf
    for _ in range(BISECTIONS):
        middle = (inside + outside) / 2
        if _p_value(model, log_rr + middle * by_log_rr, se, effect + middle * by_effect) < ALPHA:
            outside = middle
        else:
            inside = middle
    return (inside + outside) / 2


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

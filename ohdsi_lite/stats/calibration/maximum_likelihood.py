"""The null and the error model by maximum likelihood, every control taken as independent.

Given the spread, the mean line is weighted least squares. That leaves a search over the bias SD
at the smallest and at the largest true effect, where "never negative" is a plain lower bound.
"""

import math

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.stats.calibration.controls import Controls
from ohdsi_lite.stats.calibration.model import (
    FORM_CODES,
    LOG_SD,
    SD,
    SMALLEST_SD,
    VARIANCE,
    ErrorModel,
    Form,
    Null,
    Predictive,
    spread_of,
    variance_of,
)
from ohdsi_lite.stats.compiled import kernel

GRID_POINTS = 16
TOLERANCE = 1e-7


def fit_null(negatives: Controls) -> Null:
    sds, mean, _ = _maximise(negatives, np.zeros(len(negatives)), SD)
    return Null(mean, float(sds[0]))


def fit_error_model(controls: Controls, form: Form) -> ErrorModel:
    along = controls.effect if form == "log-sd" else np.abs(controls.effect)
    start, span = along.min(), np.ptp(along)
    sds, intercept, slope = _maximise(controls, (along - start) / span, FORM_CODES[form])
    first, last = spread_of(sds, form)
    spread_slope = (last - first) / span
    return ErrorModel(intercept, slope, float(first - spread_slope * start), float(spread_slope))


def plug_in(model: ErrorModel, form: Form) -> Predictive:
    """Predict as though the fitted model were the true one."""
    return Predictive(
        weights=np.ones(1),
        means=np.array([model.mean_intercept]),
        mean_variances=np.zeros(1),
        spreads=np.array([model.spread_intercept]),
        mean_intercept=model.mean_intercept,
        mean_slope=model.mean_slope,
        mean_slope_variance=0.0,
        spread_slope=model.spread_slope,
        form_code=FORM_CODES[form],
        signed=form == "log-sd",
    )


def _maximise(controls: Controls, position: Floats, form_code: int) -> tuple[Floats, float, float]:
    """The best SDs at position 0 and 1, and the mean's intercept and slope.

    The likelihood can have several peaks, so every peak of a coarse grid is climbed. An SD is
    unit * sinh(x): even steps in x are linear near zero and geometric further out.
    """
    data = np.stack([controls.log_rr, controls.se**2, controls.effect, position])
    unit = float(controls.se.min()) / 2
    largest_sd = max(float(np.ptp(controls.log_rr)), unit)
    first = np.linspace(0, math.asinh(largest_sd / unit), GRID_POINTS)
    last = first if position.any() else first[:1]
    grid = _deviance_grid(data, unit, form_code, first, last)
    summits = [
        _climb(data, unit, form_code, first[i], last[j], first[1] / 2, len(last) > 1)
        for i, j in np.argwhere(grid <= _lowest_neighbour(grid))
    ]
    _, x_first, x_last = min(summits)
    _, intercept, slope = _profile(data, unit, form_code, x_first, x_last)
    return unit * np.sinh([x_first, x_last]), intercept, slope


def _lowest_neighbour(grid: Floats) -> Floats:
    padded = np.full((grid.shape[0] + 2, grid.shape[1] + 2), np.inf)
    padded[1:-1, 1:-1] = grid
    return np.minimum.reduce(
        [padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]]
    )


@kernel(error_model="numpy")
def _profile(
    data: Floats, unit: float, form_code: int, x_first: float, x_last: float
) -> tuple[float, float, float]:
    """The deviance (up to a constant) at the best mean line, and that line."""
    first, last = unit * math.sinh(x_first), unit * math.sinh(x_last)
    if form_code == VARIANCE:
        first, last = first * first, last * last
    elif form_code == LOG_SD:
        first, last = math.log(max(first, SMALLEST_SD)), math.log(max(last, SMALLEST_SD))
    w = wt = wy = wtt = wty = wyy = log_variances = 0.0
    product = 1.0  # of variances: one logarithm then serves many rows
    for i in range(data.shape[1]):
        y, t = data[0, i], data[2, i]
        variance = data[1, i] + variance_of(first + (last - first) * data[3, i], form_code)
        product *= variance
        if not 1e-100 < product < 1e100:
            log_variances += math.log(product)
            product = 1.0
        weight = 1 / variance
        w += weight
        wt += weight * t
        wy += weight * y
        wtt += weight * t * t
        wty += weight * t * y
        wyy += weight * y * y
    tt, ty, yy = wtt - wt * wt / w, wty - wt * wy / w, wyy - wy * wy / w
    slope = ty / tt if tt > 0 else 0.0
    return log_variances + math.log(product) + yy - slope * ty, (wy - slope * wt) / w, slope


@kernel()
def _deviance_grid(
    data: Floats, unit: float, form_code: int, first: Floats, last: Floats
) -> Floats:
    grid = np.empty((len(first), len(last)))
    for i in range(len(first)):
        for j in range(len(last)):
            grid[i, j] = _profile(data, unit, form_code, first[i], last[j])[0]
    return grid


@kernel()
def _climb(
    data: Floats, unit: float, form_code: int, x: float, y: float, step: float, vary_y: bool
) -> tuple[float, float, float]:
    """Compass search. It needs no gradient, which vanishes at an SD of zero, peak or not."""
    best = _profile(data, unit, form_code, x, y)[0]
    while step > TOLERANCE:
        for direction in range(4 if vary_y else 2):
            move = step if direction % 2 else -step
            new_x = max(x + move, 0.0) if direction < 2 else x
            new_y = y if direction < 2 else max(y + move, 0.0)
            deviance = _profile(data, unit, form_code, new_x, new_y)[0]
            if deviance < best - 1e-12:
                best, x, y = deviance, new_x, new_y
                step *= 1.5
                break
        else:
            step /= 4
    return best, x, y

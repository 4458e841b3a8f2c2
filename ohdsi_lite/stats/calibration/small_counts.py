"""Negative controls with few events, read from their likelihood profiles.

An estimate and standard error describe such a likelihood badly, and with no event in one arm there
are none. Each profile gets a stand-in: the normal likelihood that pulls on the fitted null's mean
and SD exactly as the profile does. Stand-ins and null are refitted in turn until they settle.
"""

import math
from dataclasses import replace

import numpy as np

from ohdsi_lite.core import Flags, Floats, LikelihoodProfile
from ohdsi_lite.stats.calibration.controls import Controls, is_usable
from ohdsi_lite.stats.calibration.posterior import NullPosterior
from ohdsi_lite.stats.compiled import kernel

SMALL_COUNT_SE = 0.2  # about 50 events in each arm
SETTLED = 1e-3
MAX_ROUNDS = 20
NARROWEST_NULL = 0.02  # a stand-in divides by the null's variance
LEAST_PRECISION = 1e-4
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(13)


def needs_profile(log_rr: Floats, se: Floats, profiles: LikelihoodProfile) -> Flags:
    """`profiles` has a row for each control, of NaN where there is none."""
    peak_on_grid = (profiles.log_rr[0] < log_rr) & (log_rr < profiles.log_rr[-1])
    wanted = ~is_usable(log_rr, se) | ((se > SMALL_COUNT_SE) & peak_on_grid)
    needed: Flags = wanted & np.isfinite(profiles.log_likelihood + profiles.slope).all(axis=1)
    return needed


def with_stand_ins(negatives: Controls, profiles: LikelihoodProfile) -> Controls:
    """The negative controls that inform the null, with stand-ins for those marked `by_profile`."""
    null = NullPosterior.of(negatives.where(negatives.usable)).summary
    controls = negatives.where(negatives.usable | negatives.by_profile)
    rows = controls.row[controls.by_profile]
    curves = profiles.log_rr, profiles.log_likelihood[rows], profiles.slope[rows]
    controls = replace(controls, log_rr=controls.log_rr.copy(), se=controls.se.copy())
    for _ in range(MAX_ROUNDS):
        found = _stand_ins(*curves, null.mean, max(null.sd, NARROWEST_NULL), _POINTS, _WEIGHTS)
        controls.log_rr[controls.by_profile], controls.se[controls.by_profile] = found
        before, null = null, NullPosterior.of(controls).summary
        if max(abs(null.mean - before.mean), abs(null.sd - before.sd)) < SETTLED:
            break
    return controls


@kernel(error_model="numpy")
def _curve(grid: Floats, values: Floats, slopes: Floats, x: float) -> tuple[float, float, float]:
    """Log-likelihood, slope and curvature: cubic between the evenly spaced points of the grid.

    Beyond them it runs straight on, up to the peak's height of 0 at most.
    """
    if not grid[0] < x < grid[-1]:
        end = 0 if x <= grid[0] else len(grid) - 1
        value = values[end] + slopes[end] * (x - grid[end])
        return (value, slopes[end], 0.0) if value < 0 else (0.0, 0.0, 0.0)
    step = grid[1] - grid[0]
    k = min(int((x - grid[0]) / step), len(grid) - 2)
    u, chord = (x - grid[k]) / step, (values[k + 1] - values[k]) / step
    square = 3 * chord - 2 * slopes[k] - slopes[k + 1]
    cube = slopes[k] + slopes[k + 1] - 2 * chord
    value = values[k] + step * u * (slopes[k] + u * (square + u * cube))
    slope = slopes[k] + u * (2 * square + 3 * u * cube)
    return value, slope, max(-(2 * square + 6 * u * cube) / step, 0.0)


@kernel(error_model="numpy")
def _stand_ins(
    grid: Floats,
    values: Floats,
    slopes: Floats,
    mean: float,
    sd: float,
    points: Floats,
    weights: Floats,
) -> Floats:
    """Estimates and standard errors that leave each control's bias with the posterior mean and
    variance that its profile does. The quadrature is centred on that posterior's mode."""
    found, prior = np.empty((2, len(values))), sd * sd
    for i in range(len(values)):
        near, far = mean, mean + prior * _curve(grid, values[i], slopes[i], mean)[1]
        while abs(far - near) > 0.01 * min(sd, 1.0):
            middle = (near + far) / 2
            pull = _curve(grid, values[i], slopes[i], middle)[1] - (middle - mean) / prior
            near, far = (middle, far) if pull * (far - near) > 0 else (near, middle)
        top, _, curvature = _curve(grid, values[i], slopes[i], near)
        scale = 1 / math.sqrt(curvature + 1 / prior)
        mass = first = second = 0.0
        for k in range(len(points)):
            offset = scale * points[k]
            fall = top - _curve(grid, values[i], slopes[i], near + offset)[0]
            fall += offset * (near - mean + offset / 2) / prior
            share = weights[k] * math.exp(points[k] ** 2 / 2 - fall)
            mass += share
            first += share * offset
            second += share * offset * offset
        shift, variance = near + first / mass - mean, second / mass - (first / mass) ** 2
        own_variance = 1 / max(1 / variance - 1 / prior, LEAST_PRECISION)
        found[0, i] = mean + shift * (1 + own_variance / prior)
        found[1, i] = math.sqrt(own_variance)
    return found

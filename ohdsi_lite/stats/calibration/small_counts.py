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
MOST_POINTS = 300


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
        found = _stand_ins(*curves, null.mean, max(null.sd, NARROWEST_NULL))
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
def _stand_ins(grid: Floats, values: Floats, slopes: Floats, mean: float, sd: float) -> Floats:
    """Estimates and standard errors that leave each control's bias with the posterior mean and
    variance that its profile does. A profile may level off, and need not be concave."""
    found, prior = np.empty((2, len(values))), sd * sd
    for i in range(len(values)):
        value, slope, _ = _curve(grid, values[i], slopes[i], mean)
        near, far = mean, mean + prior * slope
        while abs(far - near) > 0.01 * min(sd, 1.0):
            middle = (near + far) / 2
            pull = _curve(grid, values[i], slopes[i], middle)[1] - (middle - mean) / prior
            near, far = (middle, far) if pull * (far - near) > 0 else (near, middle)
        top, _, curvature = _curve(grid, values[i], slopes[i], near)
        top -= (near - mean) ** 2 / (2 * prior)
        step = max(min(0.9 / math.sqrt(curvature + 1 / prior), 0.5), sd / 50)
        mass = first = second = 0.0
        for side in (1, -1):  # outwards from the mode, while there is mass
            for k in range(side < 0, MOST_POINTS):
                offset = side * k * step
                height = _curve(grid, values[i], slopes[i], near + offset)[0]
                share = math.exp(height - (near + offset - mean) ** 2 / (2 * prior) - top)
                mass += share
                first += share * offset
                second += share * offset * offset
                if share < 1e-6 * mass:
                    break
        shift, variance = near + first / mass - mean, second / mass - (first / mass) ** 2
        # A straight stretch would give a stand-in that rises far above the profile's own peak.
        least = (shift / prior) ** 2 / (4 * max(-value, -top, 1e-3))
        own_variance = 1 / max(1 / variance - 1 / prior, least, LEAST_PRECISION)
        found[0, i] = mean + shift * (1 + own_variance / prior)
        found[1, i] = math.sqrt(own_variance)
    return found

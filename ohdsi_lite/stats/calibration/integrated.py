"""Calibration that allows for how little the controls may say.

The null comes from the negative controls alone, integrated over its mean and SD. A positive
control repeats its parent's bias and most of its events, so it adds nothing to the null: only
its difference from the parent is news, and that says how bias changes with the true effect.

An estimate and standard error describe a control with few events badly, and with an empty arm
there are none. Its profile gets a stand-in: the normal likelihood that pulls on the fitted null's
mean and SD exactly as the profile does. Stand-ins and null are refitted in turn until they settle.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import stdtrit

from ohdsi_lite.core import Z_95, Flags, Floats, Integers, LikelihoodProfile
from ohdsi_lite.stats.calibration.controls import Controls, is_usable
from ohdsi_lite.stats.calibration.model import (
    FORM_CODES,
    ErrorModel,
    Form,
    Null,
    Predictive,
    spread_of,
)
from ohdsi_lite.stats.calibration.posterior import NullPosterior
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.profile import cubic

USUAL_FAMILY = 3  # positive controls made from one negative control
LARGEST_FAMILY = 10
SMALL_COUNT_SE = 0.2  # about 50 events in each arm
SETTLED = 1e-3
MAX_ROUNDS = 20
NARROWEST_NULL = 0.02  # a stand-in divides by the null's variance
LEAST_PRECISION = 1e-4
MOST_POINTS = 300


@dataclass(frozen=True)
class Trend:
    """How estimates change with the true effect. The defaults shift the null with slope 1."""

    mean_slope: float = 1.0
    mean_slope_variance: float = 0.0
    spread_slope: float = 0.0
    cautious_spread_slope: float = 0.0  # one standard error higher

    @classmethod
    def of(cls, controls: Controls, null: Null, form: Form) -> Self | None:
        """None if the positive controls are all one family, which cannot show how they differ."""
        positives = controls.positives
        effect, family = positives.effect, _with_assumed_relatives(controls)
        if family.min() == family.max():
            return None
        parent_error, parent_excess, parent_variance = _parents(controls, null)[:, positives.family]
        precision = 1 / (null.sd**2 + np.maximum(positives.se**2, parent_variance))

        rise = positives.log_rr - null.mean - parent_error
        slope, slope_se = _mean_over_families(rise / effect, precision * effect**2, family)

        error = positives.log_rr - null.mean - slope * effect
        excess = error**2 - positives.se**2 - null.sd**2
        weights = precision**2 * np.abs(effect)
        growth, growth_se = _mean_over_families(excess - parent_excess, weights, family)
        typical_effect = weights @ np.abs(effect) / weights.sum()
        # A spread that shrank with the effect would reach zero beyond the controls' range.
        variances = null.sd**2 + np.maximum([0, growth, growth + growth_se], 0)
        spreads = spread_of(np.sqrt(variances), form)
        fitted, cautious = (spreads[1:] - spreads[0]) / typical_effect
        return cls(slope, slope_se**2, float(fitted), float(cautious))


def _with_assumed_relatives(controls: Controls) -> Integers:
    """The positive controls' families. Those with no known relative are assumed to have the worst
    ones possible: the others whose errors are most like their own."""
    positive = controls.effect != 0
    family, effect = controls.family[positive], controls.effect[positive]
    alone = np.flatnonzero(np.bincount(controls.family)[family] == 1)
    if len(alone):
        sizes = len(np.unique(effect[alone]))
        # Many different sizes are those that were achieved, not those that were aimed at.
        aimed_at = sizes if sizes <= LARGEST_FAMILY else 0
        size = max(USUAL_FAMILY, aimed_at, math.ceil(len(alone) / np.count_nonzero(~positive)))
        error = (controls.log_rr[positive] - effect)[alone]
        by_error = alone[np.argsort(error, kind="stable")]
        family[by_error] = controls.family.max() + 1 + np.arange(len(alone)) // size
    return family


def _parents(controls: Controls, null: Null) -> Floats:
    """By family, the negative control's error, excess squared error and sampling variance.

    All are zero for a family without one, whose positive controls are thus set against the null.
    """
    negatives = controls.negatives
    error, variance = negatives.log_rr - null.mean, negatives.se**2
    precision = 1 / (null.sd**2 + variance)
    size = int(controls.family.max()) + 1
    share = precision / np.bincount(negatives.family, precision, size)[negatives.family]
    columns = (error, error**2 - variance - null.sd**2, variance)
    return np.stack([np.bincount(negatives.family, share * column, size) for column in columns])


def _mean_over_families(values: Floats, weights: Floats, family: Integers) -> tuple[float, float]:
    """A weighted mean and its jackknife error, widened by Student's t when families are few."""
    shares = np.bincount(family, weights) / weights.sum()
    mean = weights @ values / weights.sum()
    pulls = np.bincount(family, weights * (values - mean)) / weights.sum()
    changes = pulls / np.maximum(1 - shares, np.finfo(float).eps)
    count = np.count_nonzero(shares)
    se = math.sqrt((count - 1) / count * (changes @ changes))
    degrees_of_freedom = max(1 / (shares @ shares) - 1, 1)
    return float(mean), float(se * stdtrit(degrees_of_freedom, 0.975) / Z_95)


def error_model(null: Null, trend: Trend, form: Form) -> ErrorModel:
    spread = float(spread_of(np.array(null.sd), form))
    return ErrorModel(null.mean, trend.mean_slope, spread, trend.spread_slope)


def predictive(posterior: NullPosterior, trend: Trend, form: Form) -> Predictive:
    return Predictive(
        weights=posterior.weights,
        means=posterior.means,
        mean_variances=posterior.mean_variances,
        spreads=spread_of(posterior.sds, form),
        mean_intercept=posterior.summary.mean,
        mean_slope=trend.mean_slope,
        mean_slope_variance=trend.mean_slope_variance,
        spread_slope=trend.cautious_spread_slope,
        form_code=FORM_CODES[form],
        signed=False,
    )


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
    return cubic(x - grid[k], step, (values[k], values[k + 1]), (slopes[k], slopes[k + 1]))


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

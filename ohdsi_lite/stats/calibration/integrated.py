"""Calibration that allows for how little the controls may say.

The null comes from the negative controls alone, integrated over its mean and SD. A positive
control repeats its parent's bias and most of its events, so it adds nothing to the null: only
its difference from the parent is news, and that says how bias changes with the true effect.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtrit

from ohdsi_lite.core import Z_95, Floats, Integers
from ohdsi_lite.stats.calibration.controls import Controls
from ohdsi_lite.stats.calibration.model import FORM_CODES, ErrorModel, Form, Null, spread_of
from ohdsi_lite.stats.calibration.predictive import Predictive

NODES = 48
NEGLIGIBLE_LOG_DENSITY = 20.0  # below the peak


@dataclass(frozen=True)
class NullPosterior:
    """Flat priors on mean and SD. At each node's SD the mean's posterior is exactly normal."""

    weights: Floats
    sds: Floats
    means: Floats
    mean_variances: Floats
    summary: Null  # the posterior mean of the mean, and median of the SD

    @classmethod
    def of(cls, negatives: Controls) -> Self:
        # With SD = unit * sinh(x) the density is smooth and even in x, which suits the midpoint
        # rule. Each pass narrows the range to where the mass is.
        unit = float(negatives.se.min())
        beyond_all = 1000 * max(np.ptp(negatives.log_rr), negatives.se.max())
        low, high = 0.0, math.asinh(beyond_all / unit)
        while True:
            edges = low + (high - low) / NODES * np.arange(NODES + 1)
            x = (edges[:-1] + edges[1:]) / 2
            sds = unit * np.sinh(x)
            log_likelihood, means, mean_variances = _integrate_out_mean(negatives, sds)
            log_density = log_likelihood + np.log(np.cosh(x))
            log_density -= log_density.max()
            kept = np.flatnonzero(log_density > -NEGLIGIBLE_LOG_DENSITY)
            if kept[-1] - kept[0] > NODES / 2:
                break
            low, high = edges[max(kept[0] - 1, 0)], edges[min(kept[-1] + 2, NODES)]
        weights = np.exp(log_density)
        weights /= weights.sum()
        median = unit * math.sinh(np.interp(0.5, np.append(0, np.cumsum(weights)), edges))
        return cls(weights, sds, means, mean_variances, Null(float(weights @ means), median))


def _integrate_out_mean(negatives: Controls, sds: Floats) -> tuple[Floats, Floats, Floats]:
    """At each SD: the marginal log likelihood, and the posterior mean and variance of the mean."""
    precision = 1 / (sds[:, None] ** 2 + negatives.se**2)
    total = precision.sum(axis=1)
    means = (precision * negatives.log_rr).sum(axis=1) / total
    terms = np.log(precision) - precision * (negatives.log_rr - means[:, None]) ** 2
    return (terms.sum(axis=1) - np.log(total)) / 2, means, 1 / total


@dataclass(frozen=True)
class Trend:
    """How estimates change with the true effect. The defaults shift the null with slope 1."""

    mean_slope: float = 1.0
    mean_slope_variance: float = 0.0
    spread_slope: float = 0.0
    cautious_spread_slope: float = 0.0  # one standard error higher

    @classmethod
    def of(cls, controls: Controls, null: Null, form: Form) -> Self:
        """Needs positive controls in at least two families."""
        positives = controls.positives
        effect, family = positives.effect, positives.family
        parent_error, parent_excess, parent_variance = _parents(controls, null)[:, family]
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

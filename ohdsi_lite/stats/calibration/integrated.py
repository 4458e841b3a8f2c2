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
from ohdsi_lite.stats.calibration.posterior import NullPosterior
from ohdsi_lite.stats.calibration.predictive import Predictive

USUAL_FAMILY = 3  # positive controls made from one negative control
LARGEST_FAMILY = 10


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

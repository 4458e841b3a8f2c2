"""Differences and ratios of two arms' risks, before and after allowing for bias.

Each interval is recovered from the limits of its parts (Zou and Donner's MOVER). So it holds with
an arm without events, and a difference leaves out 0 exactly when its ratio leaves out 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, log_expit, xlogy

from ohdsi_lite.core import Floats, LikelihoodProfile
from ohdsi_lite.stats.calibration import Calibration, Method, fit_calibration
from ohdsi_lite.stats.intervals import Interval, wilson_limits
from ohdsi_lite.stats.profile import GRID

_NEARLY_ALL = 1 - 1e-12


@dataclass(frozen=True)
class Proportion:
    """A risk, or the share of a horizon that is lost. It is as precise as if of `size` people."""

    value: float
    size: float

    @property
    def limits(self) -> Interval:
        lb, ub = map(float, wilson_limits(self.value, self.size))
        return Interval(self.value, max(lb, 0.0), min(ub, 1.0))

    @classmethod
    def averaged(cls, parts: Sequence["Proportion"], weights: Floats) -> "Proportion":
        """Of independent groups."""
        shares, values = weights / weights.sum(), np.array([part.value for part in parts])
        each, mean = shares**2 / [part.size for part in parts], float(shares @ values)
        # As if each group had one more event's worth, so that one without any has a variance too.
        risks = np.minimum(values + each.sum(), _NEARLY_ALL)
        overall = float(shares @ risks)
        return cls(mean, overall * (1 - overall) / float(each @ (risks * (1 - risks))))


def difference(first: Interval, second: Interval) -> Interval:
    """Of two Wilson intervals, this is Newcombe's."""
    # Equal risks that were summed in another order would have a number needed to harm of 1e18.
    equal = math.isclose(first.estimate, second.estimate, rel_tol=1e-12)
    gap = 0.0 if equal else first.estimate - second.estimate
    below = math.hypot(first.estimate - first.lb, second.ub - second.estimate)
    above = math.hypot(first.ub - first.estimate, second.estimate - second.lb)
    return Interval(gap, gap - below, gap + above)


def ratio(first: Interval, second: Interval) -> Interval:
    """With an arm without events there is no ratio, and one limit is 0 or infinite."""

    def least(top: Interval, bottom: Interval) -> float:
        """The factor on `bottom` at which the difference's lower limit is 0."""
        own, cross = top.lb * (2 * top.estimate - top.lb), top.estimate * bottom.estimate
        other = bottom.ub * (2 * bottom.estimate - bottom.ub)
        return own / (cross + math.sqrt(max(cross**2 - own * other, 0))) if own > 0 else 0.0

    inverse, both = least(second, first), first.estimate > 0 and second.estimate > 0
    estimate = first.estimate / second.estimate if both else math.nan
    return Interval(estimate, least(first, second), 1 / inverse if inverse else math.inf)


def _hazard(share: Floats | float) -> Floats:
    """Confounding multiplies hazards, so on this scale a rare control speaks for a common one."""
    return -np.log1p(-np.minimum(share, _NEARLY_ALL))


def fit_bias(
    values: Floats, sizes: Floats, clusters: Sequence[object], method: Method
) -> Calibration:
    """The null of negative controls' log ratios. Each has a row: the target, then the comparator.

    One with few events, or none in an arm, counts by the likelihood of its effective events.
    """
    hazard = _hazard(values)
    slope = np.divide(values, hazard, out=np.ones_like(values), where=values > 0)
    unit = slope / (sizes * np.maximum(1 - values, 1 - _NEARLY_ALL))
    events = hazard / unit
    total = events.sum(axis=1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_rr, se = np.log(hazard[:, 0] / hazard[:, 1]), np.sqrt((1 / events).sum(axis=1))
        peak = xlogy(events, events / total).sum(axis=1, keepdims=True)
    odds = GRID + np.log(unit[:, 1:] / unit[:, :1])
    height = events[:, :1] * log_expit(odds) + events[:, 1:] * log_expit(-odds) - peak
    controls = {"log_rr": log_rr, "se_log_rr": se, "true_log_rr": 0.0, "family": None}
    return fit_calibration(
        pd.DataFrame(controls | {"cluster": list(clusters)}),
        method=method,
        profiles=LikelihoodProfile(GRID, height, events[:, :1] - total * expit(odds)),
    )


def bias_limits(fitted: Calibration) -> Interval:
    """Where the bias of a new outcome lies, on the log scale."""
    [lower], [upper] = fitted.significance_bounds(0.0)
    return Interval(fitted.null.mean, float(lower), float(upper))


def without_bias(comparator: Proportion, bias: Interval) -> Interval:
    """What the target's own people would have had on the comparator.

    Their risk on the target was seen, so all the bias is in the comparator's standing in for them.
    """
    seen = comparator.limits
    hazard, least, most = _hazard(np.array([seen.estimate, seen.lb, seen.ub])).tolist()
    # No event has no logarithm, so the upper limit is measured from half an event at least.
    centre = min(max(hazard, 0.5 / comparator.size), most)
    most = centre * math.exp(math.hypot(math.log(most / centre), bias.ub - bias.estimate))
    if least > 0 and hazard > 0:
        least = hazard / math.exp(math.hypot(math.log(hazard / least), bias.estimate - bias.lb))
    moved = math.exp(bias.estimate) * np.array([hazard, min(least, hazard), most])
    return Interval(*(-np.expm1(-moved)).tolist())


def number_needed_to_harm(gap: Interval) -> Interval:
    """Negative for a benefit. Where the difference may be 0, the interval runs through infinity."""
    return Interval(*(1 / x if x else math.inf for x in (gap.estimate, gap.ub, gap.lb)))

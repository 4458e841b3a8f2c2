"""Scaling every hazard by one gain, so that the risks add up to what happened."""

import math

import numpy as np
from scipy.optimize import brentq

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.follow_up import FollowUp
from ohdsi_lite.prediction.stats.predictions import risk_of
from ohdsi_lite.prediction.thresholds.stats.expected import events_over_time, hazard_of

# The interval rests on the events between these shares of them all.
EARLIEST, LATEST = 0.1, 0.9
_CERTAIN = 50  # this far from 0, a log hazard is a risk of 0 or 1


def log_gain(log_hazard: Floats, weights: Floats, mean_risk: float) -> float:
    """What to add to each log hazard to give this mean risk."""
    finite = np.isfinite(log_hazard)
    if np.average(finite, weights=weights) <= mean_risk:
        raise NotEstimableError(
            f"{np.count_nonzero(~finite):,} of the risks are exactly 0, "
            "and no scaling of the rest adds up to the events."
        )
    return brentq(
        lambda shift: np.average(risk_of(log_hazard + shift), weights=weights) - mean_risk,
        -log_hazard[finite].max() - _CERTAIN,
        -log_hazard[finite].min() + _CERTAIN,
        xtol=1e-13,
        maxiter=500,
    )


def implied_interval(people: FollowUp, risk: Floats, weights: Floats) -> float:
    """The time that these risks are for, if each person's rate is constant. NaN if too few tell."""
    curve = events_over_time(people, hazard_of(risk), weights)
    events = people.event.sum()
    curve = curve[curve.observed.between(max(EARLIEST * events, 2), LATEST * events)]
    if curve.empty:
        return math.nan
    return float(np.average(curve.expected / curve.observed, weights=np.log(curve.observed)))

"""Made-up controls, and the likelihood written out plainly."""

import numpy as np
import pandas as pd
from scipy.special import expit, xlogy

from ohdsi_lite.core import LikelihoodProfile
from ohdsi_lite.stats.profile import GRID

EFFECTS = np.log([1, 1.5, 2, 4])


def negatives(log_rr, se):
    frame = pd.DataFrame({"log_rr": log_rr, "se_log_rr": se, "true_log_rr": 0.0})
    return frame.assign(family=frame.index)


def families(rng, count, *, sd=0.2, slope=1.0, slope_sd=0.03):
    """Negative controls, each with three positive ones that repeat its error."""
    se = rng.uniform(0.05, 0.3, (count, 1))
    parent = rng.normal(0.2, np.hypot(sd, se))
    return pd.DataFrame(
        {
            "log_rr": (parent + rng.normal(slope, slope_sd, (count, 1)) * EFFECTS).ravel(),
            "se_log_rr": np.repeat(se, len(EFFECTS)),
            "true_log_rr": np.tile(EFFECTS, count),
            "family": np.repeat(np.arange(count), len(EFFECTS)),
        }
    )


def log_likelihood(controls, parameters, form):
    a, b, c, d = parameters
    y, se, t = controls[["log_rr", "se_log_rr", "true_log_rr"]].dropna().to_numpy().T
    return normal_log_likelihood(y - a - b * t, se**2 + bias_variance(c + d * t, form))


def bias_variance(spread, form):
    return {"sd": np.square, "variance": np.abs, "log-sd": lambda x: np.exp(2 * x)}[form](spread)


def normal_log_likelihood(error, variance):
    return -0.5 * np.sum(np.log(2 * np.pi * variance) + error**2 / variance)


def from_counts(target, comparator):
    """Negative controls whose arms have equal time, and their binomial likelihood profiles."""
    target, comparator = (np.asarray(events, float)[:, None] for events in (target, comparator))
    events, share = target + comparator, expit(GRID)
    with np.errstate(divide="ignore", invalid="ignore"):
        estimates = np.log(target / comparator), np.sqrt(1 / target + 1 / comparator)
        peak = xlogy(target, target / events) + xlogy(comparator, comparator / events)
    values = target * np.log(share) + comparator * np.log1p(-share) - peak
    profiles = LikelihoodProfile(GRID, values, target - events * share)
    return negatives(*(column.ravel() for column in estimates)), profiles

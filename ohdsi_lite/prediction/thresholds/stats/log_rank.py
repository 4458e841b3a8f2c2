"""The log-rank test, with the parts by group that lifelines does not give."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from ohdsi_lite.core import Integers
from ohdsi_lite.prediction.stats.follow_up import FollowUp


@dataclass(frozen=True)
class LogRank:
    groups: pd.DataFrame  # people, observed, expected, oe2_over_e, oe2_over_v
    chisq: float
    df: int
    p: float


def log_rank(people: FollowUp, group: Integers, groups: int) -> LogRank:
    """Groups are numbered from 0. One that is never at risk takes no degree of freedom."""
    leaving = np.array(
        [np.bincount(people.position[group == g], None, people.times.size) for g in range(groups)]
    )
    share = leaving[:, ::-1].cumsum(axis=1)[:, ::-1] / people.at_risk
    spread = people.events * (people.at_risk - people.events) / np.maximum(people.at_risk - 1, 1)
    covariance = np.diag(share @ spread) - (share * spread) @ share.T
    observed, expected = np.bincount(group[people.event], None, groups), share @ people.events
    gap, variance = observed - expected, (share * (1 - share)) @ spread
    table = pd.DataFrame(
        {
            "people": leaving.sum(axis=1),
            "observed": observed,
            "expected": expected,
            "oe2_over_e": gap**2 / np.where(expected > 0, expected, math.nan),
            "oe2_over_v": gap**2 / np.where(variance > 0, variance, math.nan),
        }
    )
    free = np.flatnonzero(variance > 0)[1:]
    if not free.size:
        return LogRank(table, math.nan, 0, math.nan)
    chisq = float(gap[free] @ np.linalg.solve(covariance[np.ix_(free, free)], gap[free]))
    return LogRank(table, chisq, free.size, float(chdtrc(free.size, chisq)))

"""Checks of a calibration: do the controls fit the model, and does it hold at every level?"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_ndtr, ndtr

from ohdsi_lite.core import Floats
from ohdsi_lite.stats.calibration.controls import Controls
from ohdsi_lite.stats.calibration.posterior import NullPosterior

OUTLIER_ALPHA = 0.05  # for the whole set of controls
OUTLIER_CANDIDATES = 30
NORMALITY_LIMIT = 1.035  # the 1% point of Stephens's modified Anderson-Darling statistic
NORMALITY_MIN_CONTROLS = 8
NORMALITY_MAX_SE = 0.5  # with fewer events, chance itself is far from normal


@dataclass(frozen=True)
class NullChecks:
    """Always judged with flat priors: a plug-in null would call too many controls outlying."""

    outliers: tuple[int, ...]  # positions of the rows
    non_normality: float  # NaN with too few controls

    @classmethod
    def of(cls, negatives: Controls) -> Self:
        null = NullPosterior.of(negatives).summary
        residuals = (negatives.log_rr - null.mean) / np.hypot(null.sd, negatives.se)
        candidates = np.argsort(-np.abs(residuals), kind="stable")[:OUTLIER_CANDIDATES]
        limit = OUTLIER_ALPHA / len(negatives)
        rows = [int(negatives.row[i]) for i in candidates if _p_by_the_rest(negatives, i) < limit]
        return cls(
            tuple(sorted(rows)), anderson_darling(residuals[negatives.se <= NORMALITY_MAX_SE])
        )

    @property
    def not_normal(self) -> bool:
        return self.non_normality > NORMALITY_LIMIT


def _p_by_the_rest(negatives: Controls, i: int) -> float:
    rest = NullPosterior.of(negatives.where(np.arange(len(negatives)) != i))
    scales = np.sqrt(rest.sds**2 + rest.mean_variances + negatives.se[i] ** 2)
    below = float(rest.weights @ ndtr((negatives.log_rr[i] - rest.means) / scales))
    return 2 * min(below, 1 - below)


def anderson_darling(values: Floats) -> float:
    """Against a normal distribution of unknown mean and SD, modified for the sample's size."""
    n = len(values)
    if n < NORMALITY_MIN_CONTROLS or not np.ptp(values):
        return math.nan
    z = np.sort((values - values.mean()) / values.std(ddof=1))
    statistic = -n - np.arange(1, 2 * n, 2) @ (log_ndtr(z) + log_ndtr(-z[::-1])) / n
    return float(statistic * (1 + 0.75 / n + 2.25 / n**2))


def share_below(p: Floats, alphas: Floats) -> Floats:
    """For each alpha, the share of the known p-values that are below it."""
    known = np.sort(p[~np.isnan(p)])
    return np.searchsorted(known, alphas) / (len(known) or math.nan)

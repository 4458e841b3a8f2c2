"""Pooling estimates that are normal with known standard errors."""

import math

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import ndtr, stdtr, stdtrit

from ohdsi_lite.core import Z_95, Floats
from ohdsi_lite.stats.meta.heterogeneity import (
    UNKNOWN,
    Heterogeneity,
    Span,
    cochran_q,
    typical_variance,
)
from ohdsi_lite.stats.meta.pooled import Method, Pooled


def pool_estimates(log_rr: Floats, se: Floats, method: Method) -> Pooled:
    """Of two sites or more, by any method but the Bayesian."""
    k, variances = len(log_rr), se**2
    heterogeneity = Heterogeneity(cochran_q(log_rr, variances), k - 1)
    if method == "fixed":
        tau2 = 0.0
    elif method.startswith("reml"):
        tau2 = _reml(log_rr, variances)
    else:
        tau2 = max(heterogeneity.q / (k - 1) - 1, 0) * typical_variance(variances)
    weights = 1 / (variances + tau2)
    mean, error = float(np.average(log_rr, weights=weights)), 1 / math.sqrt(weights.sum())
    if method.endswith("-hk"):
        # Unfloored, sites that agree by luck would give a narrower interval than a fixed effect.
        error = max(error, hartung_knapp_se(log_rr, variances + tau2))
        interval, p = t_interval(mean, error, k - 1), 2 * stdtr(k - 1, -abs(mean) / error)
    else:
        interval, p = (mean - Z_95 * error, mean + Z_95 * error), 2 * ndtr(-abs(mean) / error)
    spread = math.sqrt(tau2 + error**2)
    prediction = UNKNOWN if method == "fixed" else t_interval(mean, spread, k - 1)
    shares = tuple((weights / weights.sum()).tolist())
    return Pooled(
        method, k, mean, error, interval, float(p), tau2, heterogeneity, prediction, shares
    )


def hartung_knapp_se(log_rr: Floats, variances: Floats) -> float:
    return math.sqrt(cochran_q(log_rr, variances) / (len(log_rr) - 1) / np.sum(1 / variances))


def t_interval(centre: float, scale: float, df: float) -> Span:
    reach = scale * float(stdtrit(df, 0.975))
    return centre - reach, centre + reach


def _reml(log_rr: Floats, variances: Floats) -> float:
    """The likelihood can have two peaks, so a grid finds the higher one first."""

    def deviance(tau: float) -> float:
        total = variances + tau**2
        return np.log(total).sum() + np.log(np.sum(1 / total)) + cochran_q(log_rr, total)

    grid = np.append(0, np.ptp(log_rr) * np.geomspace(1e-4, 2, 60))
    best = int(np.argmin([deviance(tau) for tau in grid]))
    if best == 0:
        return 0.0
    around = grid[best - 1], grid[min(best + 1, len(grid) - 1)]
    return float(minimize_scalar(deviance, bounds=around, options={"xatol": 1e-10}).x ** 2)

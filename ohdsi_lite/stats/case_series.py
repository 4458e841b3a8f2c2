"""The power of a case series, and the stability of its events over time."""

import math

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from ohdsi_lite.core import Z_95, Floats
from ohdsi_lite.stats.power import Z_POWER

_LOG_RATIOS = np.linspace(0, math.log(10), 24)
_LARGEST_LOG_RATIO = 10.0


def case_series_mdrr(events: int, exposed_share: float) -> float:
    """Musonda's signed-root formula, from the exposed cases' events and share of time exposed."""
    if events == 0 or not 0 < exposed_share < 1:
        return math.inf

    def surplus(log_rr: float) -> float:
        total = 1 + exposed_share * math.expm1(log_rr)
        share = exposed_share * math.exp(log_rr) / total
        deviance = 2 * (share * log_rr - math.log(total))
        spread = log_rr * math.sqrt(share * (1 - share) / deviance)
        return math.sqrt(events * deviance) - Z_95 - Z_POWER * spread

    if surplus(_LARGEST_LOG_RATIO) < 0:
        return math.inf
    return math.exp(brentq(surplus, 1e-4, _LARGEST_LOG_RATIO))


def monthly_instability(observed: Floats, expected: Floats, limit: float) -> tuple[float, float]:
    """The ratio by which a month's events are above or below expectation, and the p-value of the
    likelihood-ratio test that it is no more than `limit`."""

    def loss(log_ratio: float) -> float:
        above = observed * log_ratio - expected * math.exp(log_ratio)
        below = -observed * log_ratio - expected * math.exp(-log_ratio)
        return -float(np.logaddexp(above, below).sum())

    # The likelihood can have two peaks, so a grid finds the higher one first.
    best = int(np.argmin([loss(log_ratio) for log_ratio in _LOG_RATIOS]))
    near = _LOG_RATIOS[np.clip([best - 1, best + 1], 0, _LOG_RATIOS.size - 1)]
    peak = minimize_scalar(loss, bounds=near, method="bounded")
    ratio = math.exp(peak.x)
    gain = max(loss(math.log(limit)) - peak.fun, 0.0) if ratio > limit else 0.0
    return ratio, math.erfc(math.sqrt(gain))

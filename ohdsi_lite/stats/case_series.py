"""The stability of a case series' events over time."""

import math

import numpy as np
from scipy.optimize import minimize_scalar

from ohdsi_lite.core import Floats

_LOG_RATIOS = np.linspace(0, math.log(10), 24)


def monthly_instability(observed: Floats, expected: Floats, limit: float) -> tuple[float, float]:
    """The ratio by which a month's events are above or below expectation, and the p-value of the
    likelihood-ratio test that it is `limit`."""

    def loss(log_ratio: float) -> float:
        above = observed * log_ratio - expected * math.exp(log_ratio)
        below = -observed * log_ratio - expected * math.exp(-log_ratio)
        return -float(np.logaddexp(above, below).sum())

    # The likelihood can have two peaks, so a grid finds the higher one first.
    best = int(np.argmin([loss(log_ratio) for log_ratio in _LOG_RATIOS]))
    near = _LOG_RATIOS[np.clip([best - 1, best + 1], 0, _LOG_RATIOS.size - 1)]
    peak = minimize_scalar(loss, bounds=near, method="bounded")
    ratio = math.exp(peak.x)
    gain = max(loss(math.log(limit)) - peak.fun, 0.0)
    return ratio, math.erfc(math.sqrt(gain))

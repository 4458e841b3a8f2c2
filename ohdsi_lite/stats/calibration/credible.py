"""Credible intervals for whatever follows from the null.

Each result has a last axis of three: the 2.5% point, the median and the 97.5% point.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import erf, ndtr

from ohdsi_lite.core import Z_95, Floats
from ohdsi_lite.stats.calibration.posterior import NullPosterior

SHARES = np.array([0.025, 0.5, 0.975])
FINE_NODES = 400  # a quantile needs finer cells than a mean does
BISECTIONS = 24
REACH = 6.0  # standard deviations that hold all of a normal distribution, as good as

# The mean of |Normal(z, 1)|, which from z = 8 on is z itself.
_Z = np.append(np.linspace(0, 8, 1601), 1e30)
_FOLDED = math.sqrt(2 / math.pi) * np.exp(-(_Z**2) / 2) + _Z * erf(_Z / math.sqrt(2))


def mean(null: NullPosterior) -> Floats:
    return _of_normals(null.weights, null.means, np.sqrt(null.mean_variances))


def sd(null: NullPosterior) -> Floats:
    return np.interp(SHARES, np.append(0, null.weights.cumsum()), null.sd_edges)


def ease(null: NullPosterior) -> Floats:
    scales = np.sqrt(null.mean_variances)

    def share_below(value: Floats) -> Floats:
        largest_mean = null.sds * np.interp(value[:, None] / null.sds, _FOLDED, _Z)
        return _share_within(largest_mean, null.means, scales) @ null.weights

    most = np.max(np.abs(null.means) + REACH * scales + null.sds)
    return _invert(share_below, np.zeros(3), np.full(3, most))


def p_values(null: NullPosterior, log_rr: float, se: float) -> tuple[Floats, Floats]:
    """For the two-sided p, and for the one-sided p against a raised risk."""
    total = np.hypot(null.sds, se)
    centres, scales = (log_rr - null.means) / total, np.sqrt(null.mean_variances) / total
    size = _invert(
        lambda z: _share_within(z[:, None], centres, scales) @ null.weights,
        np.zeros(3),
        np.full(3, np.max(np.abs(centres) + REACH * scales)),
    )
    return 2 * ndtr(-size[::-1]), ndtr(-_of_normals(null.weights, centres, scales)[::-1])


def significance_bounds(null: NullPosterior, se: Floats) -> Floats:
    """For the lower and the upper log ratio at which p is 0.05: axes are side and `se`."""
    reach = Z_95 * np.hypot(null.sds, se[:, None])
    centres = np.stack([null.means - reach, null.means + reach])
    return _of_normals(null.weights, centres, np.sqrt(null.mean_variances))


def _of_normals(weights: Floats, centres: Floats, scales: Floats) -> Floats:
    """Quantiles of mixtures, whose components lie along the last axis of `centres`."""
    centres = centres[..., None, :]
    return _invert(
        lambda value: ndtr((value[..., None] - centres) / scales) @ weights,
        (centres - REACH * scales).min(axis=-1).repeat(3, axis=-1),
        (centres + REACH * scales).max(axis=-1).repeat(3, axis=-1),
    )


def _share_within(size: Floats, centres: Floats, scales: Floats) -> Floats:
    share: Floats = ndtr((size - centres) / scales) - ndtr((-size - centres) / scales)
    return share


def _invert(share_below: Callable[[Floats], Floats], low: Floats, high: Floats) -> Floats:
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        short = share_below(middle) < SHARES
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return (low + high) / 2

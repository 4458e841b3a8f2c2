"""How much more the sites differ than chance allows."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtrc, chdtri

from ohdsi_lite.core import Z_95, Floats

Span = tuple[float, float]
UNKNOWN = (math.nan, math.nan)


@dataclass(frozen=True)
class Heterogeneity:
    """With one site, all is NaN."""

    q: float = math.nan
    df: int = 0

    @property
    def p(self) -> float:
        return float(chdtrc(self.df, self.q))

    @property
    def i2(self) -> float:
        return 0.0 if self.q <= self.df else 1 - self.df / self.q

    @property
    def i2_interval(self) -> Span:
        """Higgins and Thompson's, from the standard error of the logarithm of H."""
        q, k = self.q, self.df + 1
        if q > k:
            se = math.log(q / self.df) / 2 / (math.sqrt(2 * q) - math.sqrt(2 * k - 3))
        elif k > 2:
            se = math.sqrt((1 - 1 / (3 * (k - 2) ** 2)) / (2 * (k - 2)))
        else:
            return UNKNOWN
        h2, reach = max(q / self.df, 1), math.exp(2 * Z_95 * se)
        return max(1 - reach / h2, 0), 1 - 1 / (h2 * reach)


def cochran_q(log_rr: Floats, variances: Floats) -> float:
    return float(np.sum((log_rr - np.average(log_rr, weights=1 / variances)) ** 2 / variances))


def typical_variance(variances: Floats) -> float:
    weights = 1 / variances
    # Summed by pairs, since the usual difference of sums vanishes beside one dominant site.
    pairs = 2 * weights[1:] @ np.cumsum(weights)[:-1]
    return float((len(weights) - 1) * weights.sum() / pairs)


def q_profile(log_rr: Floats, variances: Floats) -> tuple[Span, Span]:
    """95% intervals of tau squared and of I squared: where the generalized Q is plausible."""

    def where_q_is(level: float) -> float:
        if cochran_q(log_rr, variances) <= level:
            return 0.0
        most = 2 * np.var(log_rr) * len(log_rr) / level
        return brentq(lambda t: cochran_q(log_rr, variances + t) - level, 0, most, xtol=1e-14)

    lower, upper = (where_q_is(chdtri(len(log_rr) - 1, tail)) for tail in (0.025, 0.975))
    typical = typical_variance(variances)
    return (lower, upper), (lower / (lower + typical), upper / (upper + typical))

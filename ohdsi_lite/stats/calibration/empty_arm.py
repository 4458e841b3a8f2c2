"""Exact and calibrated bounds where all informative events are in one arm.

The likelihood is then the chance that the other arm stays empty, which is the exact one-sided p.
A profile interval ends where that chance is still one in seven, so it is too short.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from ohdsi_lite.core import Floats, LikelihoodProfile
from ohdsi_lite.stats.calibration.model import Predictive, components
from ohdsi_lite.stats.metrics import ALPHA

EXACT_DROP = -math.log(ALPHA / 2)
_NORMAL = np.linspace(-8, 8, 129)
_SHARES = np.exp(-(_NORMAL**2) / 2) / np.exp(-(_NORMAL**2) / 2).sum()
_STRIDES = 0.25 * (1.2 ** np.arange(40) - 1) / 0.2


def exact_bound(profile: LikelihoodProfile, side: int) -> float:
    """The log ratio at which the chance is 2.5%. `side` is 1 for a lower bound, -1 for an upper.

    It follows the binomial likelihood with the height and slope of the nearest point of the grid.
    """
    drop = np.maximum(-profile.log_likelihood, 1e-300)
    near = np.argmin(np.abs(np.log(drop / EXACT_DROP)))
    ratio = min(max(side * profile.slope[near] / drop[near], 0.01), 1 - 1e-9)
    each = scipy.optimize.brentq(lambda fall: -math.expm1(-fall) / fall - ratio, 1e-12, 101)
    wanted = each * EXACT_DROP / drop[near]
    further = wanted - each + math.log(math.expm1(-wanted) / math.expm1(-each))
    return float(profile.log_rr[near] - side * further)


@dataclass(frozen=True)
class EmptyArm:
    side: int  # 1 if the events are the target's, so that the bound is a lower one; else -1
    bound: float  # the exact one, as a log ratio
    events: float = 1.0  # one, the least there can be, gives the largest p

    @property
    def p(self) -> float:
        return min(2 * float(self._chance(np.zeros(()))), 1.0)

    def calibrated_tail(self, model: Predictive, effect: float = 0.0) -> float:
        """The chance of the empty arm at a true log ratio, over the biases that may be added."""
        means, sds = components(model, effect)
        return float(
            model.weights @ self._chance(means[:, None] + sds[:, None] * _NORMAL) @ _SHARES
        )

    def calibrated_bound(self, model: Predictive) -> float:
        if model.mean_slope <= 0:
            return -self.side * math.inf
        inside = (self.bound + 4 * self.side - model.mean_intercept) / model.mean_slope
        # No effect is one of the steps, so that the bound agrees with the p-value.
        steps = np.unique(np.append(_STRIDES[1:], max(self.side * inside, _STRIDES[1])))
        for outside in inside - self.side * steps:
            if self.calibrated_tail(model, outside) < ALPHA / 2:
                return scipy.optimize.brentq(
                    lambda x: self.calibrated_tail(model, x) - ALPHA / 2, inside, outside
                )
            inside = outside
        return -self.side * math.inf

    def _chance(self, log_rr: Floats) -> Floats:
        """Binomial. Within the interval, unlike strata could raise it up to the Poisson's."""
        odds = np.exp(np.minimum(self.side * (self.bound - log_rr), 500))
        binomial = self.events * np.log1p(math.expm1(EXACT_DROP / self.events) * odds)
        chance: Floats = np.exp(-np.minimum(binomial, EXACT_DROP * odds))
        return chance

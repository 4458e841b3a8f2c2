"""The smallest ratio that a study would detect, at the 5% level with 80% power."""

import math
from dataclasses import dataclass
from typing import Self

import scipy
from scipy.special import betainc

from ohdsi_lite.core import Z_95, Floats
from ohdsi_lite.stats.compiled import kernel

Z_POWER = 0.8416212335729143
_LARGEST_EXPONENT = 700


def minimum_detectable_ratio(events: float, exposed_share: float) -> float:
    """Schoenfeld's formula. It uses the events of both arms together, so it reveals no effect."""
    information = events * exposed_share * (1 - exposed_share)
    if information <= ((Z_95 + Z_POWER) / _LARGEST_EXPONENT) ** 2:
        return math.inf
    return math.exp((Z_95 + Z_POWER) / math.sqrt(information))


@dataclass(frozen=True)
class ArmWeights:
    """An arm's weights, averaged over its time at risk. The defaults are those of no weighting."""

    mean: float = 1.0
    mean_square: float = 1.0
    # The weight of the people who carry the variance.
    heavy: float = 1.0

    @classmethod
    def of(cls, weights: Floats, time: Floats) -> Self:
        timed = time * weights
        squares, cubes = float(timed @ weights), float(timed @ weights**2)
        return cls.of_moments(time.sum(), timed.sum(), squares, cubes)

    @classmethod
    def of_moments(cls, time: float, weighted: float, squares: float, cubes: float) -> Self:
        """From the time at risk, summed as it is and by the weights' first three powers."""
        return cls(weighted / time, squares / time, float(cubes) / float(squares))

    def unit(self, total: float, squares: float) -> float:
        """The weight that counts as one event, from the events' summed weights and their squares.

        Heavy people who happen to have no event hide both risk and variance. So one heavy event
        is allowed for, much as in Fay and Feuer's interval for a weighted rate.
        """
        return (squares + self.heavy**2) / (total + self.heavy)

    def effective(self, events: float) -> float:
        """What so many events would be worth, if they fell without regard to weight."""
        return events * self.mean / self.unit(events * self.mean, events * self.mean_square)


@dataclass(frozen=True)
class Power:
    """A comparison as one binomial: each of `trials` events is the target's with chance `share`."""

    trials: float
    share: float
    target: ArmWeights = ArmWeights()
    comparator: ArmWeights = ArmWeights()

    @classmethod
    def of_sets(cls, events: Floats, share: Floats, *arms: ArmWeights) -> Self:
        """The binomial with the variance and skewness that these risk sets have under the null."""
        information = events * share * (1 - share)
        pooled = float(information @ share / information.sum())
        return cls(float(information.sum()) / (pooled * (1 - pooled)), pooled, *arms)

    def at(self, log_rr: float) -> float:
        """The chance that the interval lies above 1, smoothed over the steps of the count."""
        raised = self.trials / (1 + (1 / self.share - 1) * math.exp(-log_rr))
        target = self.target.effective(raised)
        comparator = self.comparator.effective(self.trials - raised)
        trials, null = target + comparator, target / (target + comparator * math.exp(log_rr))
        if null**trials > 0.025:  # not even an arm without events would be significant
            return 0.0
        needed = min(trials * _significant_share(trials, null) + 0.5, trials)
        return float(betainc(needed, trials - needed + 1, target / trials))

    def detectable_ratio(self) -> float:
        if not self.trials:
            return math.inf
        # Given the total, a larger ratio leaves the comparator fewer events: power can fall again.
        far = next((step for step in (0.5, 1, 1.5, 2, 2.5, 3, 5, 9) if self.at(step) > 0.8), None)
        if far is None:
            return math.inf
        return math.exp(
            scipy.optimize.brentq(lambda log_rr: self.at(log_rr) - 0.8, 0, far, xtol=1e-6)
        )


@kernel(error_model="numpy")
def _significant_share(trials: float, null: float) -> float:
    """The share above `null` at which the likelihood ratio is significant, by Newton's method."""
    low, high = null, 1.0
    seen = null + Z_95 * math.sqrt(null * (1 - null) / trials)
    for _ in range(100):
        if not low < seen < high:
            seen = (low + high) / 2
        more, fewer = math.log(seen / null), math.log((1 - seen) / (1 - null))
        excess = seen * more + (1 - seen) * fewer - Z_95**2 / (2 * trials)
        step = excess / (more - fewer)
        if not abs(step) > 1e-12:
            break
        low, high = (seen, high) if excess < 0 else (low, seen)
        seen -= step
    return seen


def effective_size(weights: Floats) -> float:
    """Kish's: how many people of equal weight would give a mean as precise."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0

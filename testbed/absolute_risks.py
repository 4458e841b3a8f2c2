"""Cohorts with unmeasured confounding and competing deaths, whose true absolute effects are known.

Frailty is not measured. It steers the treatment, kills, and moves each outcome by its own amount.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ohdsi_lite.stats import absolute
from ohdsi_lite.stats.survival import Arm

HORIZON = 365
MEASURES = ("risk", "time_lost")


@dataclass(frozen=True)
class FrailWorld:
    people: int = 4000
    controls: int = 30
    weighted: bool = False  # a measured cause steers the treatment too, and ATT weights undo it
    death_ratio: float = 1.0  # what the target does to the hazard of death


class FrailCohorts:
    def __init__(self, world, random):
        self.world, self.random, size = world, random, world.people
        self.frailty, self.measured = random.normal(size=(2, size)) * [[1], [world.weighted]]
        self.treated = random.random(size) < expit(0.5 * self.frailty + 0.6 * self.measured)
        # The score that leaves frailty out, by the usual approximation to its average.
        self.weights = np.where(self.treated, 1, np.exp(0.6 * self.measured / 1.043))
        self.dying = 0.15 / HORIZON * np.exp(0.6 * self.frailty)
        self.death = random.exponential(size=size) / self.dying / world.death_ratio**self.treated
        self.leaves = np.minimum(np.ceil(random.exponential(700, size)), 2 * HORIZON)
        self.rows = np.flatnonzero(self.treated), np.flatnonzero(~self.treated)

    def hazard(self, yearly):
        by_frailty = self.random.normal(0.4, 0.3)
        return yearly / HORIZON * np.exp(by_frailty * self.frailty + 0.3 * self.measured)

    def seen(self, hazard, ratio=1.0):
        """By measure, the target's proportion and the comparator's."""
        wait = self.random.exponential(size=hazard.size) / hazard / np.where(self.treated, ratio, 1)
        end = np.ceil(np.minimum(wait, self.death))
        time, ended = np.minimum(end, self.leaves).astype(int), end <= self.leaves
        event = ended & (wait < self.death)
        arms = [Arm(time[r], event[r], (ended & ~event)[r], self.weights[r]) for r in self.rows]
        return [a.proportion(HORIZON) for a in arms], [a.time_lost(HORIZON) for a in arms]

    def truth(self, hazard, ratio):
        """By measure, the difference that the target makes to its own people."""
        own, dying = hazard[self.treated], self.dying[self.treated]

        def both(event, death):
            either = event + death
            gone = -np.expm1(-either * HORIZON)
            lost = 1 - gone / -np.expm1(-either) / HORIZON
            return (event / either * [gone, lost]).mean(axis=1)

        return both(ratio * own, self.world.death_ratio * dying) - both(own, dying)

    def biases(self):
        yearly = np.exp(self.random.uniform(np.log(0.003), np.log(0.15), self.world.controls))
        found = []
        for pairs in zip(*(self.seen(self.hazard(each)) for each in yearly), strict=True):
            values, sizes = np.array([[(p.value, p.size) for p in pair] for pair in pairs]).T
            some = values.any(axis=0)
            fitted = absolute.fit_bias(
                values.T[some], sizes.T[some], [None] * some.sum(), "integrated"
            )
            found.append(absolute.bias_limits(fitted))
        return found


def coverage(world, questions, studies, seed=1):
    """By question (a yearly hazard and its ratio) and measure: the shares of uncalibrated and of
    calibrated intervals that cover the difference, and of studies with an arm without events."""
    random, found = np.random.default_rng(seed), []
    for _ in range(studies):
        cohorts = FrailCohorts(world, random)
        biases = cohorts.biases()
        for yearly, ratio in questions:
            hazard = cohorts.hazard(yearly)
            measured = cohorts.seen(hazard, ratio), cohorts.truth(hazard, ratio), biases
            for (target, other), truth, bias in zip(*measured, strict=True):
                sides = other.limits, absolute.without_bias(other, bias)
                gaps = [absolute.difference(target.limits, side) for side in sides]
                found.append(
                    [*(g.lb <= truth <= g.ub for g in gaps), not target.value * other.value]
                )
    return np.reshape(found, (studies, len(questions), len(MEASURES), 3)).mean(axis=0)

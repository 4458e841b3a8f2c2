"""Who is a case and who a control at a horizon, weighted for those who were lost before it."""

import math
from functools import cached_property

import numpy as np

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.prediction.stats.follow_up import FollowUp
from ohdsi_lite.prediction.stats.interval import Interval


class AtHorizon:
    """Cases had the event by the horizon. Controls died or were followed past it. Others weigh 0.

    Where more are censored at the horizon than followed past it, follow-up was cut there, and those
    who reach it are controls too. The horizon must not be past all follow-up.
    """

    def __init__(self, follow_up: FollowUp, horizon: float) -> None:
        self.follow_up, self.horizon = follow_up, horizon
        early = follow_up.time <= horizon
        self.case, self.died = follow_up.event & early, follow_up.death & early
        self.outlasted = ~early
        reached = follow_up.lost & (follow_up.time == horizon)
        self._cut = bool(np.count_nonzero(reached) > np.count_nonzero(self.outlasted))
        self.outlasted |= reached & self._cut
        self.control = self.outlasted | self.died
        self.weights = (self.case | self.died) / follow_up.followed
        for rows, part in follow_up.strata:
            chance = part.uncensored[self._losses(part)]
            self.weights[rows] += self.outlasted[rows] / (chance or math.inf)
        self.case_weights = self.weights * self.case
        self.observed = follow_up.risk_by(horizon)
        self.competing = bool(self.died.any())
        # Neither deaths nor strata, so that Kaplan-Meier's and Cox's methods apply as they are.
        self.plain = not (self.competing or follow_up.stratum.any())

    @classmethod
    def binary(cls, event: Flags) -> "AtHorizon":
        """An outcome without times is one that everybody is followed up to."""
        return cls(FollowUp(np.ones(event.size), event), 1.0)

    @cached_property
    def until_horizon(self) -> FollowUp:
        return self.follow_up.cut(self.horizon)

    @cached_property
    def death_risk(self) -> Interval:
        """Of dying by the horizon without the event."""
        if not self.competing:
            return Interval(0.0)
        people = self.follow_up.of_death()
        se = math.sqrt(np.square(people.risk_influence(self.horizon)).sum())
        return Interval.normal(people.risk_by(self.horizon), se).within(0, 1)

    @cached_property
    def pseudo_values(self) -> Floats:
        """What each person adds to the observed risk: an outcome that censoring does not hide."""
        return self.observed + self.case.size * self.follow_up.risk_influence(self.horizon)

    def influence(self, terms: Floats) -> Floats:
        """Each person's influence on the mean of weighted `terms`, the weights being estimated."""
        total, n = terms.copy(), terms.size
        for rows, people in self.follow_up.strata:
            losses, by_time = self._losses(people), np.bincount(people.position, terms[rows])
            later = (by_time.sum() - by_time[:losses].cumsum()) / people.at_risk[:losses]
            hazard = (people.censored / people.at_risk)[:losses]
            expected = np.append(0.0, np.cumsum(later * hazard))
            own = np.append(later, 0.0)[np.minimum(people.position, losses)] * people.lost
            total[rows] += own - expected[np.minimum(people.position + 1, losses)]
        return (total - total.mean()) / math.sqrt(n * (n - 1))

    def _losses(self, people: FollowUp) -> int:
        """The number of distinct times whose censorings are losses."""
        return int(np.searchsorted(people.times, self.horizon, "left" if self._cut else "right"))

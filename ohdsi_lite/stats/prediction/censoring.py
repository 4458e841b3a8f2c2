"""Who is a case and who a control at a horizon, weighted for those who were lost before it."""

import math
from functools import cached_property

import numpy as np

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.stats.prediction.follow_up import FollowUp


class AtHorizon:
    """Cases had the event by the horizon, and controls were followed past it. Others weigh 0.

    Where more are censored at the horizon than followed past it, follow-up was cut there, and those
    who reach it are controls too. The horizon must not be past all follow-up.
    """

    def __init__(self, follow_up: FollowUp, horizon: float) -> None:
        self.follow_up, self.horizon = follow_up, horizon
        self.case = follow_up.event & (follow_up.time <= horizon)
        self.control = follow_up.time > horizon
        # The number of distinct times whose censorings are losses.
        self._losses = follow_up.passed(horizon)
        reached = ~follow_up.event & (follow_up.time == horizon)
        if np.count_nonzero(reached) > np.count_nonzero(self.control):
            self.control |= reached
            self._losses -= 1
        self.case_weights = follow_up.event_weights * self.case
        self.control_weight = 1 / (follow_up.uncensored[self._losses] or math.inf)
        self.weights = self.case_weights + self.control * self.control_weight
        self.observed = follow_up.risk_by(horizon)

    @classmethod
    def binary(cls, event: Flags) -> "AtHorizon":
        """An outcome without times is one that everybody is followed up to."""
        return cls(FollowUp(np.ones(event.size), event), 1.0)

    @cached_property
    def until_horizon(self) -> FollowUp:
        return self.follow_up.cut(self.horizon)

    def influence(self, terms: Floats) -> Floats:
        """Each person's influence on the mean of weighted `terms`, the weights being estimated."""
        people, losses, n = self.follow_up, self._losses, terms.size
        by_time = np.bincount(people.position, terms)
        later = (by_time.sum() - by_time[:losses].cumsum()) / people.at_risk[:losses]
        expected = np.append(0.0, np.cumsum(later * (people.censored / people.at_risk)[:losses]))
        own = np.append(later, 0.0)[np.minimum(people.position, losses)] * ~people.event
        total = terms + own - expected[np.minimum(people.position + 1, losses)]
        return (total - total.mean()) / math.sqrt(n * (n - 1))

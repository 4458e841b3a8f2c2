"""Right-censored times, counted at each distinct time: Kaplan-Meier curves on arrays."""

import math
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ohdsi_lite.core import Z_95, Flags, Floats, Integers


class FollowUp:
    """People in any order. Those censored at an event's time are still at risk of it."""

    def __init__(self, time: Floats, event: Flags) -> None:
        self.time, self.event = time, event
        # `position` is each person's place among the distinct `times`.
        self.times, self.position = np.unique(time, return_inverse=True)
        leaving = np.bincount(self.position)
        self.events = np.bincount(self.position[event], minlength=self.times.size)
        self.censored = leaving - self.events
        self.at_risk = leaving[::-1].cumsum()[::-1]

    def __len__(self) -> int:
        return self.time.size

    def take(self, rows: Integers | Flags) -> "FollowUp":
        return FollowUp(self.time[rows], self.event[rows])

    def cut(self, horizon: float) -> "FollowUp":
        return FollowUp(np.minimum(self.time, horizon), self.event & (self.time <= horizon))

    def reverse(self) -> "FollowUp":
        """Its curve is that of censoring, and its median is the median follow-up."""
        return FollowUp(self.time, ~self.event)

    @cached_property
    def step(self) -> Integers:
        """Each person's turn to leave: by time, and events before censorings."""
        return 2 * self.position + ~self.event

    @cached_property
    def order(self) -> Integers:
        return np.argsort(self.step, kind="stable")

    @cached_property
    def survival(self) -> Floats:
        """Element k is survival after the first k distinct times."""
        return np.append(1.0, np.cumprod(1 - self.events / self.at_risk))

    def passed(self, time: float) -> int:
        """How many distinct times are at or before this one."""
        return int(np.searchsorted(self.times, time, side="right"))

    def risk_by(self, horizon: float) -> float:
        """The last value is carried forward."""
        return float(1 - self.survival[self.passed(horizon)])

    def risk_influence(self, horizon: float) -> Floats:
        """Each person's influence on `risk_by`. The squares sum to Greenwood's variance."""
        passed = self.passed(horizon)
        own = (self.event & (self.time <= horizon)) / self._left[self.position]
        expected = self._greenwood[np.minimum(self.position + 1, passed)]
        return self.survival[passed] * (own - expected)

    def kaplan_meier(self, times: ArrayLike) -> pd.DataFrame:
        """Columns time, survival, lb, ub (Greenwood's, on log survival) and at_risk."""
        times = np.asarray(times, dtype=np.float64)
        passed = np.searchsorted(self.times, times, side="right")
        survival, factor = self.survival[passed], np.exp(Z_95 * np.sqrt(self._greenwood[passed]))
        return pd.DataFrame(
            {
                "time": times,
                "survival": survival,
                "lb": survival / factor,
                "ub": np.minimum(survival * factor, 1),
                "at_risk": np.append(self.at_risk, 0)[np.searchsorted(self.times, times)],
            }
        )

    def median(self) -> float:
        """NaN if the curve stays above a half; the middle of a stretch that is exactly there."""
        reached, below = (self.times[self.survival[1:] < 0.5 + d] for d in (1e-12, -1e-12))
        if not reached.size:
            return math.nan
        return float(reached[0] + (below[0] if below.size else reached[0])) / 2

    @cached_property
    def _left(self) -> Floats:
        return np.where(self.at_risk > self.events, self.at_risk - self.events, np.inf)

    @cached_property
    def _greenwood(self) -> Floats:
        return np.append(0.0, np.cumsum(self.events / (self.at_risk * self._left)))

    @cached_property
    def uncensored(self) -> Floats:
        """Element k is the chance of not being censored in the first k distinct times.

        Events come before censorings at one time, which makes weighted shares equal Kaplan-Meier's.
        """
        return np.append(1.0, np.cumprod(1 - self.censored / self._left))

    @cached_property
    def event_weights(self) -> Floats:
        """One over the chance of being followed up to just before one's event; 0 without one."""
        return self.event / self.uncensored[self.position]

"""Right-censored times: their curves, and who is a case or a control at a horizon."""

import math
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ohdsi_lite.core import Z_95, Flags, Floats, Integers
from ohdsi_lite.stats.intervals import Interval
from ohdsi_lite.stats.survival import incidence

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples fill 0 to 1 evenly


class FollowUp:
    """People in any order. Those censored at an event's time are still at risk of it.

    `death` marks who died without the event. Risks are cumulative incidences, which without deaths
    are Kaplan-Meier's. Censoring need be independent only within each `stratum`, numbered from 0:
    a risk is then the mean of the strata's.
    """

    def __init__(
        self,
        time: Floats,
        event: Flags,
        death: Flags | None = None,
        stratum: Integers | None = None,
    ) -> None:
        self.time, self.event = time, event
        self.death = np.zeros(time.size, bool) if death is None else death
        self.stratum = np.zeros(time.size, np.int64) if stratum is None else stratum
        self.lost = ~(event | self.death)
        # `position` is each person's place among the distinct `times`.
        self.times, self.position = np.unique(time, return_inverse=True)
        leaving = np.bincount(self.position)
        self.events = np.bincount(self.position[event], minlength=self.times.size)
        self.deaths = np.bincount(self.position[self.death], minlength=self.times.size)
        self.censored = leaving - self.events - self.deaths
        self.at_risk = leaving[::-1].cumsum()[::-1]

    def __len__(self) -> int:
        return self.time.size

    def take(self, rows: Integers | Flags) -> "FollowUp":
        return FollowUp(self.time[rows], self.event[rows], self.death[rows], self.stratum[rows])

    def cut(self, horizon: float) -> "FollowUp":
        time, early = np.minimum(self.time, horizon), self.time <= horizon
        return FollowUp(time, self.event & early, self.death & early, self.stratum)

    def reverse(self) -> "FollowUp":
        """Its curve is that of censoring, and its median is the median follow-up."""
        return FollowUp(self.time, self.lost)

    def of_death(self) -> "FollowUp":
        """Its risk is that of dying without the event."""
        return FollowUp(self.time, self.death, self.event, self.stratum)

    def subdistribution(self) -> "FollowUp":
        """The dead stay at risk until they would have been lost, so hazards give the incidence.

        Those times are spread evenly over the censoring curve of each one's stratum.
        """
        if not self.death.any():
            return self
        time = self.time.copy()
        for rows, part in self.strata:
            dead = np.flatnonzero(part.death)
            levels = part.followed[dead] * ((np.arange(dead.size) + 1) * GOLDEN_RATIO % 1)
            ends = np.append(part.times, self.times[-1])
            time[np.arange(len(self))[rows][dead]] = ends[
                np.searchsorted(-part.uncensored[1:], -levels)
            ]
        return FollowUp(time, self.event)

    @property
    def strata(self) -> "list[tuple[Integers | slice, FollowUp]]":
        """The rows of each stratum, and its people."""
        return self._apart or [(slice(None), self)]

    @cached_property
    def _apart(self) -> "list[tuple[Integers | slice, FollowUp]]":
        if not self.stratum.any():
            return []
        parts = (np.flatnonzero(self.stratum == each) for each in np.unique(self.stratum))
        return [(i, FollowUp(self.time[i], self.event[i], self.death[i])) for i in parts]

    @cached_property
    def step(self) -> Integers:
        """Each person's turn to leave: by time, and events, then deaths, then censorings."""
        return 3 * self.position + ~self.event + self.lost

    @cached_property
    def order(self) -> Integers:
        return np.argsort(self.step, kind="stable")

    @cached_property
    def survival(self) -> Floats:
        """Element k is one less the risk after the first k distinct times, whatever the strata."""
        if not self.deaths.any():
            return self._alive
        return 1 - np.append(0.0, np.cumsum(self._alive[:-1] * self.events / self.at_risk))

    def passed(self, time: float) -> int:
        """How many distinct times are at or before this one."""
        return int(np.searchsorted(self.times, time, side="right"))

    def risk_by(self, horizon: float) -> float:
        """The last value is carried forward."""
        return sum(
            len(part) / len(self) * float(1 - part.survival[part.passed(horizon)])
            for _, part in self.strata
        )

    def risk_influence(self, horizon: float) -> Floats:
        """Each person's influence on `risk_by`. Without deaths, it gives Greenwood's variance."""
        order, early, influence = self.order, self.time <= horizon, np.empty(len(self))
        case, ended = (self.event & early)[order], (~self.lost & early)[order]
        influence[order] = incidence(case, ended, self.stratum[order], np.ones(len(self)))[1]
        return influence

    def kaplan_meier(self, times: ArrayLike) -> pd.DataFrame:
        """Columns time, survival (one less the risk), lb, ub (on its log) and at_risk."""
        times = np.asarray(times, dtype=np.float64)
        shares = np.array([len(part) / len(self) for _, part in self.strata])
        each, variances = np.stack([part._curve(times) for _, part in self.strata], axis=1)
        survival = shares @ each
        variance = shares**2 @ variances + shares @ (each - survival) ** 2 / len(self)
        factor = np.exp(Z_95 * np.sqrt(variance) / np.where(survival > 1e-12, survival, np.inf))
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

    def _curve(self, times: Floats) -> Floats:
        """Survival and its variance by the delta method, which is quadratic in the survival."""
        passed = np.searchsorted(self.times, times, side="right")
        now, then = self.survival[passed], self.survival[1:]
        rise = -np.diff(self.survival) / self.at_risk
        greenwood = (self.events + self.deaths) / (self.at_risk * self._left)
        own = rise * self._alive[:-1] * (1 - self.events / self.at_risk)
        terms = own - 2 * rise * then + greenwood * then**2, rise - greenwood * then, greenwood
        a, b, c = (np.append(0.0, np.cumsum(each))[passed] for each in terms)
        return np.array([now, np.maximum(a + 2 * b * now + c * now**2, 0)])

    @cached_property
    def _alive(self) -> Floats:
        return np.append(1.0, np.cumprod(1 - (self.events + self.deaths) / self.at_risk))

    @cached_property
    def _left(self) -> Floats:
        left = self.at_risk - self.events - self.deaths
        return np.where(left > 0, left, np.inf)

    @cached_property
    def uncensored(self) -> Floats:
        """Element k is the chance of not being censored in the first k distinct times.

        Events come before censorings at one time, which makes weighted shares equal Kaplan-Meier's.
        """
        return np.append(1.0, np.cumprod(1 - self.censored / self._left))

    @cached_property
    def followed(self) -> Floats:
        """Each person's chance, in their stratum, of being followed to just before their end."""
        chance = np.empty(len(self))
        for rows, part in self.strata:
            chance[rows] = part.uncensored[part.position]
        return chance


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

"""The risks of weighted arms over time, where death competes, and the difference between them."""

import math

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Flags, Floats, Integers
from ohdsi_lite.stats.absolute import Proportion, difference
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.power import ArmWeights
from ohdsi_lite.stats.risk_sets import sum_by

# A curve that rests on fewer people says little, and its interval does not show it.
MIN_AT_RISK = 10
# Of a horizon, what is lost by those events that carry the variance, if they fall evenly.
_HEAVY_LOSS = 0.75


def aalen_johansen(
    time: Floats | Integers, event: Flags, competing: Flags, weights: Floats, horizon: float
) -> tuple[float, Floats]:
    """The risk of the event by `horizon`, and each person's influence on it.

    The root of the summed squared influences is the standard error, with the weights taken as
    known. Without competing events the risk is one minus Kaplan-Meier's survival.
    """
    ended, influence = (event | competing) & (time <= horizon), np.empty(time.size)
    order = np.lexsort((~ended, time))
    people = (ended & event)[order], ended[order], np.zeros(time.size, np.int64)
    risk, influence[order] = incidence(*people, weights[order].astype(np.float64))
    return min(risk, 1.0), influence


@kernel()
def incidence(
    case: Flags | Floats, ended: Flags, stratum: Integers, weights: Floats
) -> tuple[float, Floats]:
    """The Aalen-Johansen risk of people in their order of leaving, and each one's influence on it.

    `ended` marks cases and deaths. Taken one at a time, ties give the same as taken together.
    Where `case` holds what each event costs, the result is the mean cost.
    """
    strata, influence = stratum.max() + 1, np.empty(case.size)
    size, risk, at_risk = np.zeros(strata), np.zeros(strata), np.empty(case.size)
    for i in range(case.size - 1, -1, -1):  # the risk of those who are left, from the end
        s = stratum[i]
        size[s] += weights[i]
        if ended[i]:
            at_risk[i], influence[i] = size[s], (case[i] - risk[s]) / size[s]
            risk[s] += weights[i] * influence[i]
    total = size.sum()
    mean = (size / total * risk).sum()
    alive, expected = size / total, (mean - risk) / total
    for i in range(case.size):
        s, own = stratum[i], 0.0
        if ended[i]:
            own = alive[s] * influence[i]
            expected[s] += own * weights[i] / at_risk[i]
            alive[s] *= 1 - weights[i] / at_risk[i]
        influence[i] = weights[i] * (own - expected[s])
    return mean, influence


class Arm:
    """The follow-up of one arm. `died` marks those who died before they had the event."""

    def __init__(self, time: Integers, event: Flags, died: Flags, weights: Floats) -> None:
        # People who end alike on one day differ only in weight, and a curve asks for many days.
        # On each day the censored leave last.
        cell = 3 * time.astype(np.int64) + 2 - 2 * event - died
        people = np.bincount(cell)
        ends = np.flatnonzero(people)
        self._day, self._event, self._died = ends // 3, ends % 3 == 0, ends % 3 == 1
        self._people, self._total = people[ends], sum_by(cell, weights)[ends]
        self._squares = sum_by(cell, weights**2)[ends]
        self._spread = ArmWeights.of(weights, time.astype(np.float64))

    def at_risk(self, day: int) -> int:
        return int(self._people[self._day >= day].sum())

    def events(self, day: int) -> int:
        return int(self._people[self._event & (self._day <= day)].sum())

    def mean(self, day: int, *, of_death: bool = False, lost: bool = False) -> tuple[float, float]:
        """The risk by `day`, or the share of the time to it that is `lost`, with its variance."""
        ended = (self._event | self._died) & (self._day <= day)
        cost = 1.0 * (ended & (self._died if of_death else self._event))
        if lost:
            cost *= 1 - self._day / day
        mean, influence = incidence(cost, ended, np.zeros(ended.size, np.int64), self._total)
        return min(mean, 1.0), float((influence / self._total) ** 2 @ self._squares)

    def risk(self, day: int, *, of_death: bool = False) -> tuple[float, float]:
        """With its variance, which under unequal weights allows for a heavy event not yet seen."""
        risk, variance = self.mean(day, of_death=of_death)
        if (seen := (self._died if of_death else self._event) & (self._day <= day)).any():
            total, squares = self._total[seen].sum(), self._squares[seen].sum()
            variance *= max(self._spread.unit(total, squares) * total / squares, 1)
        return risk, variance

    def proportion(self, day: int, *, of_death: bool = False) -> Proportion:
        """The risk, with the effective number of people."""
        risk, variance = self.risk(day, of_death=of_death)
        if 0 < risk < 1 - 1e-12 and variance > 0:
            return Proportion(risk, risk * (1 - risk) / variance)
        return Proportion(risk, self._size_without_events(day))

    def time_lost(self, day: int) -> Proportion:
        """The restricted mean time lost, as a share of the time to `day`.

        A few late events lose little and vary little, so an early one not yet seen is allowed for.
        """
        share, variance = self.mean(day, lost=True)
        heavy = _HEAVY_LOSS / self._size_without_events(day // 2)
        unit = max(variance / share if share else 0.0, (variance + heavy**2) / (share + heavy))
        return Proportion(share, (1 - share) / unit)

    def _size_without_events(self, day: int) -> float:
        there, spread = self._day >= day, self._spread
        kish = self._total[there].sum() ** 2 / self._squares[there].sum()
        return float(kish * spread.mean_square / (spread.mean * spread.heavy))

    def curve(self, days: Integers) -> pd.DataFrame:
        """The share without the event on `days`, with a 95% log-log band, and death's risk."""
        risk, variance = np.transpose([self.risk(day) for day in days])
        survival = 1 - risk
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            power = np.exp(Z_95 * np.sqrt(variance) / (survival * -np.log(survival)))
            lower, upper = survival**power, survival ** (1 / power)
        table = pd.DataFrame({"day": days, "survival": survival, "lb": lower, "ub": upper})
        return table.assign(
            death_risk=[self.risk(day, of_death=True)[0] for day in days],
            at_risk=[self.at_risk(day) for day in days],
            events=[int(self._people[self._event & (self._day <= day)].sum()) for day in days],
        )


def risk_difference(
    target: Arm, comparator: Arm, day: int, *, of_death: bool = False
) -> dict[str, float]:
    """Each arm's risk by `day`, and their difference with Newcombe's 95% interval.

    A day that too few people of an arm reach has no values.
    """
    names = ("target_risk", "comparator_risk", "difference", "lb", "ub")
    if min(target.at_risk(day), comparator.at_risk(day)) < MIN_AT_RISK:
        return dict.fromkeys(names, math.nan)
    first, second = (arm.proportion(day, of_death=of_death).limits for arm in (target, comparator))
    gap = difference(first, second)
    values = first.estimate, second.estimate, gap.estimate, gap.lb, gap.ub
    return dict(zip(names, values, strict=True))


def had_nobody_died(time: Integers, died: Flags) -> Floats:
    """Weights under which those who left alive stand for the dead too: the reverse Kaplan-Meier.

    Follow-up so weighted is the same however many die.
    """
    return ~died / staying(time, died, first=np.zeros_like(died))


def staying(time: Integers | Floats, leaving: Flags, *, first: Flags) -> Floats:
    """For each person, the Kaplan-Meier chance of not `leaving` before their own day.

    Those marked `first` end ahead of the leavers of their day.
    """
    place = np.unique(time, return_inverse=True)[1]
    at_risk = np.bincount(place)[::-1].cumsum()[::-1] - sum_by(place, 1.0 * first)
    stays = np.cumprod(1 - sum_by(place, 1.0 * leaving) / np.maximum(at_risk, 1))
    return np.append(1.0, stays)[place]

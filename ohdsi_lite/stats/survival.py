"""The risks of weighted arms over time, where death competes, and the difference between them."""

import math

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.intervals import wilson_limits
from ohdsi_lite.stats.power import ArmWeights, effective_size
from ohdsi_lite.stats.risk_sets import sum_by

# A curve that rests on fewer people says little, and its interval does not show it.
MIN_AT_RISK = 10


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
    case: Flags, ended: Flags, stratum: Integers, weights: Floats
) -> tuple[float, Floats]:
    """The Aalen-Johansen risk of people in their order of leaving, and each one's influence on it.

    `ended` marks cases and deaths. Taken one at a time, ties give the same as taken together.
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
        self._time, self._weights = time, weights
        # People who end alike on one day differ only in weight, and a curve asks for many days.
        ends, cell = np.unique(3 * time + event + 2 * died, return_inverse=True)
        self._day, self._event, self._died = ends // 3, ends % 3 == 1, ends % 3 == 2
        self._people, self._total = np.bincount(cell), sum_by(cell, weights)
        self._squares = sum_by(cell, weights**2)
        self._spread = ArmWeights.of(weights, time.astype(np.float64))

    def at_risk(self, day: int) -> int:
        return int(self._people[self._day >= day].sum())

    def risk(self, day: int, *, of_death: bool = False) -> tuple[float, float]:
        """With its variance, which under unequal weights allows for a heavy event not yet seen."""
        event, other = (self._died, self._event) if of_death else (self._event, self._died)
        risk, influence = aalen_johansen(self._day, event, other, self._total, day)
        variance = float((influence / self._total) ** 2 @ self._squares)
        if (seen := event & (self._day <= day)).any():
            total, squares = self._total[seen].sum(), self._squares[seen].sum()
            variance *= max(self._spread.unit(total, squares) * total / squares, 1)
        return risk, variance

    def limits(self, day: int, *, of_death: bool = False) -> tuple[float, float, float]:
        """The risk, with Wilson's interval on the effective number of people."""
        risk, variance = self.risk(day, of_death=of_death)
        if 0 < risk < 1 - 1e-12 and variance > 0:
            size = risk * (1 - risk) / variance
        else:
            still_there = effective_size(self._weights[self._time >= day])
            size = still_there * self._spread.mean_square / (self._spread.mean * self._spread.heavy)
        lb, ub = wilson_limits(risk, size)
        return risk, float(lb), float(ub)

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
    (first, first_lb, first_ub), (second, second_lb, second_ub) = (
        arm.limits(day, of_death=of_death) for arm in (target, comparator)
    )
    lb = first - second - math.hypot(first - first_lb, second_ub - second)
    ub = first - second + math.hypot(first_ub - first, second - second_lb)
    return dict(zip(names, (first, second, first - second, lb, ub), strict=True))

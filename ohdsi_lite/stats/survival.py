"""The risks of weighted arms over time, where death competes, and the difference between them."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ohdsi_lite.core import Z_95, Flags, Floats, Integers
from ohdsi_lite.stats.absolute import Proportion, difference
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.power import ArmWeights
from ohdsi_lite.stats.risk_sets import sum_by

# A curve that rests on fewer people says little, and its interval does not show it.
MIN_AT_RISK = 10
# Of a horizon, what is lost by those events that carry the variance, if they fall evenly.
_HEAVY_LOSS = 0.75
_EVENT, _DEATH, _CENSORED = 0, 1, 2
_PEOPLE, _TOTAL, _SQUARES = 0, 1, 2
_SEEN = 2  # where those three start in a row of `_by_days`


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


class _Cells(NamedTuple):
    """Those who end alike on one day, in their order of leaving."""

    day: Integers
    kind: Integers
    # People, their weights and the weights' squares: of the cell, and of it with all later ones.
    sums: Floats
    left: Floats


class Arm:
    """The follow-up of one arm. `died` marks those who died before they had the event."""

    def __init__(
        self,
        time: Integers,
        event: Flags,
        died: Flags,
        weights: Floats,
        rows: Integers | None = None,
    ) -> None:
        """The arm has these `rows`, or all."""
        # People who end alike on one day differ only in weight, and a curve asks for many days.
        # On each day the censored leave last.
        time, weights = time.astype(np.int64, copy=False), weights.astype(np.float64, copy=False)
        rows, moments = np.arange(time.size) if rows is None else rows, np.empty(4)
        self._cells = _Cells(*_tally(time, event, died, weights, rows, moments))
        self._spread = ArmWeights.of_moments(*moments)
        self._found: dict[tuple[int, int, bool], list[float]] = {}

    def at_risk(self, day: int) -> int:
        return int(self._cells.left[self._cells.day.searchsorted(day), _PEOPLE])

    def events(self, day: int) -> int:
        return int(self._by(day, _EVENT)[_SEEN + _PEOPLE])

    def _by(self, day: int, kind: int, *, lost: bool = False) -> list[float]:
        if (key := (day, kind, lost)) not in self._found:
            self._found[key] = _by_days(self._cells, np.array([day]), kind, lost)[0].tolist()
        return self._found[key]

    def mean(self, day: int, *, of_death: bool = False, lost: bool = False) -> tuple[float, float]:
        """The risk by `day`, or the share of the time to it that is `lost`, with its variance."""
        mean, variance, *_ = self._by(day, _DEATH if of_death else _EVENT, lost=lost)
        return mean, variance

    def risk(self, day: int, *, of_death: bool = False) -> tuple[float, float]:
        """With its variance, which under unequal weights allows for a heavy event not yet seen."""
        found = self._by(day, _DEATH if of_death else _EVENT)
        return found[0], self._widened(*found[1:])

    def _widened(self, variance: float, events: float, total: float, squares: float) -> float:
        return variance * (
            max(self._spread.unit(total, squares) * total / squares, 1) if events else 1
        )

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
        _, total, squares = self._cells.left[self._cells.day.searchsorted(day)]
        kish, spread = total**2 / squares, self._spread
        return float(kish * spread.mean_square / (spread.mean * spread.heavy))

    def curve(self, days: Integers) -> pd.DataFrame:
        return pd.DataFrame(self.curve_columns(days))

    def curve_columns(self, days: Integers) -> dict[str, NDArray[Any]]:
        """The share without the event on rising `days`, its 95% log-log band, and death's risk."""
        days = np.asarray(days, np.int64)
        found, cells = _by_days(self._cells, days, _EVENT, False), self._cells
        survival = 1 - found[:, 0]
        variance = [self._widened(*each) for each in found[:, 1:].tolist()]
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            power = np.exp(Z_95 * np.sqrt(variance) / (survival * -np.log(survival)))
            lower, upper = survival**power, survival ** (1 / power)
        return {"day": days, "survival": survival, "lb": lower, "ub": upper} | {
            "death_risk": _by_days(cells, days, _DEATH, False)[:, 0],
            "at_risk": cells.left[cells.day.searchsorted(days), _PEOPLE].astype(np.int64),
            "events": found[:, _SEEN + _PEOPLE].astype(np.int64),
        }


@kernel()
def _tally(
    time: Integers, event: Flags, died: Flags, weights: Floats, rows: Integers, moments: Floats
) -> tuple[Integers, Integers, Floats, Floats]:
    """The cells; and in `moments`, the summed time by powers 0 to 3 of the weight."""
    latest = 0
    for i in range(time.size):
        latest = time[i] if time[i] > latest else latest
    every = np.zeros((3 * latest + 3, 3))
    days = timed = squares = cubes = 0.0
    for i in rows:
        cell, weight = 3 * time[i] + 2 - 2 * event[i] - died[i], weights[i]
        every[cell, _PEOPLE] += 1
        every[cell, _TOTAL] += weight
        every[cell, _SQUARES] += weight**2
        days, timed = days + time[i], timed + time[i] * weight
        squares, cubes = squares + time[i] * weight**2, cubes + time[i] * weight**3
    moments[0], moments[1], moments[2], moments[3] = days, timed, squares, cubes
    places, count = np.empty(len(every) + 1, np.int64), 0
    for cell in range(len(every)):
        places[count] = cell
        count += every[cell, _PEOPLE] > 0
    day, kind = np.empty(count, np.int64), np.empty(count, np.int64)
    sums, left = np.empty((count, 3)), np.zeros((count + 1, 3))
    for k in range(count - 1, -1, -1):
        day[k], kind[k] = places[k] // 3, places[k] % 3
        for column in range(3):
            sums[k, column] = every[places[k], column]
            left[k, column] = left[k + 1, column] + sums[k, column]
    return day, kind, sums, left


@kernel(error_model="numpy")
def _by_days(cells: _Cells, days: Integers, kind: int, lost: bool) -> Floats:
    """For rising days, what `incidence` gives: the mean and its variance. Then the events' sums.

    A unit of weight has the influence `a - b * mean`, where a and b are fixed once it has left. So
    running sums give the variance at every day in one pass. Time `lost` takes a single day.
    """
    found, k = np.zeros((days.size, _SEEN + 3)), 0
    alive, mean, a_shared, b_shared, aa, ab, bb = 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    people = total = squares = 0.0
    for d in range(days.size):
        while k < cells.day.size and cells.day[k] <= days[d]:
            weight, square, a, b = cells.sums[k, _TOTAL], cells.sums[k, _SQUARES], 0.0, 0.0
            if cells.kind[k] != _CENSORED:
                size, rest = cells.left[k, _TOTAL], cells.left[k + 1, _TOTAL]
                if cells.kind[k] == kind:
                    a = alive / size * (1 - cells.day[k] / days[d] if lost else 1.0)
                    people += cells.sums[k, _PEOPLE]
                    mean, total, squares = mean + a * weight, total + weight, squares + square
                b = 1 / rest if rest > 0 else 0.0
                a += b * mean
                a_shared, b_shared = a_shared + a * weight / size, b_shared + b * weight / size
                alive *= rest / size
            a, b = a - a_shared, b - b_shared
            aa, ab, bb = aa + square * a * a, ab + square * a * b, bb + square * b * b
            k += 1
        variance = aa - 2 * mean * ab + mean**2 * bb
        variance += cells.left[k, _SQUARES] * (a_shared - b_shared * mean) ** 2
        found[d, 0], found[d, 1] = min(mean, 1.0), variance if variance > 1e-13 * aa else 0.0
        found[d, _SEEN + _PEOPLE], found[d, _SEEN + _TOTAL] = people, total
        found[d, _SEEN + _SQUARES] = squares
    return found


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

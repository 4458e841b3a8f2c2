"""One likelihood for Cox, conditional logistic and conditional Poisson models.

Each sets events against the members of a risk set. With one binary exposure a set is four numbers.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ohdsi_lite.core import Estimate, Flags, Floats, Integers, LikelihoodProfile
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.profile import DROP_95, GRID, Likelihood, maximise

NO_EVENT = "There is no event in the time at risk."
_NEWTON_STEPS = 40
_FARTHEST = 20.0  # a log ratio beyond this is left to the general search


@dataclass(frozen=True)
class RiskSets:
    """A row for each set; column 0 is unexposed and column 1 exposed."""

    events: Floats
    size: Floats

    def estimate(self) -> Estimate:
        if not self.events.any():
            return Estimate(reason=NO_EVENT)
        values, slopes = np.empty((2, GRID.size))
        peak, lower, upper = _maximise(*self._terms(), GRID, values, slopes)
        if math.isnan(lower + upper):
            return maximise(self.likelihood())
        return Estimate(peak, lower, upper, LikelihoodProfile(GRID, values, slopes))

    @property
    def informative(self) -> Flags:
        events, size = self.events.T, self.size.T
        return (np.minimum(size[0], size[1]) > 0) & (events[0] + events[1] > 0)

    def likelihood(self) -> Likelihood:
        terms = self._terms()
        return lambda log_rr: _likelihood(math.exp(log_rr), *terms)

    def _terms(self) -> tuple[Floats, Floats, Floats]:
        """Each informative set's odds of being exposed, and its events with and without."""
        rows = np.flatnonzero(self.informative)
        events, size = self.events.T, self.size.T
        return size[1][rows] / size[0][rows], events[1][rows], events[0][rows]

    def exact_likelihood(self) -> Likelihood:
        """For sizes that count people, each of whom is a case or is not."""
        events, size = self.events[self.informative], self.size[self.informative]
        return lambda log_rr: _exact_likelihood(math.exp(log_rr), events, size)


def sum_by(group: Integers, values: Floats | Integers, groups: int = 0) -> Floats:
    return np.bincount(group, values, groups).astype(np.float64, copy=False)


def grouped_sets(
    strata: Integers, exposed: Flags, events: Integers | Floats, size: Floats
) -> RiskSets:
    """A set for each stratum. `size` is person-time, or 1 a person for conditional logistic."""
    cell = 2 * strata.astype(np.int64) + exposed
    cells = 2 * (int(strata.max(initial=0)) + 1)
    return RiskSets(*(sum_by(cell, values, cells).reshape(-1, 2) for values in (events, size)))


@dataclass(frozen=True)
class EventTimes:
    """The risk sets of a Cox model: one for each stratum and time at which there is an event.

    Ties are Breslow's, and a person censored at an event time is still at risk then.
    """

    # For each person, the last set that they belong to; -1 if none.
    last_set: Integers
    # For each set, whether it is the first of its stratum.
    opens_stratum: Flags

    @classmethod
    def of(cls, time: Floats | Integers, event: Flags, strata: Integers | None) -> "EventTimes":
        times = np.unique(time[event])
        width = times.size + 1
        group = np.zeros(time.size, np.int64) if strata is None else strata.astype(np.int64)
        place = group * width + _count_up_to(times, time)
        sets = np.unique(place[event])
        set_group = np.append(sets // width, -1)
        last = _count_up_to(sets, place) - 1
        last[set_group[last] != group] = -1
        return cls(last, np.diff(set_group[:-1], prepend=-1) != 0)

    def sum_over_members(self, values: Floats) -> Floats:
        """For each set, the column sums of `values` over the people at risk."""
        return _sum_over_members(self.last_set, self.opens_stratum, values)

    def sum_over_sets(self, values: Floats) -> Floats:
        """For each person, the sum of `values` over the sets that they belong to."""
        return np.append(_running_sums(self.opens_stratum, values), 0.0)[self.last_set]

    def sum_over_events(self, event: Flags, values: Floats) -> Floats:
        return sum_by(self.last_set[event], values[event], self.opens_stratum.size)


@dataclass(frozen=True)
class SubdistributionTimes(EventTimes):
    """Fine and Gray's risk sets. The dead stay in the later sets of their stratum, for as much as
    their chance of still being followed had they lived."""

    # For each person, the first set after their death, or -1; and their chance of being followed
    # until then. For each set, the chance of being followed until its time.
    next_set: Integers
    followed: Floats
    set_followed: Floats

    @classmethod
    def with_deaths(
        cls,
        time: Floats | Integers,
        event: Flags,
        strata: Integers | None,
        died: Flags,
        followed: Floats,
    ) -> "SubdistributionTimes":
        times = EventTimes.of(time, event, strata)
        group = np.zeros(time.size, np.int64) if strata is None else strata
        sets, own = times.opens_stratum.size, times.last_set[event]
        set_group, set_followed = np.full(sets + 1, -1), np.empty(sets)
        set_group[own], set_followed[own] = group[event], followed[event]
        first = np.searchsorted(set_group[:-1], group)
        following = np.where(times.last_set < 0, first, times.last_set + 1)
        following[~died | (set_group[following] != group)] = -1
        return cls(times.last_set, times.opens_stratum, following, followed, set_followed)

    def sum_over_members(self, values: Floats) -> Floats:
        dead, sets = np.flatnonzero(self.next_set >= 0), self.opens_stratum.size
        kept = values[dead].T / self.followed[dead]
        joining = (sum_by(self.next_set[dead], column, sets) for column in kept)
        staying = np.column_stack([_running_sums(self.opens_stratum, each) for each in joining])
        return super().sum_over_members(values) + staying * self.set_followed[:, None]

    def sum_over_sets(self, values: Floats) -> Floats:
        closes = np.roll(self.opens_stratum, -1)[::-1].copy()
        later = _running_sums(closes, (values * self.set_followed)[::-1].copy())[::-1]
        return super().sum_over_sets(values) + np.append(later, 0.0)[self.next_set] / self.followed


def _count_up_to(distinct: NDArray[Any], limits: NDArray[Any]) -> Integers:
    """How many of the sorted values, each of which is among the limits, are at most each limit."""
    if limits.dtype.kind == "i" and limits.size and limits.min() >= 0:
        width = int(limits.max()) + 1
        if width <= limits.size:  # many people share few days, and a table beats a search
            return np.bincount(distinct, minlength=width).cumsum()[limits]
    return np.searchsorted(distinct, limits, side="right")


def cox_sets(times: EventTimes, event: Flags, exposed: Flags, weights: Floats | None) -> RiskSets:
    by_arm = np.column_stack([~exposed, exposed]).astype(np.float64)
    if weights is not None:
        by_arm *= weights[:, None]
    events = np.column_stack([times.sum_over_events(event, arm) for arm in by_arm.T])
    return RiskSets(events, times.sum_over_members(by_arm))


def counted_cox_sets(
    days: Integers, events: Integers, exposed: Flags, strata: Integers | None
) -> RiskSets:
    """As `cox_sets`, in one pass, for people without weights who are followed for whole days."""
    days, cases = days.astype(np.int64, copy=False), np.flatnonzero(events != 0)
    strata = (
        np.zeros(days.size, np.int64) if strata is None else strata.astype(np.int64, copy=False)
    )
    width = int(days[cases].max(initial=0)) + 1
    ordered = np.sort(2 * (strata[cases] * width + days[cases]) + exposed[cases])
    sets, found = _sets_of_cases(ordered)
    size, count = np.zeros((sets.size + 1, 2)), int(strata.max(initial=0)) + 1
    # Where many people share few days, a table beats a search.
    count_last = _last_by_table if count * width <= 4 * days.size else _last_by_search
    count_last(days, exposed, strata, count, sets, width, size)
    _add_later(sets // width, size)
    return RiskSets(found, size[:-1])


@kernel()
def _sets_of_cases(ordered: Integers) -> tuple[Integers, Floats]:
    """Each case is twice its set, plus 1 if exposed."""
    sets, events, made = np.empty(ordered.size, np.int64), np.zeros((ordered.size, 2)), 0
    for case in ordered:
        if not made or sets[made - 1] != case // 2:
            sets[made], made = case // 2, made + 1
        events[made - 1, case % 2] += 1
    return sets[:made], events[:made]


@kernel()
def _last_by_table(
    days: Integers,
    exposed: Flags,
    strata: Integers,
    count: int,
    sets: Integers,
    width: int,
    size: Floats,
) -> None:
    """Count each person in their last set, which is its stratum times `width`, plus its day.

    The last row of `size` takes those who are in none.
    """
    last, passed = np.empty(count * width, np.int32), 0
    for stratum in range(count):
        latest = sets.size
        for place in range(stratum * width, (stratum + 1) * width):
            if passed < sets.size and sets[passed] == place:
                latest, passed = passed, passed + 1
            last[place] = latest
    for i in range(days.size):
        day = days[i] if days[i] < width else width - 1
        size[last[strata[i] * width + day], np.int64(exposed[i])] += 1


@kernel()
def _last_by_search(
    days: Integers,
    exposed: Flags,
    strata: Integers,
    count: int,
    sets: Integers,
    width: int,
    size: Floats,
) -> None:
    first, end = np.zeros(count, np.int32), np.zeros(count, np.int32)
    for k in range(sets.size):
        stratum = sets[k] // width
        first[stratum], end[stratum] = first[stratum] if end[stratum] else k, k + 1
    for i in range(days.size):
        if end[strata[i]]:
            low, high = np.int64(first[strata[i]]), np.int64(end[strata[i]])
            while low < high:
                middle = (low + high) // 2
                if sets[middle] <= strata[i] * width + days[i]:
                    low = middle + 1
                else:
                    high = middle
            if low > first[strata[i]]:
                size[low - 1, np.int64(exposed[i])] += 1


@kernel()
def _add_later(strata: Integers, size: Floats) -> None:
    for later in range(strata.size - 1, 0, -1):
        if strata[later] == strata[later - 1]:
            size[later - 1, 0] += size[later, 0]
            size[later - 1, 1] += size[later, 1]


@kernel(error_model="numpy")
def _maximise(
    odds: Floats, exposed: Floats, unexposed: Floats, grid: Floats, values: Floats, slopes: Floats
) -> tuple[float, float, float]:
    """The peak and its bounds by Newton's method, and the profile. NaN where that finds none."""
    events, seen, unseen = np.empty(odds.size), 0.0, 0.0
    for i in range(odds.size):
        events[i] = exposed[i] + unexposed[i]
        seen, unseen = seen + exposed[i], unseen + unexposed[i]
    if not (seen > 0 and unseen > 0):
        return math.nan, math.nan, math.nan
    peak, low, high, top, information, step = 0.0, -_FARTHEST, _FARTHEST, 0.0, 0.0, 1.0
    for _ in range(_NEWTON_STEPS):
        top, slope, information = _with_curvature(peak, odds, events, seen)
        step = slope / information
        if abs(step) < 1e-11:
            break
        low, high = (peak, high) if slope > 0 else (low, peak)
        peak = peak + step if low < peak + step < high else (low + high) / 2
    if not abs(step) < 1e-11:
        return math.nan, math.nan, math.nan
    for k in range(grid.size):
        value, slopes[k], _ = _with_curvature(grid[k], odds, events, seen)
        values[k] = value - top
    bounds = np.full(2, math.nan)
    for side in range(2):
        bound = peak + (2 * side - 1) * math.sqrt(2 * DROP_95 / information)
        for _ in range(_NEWTON_STEPS):
            if not abs(bound) < _FARTHEST:
                break
            value, slope, _ = _with_curvature(bound, odds, events, seen)
            step = (top - DROP_95 - value) / slope
            bound += step
            if abs(step) < 1e-7:  # what is left is about its square
                bounds[side] = bound
                break
    return peak, bounds[0], bounds[1]


@kernel(error_model="numpy")
def _with_curvature(
    log_rr: float, odds: Floats, events: Floats, seen: float
) -> tuple[float, float, float]:
    """The log-likelihood but for a constant, its slope, and the information."""
    rr, value, slope, information, product = math.exp(log_rr), seen * log_rr, seen, 0.0, 1.0
    for i in range(odds.size):
        raised = rr * odds[i]
        rest = 1 / (1 + raised)
        slope -= events[i] * raised * rest
        information += events[i] * raised * rest * rest
        if events[i] != 1:
            value -= events[i] * math.log1p(raised)
        else:  # as most have, and they can share a logarithm
            product *= 1 + raised
            if product > 1e100:
                value, product = value - math.log(product), 1.0
    return value - math.log(product), slope, information


@kernel()
def _likelihood(rr: float, odds: Floats, exposed: Floats, unexposed: Floats) -> tuple[float, float]:
    value, slope = 0.0, 0.0
    for i in range(odds.size):
        # Each side is written apart, so that nothing cancels when the ratio is extreme.
        raised = rr * odds[i]
        if exposed[i] > 0:
            value -= exposed[i] * math.log1p(1 / raised)
        if unexposed[i] > 0:
            value -= unexposed[i] * math.log1p(raised)
        slope += (exposed[i] - unexposed[i] * raised) / (1 + raised)
    return value, slope


@kernel()
def _exact_likelihood(rr: float, events: Floats, size: Floats) -> tuple[float, float]:
    """The noncentral hypergeometric law, summed outwards from the cases that were seen."""
    value, slope = 0.0, 0.0
    for i in range(events.shape[0]):
        # Chances are relative to the observed one, and over `exp(shift)`.
        total, excess, shift = 1.0, 0.0, 0.0
        for gaining in range(2):
            ratio, sign = (rr, 1.0) if gaining else (1 / rr, -1.0)
            gaining_cases, losing_cases = events[i, gaining], events[i, 1 - gaining]
            gaining_rest = size[i, gaining] - gaining_cases
            losing_rest = size[i, 1 - gaining] - losing_cases
            chance = math.exp(-shift)
            for moved in range(1, int(min(losing_cases, gaining_rest)) + 1):
                chance *= ratio * (losing_cases - moved + 1) * (gaining_rest - moved + 1)
                chance /= (gaining_cases + moved) * (losing_rest + moved)
                total, excess = total + chance, excess + sign * moved * chance
                if chance < 1e-17 * total:
                    break
                if chance > 1e100:
                    shift += math.log(chance)
                    total, excess, chance = total / chance, excess / chance, 1.0
        value -= shift + math.log(total)
        slope -= excess / total
    return value, slope


@kernel()
def _sum_over_members(last_set: Integers, opens_stratum: Flags, values: Floats) -> Floats:
    sums = np.zeros((opens_stratum.size, values.shape[1]))
    for person in range(last_set.size):
        if last_set[person] >= 0:
            for column in range(values.shape[1]):
                sums[last_set[person], column] += values[person, column]
    for later in range(opens_stratum.size - 1, 0, -1):
        if not opens_stratum[later]:
            for column in range(values.shape[1]):
                sums[later - 1, column] += sums[later, column]
    return sums


@kernel()
def _running_sums(opens_stratum: Flags, values: Floats) -> Floats:
    sums = values.copy()
    for i in range(1, sums.size):
        if not opens_stratum[i]:
            sums[i] += sums[i - 1]
    return sums

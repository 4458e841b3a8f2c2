"""Dated events of many people, searchable by person and window. Both ends of a window count."""

from dataclasses import dataclass

import numpy as np

from ohdsi_lite.core import Integers
from ohdsi_lite.stats.compiled import kernel

# People are numbered from 0, so that a person and a day fit in one sortable integer.
_DAY_BITS = 32
_DAY_ZERO = 2**31


def moments(person: Integers, day: Integers) -> Integers:
    """Integers that sort by person and then by day."""
    return (person.astype(np.int64) << _DAY_BITS) + day + _DAY_ZERO


def count_people(sorted_people: Integers) -> int:
    return int(np.count_nonzero(np.diff(sorted_people, prepend=-1)))


def runs(first: Integers, count: Integers) -> tuple[Integers, Integers]:
    """Spell out runs of consecutive numbers: the run that each belongs to, and the numbers."""
    run = np.repeat(np.arange(count.size), count)
    return run, np.arange(run.size) + (first - np.cumsum(count) + count)[run]


@dataclass(frozen=True)
class WindowEvents:
    count: Integers
    # Up to and including the first event, or the whole window if there is none.
    survival_days: Integers


@dataclass(frozen=True)
class Events:
    """At most one event for a person and day."""

    moments: Integers

    @classmethod
    def of(cls, person: Integers, day: Integers) -> "Events":
        return cls._distinct(moments(person, day))

    @classmethod
    def _distinct(cls, unsorted: Integers) -> "Events":
        ordered = np.sort(unsorted)
        return cls(ordered[np.diff(ordered, prepend=-1) != 0])

    @property
    def person(self) -> Integers:
        return self.moments >> _DAY_BITS

    @property
    def day(self) -> Integers:
        return (self.moments & (2**_DAY_BITS - 1)) - _DAY_ZERO

    def plus(self, other: "Events") -> "Events":
        return self._distinct(np.concatenate([self.moments, other.moments]))

    def within(self, person: Integers, first: Integers, last: Integers) -> WindowEvents:
        return WindowEvents(*self._search(person, first, last)[1:])

    def by_window(self, person: Integers, first: Integers, last: Integers) -> "Events":
        """The events in the windows, with windows for people and days counted from `first`."""
        window, found = runs(*self._find(person, first, last))
        return Events.of(window, self.day[found] - first[window])

    def outside(self, person: Integers, first: Integers, last: Integers) -> "Events":
        _, found = runs(*self._find(person, first, last))
        return Events(np.delete(self.moments, found))

    def _find(self, person: Integers, first: Integers, last: Integers) -> tuple[Integers, Integers]:
        return self._search(person, first, last)[:2]

    def _search(self, *windows: Integers) -> tuple[Integers, Integers, Integers]:
        events, person, first, last = (
            np.require(each, np.int64, ["C", "W"]) for each in (self.moments, *windows)
        )
        low, count, days = (np.empty(windows[0].size, np.int64) for _ in range(3))
        _search(events, person, first, last, low, count, days)
        return low, count, days


@kernel()
def _search(
    events: Integers,
    person: Integers,
    first: Integers,
    last: Integers,
    low: Integers,
    count: Integers,
    days: Integers,
) -> None:
    """Windows mostly come in order, so each search starts where the last one ended."""
    found = 0
    for i in range(person.size):
        zero = (person[i] << _DAY_BITS) + _DAY_ZERO
        start, end = zero + first[i], zero + last[i]
        if found > 0 and events[found - 1] >= start:
            found = 0
        if found < events.size and events[found] < start:
            found = _first_from(events, found, start)
        low[i], count[i], days[i] = found, 0, end - start + 1 if end >= start else 0
        if found < events.size and events[found] <= end:
            count[i], days[i] = (
                _first_from(events, found, end + 1) - found,
                events[found] - start + 1,
            )


@kernel()
def _first_from(events: Integers, below: int, moment: int) -> int:
    """The first event at `moment` or later, given one that is earlier. Near ones cost least."""
    step = 1
    while below + step < events.size and events[below + step] < moment:
        below, step = below + step, 2 * step
    while step > 1:
        step //= 2
        if below + step < events.size and events[below + step] < moment:
            below += step
    return below + 1

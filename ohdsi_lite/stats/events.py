"""Dated events of many people, searchable by person and window. Both ends of a window count."""

from dataclasses import dataclass

import numpy as np

from ohdsi_lite.core import Integers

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
        low, count = self._find(person, first, last)
        days = np.maximum(last.astype(np.int64) - first + 1, 0)
        some = np.flatnonzero(count)
        days[some] = self.day[low[some]] - first[some] + 1
        return WindowEvents(count, days)

    def by_window(self, person: Integers, first: Integers, last: Integers) -> "Events":
        """The events in the windows, with windows for people and days counted from `first`."""
        window, found = runs(*self._find(person, first, last))
        return Events.of(window, self.day[found] - first[window])

    def outside(self, person: Integers, first: Integers, last: Integers) -> "Events":
        _, found = runs(*self._find(person, first, last))
        return Events(np.delete(self.moments, found))

    def _find(self, person: Integers, first: Integers, last: Integers) -> tuple[Integers, Integers]:
        low = np.searchsorted(self.moments, moments(person, first))
        high = np.searchsorted(self.moments, moments(person, last), side="right")
        return low, np.maximum(high - low, 0)

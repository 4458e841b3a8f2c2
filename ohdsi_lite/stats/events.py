"""Dated events and spans of many people, searchable by person and day. Both ends count."""

from dataclasses import dataclass

import numpy as np

from ohdsi_lite.core import Flags, Integers
from ohdsi_lite.stats.compiled import kernel

# People are numbered from 0, so that a person and a day fit in one sortable integer.
_DAY_BITS = 32
_DAY_ZERO = 2**31
NONE = -1
FOREVER = 2**30


def moments(person: Integers, day: Integers) -> Integers:
    """Integers that sort by person and then by day."""
    return (person.astype(np.int64) << _DAY_BITS) + day + _DAY_ZERO


def counted_from(day: Integers, origin: Integers) -> Integers:
    """A day that stands for never is kept as it is, or it would give the origin away."""
    return np.where(np.abs(day) < FOREVER // 2, day - origin, day).astype(day.dtype)


def count_people(sorted_people: Integers) -> int:
    return int(np.count_nonzero(sorted_people[1:] != sorted_people[:-1])) + bool(sorted_people.size)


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
        is_new = np.ones(ordered.size, bool)
        is_new[1:] = ordered[1:] != ordered[:-1]
        return cls(ordered[is_new])

    @property
    def person(self) -> Integers:
        return self.moments >> _DAY_BITS

    @property
    def day(self) -> Integers:
        return (self.moments & (2**_DAY_BITS - 1)) - _DAY_ZERO

    def firsts(self) -> "Events":
        return Events(self.moments[np.diff(self.person, prepend=-1) != 0])

    def plus(self, other: "Events") -> "Events":
        return self._distinct(np.concatenate([self.moments, other.moments]))

    def within(self, person: Integers, first: Integers, last: Integers) -> WindowEvents:
        return WindowEvents(*self._search(person, first, last)[1:])

    def by_window(self, person: Integers, first: Integers, last: Integers) -> "Events":
        """The events in the windows, with windows for people and days counted from `first`."""
        window, found = runs(*self._search(person, first, last)[:2])
        return Events.of(window, self.day[found] - first[window])

    def outside(self, person: Integers, first: Integers, last: Integers) -> "Events":
        low, count, _ = self._search(person, first, last)
        holding = np.flatnonzero(count != 0)
        if not holding.size:
            return self
        return Events(np.delete(self.moments, runs(low[holding], count[holding])[1]))

    def _search(self, *windows: Integers) -> tuple[Integers, Integers, Integers]:
        events, person, first, last = map(_plain, (self.moments, *windows))
        low, count, days = np.empty((3, person.size), np.int64)
        _search(events, person, first, last, low, count, days)
        return low, count, days


def _plain(values: Integers) -> Integers:
    """Of the one type that the kernel is compiled for."""
    values = np.ascontiguousarray(values, np.int64)
    return values if values.flags.writeable else values.copy()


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


def length(first: Integers, last: Integers) -> Integers:
    return np.maximum(last - first + 1, 0)


class Spans:
    """Rows are in order of person and start. Empty spans are dropped; `source` has the rest."""

    def __init__(self, person: Integers, start: Integers, end: Integers, people: int) -> None:
        self.source = np.flatnonzero(start <= end)
        self.person, self.start, self.end = (
            column[self.source].astype(np.int64) for column in (person, start, end)
        )
        self.offsets = np.append(0, np.bincount(self.person, minlength=people).cumsum())

    def latest(self, person: Integers, day: Integers) -> Integers:
        """The row of the person's last span that starts on or before the day, or NONE."""
        return _latest(self.offsets, self.start, person.astype(np.int64), day.astype(np.int64))

    def covering(self, person: Integers, day: Integers) -> Integers:
        """The row of the span that holds the day, or NONE. Ends must rise as starts do."""
        row = self.latest(person, day)
        return np.where(day <= self.end[row], row, NONE) if self.end.size else row

    def covers(self, person: Integers, day: Integers) -> Flags:
        return self.covering(person, day) != NONE

    def has_any(self, person: Integers) -> Flags:
        return self.offsets[person + 1] > self.offsets[person]

    def times_covered(self, person: Integers, day: Integers) -> Integers:
        """How many spans hold the day. They may overlap, and need be in order of person only."""
        first = self.offsets[person]
        asked, row = runs(first, self.offsets[person + 1] - first)
        inside = (self.start[row] <= day[asked]) & (day[asked] <= self.end[row])
        return np.bincount(asked[inside], minlength=person.size)

    def trim(self, person: Integers, first: Integers, last: Integers) -> tuple[Integers, Integers]:
        """Each window from the first to the last of its days that a span holds; empty if none."""
        starts, ends = np.append(self.start, FOREVER), np.append(self.end, -FOREVER)
        before = self.latest(person, first)
        opening = np.where(before == NONE, self.offsets[person], before + (ends[before] < first))
        opening[opening >= self.offsets[person + 1]] = NONE
        return np.maximum(first, starts[opening]), np.minimum(last, ends[self.latest(person, last)])


@kernel(inline="always")
def latest_row(offsets: Integers, start: Integers, person: int, day: int) -> int:
    low, high = offsets[person], offsets[person + 1]
    while low < high:
        middle = (low + high) // 2
        if start[middle] <= day:
            low = middle + 1
        else:
            high = middle
    return low - 1 if low > offsets[person] else NONE


@kernel()
def _latest(offsets: Integers, start: Integers, person: Integers, day: Integers) -> Integers:
    rows = np.empty(person.size, np.int64)
    for i in range(person.size):
        rows[i] = latest_row(offsets, start, person[i], day[i])
    return rows

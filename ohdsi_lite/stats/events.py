"""Dated events and spans of many people, searchable by person and day. Both ends count."""

from dataclasses import dataclass
from typing import NamedTuple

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
        ordered = np.sort(unsorted, kind="stable")  # which is quick on runs that are in order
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
        windows = Windows(person, first, last)
        return windows.holding(self).among(windows.days)

    def in_windows(self, held: "Held", first: Integers) -> "Events":
        """Those that are `held`, with windows for people and days counted from `first`."""
        run, found = runs(held.place, held.events)
        return Events.of(held.window[run], self.day[found] - first[held.window[run]])

    def without(self, held: "Held") -> "Events":
        if not held.window.size:
            return self
        return Events(np.delete(self.moments, runs(held.place, held.events)[1]))


class Held(NamedTuple):
    """The windows that hold an event, which are few."""

    window: Integers
    # Of its first, among all the events.
    place: Integers
    events: Integers
    survival_days: Integers

    def renumbered(self, number: Integers) -> "Held":
        """With each window's new `number`, and without those whose number is NONE."""
        new = number[self.window]
        kept = np.flatnonzero(new != NONE)
        return Held(new[kept], self.place[kept], self.events[kept], self.survival_days[kept])

    def among(self, days: Integers) -> WindowEvents:
        """For every window, given their lengths."""
        count, survival_days = np.zeros(days.size, np.int64), days.copy()
        count[self.window], survival_days[self.window] = self.events, self.survival_days
        return WindowEvents(count, survival_days)


class Windows:
    """Spans of people's time in any order, listed by person. So a search costs only its events."""

    def __init__(self, person: Integers, first: Integers, last: Integers) -> None:
        person, self._first = _plain(person), _plain(first)
        self.days: Integers = length(self._first, _plain(last))
        self._opening = np.full(int(person.max(initial=NONE)) + 1, NONE, np.int32)
        self._following = np.empty(person.size, np.int32)
        _link(person, self._opening, self._following)

    def holding(self, events: Events) -> Held:
        found = np.empty((4, self.days.size), np.int64)
        windows = self._opening, self._following, self._first, self.days
        return Held(*found[:, : _search(_plain(events.moments), *windows, found)])


def numbered(rows: Integers, count: int) -> Integers:
    """For each of `count` rows, its place among those `rows`, or NONE."""
    place = np.full(count, NONE)
    place[rows] = np.arange(rows.size)
    return place


def _plain(values: Integers) -> Integers:
    """Of the one type that the kernel is compiled for."""
    values = np.ascontiguousarray(values, np.int64)
    return values if values.flags.writeable else values.copy()


@kernel()
def _link(person: Integers, opening: Integers, following: Integers) -> None:
    """Fill in each person's first window, and the same person's next after each."""
    for window in range(person.size - 1, -1, -1):
        following[window], opening[person[window]] = opening[person[window]], window


@kernel()
def _search(
    events: Integers,
    opening: Integers,
    following: Integers,
    first: Integers,
    days: Integers,
    found: Integers,
) -> int:
    """Fill in the columns of a `Held`, and return how many windows it has."""
    held, own = 0, 0
    while own < events.size and events[own] >> _DAY_BITS < opening.size:
        person, end = events[own] >> _DAY_BITS, own + 1
        while end < events.size and events[end] >> _DAY_BITS == person:
            end += 1
        window = opening[person]
        while window != NONE:
            start, low, high = (person << _DAY_BITS) + _DAY_ZERO + first[window], own, own
            after = start + days[window]
            for k in range(own, end):  # one person's are few
                low, high = low + (events[k] < start), high + (events[k] < after)
            if high > low:
                found[0, held], found[1, held], found[2, held] = window, low, high - low
                found[3, held], held = events[low] - start + 1, held + 1
            window = following[window]
        own = end
    return held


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

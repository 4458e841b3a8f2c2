"""Spans of days, found by person in constant time. Both ends of a span count."""

import numpy as np

from ohdsi_lite.core import Flags, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.events import runs

NONE = -1
FOREVER = 2**30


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

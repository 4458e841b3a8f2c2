"""People, days and cases by stratum, from arrays alone. Both ends of a span count.

A day of a person is one sortable integer (see `moments`), so all people are searched at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betaincinv, gammaincinv

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.events import FOREVER, Events, moments

# A `_pe` count is before the days of clean windows and exclusions are removed.
COUNTS = [
    name + when
    for name in ("persons_at_risk", "person_days", "person_outcomes", "outcomes")
    for when in ("_pe", "")
]
EVERY = -(2**40)  # the level of a factor that a stratum does not split on
_TAIL = 0.025


@dataclass(frozen=True)
class Stretches:
    """Spans that share no day, in order, as moments."""

    first: Integers
    last: Integers

    @classmethod
    def merged(cls, person: Integers, start: Integers, end: Integers) -> "Stretches":
        """Spans that share a day become one, adjacent ones stay apart, and empty ones go."""
        kept = np.flatnonzero(start <= end)
        first, last = moments(person[kept], start[kept]), moments(person[kept], end[kept])
        order = np.argsort(first, kind="stable")
        first, reach = first[order], np.maximum.accumulate(last[order])
        opens = first > np.append(-1, reach[:-1])
        return cls(first[opens], reach[np.roll(opens, -1)])

    @property
    def person(self) -> Integers:
        return Events(self.first).person

    @property
    def start_day(self) -> Integers:
        return Events(self.first).day

    def __getitem__(self, rows: Flags) -> "Stretches":
        return Stretches(self.first[rows], self.last[rows])

    def covers(self, moment: Integers) -> Flags:
        latest = np.searchsorted(self.first, moment, side="right")
        return np.append(-1, self.last)[latest] >= moment

    def holding(self, person: Integers, day: Integers) -> tuple[Integers, Integers]:
        """The first and last day of the span that holds each day; an empty span if none does."""
        moment = moments(person, day)
        row = np.searchsorted(self.first, moment, side="right") - 1
        first, last = (self.first[row], self.last[row]) if self.first.size else (moment, moment)
        held = (row >= 0) & (last >= moment)
        return (
            np.where(held, day + first - moment, FOREVER),
            np.where(held, day + last - moment, -FOREVER),
        )

    def between(self, first_day: int, last_day: int) -> "Stretches":
        """Those that start on one of these days, cut at the last."""
        start = self.start_day
        kept = self[(start >= first_day) & (start <= last_day)]
        return Stretches(kept.first, np.minimum(kept.last, kept.first + last_day - kept.start_day))


def windows_at_risk(
    person: Integers, start: Integers, end: Integers, observed: tuple[Integers, Integers]
) -> Stretches:
    """From each entry's window, and the first and last day of the period that holds the entry."""
    seen = start >= observed[0]
    return Stretches.merged(person[seen], start[seen], np.minimum(end, observed[1])[seen])


class Occurrences(NamedTuple):
    """One outcome: its starts, which of them are cases, and the days when nobody can be one."""

    starts: Integers
    is_case: Flags
    removed: Stretches

    @classmethod
    def of(
        cls, entries: Sequence[Integers], clean_window: int, excluded: Sequence[Integers] = ()
    ) -> "Occurrences":
        """`entries` and `excluded` are each the person, start and end of a cohort's entries."""
        person, start, end = entries
        spans = [person, start + 1, end + clean_window]
        if len(excluded):
            spans = [np.concatenate(both) for both in zip(spans, excluded, strict=True)]
        removed, starts = Stretches.merged(*spans), np.sort(moments(person, start))
        return cls(starts, ~removed.covers(starts), removed)


class Strata(NamedTuple):
    """The total and each stratum that has a window, in order, and those of each window."""

    levels: Integers  # a row for each stratum, with a level of each factor or EVERY
    of_window: Integers  # a row for each window, with a stratum in each way of splitting

    @classmethod
    def of(cls, windows: int, factors: Sequence[Sequence[Integers]]) -> "Strata":
        """A factor has a level for each window, in each of its groupings; none if it is unused."""
        if not windows:
            return cls(np.full((1, len(factors)), EVERY), np.empty((0, 1), np.int64))
        coded = []
        for groupings in factors:
            known, codes = np.unique(np.r_[EVERY, *groupings], return_inverse=True)
            coded.append((known, [np.zeros(windows, np.int64), *codes[1:].reshape(-1, windows)]))
        shape = [known.size for known, _ in coded]
        ways = product(*(codes for _, codes in coded))
        places = np.column_stack([np.ravel_multi_index(way, shape) for way in ways])
        used = np.bincount(places.ravel()) > 0
        found = np.unravel_index(np.flatnonzero(used), shape)
        levels = [known[codes] for (known, _), codes in zip(coded, found, strict=True)]
        return cls(np.column_stack(levels), (np.cumsum(used) - 1)[places])


def count_incidence(
    windows: Stretches, strata: Strata, outcomes: Sequence[Occurrences]
) -> Integers:
    """The `COUNTS` of each outcome and stratum. A person counts once in each of their strata."""
    shape, person = (len(strata.levels), len(COUNTS)), windows.person
    nothing = np.empty(0, np.int64)
    days = windows.last - windows.first + 1

    def tally(rows: Integers, left: Integers, events: Integers, cases: Integers) -> Integers:
        counts, values = (
            np.zeros(shape, np.int64),
            np.column_stack([days[rows], left, events, cases]),
        )
        _tally(person[rows], strata.of_window[rows], values, counts)
        return counts

    def without_outcome(rows: Integers) -> Integers:
        return tally(rows, days[rows], np.zeros_like(rows), np.zeros_like(rows))

    everyone, found = without_outcome(np.arange(person.size)), []
    is_touched = np.zeros(person.max(initial=-1) + 2, bool)
    for starts, is_case, removed in outcomes:
        # Most people never have the outcome, so only the others are counted again.
        touched = np.r_[nothing, Events(starts).person, removed.person]
        is_touched[:] = False
        is_touched[np.minimum(touched, is_touched.size - 1)] = True
        rows = np.flatnonzero(is_touched[person])
        before, last = windows.first[rows] - 1, windows.last[rows]
        low, high = (np.searchsorted(starts, end, side="right") for end in (before, last))
        cases = np.append(0, np.cumsum(is_case))
        left = days[rows] - _days_up_to(removed, last) + _days_up_to(removed, before)
        again = tally(rows, left, high - low, cases[high] - cases[low])
        found.append(everyone - without_outcome(rows) + again)
    return np.array(found)


def _days_up_to(spans: Stretches, moment: Integers) -> Integers:
    """How many days of the spans lie at or before each moment."""
    begun = np.searchsorted(spans.first, moment, side="right")
    whole = np.append(0, np.cumsum(spans.last - spans.first + 1))[begun]
    return whole - np.maximum(np.append(-1, spans.last)[begun] - moment, 0)


@kernel()
def _tally(person: Integers, strata: Integers, values: Integers, counts: Integers) -> None:
    """`values` are days and events, each before and after removal. Rows are in order of person."""
    latest = np.full((counts.shape[0], 4), -1, np.int64)
    for row in range(person.size):
        for measure in range(4):
            if values[row, measure] > 0:
                people = measure + 2 * (measure // 2)
                for way in range(strata.shape[1]):
                    stratum = strata[row, way]
                    counts[stratum, people + 2] += values[row, measure]
                    if latest[stratum, measure] != person[row]:
                        latest[stratum, measure] = person[row]
                        counts[stratum, people] += 1


def poisson_limits(events: ArrayLike) -> tuple[Floats, Floats]:
    """Garwood's exact 95% limits of the expected count."""
    place, distinct = pd.factorize(np.asarray(events, np.int64))
    lower = np.where(distinct == 0, 0, gammaincinv(np.maximum(distinct, 1), _TAIL))
    return lower[place], gammaincinv(distinct + 1, 1 - _TAIL)[place]


def binomial_limits(cases: ArrayLike, people: ArrayLike) -> tuple[Floats, Floats]:
    """Clopper and Pearson's exact 95% limits of a share."""
    place, pairs = pd.factorize(np.asarray(cases, np.int64) << 32 | np.asarray(people, np.int64))
    k, n = np.divmod(pairs, 2**32)
    lower = np.where(k == 0, 0, betaincinv(np.maximum(k, 1), n - k + 1, _TAIL))
    upper = np.where(k == n, 1, betaincinv(k + 1, np.maximum(n - k, 1), 1 - _TAIL))
    return lower[place], upper[place]

"""Person-time and events by period of history, sex and band of age."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.designs.historical_comparator.settings import HistoricalComparatorSettings
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.designs.settings import DAYS_A_YEAR, EPOCH
from ohdsi_lite.stats.events import FOREVER, NONE, Events, Spans, runs
from ohdsi_lite.stats.risk_sets import sum_by

# Where bands start in early childhood, when rates change fast.
_YOUNG_AGES = (0, 0.25, 0.5, 1, 2, 3, 4, 5)
_OLDEST = 100


class AgeSexStrata:
    """A period is a stretch of history. `period_of` has the one that serves each era, or NONE."""

    def __init__(
        self, data: StudyData, settings: HistoricalComparatorSettings, era_start: Integers
    ) -> None:
        if settings.history:
            first, last = (
                (day - EPOCH).days for day in (settings.history.start, settings.history.end)
            )
            self.periods = np.array([[first, last]])
            self.period_of = np.where(era_start > last, 0, NONE)
        else:
            own = era_start.astype("datetime64[D]").astype("datetime64[Y]")
            years, self.period_of = np.unique(own, return_inverse=True)
            ends = np.column_stack([years - 1, years]).astype("datetime64[D]").astype(np.int64)
            self.periods = ends - [0, 1]
        older = np.arange(0, _OLDEST + 1, settings.age_band_years)
        self.ages = np.union1d(_YOUNG_AGES, older)
        inner = np.ceil(self.ages[1:] * DAYS_A_YEAR).astype(np.int64)
        self._edges = np.concatenate([[-2 * FOREVER], inner, [2 * FOREVER]])
        self._birth, self._sex = np.zeros((2, data.person_ids.size), np.int64)
        person = data.periods.person.to_numpy()
        self._birth[person] = data.periods.birth_day
        self._sex[person] = pd.factorize(data.periods.gender_concept_id, True, False)[0]
        self.shape = len(self.periods), int(self._sex.max(initial=0)) + 1, self.ages.size
        self.size = int(np.prod(self.shape))

    def pieces(
        self, person: Integers, first: Integers, last: Integers, period: Integers
    ) -> tuple[Integers, Integers, Integers]:
        """Stretches of days, split where age enters a band: each piece's row, stratum and days."""
        young, old = first - self._birth[person], last - self._birth[person]
        low, high = (self._edges.searchsorted(age, side="right") - 1 for age in (young, old))
        row, band = runs(low, np.where((first <= last) & (period != NONE), high - low + 1, 0))
        until = np.minimum(old[row] + 1, self._edges[band + 1])
        days = until - np.maximum(young[row], self._edges[band])
        group = period[row] * self.shape[1] + self._sex[person[row]]
        return row, group * self.shape[2] + band, days


class Tally(NamedTuple):
    """For each stratum."""

    events: Floats
    days: Floats

    def plus(self, other: "Tally") -> "Tally":
        return Tally(self.events + other.events, self.days + other.days)


class StratifiedTime:
    """Spans, each compared with one period. Without `period` they are the history itself, and a
    day counts in the period that holds it."""

    def __init__(self, strata: AgeSexStrata, spans: Spans, period: Integers | None = None) -> None:
        self._strata, self.spans, self._period = strata, spans, period
        self.days = self._days(np.arange(spans.person.size), spans.start, spans.end)

    def tally(self, events: Events, *, first_only: bool) -> Tally:
        """With `first_only` these are first events, and a person's time stops at theirs."""
        spans, first = self.spans, self.spans.offsets[events.person]
        event, row = runs(first, spans.offsets[events.person + 1] - first)
        day, start, end = events.day[event], spans.start[row], spans.end[row]
        counts = self._days(row, np.maximum(day, start), np.minimum(day, end))
        spent = self._days(row, np.maximum(day + 1, start), end) if first_only else 0
        return Tally(counts, self.days - spent)

    def _days(self, row: Integers, first: Integers, last: Integers) -> Floats:
        days = np.zeros(self._strata.size)
        for part in self._by_period(row, first, last):
            days += sum_by(*self._strata.pieces(*part)[1:], days.size)
        return days

    def _by_period(
        self, row: Integers, first: Integers, last: Integers
    ) -> Iterator[tuple[Integers, Integers, Integers, Integers]]:
        person = self.spans.person[row]
        if self._period is not None:
            yield person, first, last, self._period[row]
            return
        # One at a time, so that memory does not grow with a whole population's years.
        for number, (opens, closes) in enumerate(self._strata.periods):
            start, end = np.maximum(first, opens), np.minimum(last, closes)
            some = np.flatnonzero(start <= end)
            yield person[some], start[some], end[some], np.full(some.size, number)

"""Time under study and time on the target, for the designs that have no comparator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Final

import numpy as np
import pandas as pd

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import Exposure, Flags, Integers
from ohdsi_lite.designs.inputs import Needs, StudyData
from ohdsi_lite.designs.settings import DAYS_A_YEAR, SEX_CONCEPTS, AnalysisSettings, Window
from ohdsi_lite.stats.events import FOREVER, Events, Spans, length, moments

_LONG_AGO = -(2**30)


def studied_spans(
    data: StudyData,
    settings: AnalysisSettings,
    exposure: Exposure,
    whole_days: Callable[[float], int] = math.ceil,
) -> pd.DataFrame:
    """Observation periods cut to the washout, ages, sex, study dates and nesting cohort.

    Sorted, with the columns of `StudyData.periods`, and observed_from and observed_to as before.
    """
    spans = data.periods.assign(
        observed_from=data.periods.start_day, observed_to=data.periods.end_day
    )
    if settings.sex:
        spans = spans[spans.gender_concept_id == SEX_CONCEPTS[settings.sex]]
    starts = [spans.start_day + settings.washout_days, settings.first_day]
    ends = [spans.end_day, settings.last_day]
    if settings.min_age is not None:
        starts.append(spans.birth_day + whole_days(settings.min_age * DAYS_A_YEAR))
    if settings.max_age is not None:
        ends.append(spans.birth_day + whole_days((settings.max_age + 1) * DAYS_A_YEAR) - 1)
    spans = spans.assign(start_day=reduce(np.maximum, starts), end_day=reduce(np.minimum, ends))
    if exposure.nesting:
        inside = _joined(data.nesting_spans(exposure.nesting))
        spans = spans.merge(inside, on="person", suffixes=("", "_in"))
        spans["start_day"] = np.maximum(spans.start_day, spans.pop("start_day_in"))
        spans["end_day"] = np.minimum(spans.end_day, spans.pop("end_day_in"))
    spans = spans[spans.start_day <= spans.end_day]
    return spans.sort_values(["person", "start_day"], ignore_index=True)


def _joined(entries: pd.DataFrame) -> pd.DataFrame:
    """Entries that share a day become one, so that no day is studied twice."""
    person, start, end = entries[["person", "start_day", "end_day"]].to_numpy(np.int64).T
    reached = np.maximum.accumulate(moments(person, end))
    heads = np.flatnonzero(moments(person, start) > np.append(-1, reached[:-1]))
    return entries.iloc[heads].assign(end_day=np.maximum.reduceat(end, heads))


class ExposedTime:
    """Where positive controls get their events: a window for each of the target's eras.

    The windows follow `StudyData.entries`, do not overlap, and are empty (ending before they start)
    for eras that the analysis does not use. Analyses of one target thus share its covariates.
    """

    def __init__(self, person: Integers, start_day: Integers, end_day: Integers) -> None:
        self._person, self._start, self._end = person, start_day, end_day

    def time_at_risk(self, outcome: Events, *, first_outcome_only: bool) -> TimeAtRisk:
        included = self._start <= self._end
        if first_outcome_only:
            ever = np.full(self._person.size, _LONG_AGO)
            included &= outcome.within(self._person, ever, self._start - 1).count == 0
        form: Final = "survival" if first_outcome_only else "count"
        exposed = np.ones_like(included)
        return TimeAtRisk(self._person, self._start, self._end, included, exposed, form)


@dataclass(frozen=True)
class WholeWindows(TimeAtRisk):
    """Person-time does not stop at an event here, so only the number of events sets the rate."""

    def target_rate(self, events: Events) -> float:
        count, _ = self.observed(events)
        return float(count.sum() / length(self.start_day, self.end_day).sum())


def needs_of_eras(data: StudyData, exposure: Exposure, **more: Any) -> Needs:
    """With covariates for the rows of `ExposedTime`."""
    eras = data.entries(exposure.target)
    return Needs(eras.person.to_numpy(), eras.start_day.to_numpy(), np.arange(len(eras)), **more)


class Eras:
    """A row for each entry of the target. Windows reach no period that the era does not."""

    def __init__(self, data: StudyData, window: Window, exposure: Exposure) -> None:
        self._people = data.person_ids.size
        self.person, self.start, end = data.entries(exposure.target).to_numpy(np.int64).T
        # A record that lies within an earlier one, such as a second device, does not end it.
        self.end = Events(np.maximum.accumulate(moments(self.person, end))).day
        periods = data.periods_covering(self.person, self.start)
        self.observed_from = periods.start_day.to_numpy(np.int64)
        self.observed_to = periods.end_day.to_numpy(np.int64)
        self.is_first = np.diff(self.person, prepend=-1) != 0
        start, self.uncut_risk_end = window.days(self.start, self.end)
        self.risk_start = np.maximum(start, self.start)
        # An era may start before observation, or run across a gap, and is exposure all the same.
        at_end = data.periods_covering(self.person, self.end).end_day.to_numpy(np.int64)
        self.risk_end = np.minimum(self.uncut_risk_end, np.maximum(self.end, at_end))
        # After this day the era is over, and so is its time at risk.
        self.last_day = np.maximum(self.end, self.risk_end)

    def risk_end_before_next(self, used: Flags) -> Integers:
        """A day in the windows of two used eras goes to the later, so that it counts once."""
        rows, end = np.flatnonzero(used), self.risk_end.copy()
        followed = self.person[rows[:-1]] == self.person[rows[1:]]
        earlier, later = rows[:-1][followed], rows[1:][followed]
        end[earlier] = np.minimum(end[earlier], self.risk_start[later] - 1)
        return end

    def unexposed_from(self) -> Integers:
        """The first observed day that is clear of the person's earlier eras."""
        previous = np.where(self.is_first, -FOREVER, np.roll(self.last_day, 1))
        return np.maximum(self.observed_from, previous + 1)

    def spans(self, first: Integers, last: Integers) -> Spans:
        return Spans(self.person, first, last, self._people)

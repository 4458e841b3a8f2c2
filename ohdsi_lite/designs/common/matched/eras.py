"""The target's eras, with the days on which each puts a person at risk."""

import numpy as np

from ohdsi_lite.core import Exposure, Flags, Integers
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.designs.settings import Window
from ohdsi_lite.stats.events import FOREVER, Events, Spans, moments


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

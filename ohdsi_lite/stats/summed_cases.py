"""The share of a conditional Poisson likelihood that comes from cases without any exposure.

Such a case's rate depends only on the month, and on whether the day is among its last. So its
total is a difference of running sums over the calendar, and costs the same however long it is.
"""

import math

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel

_CASES_A_BLOCK = 512


class SummedCases:
    """The cells are the months before a case's `last_days`, and then the months within them.

    Each event comes with the first and last day of its case. Days index `month_of_day`. `cases`
    flags one event of each case.
    """

    def __init__(
        self,
        month_of_day: Integers,
        last_days: int,
        events: tuple[Integers, Integers, Integers],
        cases: Flags,
    ) -> None:
        day, first, last = events
        self.months, size = int(month_of_day[-1]) + 1, month_of_day.size + 1
        self._cell = np.stack([month_of_day, month_of_day + self.months])
        cell = month_of_day[day] + self.months * (day > last - last_days)
        self.events = np.bincount(cell, minlength=2 * self.months)

        def edges(spans: Integers) -> Integers:
            start, end = np.divmod(spans, size)
            return np.column_stack([start, np.maximum(start, end + 1 - last_days), end + 1])

        spans = first * size + last
        # Cases that are observed alike count as one, with all their events.
        alike, counts = np.unique(spans, return_counts=True)
        self._edges, self._events = edges(alike).astype(np.uint32), counts.astype(np.float64)
        start, late, after = (np.bincount(e, minlength=size) for e in edges(spans[cases]).T)
        observed = np.cumsum([start - late, late - after], axis=1)[:, :-1]
        self.days = np.bincount(self._cell.ravel(), observed.ravel()).astype(np.int64)

    def by_month(self, cells: Floats | Integers) -> Floats:
        return (cells[: self.months] + cells[self.months :]).astype(np.float64)

    def share(self, rates: Floats) -> tuple[float, Floats]:
        """The sum over events of the log of their case's total, and each cell's expected events."""
        return _share(self._edges, self._events, self._cell, self._observed(rates))

    def information(self, rates: Floats, terms: Floats) -> Floats:
        """`terms` has a row for each cell."""
        means = _squared_means(self._edges, self._events, self._cell, self._observed(rates), terms)
        return (terms.T * self.share(rates)[1]) @ terms - means

    def _observed(self, rates: Floats) -> Floats:
        """A wild rate in a month that nobody has would swamp the running sums."""
        return np.where(self.days > 0, rates, 0.0)


@kernel(inline="always")
def _running(cell: Integers, rates: Floats) -> Floats:
    sums = np.zeros((2, cell.shape[1] + 1))
    for part in range(2):
        for day in range(cell.shape[1]):
            sums[part, day + 1] = sums[part, day] + rates[cell[part, day]]
    return sums


@kernel(error_model="numpy")
def _share(edges: Integers, events: Floats, cell: Integers, rates: Floats) -> tuple[float, Floats]:
    sums = _running(cell, rates)
    steps, log_totals = np.zeros(sums.shape), 0.0
    for case in range(events.size):
        start, late, after = edges[case, 0], edges[case, 1], edges[case, 2]
        total = (sums[0, late] - sums[0, start]) + (sums[1, after] - sums[1, late])
        log_totals += events[case] * math.log(total)
        scale = events[case] / total
        steps[0, start] += scale
        steps[0, late] -= scale
        steps[1, late] += scale
        steps[1, after] -= scale
    expected = np.zeros(rates.size)
    for part in range(2):
        scale = 0.0
        for day in range(cell.shape[1]):
            scale += steps[part, day]
            expected[cell[part, day]] += max(scale, 0.0) * rates[cell[part, day]]
    return log_totals, expected


@kernel(error_model="numpy")
def _squared_means(
    edges: Integers, events: Floats, cell: Integers, rates: Floats, terms: Floats
) -> Floats:
    """The sum over events of the outer product of their case's mean terms."""
    count, sums = terms.shape[1], _running(cell, rates)
    weighted = np.zeros((2, cell.shape[1] + 1, count))
    for part in range(2):
        for day in range(cell.shape[1]):
            own = cell[part, day]
            for term in range(count):
                added = rates[own] * terms[own, term]
                weighted[part, day + 1, term] = weighted[part, day, term] + added
    squares = np.zeros((count, count))
    for first in range(0, events.size, _CASES_A_BLOCK):
        means = np.empty((min(_CASES_A_BLOCK, events.size - first), count))
        for case in range(first, first + len(means)):
            start, late, after = edges[case, 0], edges[case, 1], edges[case, 2]
            total = (sums[0, late] - sums[0, start]) + (sums[1, after] - sums[1, late])
            scale = math.sqrt(events[case]) / total
            for term in range(count):
                early = weighted[0, late, term] - weighted[0, start, term]
                last = weighted[1, after, term] - weighted[1, late, term]
                means[case - first, term] = scale * (early + last)
        squares += means.T @ means
    return squares

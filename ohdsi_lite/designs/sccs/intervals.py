"""The windows around exposure, and each case's time cut into intervals by them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.designs.sccs.settings import PROBE_DAYS, SccsSettings, Spline
from ohdsi_lite.designs.settings import Window
from ohdsi_lite.stats.events import moments, runs
from ohdsi_lite.stats.factor_poisson import Factor, FactorPoisson
from ohdsi_lite.stats.observation_end import EndModel
from ohdsi_lite.stats.risk_sets import sum_by
from ohdsi_lite.stats.splines import cyclic_basis, spline_basis
from ohdsi_lite.stats.summed_cases import SummedCases

_NEVER = 2**30


@dataclass(frozen=True)
class Pieces:
    """Parts of windows, each within one span, sorted by span. They may overlap."""

    span: Integers
    first: Integers
    last: Integers
    # The row of the window that each is a part of.
    source: Integers
    # Whether they are the last days of every span, which summed cases have too.
    closing: bool = False

    @classmethod
    def of(cls, spans: pd.DataFrame, person: Integers, first: Integers, last: Integers) -> "Pieces":
        owner, start, end = (spans[key].to_numpy() for key in ("person", "start_day", "end_day"))
        low = np.searchsorted(moments(owner, end), moments(person, first))
        high = np.searchsorted(moments(owner, start), moments(person, last), side="right")
        source, span = runs(low, np.where(first <= last, high - low, 0))
        order = np.argsort(span, kind="stable")
        source, span = source[order], span[order]
        first, last = np.maximum(first[source], start[span]), np.minimum(last[source], end[span])
        return cls(span, first, last, source)

    def within(self, spans: Integers) -> "Pieces":
        """The pieces of some spans, which are numbered anew from 0."""
        low = np.searchsorted(self.span, spans)
        span, rows = runs(low, np.searchsorted(self.span, spans, side="right") - low)
        return Pieces(span, self.first[rows], self.last[rows], self.source[rows], self.closing)

    def where(self, kept: Flags) -> "Pieces":
        return Pieces(self.span[kept], self.first[kept], self.last[kept], self.source[kept])

    def extents(self, windows: int) -> tuple[Integers, Integers]:
        """The first and last studied day of each window. With none, it ends before it starts."""
        first, last = np.full(windows, _NEVER), np.full(windows, -_NEVER)
        np.minimum.at(first, self.source, self.first)
        np.maximum.at(last, self.source, self.last)
        return np.where(first <= last, first, 0), np.where(first <= last, last, -1)


class TermRole(StrEnum):
    RISK = "risk"
    PRE_EXPOSURE = "pre_exposure"
    END = "end_of_observation"


@dataclass(frozen=True)
class Term:
    label: str
    role: TermRole
    pieces: Pieces
    # False for a window that only a diagnostic looks at.
    modelled: bool = True


def window_terms(spans: pd.DataFrame, entries: pd.DataFrame, settings: SccsSettings) -> list[Term]:
    """The time at risk comes first."""
    person, start, end = (entries[key].to_numpy() for key in ("person", "start_day", "end_day"))
    # Entries that overlap or touch make one era, which the first of them stands for.
    reached = np.maximum.accumulate(moments(person, end))
    opens = moments(person, start) > np.append(-2, reached[:-1]) + 1
    heads = np.flatnonzero(opens)
    era_end, before_next = end.copy(), np.full(person.size, -_NEVER)
    if heads.size:
        era_end[heads] = np.maximum.reduceat(end, heads)
        again = np.diff(person[heads]) == 0
        before_next[heads] = np.append(np.where(again, start[heads[1:]] - 1, _NEVER), _NEVER)

    def around_eras(first: Integers, last: Integers) -> Pieces:
        return Pieces.of(spans, person, first, np.minimum(last, before_next))

    def risk(label: str, window: Window) -> Term:
        return Term(label, TermRole.RISK, around_eras(*window.days(start, era_end)))

    terms = [risk("Time at risk", settings.time_at_risk)]
    terms += [risk(*named) for named in sorted(settings.further_windows.items())]
    starts = settings.pre_exposure_days or [PROBE_DAYS]
    for far, near in zip(starts, [*starts[1:], 0], strict=True):
        pieces = around_eras(start - far, start - near - 1)
        label = f"Days {near + 1:,} to {far:,} before exposure"
        terms.append(Term(label, TermRole.PRE_EXPOSURE, pieces, bool(settings.pre_exposure_days)))
    days, every, last = last_days(settings), np.arange(len(spans)), spans.end_day.to_numpy()
    first = np.maximum(last - days + 1, spans.start_day.to_numpy())
    pieces = Pieces(every, first, last, every, closing=True)
    label = f"The last {days:,} days observed"
    return [*terms, Term(label, TermRole.END, pieces, bool(settings.end_of_observation_days))]


def last_days(settings: SccsSettings) -> int:
    return settings.end_of_observation_days or PROBE_DAYS


def month_of(day: Integers) -> Integers:
    """Months since January 1970."""
    return day.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)


def first_day_of(month: Integers) -> Integers:
    return month.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)


@dataclass(frozen=True)
class Cases:
    """The spans under study that have an event, and their events."""

    span: Integers
    start: Integers
    end: Integers
    birth_day: Integers
    event_case: Integers
    event_day: Integers
    # Further cases, without exposure, that are not cut into intervals; and both kinds together.
    summed: SummedCases | None = None
    among: "Cases | None" = None

    def summing(self, chosen: Flags, last_days: int) -> "Cases":
        """The other cases, with the chosen ones as their `summed`."""
        is_summed, origin = chosen[self.event_case], first_day_of(self.months[:1])
        case = self.event_case[is_summed]
        events = (
            self.event_day[is_summed] - origin,
            self.start[case] - origin,
            self.end[case] - origin,
        )
        summed = SummedCases(self._month_by_day, last_days, events, np.diff(case, prepend=-1) != 0)
        kept = np.flatnonzero(~chosen)
        return Cases(
            self.span[kept],
            self.start[kept],
            self.end[kept],
            self.birth_day[kept],
            np.searchsorted(kept, self.event_case[~is_summed]),
            self.event_day[~is_summed],
            summed,
            self,
        )

    @cached_property
    def shift(self) -> Integers:
        """Added to a case's days, this lays all the cases end to end on one line."""
        return np.cumsum(self.end - self.start + 1) - self.end - 1

    @cached_property
    def months(self) -> Integers:
        """Every month from the first case's start to the last one's end."""
        if self.among:
            return self.among.months
        first, last = month_of(np.array([self.start.min(), self.end.max()]))
        return np.arange(first, last + 1)

    @cached_property
    def _month_by_day(self) -> Integers:
        lengths = np.diff(first_day_of(np.append(self.months, self.months[-1] + 1)))
        return np.repeat(np.arange(lengths.size), lengths)

    def month_index(self, day: Integers) -> Integers:
        return self._month_by_day[day - first_day_of(self.months[:1])]

    def month_starts(self) -> Integers:
        """On the line, the starts of months within each case."""
        first, last = self.month_index(self.start), self.month_index(self.end)
        case, month = runs(first + 1, last - first)
        return first_day_of(self.months)[month] + self.shift[case]

    def edges(self, pieces: Pieces) -> tuple[Integers, Integers]:
        """On the line, the first day of each piece and the day after its last."""
        shift = self.shift[pieces.span]
        return pieces.first + shift, pieces.last + 1 + shift


class Intervals:
    def __init__(
        self, cases: Cases, windows: Sequence[Pieces], end_model: EndModel | None, *, monthly: bool
    ) -> None:
        self.cases = cases
        ends = cases.end + 1 + cases.shift
        cuts = [np.array([0]), ends, *(edge for each in windows for edge in cases.edges(each))]
        ordered = np.sort(np.concatenate([*cuts, cases.month_starts()] if monthly else cuts))
        self._cuts = ordered[np.diff(ordered, prepend=-1) != 0]
        rows = np.diff(np.searchsorted(self._cuts, ends), prepend=0)
        self.case = np.repeat(np.arange(rows.size), rows)
        self.days = np.diff(self._cuts)
        moment = cases.event_day + cases.shift[cases.event_case]
        hit = np.searchsorted(self._cuts, moment, side="right") - 1
        self.events = np.bincount(hit, minlength=self.days.size)
        self.size: Floats = (
            end_model.sizes(self.case, ends[self.case] - self._cuts[1:], self.days)
            if end_model
            else self.days.astype(np.float64)
        )

    @cached_property
    def month(self) -> Integers:
        """Indexes `cases.months`."""
        return self.cases.month_index(self._cuts[:-1] - self.cases.shift[self.case])

    def model(self, factors: Sequence[Factor]) -> FactorPoisson:
        return FactorPoisson(self.case, self.events, self.size, factors, self.cases.summed)

    def by_month(self, measure: Literal["days", "events"]) -> Floats:
        """With those of the summed cases."""
        totals = sum_by(self.month, getattr(self, measure), self.cases.months.size)
        summed = self.cases.summed
        return totals + summed.by_month(getattr(summed, measure)) if summed else totals

    def rows_of(self, pieces: Pieces) -> tuple[Integers, Integers]:
        """The first interval of each piece, and the one after its last."""
        first, after = self.cases.edges(pieces)
        return np.searchsorted(self._cuts, first), np.searchsorted(self._cuts, after)

    def inside(self, pieces: Pieces) -> Flags:
        opened, closed = (np.bincount(r, minlength=self._cuts.size) for r in self.rows_of(pieces))
        return np.cumsum(opened - closed)[:-1] > 0

    def window_factor(self, windows: Sequence[Pieces]) -> Factor:
        """A term for each window. The levels are the combinations of them that occur."""
        bits = np.zeros(self.days.size, np.int64)
        for number, pieces in enumerate(windows):
            bits[self.inside(pieces)] += 1 << number
        occurs = np.bincount(bits) > 0
        terms = (np.flatnonzero(occurs)[:, None] >> np.arange(len(windows))) & 1
        factor = Factor((np.cumsum(occurs) - 1)[bits], terms.astype(np.float64))
        if summed := self.cases.summed:
            is_late = np.repeat([0.0, 1.0], summed.months)
            return replace(factor, in_cells=np.outer(is_late, [each.closing for each in windows]))
        return factor

    def time_factors(self, splines: Sequence[Spline], knots: int) -> list[Factor]:
        """Splines that are constant within a calendar month, for intervals split by month."""
        cases, by_month = self.cases, []
        if "season" in splines:
            by_month.append(cyclic_basis((cases.months + 0.5) / 12, knots))
        if "calendar_time" in splines:
            observed = np.cumsum(self.by_month("days"))
            places = np.searchsorted(observed, observed[-1] * np.linspace(0.005, 0.995, knots))
            by_month.append(spline_basis(cases.months, cases.months[places]))
        factors = []
        if by_month:
            basis = np.hstack(by_month)
            factors.append(Factor(self.month, basis, in_cells=np.tile(basis, (2, 1))))
        if "age" in splines:
            age = self.month - month_of(cases.birth_day)[self.case]
            age -= age.min()
            places = np.quantile(np.repeat(age, self.events), np.linspace(0.01, 0.99, knots))
            factors.append(Factor(age, spline_basis(np.arange(age.max() + 1), places)))
        return factors

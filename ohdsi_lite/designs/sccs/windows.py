"""Windows of time around exposures, cut to the spans under study."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pandas as pd

from ohdsi_lite.core import Flags, Integers
from ohdsi_lite.designs.sccs.settings import PROBE_DAYS, SccsSettings
from ohdsi_lite.designs.settings import Window
from ohdsi_lite.stats.events import moments, runs

_NEVER = 2**30


@dataclass(frozen=True)
class Pieces:
    """Parts of windows, each within one span, sorted by span. They may overlap."""

    span: Integers
    first: Integers
    last: Integers
    # The row of the window that each is a part of.
    source: Integers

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
        return Pieces(span, self.first[rows], self.last[rows], self.source[rows])

    def where(self, kept: Flags) -> "Pieces":
        return Pieces(self.span[kept], self.first[kept], self.last[kept], self.source[kept])

    def extents(self, windows: int) -> tuple[Integers, Integers]:
        """The first and last studied day of each window. With none, it ends before it starts."""
        first, last = np.full(windows, _NEVER), np.full(windows, -_NEVER)
        np.minimum.at(first, self.source, self.first)
        np.maximum.at(last, self.source, self.last)
        return np.where(first <= last, first, 0), np.where(first <= last, last, -1)


class Role(StrEnum):
    RISK = "risk"
    PRE_EXPOSURE = "pre_exposure"
    END = "end_of_observation"


@dataclass(frozen=True)
class Term:
    label: str
    role: Role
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
        return Term(label, Role.RISK, around_eras(*window.days(start, era_end)))

    terms = [risk("Time at risk", settings.time_at_risk)]
    terms += [risk(*named) for named in sorted(settings.further_windows.items())]
    starts = settings.pre_exposure_days or [PROBE_DAYS]
    for far, near in zip(starts, [*starts[1:], 0], strict=True):
        pieces = around_eras(start - far, start - near - 1)
        label = f"Days {near + 1:,} to {far:,} before exposure"
        terms.append(Term(label, Role.PRE_EXPOSURE, pieces, bool(settings.pre_exposure_days)))
    days = settings.end_of_observation_days or PROBE_DAYS
    every, last = np.arange(len(spans)), spans.end_day.to_numpy()
    pieces = Pieces(every, np.maximum(last - days + 1, spans.start_day.to_numpy()), last, every)
    label = f"The last {days:,} days observed"
    return [*terms, Term(label, Role.END, pieces, bool(settings.end_of_observation_days))]

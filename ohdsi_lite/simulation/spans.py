"""Stretches of days, as frames of `person`, `start` and `end`; both ends are included."""

from datetime import date

import numpy as np
import pandas as pd

from ohdsi_lite.core import Integers

YEAR = 365.25
ERA_GAP_DAYS = 30
LANE = 2**20  # wider than any range of day numbers, so that lanes never touch


def day_number(day: date) -> int:
    return (day - date(1970, 1, 1)).days


def moment(lane: Integers, day: Integers) -> Integers:
    """One sortable number for a day in a person's (or any other) lane."""
    return np.asarray(lane, dtype=np.int64) * LANE + np.asarray(day)


def locate(spans: pd.DataFrame, person: Integers, day: Integers) -> Integers:
    """The row of the sorted, disjoint spans that holds each day, or -1."""
    wanted = moment(person, day)
    row = np.searchsorted(moment(spans.person, spans.start), wanted, side="right") - 1
    ends = np.append(moment(spans.person, spans.end), -1)  # row -1 reads the extra entry
    return np.where(wanted <= ends[row], row, -1)


def clip(records: pd.DataFrame, periods: pd.DataFrame) -> pd.DataFrame:
    """The records that start in a period, cut off at its end."""
    row = locate(periods, records.person, records.start)
    inside = records[row >= 0]
    return inside.assign(end=np.minimum(inside.end, periods.end.to_numpy()[row[row >= 0]]))


def eras(records: pd.DataFrame) -> pd.DataFrame:
    """Join a person's records of one `concept` that lie at most 30 days apart."""
    records = records.sort_values(["person", "concept", "start"])
    series = records.groupby(["person", "concept"]).ngroup().to_numpy()
    start = moment(series, records.start)
    reach = np.maximum.accumulate(moment(series, records.end))
    pause = start - np.append(-LANE, reach)[:-1]
    opens = pause > ERA_GAP_DAYS
    idle = np.where(opens, 0, np.maximum(pause - 1, 0))
    return (
        records.assign(idle=idle)
        .groupby(np.cumsum(opens))
        .agg(
            person=("person", "first"),
            concept=("concept", "first"),
            start=("start", "first"),
            end=("end", "max"),
            records=("start", "size"),
            gap_days=("idle", "sum"),
        )
    )

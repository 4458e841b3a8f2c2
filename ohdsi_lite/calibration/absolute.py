"""Absolute effects, each calibrated on the negative controls' of the same measure and horizon."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.core import ARM_NAMES
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.results.schema import ABSOLUTE_FIGURES
from ohdsi_lite.stats import absolute
from ohdsi_lite.stats.absolute import Proportion
from ohdsi_lite.stats.calibration import Method
from ohdsi_lite.stats.intervals import Interval
from ohdsi_lite.store.tables import Record

KEY = ["analysis", "question_id"]
VALUES, SIZES = ([f"{arm}_{what}" for arm in ARM_NAMES] for what in ("value", "size"))
_NAMES = {
    prefix: [
        prefix + name + end for name in ("difference", "ratio", "nnh") for end in ("", "_lb", "_ub")
    ]
    for prefix in ("", "cal_")
}


def with_absolute_effects(
    rows: pd.DataFrame, estimates: pd.DataFrame, method: Method
) -> pd.DataFrame:
    """Rows of `absolute_effect` with only the arms filled in, and their rows of `estimate`."""
    if rows.empty:
        return rows
    about = ["control_set", "true_rr", "used_for_calibration", "cluster"]
    known = rows[[*KEY, "day", "measure", *VALUES, *SIZES]].reset_index(drop=True)
    known = known.merge(estimates.reindex(columns=[*KEY, *about]), on=KEY, how="left")
    informs = known.used_for_calibration.eq(True) & (known[VALUES].sum(axis=1) > 0)
    every = list(known.itertuples(index=False))
    alike: dict[tuple[Any, ...], tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    figures: list[Record] = []
    for place, (row, is_control) in enumerate(zip(every, informs, strict=True)):
        asked, controls = alike[row.analysis, row.control_set, row.day, row.measure]
        if is_asked := pd.isna(row.true_rr) and pd.notna(row.control_set):
            asked.append(place)
        if is_control:
            controls.append(row)
        figures.append({} if is_asked else _uncalibrated(row))
    for asked, controls in (each for each in alike.values() if each[0]):
        records = contrasts([every[place] for place in asked], controls, method)
        for place, record in zip(asked, records, strict=True):
            figures[place] = record
    found = pd.DataFrame(figures, rows.index, columns=list(ABSOLUTE_FIGURES))
    return rows.assign(**found.astype({"n_negative": "Int64", "reason": object}))


def contrasts(rows: Sequence[Any], controls: Sequence[Any], method: Method) -> list[Record]:
    """The figures of each of `rows`. They and the controls are of one measure and horizon."""
    whole = whole_of(rows[0])
    values, sizes = (
        np.array([*map(attrgetter(*names), controls)], float).reshape(-1, 2)
        for names in (VALUES, SIZES)
    )
    clusters = [row.cluster for row in controls]
    try:
        fitted = absolute.fit_bias(values / whole, sizes, clusters, method)
    except NotEstimableError as reason:
        return [_uncalibrated(row) | {"reason": str(reason)} for row in rows]
    bias, records = absolute.bias_limits(fitted), []
    for row in rows:
        target, comparator = proportions(row)
        mended = absolute.without_bias(comparator, bias)
        record = _uncalibrated(row) | _between(target.limits, mended, row, "cal_")
        record["cal_comparator_value"] = whole * mended.estimate
        records.append(record | {"n_negative": fitted.n_negative})
    return records


def whole_of(row: Any) -> int:
    """What a row's values are parts of: everyone, or the days to the horizon."""
    return int(row.day) if row.measure == "time_lost" else 1


def proportions(row: Any) -> tuple[Proportion, Proportion]:
    whole = whole_of(row)
    return (
        Proportion(row.target_value / whole, row.target_size),
        Proportion(row.comparator_value / whole, row.comparator_size),
    )


def _uncalibrated(row: Any) -> Record:
    target, comparator = proportions(row)
    return _between(target.limits, comparator.limits, row, "")


def _between(target: Interval, comparator: Interval, row: Any, prefix: str) -> Record:
    gap, times = absolute.difference(target, comparator), absolute.ratio(target, comparator)
    unit = whole_of(row)
    figures = [gap.estimate * unit, gap.lb * unit, gap.ub * unit, *vars(times).values()]
    if row.measure == "risk":
        figures += vars(absolute.number_needed_to_harm(gap)).values()
    return dict(zip(_NAMES[prefix], figures, strict=False))

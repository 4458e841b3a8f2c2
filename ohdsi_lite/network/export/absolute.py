"""How absolute effects leave a site: rebuilt from noisy counts, and then calibrated again.

A risk times the people is a count of events, and two horizons differ by the events between them.
So an arm's value is split into its events, which get noise, its people, who are rounded, and what
is left, which is rounded to a fraction of the sampling error.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.absolute import KEY, SIZES, VALUES, whole_of, with_absolute_effects
from ohdsi_lite.core import ARM_NAMES, Status, Verdict
from ohdsi_lite.io.zips import damaged
from ohdsi_lite.network.export.noise import Cell, Noise
from ohdsi_lite.results.schema import ABSOLUTE_FIGURES
from ohdsi_lite.stats.protection import NOISE_SD, told
from ohdsi_lite.store.columns import TablePolicy
from ohdsi_lite.store.tables import Record, Tables

TABLE = "absolute_effect"
# Closer horizons would mark the days of events.
LEAST_GAP = 7
_STEP_IN_ERRORS = 0.35  # Rounding by this step adds about 2% to a variance.
_IDS = ["site", "protocol_hash", "analysis", "exposure_id", "question_id", "day", "measure"]

ABSOLUTE_TABLES = {
    TABLE: TablePolicy(
        "Each arm's risk and time lost by the study's horizons, from counts with noise, for the "
        "negative controls and for questions that were unblinded; and what follows from those.",
        as_stored=" ".join(_IDS[2:]),
        rewritten=" ".join([*VALUES, *SIZES, *ABSOLUTE_FIGURES]),
    )
}


def masked_absolute_effects(results: Tables, noise: Noise | None, minimum: int) -> Tables:
    """`results` has the estimates as they leave. A site with exact profiles has no `noise`."""
    estimates = results["estimate"]
    events = estimates[[f"{arm}_outcomes" for arm in ARM_NAMES]].astype(float)
    shown = estimates[(estimates.status == Status.ESTIMATED) & (events >= minimum).all(axis=1)]
    shown = shown[shown.verdict != Verdict.POOL_ONLY]
    about = shown[[*KEY, "outcome", *ARM_NAMES, *(f"{arm}_subjects" for arm in ARM_NAMES)]]
    horizons: dict[tuple[str, str], dict[int, list[Any]]] = {}
    for row in results[TABLE].merge(about, on=KEY).itertuples():
        horizons.setdefault((row.analysis, row.question_id), {}).setdefault(row.day, []).append(row)
    sent = [record for own in horizons.values() for record in _released(own, noise, minimum)]
    if not sent:
        return {}
    method = json.loads(results["study"].protocol[0])["calibration"]["method"]
    rows = with_absolute_effects(pd.DataFrame(sent), estimates, method)
    return {TABLE: rows[ABSOLUTE_TABLES[TABLE].columns]}


def _released(horizons: dict[int, list[Any]], noise: Noise | None, minimum: int) -> list[Record]:
    """From the longest horizon down, each that is well apart from the last in days and events."""
    records: list[Record] = []
    tried, later = math.inf, [math.inf, math.inf]
    for day in sorted(horizons, reverse=True):
        if tried - day < LEAST_GAP:
            continue
        tried, arms = day, [_Side(horizons[day][0], arm, noise, minimum) for arm in ARM_NAMES]
        if all(a.may_leave and n - a.noisy >= minimum for a, n in zip(arms, later, strict=True)):
            later = [arm.noisy for arm in arms]
            records = [*_records(horizons[day], arms), *records]
    return records


def _records(rows: list[Any], arms: list["_Side"]) -> Iterator[Record]:
    for row in rows:
        if row.target_value > 0 and row.comparator_value > 0:
            ids = {name: getattr(row, name) for name in _IDS}
            yield ids | arms[0].figures(row) | arms[1].figures(row)


class _Side:
    """One arm at one horizon."""

    def __init__(self, row: Any, arm: str, noise: Noise | None, minimum: int) -> None:
        self._arm, self._noise, self._minimum = arm, noise, minimum
        self._cell = Cell(getattr(row, arm), row.outcome)
        self._events = int(getattr(row, f"{arm}_outcomes"))
        self._people = int(getattr(row, f"{arm}_subjects"))
        self._middle = self._people // minimum * minimum + (minimum - 1) / 2  # of its band
        # The draw is that of a protected estimate with this count, so the two cannot be averaged.
        self.noisy = told(self._events, minimum, self._draw(self._events))
        spared = min(self._people - self._events, self._middle - self.noisy)
        self.may_leave = self._events >= minimum and spared >= 2 * minimum

    def figures(self, row: Any) -> Record:
        arm, whole, events = self._arm, whole_of(row), self._events
        share = getattr(row, f"{arm}_value") / whole
        step = max(_STEP_IN_ERRORS / math.sqrt(self.noisy), self._minimum / self._middle)
        # Rounding up or down at random keeps a pool of many sites from being biased.
        steps = math.log(share * self._people / events) / step + self._draw("rounding")
        value = math.exp(step * math.floor(steps)) * self.noisy / self._middle
        value = min(value, 1 - self._minimum / self._middle)
        worth = math.exp(round(math.log(getattr(row, f"{arm}_size") * share / events), 1))
        added = bool(self._noise) * (NOISE_SD / self.noisy) ** 2 + step**2 / 6
        size = 1 / (value / (worth * self.noisy) + added * value / (1 - value))
        return {f"{arm}_value": float(f"{value * whole:.4g}"), f"{arm}_size": float(f"{size:.3g}")}

    def _draw(self, part: object) -> float:
        return self._noise.draw(self._cell, part) if self._noise else 0.5


def check_absolute_effects(tables: Tables) -> None:
    rows, estimates = tables[TABLE], tables["estimate"]
    if rows.empty:
        return
    if rows[_IDS].isna().any(axis=None) or not rows.measure.isin(["risk", "time_lost"]).all():
        raise damaged("an absolute effect does not say what it is of")
    shares = rows[VALUES].div([max(whole_of(row), 1) for row in rows.itertuples()], axis=0)
    possible = shares.ge(0).all(axis=None) and shares.le(1).all(axis=None) and rows.day.gt(0).all()
    if not (possible and np.all((rows[SIZES] > 1e-3) & (rows[SIZES] < 1e15))):
        raise damaged("an absolute effect has an impossible risk, time or size")
    if rows.duplicated([*KEY, "day", "measure"]).any():
        raise damaged("an absolute effect is there twice")
    shown = estimates[(estimates.status == Status.ESTIMATED) & (estimates.target_subjects > 0)]
    shown = shown[shown.verdict != Verdict.POOL_ONLY]
    if not rows.set_index(KEY).index.isin(shown.set_index(KEY).index).all():
        raise damaged("an absolute effect is of a question that has no estimate")

"""Absolute effects, rates and E-values as a reader sees them, on a page or in a terminal."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ohdsi_lite.report.formats import MISSING, RatioInterval, count, counted, number

PER = 1000


@dataclass(frozen=True)
class AbsoluteLine:
    """A row of `absolute_effect`, for each 1,000 people: those with the outcome, or days lost."""

    row: Any

    @property
    def within(self) -> str:
        return counted(self.row.day, "day")

    @property
    def known(self) -> bool:
        return bool(pd.notna(self.row.difference))

    @property
    def calibrated(self) -> bool:
        return bool(pd.notna(self.row.cal_difference))

    @property
    def arms(self) -> str:
        return " / ".join(map(self._figure, (self.row.target_value, self.row.comparator_value)))

    def difference(self, prefix: str = "") -> str:
        gap, lower, upper = self._three(f"{prefix}difference")
        if pd.isna(gap):
            return MISSING
        return f"{self._figure(gap)} ({self._figure(lower, 0)} to {self._figure(upper, 0)})"

    @property
    def ratio(self) -> str:
        """Calibrated, as is the next."""
        return RatioInterval(*self._three("cal_ratio")).text

    @property
    def number_needed(self) -> str:
        needed, lower, upper = self._three("cal_nnh")
        if pd.isna(needed):
            return MISSING
        if lower * upper > 0:
            least, most = sorted(map(abs, (lower, upper)))
            side = "harm" if needed > 0 else "benefit"
            return f"{_people(needed)} to {side} ({_people(least)} to {_people(most)})"
        return f"at least {_people(lower)} to harm, or {_people(upper)} to benefit"

    def _three(self, name: str) -> list[float]:
        values = (getattr(self.row, name + end) for end in ("", "_lb", "_ub"))
        return [math.nan if pd.isna(value) else value for value in values]

    def _figure(self, value: float, apart_from: float | None = None) -> str:
        return number(PER * value, int(self.row.measure == "risk"), apart_from=apart_from)


def _people(needed: float) -> str:
    return number(abs(needed), 1) if abs(needed) < 10 else count(abs(needed))


def absolute_lines(rows: pd.DataFrame, measure: str) -> list[AbsoluteLine]:
    own = rows[rows.measure == measure].sort_values("day", kind="stable")
    return [*map(AbsoluteLine, own.itertuples())]


def arm_pair(row: Any, what: str, decimals: int) -> str:
    """Of the target and the comparator."""
    values = (getattr(row, f"{arm}_{what}") for arm in ("target", "comparator"))
    return " / ".join(number(value, decimals) for value in values)


def e_value_pair(row: Any, prefix: str = "") -> str:
    """Of the estimate, and then of its nearer limit."""
    own, limit = (getattr(row, f"{prefix}e_value{end}") for end in ("", "_limit"))
    return MISSING if pd.isna(limit) else f"{number(own)} ({number(limit)})"

"""Reading estimates that another tool made, from a file or a data frame."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Flags, Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.parse import LOST_DIGITS, MISSING, has_lost_digits, parse_flag, parse_number
from ohdsi_lite.io.sheet import gives_units
from ohdsi_lite.io.table import MAX_FAULTS, UserTable, header_key
from ohdsi_lite.stats.metrics import wald_p

MAX_BYTES = 50_000_000
MAX_ROWS = 500_000
RAN_OFF = 1000  # times its one limit: a ratio at which a fit without a peak gave up
# Each column's headers, the preferred first. Case and punctuation do not matter, so HADES's
# `seLogRr` is `se_log_rr`.
HEADERS = {
    "log_rr": ["log_rr", "log_hr", "log_or", "log_irr"],
    "se_log_rr": ["se_log_rr", "se_log_hr", "se_log_or", "se_log_irr"],
    "rr": ["rr", "hr", "or", "irr", "ratio", "hazard_ratio", "odds_ratio", "rate_ratio"],
    "ci_95_lb": ["ci_95_lb", "lb_95", "ci_lb", "ci_lower", "lower_ci", "conf_low", "lower", "lb"],
    "ci_95_ub": ["ci_95_ub", "ub_95", "ci_ub", "ci_upper", "upper_ci", "conf_high", "upper", "ub"],
    "p": ["p"],
    "true_log_rr": ["true_log_rr"],
    "true_rr": ["true_rr", "target_effect_size", "true_effect_size"],
}
_STAND_INS = {"log_rr": ["rr"], "se_log_rr": ["ci_95_lb", "ci_95_ub"]}
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?([eE][+-]?\d{1,2})?", re.ASCII)


class FrameTable:
    """A data frame, read as a `UserTable` is."""

    path = "The table"

    def __init__(self, frame: pd.DataFrame) -> None:
        if len(frame) and gives_units([str(cell) for cell in frame.iloc[0].dropna()]):
            frame = frame.iloc[1:]
        self.headers, self.frame = [str(name) for name in frame.columns], frame

    def __len__(self) -> int:
        return len(self.frame)

    def text(self, column: str) -> list[str]:
        cells = self.frame.iloc[:, self.headers.index(column)]
        return ["" if pd.isna(cell) else str(cell).strip() for cell in cells.tolist()]

    def numbers(self, column: str) -> Floats:
        values = self._parsed(column, lambda cell: parse_number(cell))
        return np.array(values, np.float64)

    def flags(self, column: str) -> list[Any]:
        return self._parsed(column, parse_flag)

    def refuse(self, rows: Sequence[int], column: str, advice: str) -> None:
        cells = self.text(column) if len(rows) else []
        labels = self.frame.index
        faults = [
            f"{self.path}, row {labels[row]}, column {column}: {cells[row][:40]!r}: {advice}"
            for row in rows[:MAX_FAULTS]
        ]
        if len(rows) > MAX_FAULTS:
            faults.append(f"{self.path}: {len(rows) - MAX_FAULTS:,} more such rows in {column}.")
        if faults:
            raise InputError(faults)

    def _parsed(self, column: str, parse: Callable[[str], Any]) -> list[Any]:
        values, bad, advice = [], [], ""
        for row, cell in enumerate(self.text(column)):
            try:
                values.append(None if cell.lower() in MISSING else parse(cell))
            except ValueError as error:
                bad.append(row)
                advice = str(error)
        self.refuse(bad, column, advice)
        return values


class EstimateTable:
    """`given` is the table as it came; `estimates` has our columns, worked out where absent."""

    def __init__(self, source: pd.DataFrame | Path) -> None:
        self._table: FrameTable | UserTable
        if isinstance(source, pd.DataFrame):
            self._table = FrameTable(source)
        else:
            any_estimate = {"log_rr": HEADERS["log_rr"] + HEADERS["rr"]}
            self._table = UserTable(source, any_estimate, max_bytes=MAX_BYTES, max_rows=MAX_ROWS)
        self._labels: dict[str, pd.Series] = {}
        self.name = str(self._table.path)
        self._headers = [header for header in self._table.headers if header]
        self._faults = [
            f"{self.name} has two columns headed {header}. Remove or rename one."
            for header, times in Counter(self._headers).items()
            if times > 1
        ]
        self._found = self._find_columns()
        self._check_columns()
        self._numbers = {ours: self._read(header) for ours, header in self._found.items()}
        self.estimates = self._estimates()
        if self._faults:
            raise InputError(self._faults)
        self.given = self._table.frame if isinstance(self._table, FrameTable) else self._as_frame()

    def header(self, names: Sequence[str]) -> str | None:
        """The first of these names that the table has, as the table spells it."""
        return next(iter(self.headers(names)), None)

    def headers(self, names: Sequence[str]) -> list[str]:
        return [h for name in names for h in self._headers if header_key(h) == header_key(name)]

    def labels(self, header: str) -> pd.Series:
        """Cells as text, empty if missing. An id is the same whether saved as 12 or as 12.0."""
        if header not in self._labels:
            cells = pd.Series([" ".join(cell.split()) for cell in self._table.text(header)])
            if header_key(header).endswith("id"):
                lost = [row for row, cell in enumerate(cells) if has_lost_digits(cell)]
                self._table.refuse(lost, header, LOST_DIGITS)
            cells = cells.mask(cells.str.lower().isin(MISSING - {"none"}), "")
            self._labels[header] = cells.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
        return self._labels[header]

    def flags(self, header: str) -> list[bool]:
        return [bool(flag) for flag in self._table.flags(header)]

    def _find_columns(self) -> dict[str, str]:
        """A header such as `lower` may mean anything, so it counts only where it is needed."""
        names = dict(HEADERS)
        for column, spares in _STAND_INS.items():
            if self.header(names[column]):
                names |= {spare: [spare] for spare in spares}
        found = {ours: header for ours in names if (header := self.header(names[ours]))}
        return {
            k: header for k, header in found.items() if k != "true_rr" or "true_log_rr" not in found
        }

    def _check_columns(self) -> None:
        found = self._found.keys()
        needs = {
            "log_rr, or a ratio in rr": found & {"log_rr", "rr"},
            "se_log_rr, or the ratio's interval in ci_95_lb and ci_95_ub": (
                "se_log_rr" in found or found >= {"ci_95_lb", "ci_95_ub"}
            ),
            "true_log_rr (0 for a negative control, empty for an estimate of interest), "
            "or the true ratio in true_rr": found & {"true_log_rr", "true_rr"},
        }
        columns = ", ".join(self._headers)[:300]
        self._faults += [
            f"{self.name} needs a column {what}. Its columns are: {columns}."
            for what, met in needs.items()
            if not met
        ]
        self._faults += [
            f"{self.name} has two columns for {ours}. Remove or rename one."
            for ours, header in self._found.items()
            if len(set(self.headers([header]))) > 1
        ]
        if not len(self._table):
            self._faults.append(f"{self.name} has no rows.")
        if self._faults:
            raise InputError(self._faults)

    def _read(self, header: str) -> Floats:
        try:
            return self._table.numbers(header)
        except InputError as error:
            self._faults += error.faults
            return np.full(len(self._table), np.nan)

    def _refuse(self, wrong: Flags, ours: str, advice: str) -> None:
        if ours in self._found:
            try:
                self._table.refuse(np.flatnonzero(wrong).tolist(), self._found[ours], advice)
            except InputError as error:
                self._faults += error.faults

    @np.errstate(all="ignore")
    def _estimates(self) -> pd.DataFrame:
        absent = np.full(len(self._table), np.nan)
        log_rr, se, rr, lower, upper, p, true_log_rr, true_rr = (
            self._numbers.get(ours, absent) for ours in HEADERS
        )
        self._refuse(se < 0, "se_log_rr", "a standard error cannot be negative.")
        self._refuse((p < 0) | (p > 1), "p", "a p-value lies between 0 and 1.")
        for ours in ("rr", "ci_95_lb", "ci_95_ub"):
            negative = self._numbers.get(ours, absent) < 0
            self._refuse(negative, ours, "a ratio cannot be negative. Give it, not its logarithm.")
        if "true_log_rr" in self._found:
            true_rr, truth = np.exp(true_log_rr), "true_log_rr"
        else:
            truth = "true_rr"
        advice = "not a possible true effect. A negative control has true_log_rr 0, or true_rr 1."
        self._refuse((true_rr <= 0) | np.isinf(true_rr), truth, advice)

        log_rr = _or(log_rr, np.log(rr))
        se = _or(se, np.log(upper / lower) / (2 * Z_95))
        rr = np.exp(log_rr)
        # Ends may have been rounded, and mean nothing where there is no estimate.
        outside = (lower > upper) | (lower > 1.01 * rr + 0.01) | (upper < 0.99 * rr - 0.01)
        advice = "the interval does not hold its estimate. Give both ends as ratios, lower first."
        self._refuse(outside & np.isfinite(se), "ci_95_lb", advice)
        # An arm without events has one limit, and a ratio that is missing or ran off.
        open_above = (
            (lower > 0) & np.isfinite(lower) & ~np.isfinite(upper) & ~(rr < RAN_OFF * lower)
        )
        open_below = (upper > 0) & np.isfinite(upper) & ~(lower > 0) & ~(rr > upper / RAN_OFF)
        lower, upper = np.where(open_below, 0, lower), np.where(open_above, np.inf, upper)
        log_rr, se, rr = np.where(open_above | open_below, np.nan, [log_rr, se, rr])
        return pd.DataFrame(
            {
                "log_rr": log_rr,
                "se_log_rr": se,
                "rr": rr,
                "ci_95_lb": _or(lower, np.exp(log_rr - Z_95 * se)),
                "ci_95_ub": _or(upper, np.exp(log_rr + Z_95 * se)),
                "p": _or(p, wald_p(log_rr, se)),
                "true_rr": true_rr,
            }
        )

    def _as_frame(self) -> pd.DataFrame:
        read = {self._found[ours]: values for ours, values in self._numbers.items()}
        return pd.DataFrame(
            {h: read[h] if h in read else _typed(self._table.text(h)) for h in self._headers}
        )


def _or(given: Floats, derived: Floats) -> Floats:
    return np.where(np.isnan(given), derived, given)


def _typed(cells: list[str]) -> pd.Series:
    """Numbers if all are plain, else text: a code keeps its zeros, and a long id its digits."""
    present = [cell for cell in cells if cell.lower() not in MISSING]
    if present and all(map(_PLAIN_NUMBER.fullmatch, present)):
        values = [None if cell.lower() in MISSING else json.loads(cell) for cell in cells]
        return pd.Series(values, dtype=object)
    return pd.Series([cell or None for cell in cells], dtype=object)

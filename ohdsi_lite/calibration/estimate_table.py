"""Reading estimates that another tool made, from a file or a data frame."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.hades_results import hades_estimates
from ohdsi_lite.core import Z_95, Flags, Floats
from ohdsi_lite.io.parse import LOST_DIGITS, MISSING, has_lost_digits
from ohdsi_lite.io.table import Source, UserTable, header_key, read_table
from ohdsi_lite.stats.metrics import wald_p

MAX_BYTES = 50_000_000
MAX_ROWS = 500_000
RAN_OFF = 1000  # times its one limit: a ratio at which a fit without a peak gave up
# Each column's headers, the preferred first. Case and punctuation do not matter, so HADES's
# `seLogRr` is `se_log_rr`.
HEADERS = {
    "log_rr": ["log_rr", "log_hr", "log_or", "log_irr", "coef"],
    "se_log_rr": ["se_log_rr", "se_log_hr", "se_log_or", "se_log_irr", "se(coef)"],
    "rr": ["rr", "hr", "or", "irr", "ratio", "hazard_ratio", "odds_ratio", "rate_ratio"],
    "ci_95_lb": ["ci_95_lb", "lb_95", "ci_lb", "ci_lower", "lower_ci", "conf_low", "lower", "lb"],
    "ci_95_ub": ["ci_95_ub", "ub_95", "ci_ub", "ci_upper", "upper_ci", "conf_high", "upper", "ub"],
    "p": ["p"],
    "true_log_rr": ["true_log_rr"],
    "true_rr": ["true_rr", "target_effect_size", "true_effect_size"],
}
ANY_ESTIMATE = {"log_rr": HEADERS["log_rr"][1:] + HEADERS["rr"]}
_STAND_INS = {"log_rr": ["rr"], "se_log_rr": ["ci_95_lb", "ci_95_ub"]}
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?([eE][+-]?\d{1,2})?", re.ASCII)


class EffectColumns:
    """The columns of a table that `found` gives for our names. Faults are noted with the table."""

    def __init__(self, table: UserTable, found: dict[str, str], needs: dict[str, object]) -> None:
        """`needs` says of each further column in words whether it is there."""
        self._table, self.found = table, found
        has_error = found.keys() & {"se_log_rr", "log_likelihood"}
        spread = has_error or found.keys() >= {"ci_95_lb", "ci_95_ub"}
        needs = {"se_log_rr, or the ratio's interval in ci_95_lb and ci_95_ub": spread} | needs
        columns = ", ".join(filter(None, table.headers))[:300]
        table.faults += [
            f"{table.name} needs a column {what}. Its columns are: {columns}."
            for what, met in needs.items()
            if not met
        ]
        table.check()

    def numbers(self, ours: str) -> Floats:
        with self._table.noting():
            if ours in self.found:
                return self._table.numbers(self.found[ours])
        return np.full(len(self._table), np.nan)

    def refuse(self, wrong: Flags | pd.Series, ours: str, advice: str) -> None:
        with self._table.noting():
            if ours in self.found:
                self._table.refuse(np.flatnonzero(wrong).tolist(), self.found[ours], advice)


class EstimateTable:
    """`given` is the table as it came; `estimates` has our columns, worked out where absent."""

    def __init__(self, source: Source) -> None:
        self.hades = hades_estimates(Path(source)) if isinstance(source, str | PathLike) else None
        source, name = (self.hades.rows, str(source)) if self.hades else (source, "The table")
        self._table = table = read_table(
            source, ANY_ESTIMATE, name=name, max_bytes=MAX_BYTES, max_rows=MAX_ROWS
        )
        self.name, self._headers = table.name, [header for header in table.headers if header]
        self._labels: dict[str, pd.Series] = {}
        table.faults += [
            f"{self.name} has two columns headed {header}. Remove or rename one."
            for header, times in Counter(self._headers).items()
            if times > 1
        ]
        found = self._find_columns()
        truth = (
            "true_log_rr (0 for a negative control, empty for an estimate of interest), "
            "or the true ratio in true_rr"
        )
        columns = EffectColumns(table, found, {truth: found.keys() & {"true_log_rr", "true_rr"}})
        numbers = {ours: columns.numbers(ours) for ours in HEADERS}
        self.estimates = _estimates(numbers, columns)
        table.check()
        self.given = table.frame
        if not isinstance(source, pd.DataFrame):
            read = {header: numbers[ours] for ours, header in found.items()}
            self.given = pd.DataFrame(
                {h: read[h] if h in read else _typed(table.text(h)) for h in self._headers}
            )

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
        if self.header(names["true_log_rr"]):
            del names["true_rr"]
        return {ours: h for ours in names if (h := self._table.header(ours, *names[ours]))}


@np.errstate(all="ignore")
def _estimates(numbers: dict[str, Floats], columns: EffectColumns) -> pd.DataFrame:
    log_rr, se, rr, lower, upper, p, true_log_rr, true_rr = numbers.values()
    columns.refuse(se < 0, "se_log_rr", "a standard error cannot be negative.")
    columns.refuse((p < 0) | (p > 1), "p", "a p-value lies between 0 and 1.")
    for ours in ("rr", "ci_95_lb", "ci_95_ub"):
        negative = numbers[ours] < 0
        columns.refuse(negative, ours, "a ratio cannot be negative. Give it, not its logarithm.")
    if "true_log_rr" in columns.found:
        true_rr, truth = np.exp(true_log_rr), "true_log_rr"
    else:
        truth = "true_rr"
    advice = "not a possible true effect. A negative control has true_log_rr 0, or true_rr 1."
    columns.refuse((true_rr <= 0) | np.isinf(true_rr), truth, advice)

    log_rr = _or(log_rr, np.log(rr))
    se = _or(se, np.log(upper / lower) / (2 * Z_95))
    rr = np.exp(log_rr)
    # Ends may have been rounded, and mean nothing where there is no estimate.
    outside = (lower > upper) | (lower > 1.01 * rr + 0.01) | (upper < 0.99 * rr - 0.01)
    advice = "the interval does not hold its estimate. Give both ends as ratios, lower first."
    columns.refuse(outside & np.isfinite(se), "ci_95_lb", advice)
    # An arm without events has one limit, and a ratio that is missing or ran off.
    open_above = (lower > 0) & np.isfinite(lower) & ~np.isfinite(upper) & ~(rr < RAN_OFF * lower)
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


def _or(given: Floats, derived: Floats) -> Floats:
    return np.where(np.isnan(given), derived, given)


def _typed(cells: list[str]) -> pd.Series:
    """Numbers if all are plain, else text: a code keeps its zeros, and a long id its digits."""
    present = [cell for cell in cells if cell.lower() not in MISSING]
    if present and all(map(_PLAIN_NUMBER.fullmatch, present)):
        values = [None if cell.lower() in MISSING else json.loads(cell) for cell in cells]
        return pd.Series(values, dtype=object)
    return pd.Series([cell or None for cell in cells], dtype=object)

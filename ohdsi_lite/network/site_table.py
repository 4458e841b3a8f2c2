"""Reading a table with an estimate or a likelihood profile for each site."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.estimate_table import HEADERS, FrameTable
from ohdsi_lite.core import Z_95, Flags, Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.table import UserTable, header_key
from ohdsi_lite.stats.meta import Curve, Evidence

_HEADERS = HEADERS | {
    "database": ["database", "database_id", "database_name", "site", "study"],
    "log_likelihood": ["log_likelihood"],
}
_SUMMARIES = {"summary", "total", "overall", "pooled", "combined", "metaanalysis"}
_OF_ONE_QUESTION = [
    *("analysis", "analysis_id", "outcome", "outcome_id", "outcome_name", "question_id"),
    *("target_id", "comparator_id", "target_comparator_id"),
]


class SiteTable:
    """`sites` are in the order given."""

    def __init__(self, source: pd.DataFrame | Path) -> None:
        self._table: FrameTable | UserTable
        if isinstance(source, pd.DataFrame):
            self._table = FrameTable(source)
        else:
            self._table = UserTable(source, {"log_rr": HEADERS["log_rr"] + HEADERS["rr"]})
        self.name, self._faults = str(self._table.path), list[str]()
        self._found = {ours: h for ours, names in _HEADERS.items() if (h := self._header(names))}
        self._check_columns()
        names = pd.Series(self._table.text(self._found["database"]), dtype=object)
        self._refuse(names == "", "database", "name the site.")
        advice = "a summary is no site, and would count the others twice. Remove the row."
        self._refuse(names.map(header_key).isin(_SUMMARIES), "database", advice)
        self._faults += [
            f"{self.name} seems to hold several questions or analyses: its rows differ in "
            f"{header}. Keep the rows of one, or remove that column if they are of one."
            for header in filter(None, (self._header([name]) for name in _OF_ONE_QUESTION))
            if len(set(self._table.text(header)) - {""}) > 1
        ]
        with np.errstate(all="ignore"):
            read = self._profiles if "log_likelihood" in self._found else self._estimates
            self.sites = read(names)
        if self._faults:
            raise InputError(self._faults)

    def _header(self, names: Sequence[str]) -> str | None:
        for name in names:
            if found := [h for h in self._table.headers if header_key(h) == header_key(name)]:
                if len(found) > 1:
                    raise InputError(f"{self.name} has two columns for {name}. Remove one.")
                return found[0]
        return None

    def _check_columns(self) -> None:
        found = self._found.keys()
        needs = {
            "database, with the sites' names": "database" in found,
            "log_rr, or a ratio in rr": found & {"log_rr", "rr"},
            "se_log_rr, or the ratio's interval in ci_95_lb and ci_95_ub": (
                found & {"se_log_rr", "log_likelihood"} or found >= {"ci_95_lb", "ci_95_ub"}
            ),
        }
        columns = ", ".join(self._table.headers)[:300]
        if unmet := [what for what, met in needs.items() if not met]:
            raise InputError(
                f"{self.name} needs a column {what}. Its columns are: {columns}." for what in unmet
            )

    def _estimates(self, names: pd.Series) -> dict[str, Evidence]:
        advice = "the site is there twice. Give one estimate a site, all of one question."
        self._refuse(names.str.casefold().duplicated() & (names != ""), "database", advice)
        log_rr, se = self._log_rr(), self._numbers("se_log_rr")
        self._refuse(se <= 0, "se_log_rr", "a standard error must be above 0.")
        if np.isnan(se).any():
            lower, upper, rr = self._numbers("ci_95_lb"), self._numbers("ci_95_ub"), np.exp(log_rr)
            # Ends may have been rounded.
            wrong = (lower >= upper) | (lower > 1.01 * rr + 0.01) | (upper < 0.99 * rr - 0.01)
            advice = "the interval must hold its estimate. Give both ends as ratios, lower first."
            self._refuse((wrong | (lower < 0)) & np.isnan(se), "ci_95_lb", advice)
            se = np.where(np.isnan(se), np.log(upper / lower) / (2 * Z_95), se)
        return dict(zip(names, map(Evidence, log_rr.tolist(), se.tolist()), strict=True))

    def _profiles(self, names: pd.Series) -> dict[str, Evidence]:
        points = pd.DataFrame({"site": names, "x": self._log_rr()})
        points["y"] = self._numbers("log_likelihood")
        grid = "log_rr" if "log_rr" in self._found else "rr"
        self._refuse(~np.isfinite(points.x), grid, "a profile needs a finite number here.")
        self._refuse(~np.isfinite(points.y), "log_likelihood", "a profile needs a finite number.")
        self._refuse(points.duplicated(["site", "x"]), grid, "the site has this point twice.")
        few = names.map(names.value_counts()) < 3
        self._refuse(few, "database", "a profile needs 3 points or more. Or remove log_likelihood.")
        if self._faults:
            return {}
        return {
            name: Evidence(curve=Curve.through(rows.x.to_numpy(), rows.y.to_numpy()))
            for name, rows in points.groupby("site", sort=False)
        }

    def _log_rr(self) -> Floats:
        log_rr = self._numbers("log_rr")
        if not np.isnan(log_rr).any():
            return log_rr
        rr = self._numbers("rr")
        self._refuse(rr < 0, "rr", "a ratio cannot be negative. Give it, not its logarithm.")
        return np.where(np.isnan(log_rr), np.log(rr), log_rr)

    def _numbers(self, ours: str) -> Floats:
        try:
            if ours in self._found:
                return self._table.numbers(self._found[ours])
        except InputError as error:
            self._faults += error.faults
        return np.full(len(self._table), np.nan)

    def _refuse(self, wrong: Flags | pd.Series, ours: str, advice: str) -> None:
        try:
            if ours in self._found:
                self._table.refuse(np.flatnonzero(wrong).tolist(), self._found[ours], advice)
        except InputError as error:
            self._faults += error.faults

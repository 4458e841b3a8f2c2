"""Reading a table with an estimate or a likelihood profile for each site."""

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.estimate_table import ANY_ESTIMATE, HEADERS, EffectColumns
from ohdsi_lite.core import Z_95, Floats
from ohdsi_lite.io.table import Source, header_key, read_table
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

    def __init__(self, source: Source) -> None:
        self._table = table = read_table(source, ANY_ESTIMATE)
        self.name = table.name
        found = {ours: h for ours, names in _HEADERS.items() if (h := table.header(*names))}
        needs: dict[str, object] = {"database, with the sites' names": "database" in found}
        columns = EffectColumns(table, found, needs)
        self._numbers, self._refuse = columns.numbers, columns.refuse
        names = pd.Series(table.text(found["database"]), dtype=object)
        self._refuse(names == "", "database", "name the site.")
        advice = "a summary is no site, and would count the others twice. Remove the row."
        self._refuse(names.map(header_key).isin(_SUMMARIES), "database", advice)
        table.faults += [
            f"{self.name} seems to hold several questions or analyses: its rows differ in "
            f"{header}. Keep the rows of one, or remove that column if they are of one."
            for header in filter(None, map(table.header, _OF_ONE_QUESTION))
            if len(set(table.text(header)) - {""}) > 1
        ]
        with np.errstate(all="ignore"):
            read = self._profiles if "log_likelihood" in found else self._estimates
            self.sites = read(names)
        table.check()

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
        grid = "log_rr" if self._table.header(*HEADERS["log_rr"]) else "rr"
        self._refuse(~np.isfinite(points.x), grid, "a profile needs a finite number here.")
        self._refuse(~np.isfinite(points.y), "log_likelihood", "a profile needs a finite number.")
        self._refuse(points.duplicated(["site", "x"]), grid, "the site has this point twice.")
        few = names.map(names.value_counts()) < 3
        self._refuse(few, "database", "a profile needs 3 points or more. Or remove log_likelihood.")
        self._table.check()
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

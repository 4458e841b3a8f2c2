"""Which rows of a table of estimates belong together: as an analysis, a cluster or a family."""

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.estimate_table import EstimateTable
from ohdsi_lite.core import Flags
from ohdsi_lite.stats.calibration.controls import is_usable
from ohdsi_lite.stats.calibration.fit import MIN_CONTROLS


def _with_ids(*stems: str) -> list[str]:
    return [stem + end for stem in stems for end in ("_name", "", "_id", "_concept_id")]


ANALYSES = _with_ids(
    *("analysis", "method", "design", "model", "adjustment", "comparison", "control_set"),
    *("stratum", "subgroup", "database", "db", "site", "source", "data_source", "cdm"),
)
EXPOSURES = _with_ids("target", "comparator", "target_comparator", "exposure", "drug", "nesting")
OUTCOMES = _with_ids("outcome")
PARENTS = ["parent_id", "parent", "old_outcome_id", "parent_outcome_id"]
CLUSTERS = _with_ids("cluster")
OWN_IDS = ["question_id", "outcome_id", "id", "name", *OUTCOMES]
SAME_SHIFT = 1e-5  # files round their numbers


class RowGroups:
    """Of some rows of a table, given by position."""

    def __init__(self, table: EstimateTable, rows: pd.DataFrame) -> None:
        self._table, self._rows = table, rows
        self._negative = rows.true_rr == 1
        self._positive = rows.true_rr.notna() & ~self._negative

    def sign_of_several_analyses(self) -> tuple[str, list[str]] | None:
        """What shows it, and the columns that would tell them apart."""
        # A positive control may have an outcome, or a source, of its own.
        real = RowGroups(self._table, self._rows[~self._positive])
        if varying := [h for h in self._varying(ANALYSES) if h in real._varying(ANALYSES)]:
            return f"its rows differ in {' and '.join(varying)}", self._safe_to_split(varying)
        for names in (EXPOSURES, OUTCOMES):
            # Controls that share an exposure (or an outcome) speak for it, and for no other.
            varying = real._varying(names)
            if (
                varying
                and real._joined(varying)[real._negative].value_counts().max() >= MIN_CONTROLS
            ):
                parents = self._varying(PARENTS) if names is OUTCOMES else []
                columns = self._safe_to_split(varying) or self._safe_to_split(parents)
                return f"it has controls for one {varying[0]}, and rows for another", columns
        negatives = RowGroups(self._table, self._rows[self._negative])
        identities = map(negatives._varying, (["name", *OUTCOMES, *EXPOSURES], ["id"]))
        if identity := next(filter(None, identities), None):
            names = negatives._joined(identity)
            if len(repeated := names[names.duplicated() & (names != "")]):
                return f"the negative control {repeated.iloc[0][:60]!r} is there twice", []
        return None

    def parts_controls(self, headers: list[str]) -> bool:
        """Whether splitting by these columns leaves positive controls without a negative one."""
        values = self._joined(headers)
        return (
            self._negative.any() and not values[self._positive].isin(values[self._negative]).all()
        )

    def clusters(self) -> pd.Series:
        """Missing for a control without relatives. Negative controls of one family are related."""
        if header := self._table.header(CLUSTERS):
            return self._column(header).replace("", None)
        family = self._joined(self._varying(["family"])).replace("", None)
        return family.where(family.isin(self._repeated(family)), None)

    def families(self) -> pd.Series:
        """Missing where the table does not say."""
        given = self._joined(self._varying(["family"])).replace("", None)
        if given.notna().any() and self._repeated(given).empty:
            return given
        exposure = self._joined(self._varying(EXPOSURES))
        candidates = [self._column(h) for h in self._table.headers(["name", *OUTCOMES])]
        if header := self._table.header(PARENTS):
            parent = self._column(header).mask(self._negative, "")
            own_ids = [self._column(h) for h in self._table.headers(OWN_IDS)]
            own = max(own_ids, key=lambda ids: parent.isin(ids[self._negative]).sum(), default="")
            candidates.insert(0, parent.where(parent != "", own))
        best, most = given, 0
        for label in (*candidates, ""):
            family = (exposure + "\n" + label).replace("\n", None)
            parents = family[self._negative].dropna()
            related = family[self._positive].dropna()
            # Best is a label that leads to parents; next, one that at least joins siblings.
            links = 2 * related.isin(parents).sum() + related.duplicated().sum()
            if parents.is_unique and links > most:
                best, most = family, links
        return best

    def names(self) -> pd.Series:
        """What to call each row in a report."""
        names = pd.Series(
            [f"Row {position + 1}" for position in self._rows.index], self._rows.index
        )
        for header in reversed(self._varying(["name", *OUTCOMES, *EXPOSURES, "family", "id"])):
            cells = self._column(header)
            names = cells.mask(cells.str.isdigit(), f"{header} " + cells).where(cells != "", names)
        return names

    def shifted_copies(self) -> Flags:
        """Positive controls that are a negative one's estimate plus the true effect: imputed."""
        rows = self._rows
        error, se = (rows.log_rr - np.log(rows.true_rr)).to_numpy(), rows.se_log_rr.to_numpy()
        known = pd.DataFrame({"error": error, "se": se, "at": np.arange(len(rows))})
        usable, negative = is_usable(error, se), self._negative.to_numpy()
        pairs = pd.merge_asof(
            known[usable & ~negative].sort_values("error"),
            known.loc[usable & negative, ["error", "se"]].assign(twin=1).sort_values("error"),
            on="error",
            by="se",
            direction="nearest",
            tolerance=SAME_SHIFT,
        )
        return np.isin(np.arange(len(rows)), pairs["at"][pairs.twin.notna()])

    def _safe_to_split(self, headers: list[str]) -> list[str]:
        return [header for header in headers if not self.parts_controls([header])]

    def _repeated(self, labels: pd.Series) -> pd.Series:
        of_negatives = labels[self._negative].dropna()
        return of_negatives[of_negatives.duplicated()]

    def _column(self, header: str) -> pd.Series:
        return self._table.labels(header).loc[self._rows.index]

    def _varying(self, names: list[str]) -> list[str]:
        return [h for h in self._table.headers(names) if self._column(h).nunique() > 1]

    def _joined(self, headers: list[str]) -> pd.Series:
        cells = zip(*map(self._column, headers), strict=True)
        joined = [" / ".join(filter(None, row)) for row in cells]
        return pd.Series(joined or "", self._rows.index, object)

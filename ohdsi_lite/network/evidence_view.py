"""What each site of a network looked like: its people, scores, balance and follow-up."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from ohdsi_lite.network.plots import MOST_PANELS, balance_strips, preference_panels
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.schema import POOLED

MOST_SITE_TABLES = 200  # comparisons times sites, beyond which a page grows too heavy
_WORST = 8
_TABLES = ("table_one", "preference_score", "covariate_balance", "follow_up")


@dataclass(frozen=True)
class SitesCompared:
    """One analysis of one comparison."""

    rows: Lookup
    pool: Any  # the first that is asked of it

    def table(self, name: str) -> pd.DataFrame:
        row = self.pool.row
        return self.rows(name, analysis=row.analysis, exposure_id=row.exposure_id)

    def by_site(self, name: str) -> dict[str, pd.DataFrame]:
        return {site: rows for site, rows in self.table(name).groupby("site") if site != POOLED}

    @property
    def has_any(self) -> bool:
        return any(len(self.table(name)) for name in _TABLES)

    @cached_property
    def worst(self) -> pd.DataFrame:
        """The covariates whose pooled difference is furthest from 0, in standard errors."""
        rows = self.table("covariate_balance")
        rows = rows[rows.site == POOLED]
        return rows.loc[(rows.sdm_after / rows.se_after).abs().nlargest(_WORST).index]

    @property
    def check(self) -> Any:
        return next((each for each in self.pool.own_checks if each.name == "balance"), None)

    def balance_plot(self) -> Plot | None:
        rows = self.table("covariate_balance")[["site", "sdm_after"]].dropna()
        limit = self.check.threshold if self.check and self.check.threshold > 0 else 0.1
        return Plot(balance_strips, rows, POOLED, limit) if len(rows) else None

    def preference_plots(self) -> list[Plot]:
        columns = ["site", "preference", "target_density", "comparator_density"]
        arms = self.pool.row.target, self.pool.row.comparator
        rows = self.table("preference_score")[columns]
        return [Plot(preference_panels, part, *arms) for part in in_panels(rows)]


def in_panels(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """The rows of as many sites as one figure holds."""
    return [part for _, part in rows.groupby(rows.groupby("site").ngroup() // MOST_PANELS)]


def sites_compared(rows: Lookup, pools: list[Any], sites: int) -> tuple[list[SitesCompared], int]:
    """Those that are shown, and the number left out."""
    first = {(pool.row.analysis, pool.row.exposure_id): pool for pool in reversed(pools)}
    every = [SitesCompared(rows, pool) for pool in pools if pool in first.values()]
    every = [each for each in every if each.has_any]
    most = max(MOST_SITE_TABLES // sites, 1)
    return every[:most], len(every[most:])

"""What each site of a network looked like: its people, scores, balance and follow-up."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from ohdsi_lite.core import Check
from ohdsi_lite.network.plots import MOST_PANELS, balance_strips, in_panels, preference_panels
from ohdsi_lite.network.pool_view import PooledAnswer, SiteRow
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
    pool: PooledAnswer  # the first that is asked of it
    anchor: str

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

    @cached_property
    def _drawn(self) -> dict[str, list[str]]:
        """By diagnostic, the sites that its figure has."""
        balance = self.table("covariate_balance").dropna(subset="sdm_after")
        tables = {"shared_balance": balance, "equipoise": self.table("preference_score")}
        return {name: sorted(rows.site.unique()) for name, rows in tables.items()}

    def place_of(self, site: str, diagnostic: str) -> str | None:
        """The figure that shows a site's diagnostic, if there is one."""
        if site not in (sites := self._drawn.get(diagnostic, [])):
            return None
        part = sites.index(site) // MOST_PANELS if diagnostic == "equipoise" else 0
        return f"{self.anchor}-{diagnostic}-{part + 1}"

    def unmet(self, diagnostic: str) -> list[SiteRow]:
        """The sites at which it does not pass."""
        having = (site for site in self.pool.sites if diagnostic in site.diagnostics)
        return [site for site in having if site.diagnostics[diagnostic].status != Check.PASS]

    def balance_plot(self) -> Plot | None:
        rows = self.table("covariate_balance")[
            ["site", "covariate_id", "covariate_name", "sdm_after"]
        ]
        rows = rows.dropna(subset="sdm_after")
        limit = self.check.threshold if self.check and self.check.threshold > 0 else 0.1
        return Plot(balance_strips, rows, POOLED, limit) if len(rows) else None

    def preference_plots(self) -> list[Plot]:
        columns = ["site", "preference", "target_density", "comparator_density"]
        arms = self.pool.row.target, self.pool.row.comparator
        rows = self.table("preference_score")[columns]
        return [Plot(preference_panels, part, *arms) for part in in_panels(rows)]


def sites_compared(
    rows: Lookup, pools: list[PooledAnswer], sites: int
) -> tuple[dict[tuple[str, str], SitesCompared], int]:
    """Those that are shown, by analysis and exposure, and the number left out."""
    first: dict[tuple[str, str], SitesCompared] = {}
    for pool in pools:
        key = pool.row.analysis, pool.row.exposure_id
        first.setdefault(key, SitesCompared(rows, pool, f"who-{len(first) + 1}"))
    every = [(key, each) for key, each in first.items() if each.has_any]
    most = max(MOST_SITE_TABLES // sites, 1)
    return dict(every[:most]), len(every[most:])

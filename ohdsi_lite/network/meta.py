"""Pooling without a study: a table of sites in, one estimate out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.table import fingerprint
from ohdsi_lite.network.plots import Line, site_forest
from ohdsi_lite.network.site_table import SiteTable
from ohdsi_lite.report.blocks import HIGH_I2, Block, Card, Reported
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import RatioInterval, percent, ratio
from ohdsi_lite.report.page import Page
from ohdsi_lite.stats.meta import METHOD_NAMES, Evidence, Method, check_method, pool
from ohdsi_lite.stats.meta.bayesian import Span
from ohdsi_lite.stats.meta.sites import UNKNOWN, q_profile

if TYPE_CHECKING:
    from ohdsi_lite.report.page import Page

MAX_SITES = 500


@dataclass(frozen=True, repr=False)
class MetaAnalysis(Reported):
    """Intervals are 95%. What is undefined is NaN."""

    log_rr: float
    se_log_rr: float
    rr: float
    ci_95_lb: float
    ci_95_ub: float
    tau2: float
    q: float
    i2: float
    p: float
    q_p: float
    i2_interval: Span  # Higgins and Thompson's
    i2_q_profile: Span
    tau2_interval: Span  # by Q-profile, or credible
    prediction_interval: Span  # of the ratio at a further site
    highest_density_interval: Span  # of the ratio, where the method is Bayesian
    method: str
    n_sites: int
    reason: str | None
    warnings: list[str]
    # Each site's own estimate and weight, and as `without_*` the pool of the others.
    sites: pd.DataFrame = field(repr=False)
    fingerprint: str = field(repr=False)

    def page(self) -> "Page":
        from ohdsi_lite.network.meta import meta_page

        return meta_page(self)

    _page = page

    def _blocks(self) -> Iterator[Block]:
        yield from self.page().verdicts[0].blocks()
        yield f"Method: {METHOD_NAMES[self.method]}."
        yield pd.DataFrame(
            [
                (row.database, RatioInterval.of(row).text, percent(row.weight))
                for row in self.sites.itertuples()
            ],
            columns=["Site", "Ratio (95% CI)", "Weight"],
        )
        yield from self.warnings


def meta(sites: pd.DataFrame | str | PathLike[str], *, method: Method = "bayesian") -> MetaAnalysis:
    """Pool a table of `database`, `log_rr` and `se_log_rr`.

    `rr`, `ci_95_lb` and `ci_95_ub` do as well. With a column `log_likelihood`, the rows are the
    points of each site's likelihood profile.
    """
    check_method(method)
    table = SiteTable(sites if isinstance(sites, pd.DataFrame) else Path(sites))
    used = {name: site for name, site in table.sites.items() if site.informative}
    if not 0 < len(used) <= MAX_SITES:
        raise InputError(
            f"{table.name} has {len(used):,} sites with an estimate and a standard error. "
            f"Give from 1 to {MAX_SITES}."
        )
    # Sorted, so that no sum depends on the order of the rows.
    ordered = dict(sorted(used.items()))
    pooled = pool(list(ordered.values()), method)
    between, tau2_interval, i2_q_profile, densest = pooled.heterogeneity, UNKNOWN, UNKNOWN, UNKNOWN
    if pooled.posterior:
        lower, upper = pooled.posterior.tau.equal_tailed
        tau2_interval, densest = (lower**2, upper**2), pooled.posterior.mu.highest_density
    elif pooled.weights:
        log_rr, se = np.array([(site.log_rr, site.se) for site in ordered.values()]).T
        tau2_interval, i2_q_profile = q_profile(log_rr, se**2)
    weights = dict(zip(ordered, pooled.weights, strict=False))
    rows = [
        {"database": name, "used": name in used, "weight": weights.get(name, math.nan)}
        | _figures([site], method)
        | _figures([ordered[other] for other in ordered if other != name], method, "without_")
        for name, site in table.sites.items()
    ]
    return MetaAnalysis(
        pooled.log_rr,
        pooled.se_log_rr,
        math.exp(pooled.log_rr),
        *_ratios(pooled.interval),
        pooled.tau2,
        between.q,
        between.i2,
        pooled.p,
        between.p,
        between.i2_interval,
        i2_q_profile,
        tau2_interval,
        _ratios(pooled.prediction),
        _ratios(densest),
        pooled.method,
        pooled.n_sites,
        pooled.reason,
        _warnings(table, used),
        pd.DataFrame(rows),
        fingerprint([list(table.sites), [digest(site) for site in table.sites.values()]]),
    )


def _figures(sites: list[Evidence], method: Method, prefix: str = "") -> dict[str, float]:
    pooled = pool(sites, method)
    lower, upper = _ratios(pooled.interval)
    figures = {"rr": math.exp(pooled.log_rr), "ci_95_lb": lower, "ci_95_ub": upper, "p": pooled.p}
    if prefix:
        figures["i2"] = pooled.heterogeneity.i2
    return {prefix + name: value for name, value in figures.items()}


def _ratios(span: Span) -> Span:
    with np.errstate(over="ignore"):
        lower, upper = np.exp(span).tolist()
    return lower, upper


def _warnings(table: SiteTable, used: dict[str, Evidence]) -> list[str]:
    warnings = []
    if dropped := ", ".join(name for name in table.sites if name not in used):
        if any(site.curve for site in used.values()):
            warnings.append(f"Left out, since a flat profile says nothing: {dropped}.")
        else:
            warnings.append(
                f"Left out, for want of a finite estimate and standard error: {dropped}. If that "
                "is because an arm has no event, the result is biased; pool likelihood profiles."
            )
    if len(used) == 1:
        warnings.append("Only one site is usable, so the result is that site's own.")
    return warnings


_HEADLINES = {
    1: "The pooled ratio is above 1",
    -1: "The pooled ratio is below 1",
    0: "No clear evidence that the ratio differs from 1",
}


def meta_page(result: Any) -> Page:
    """`result` is what `ohdsi_lite.meta` gives."""
    sites = [
        (row, RatioInterval.of(row), RatioInterval.of(row, "without_"))
        for row in result.sites.itertuples()
    ]
    pooled, further = RatioInterval.of(result), RatioInterval(math.nan, *result.prediction_interval)
    lines = [Line(row.database, (own,), note="left out") for row, own, _ in sites]
    lines.append(Line("Pooled", (pooled,), "pool"))
    if further.known:
        lines.append(Line("At a further site", (further,), "prediction"))
    return Page(
        "network/table.html",
        result=result,
        method=METHOD_NAMES[result.method],
        sites=sites,
        pooled=pooled,
        further=further,
        verdicts=[_verdict(result, pooled, further)],
        forest=Plot(site_forest, tuple(lines), ("",), "ratio with 95% interval"),
    )


def _verdict(result: Any, pooled: RatioInterval, further: RatioInterval) -> Card:
    if result.reason:
        span = [f"The 95% interval is {pooled.span}."] * pooled.known
        return Card("", "caution", "There is no pooled estimate", [result.reason, *span])
    tone, headline = "effect" if pooled.side else "open", _HEADLINES[pooled.side]
    findings = [f"The pooled ratio is {ratio(pooled.ratio)} (95% interval {pooled.span})."]
    if result.i2 > HIGH_I2:
        tone, headline = (
            "caution",
            f"{headline}, {'but' if pooled.side else 'and'} the sites disagree",
        )
        findings.append(
            f"Differences beyond chance make up {percent(result.i2)} of their spread, so one "
            "figure may describe none of them."
        )
    if further.known:
        findings.append(f"At a further site, the true ratio could be anything from {further.span}.")
    findings.append("Pooling narrows chance, and removes no bias that the sites' estimates hold.")
    return Card("", tone, headline, findings)

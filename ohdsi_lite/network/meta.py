"""Pooling without a study: a table of sites in, one estimate out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.table import fingerprint
from ohdsi_lite.network.site_table import SiteTable
from ohdsi_lite.report.agreement import Agreement, agreement
from ohdsi_lite.report.blocks import Block, Card, Reported
from ohdsi_lite.report.formats import RatioInterval, p_value, percent
from ohdsi_lite.stats.meta import METHOD_NAMES, Evidence, Method, check_method, pool
from ohdsi_lite.stats.meta.bayesian import Span
from ohdsi_lite.stats.meta.sites import UNKNOWN, q_profile

if TYPE_CHECKING:
    from ohdsi_lite.report.page import Page

MAX_SITES = 500
_HEADLINES = {
    1: "The pooled ratio is above 1",
    -1: "The pooled ratio is below 1",
    0: "No clear evidence that the ratio differs from 1",
}


@dataclass(frozen=True, repr=False)
class MetaAnalysis(Reported):
    """What `meta` gives. Intervals are 95%, and what is undefined is NaN.

    Attributes:
        rr, ci_95_lb, ci_95_ub, p: The pooled ratio. Where there is none, `reason` says why.
        tau2, q, i2, prediction_interval: How much the sites differ.
        sites: Each site's own estimate and weight, and as `without_*` the pool of the others.

    Example:
        >>> meta("sites.csv").write_report("forest.html")
    """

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
    sites: pd.DataFrame = field(repr=False)
    fingerprint: str = field(repr=False)

    @property
    def agreement(self) -> Agreement:
        """Its `answer` is Yes, No or Cannot tell."""
        with np.errstate(divide="ignore", invalid="ignore"):
            log_rr, lower, upper = np.log(self.sites[["rr", "ci_95_lb", "ci_95_ub"]].to_numpy()).T
            own = zip(log_rr.tolist(), ((upper - lower) / (2 * Z_95)).tolist(), strict=True)
        return agreement(dict(zip(self.sites.database, own, strict=True)), self.i2, self.n_sites)

    def answer(self) -> Iterator[Block]:
        yield from self._card().blocks()
        rows = [
            (r.database, RatioInterval.of(r).text, percent(r.weight))
            for r in self.sites.itertuples()
        ]
        pooled = "Pooled", RatioInterval.of(self).text, ""
        table = pd.DataFrame([*rows, pooled], columns=["site", "ratio (95% CI)", "weight"])
        yield table if self.sites.weight.notna().any() else table.drop(columns="weight")
        yield f"Method: {METHOD_NAMES[self.method]}." + f" p: {p_value(self.p)}." * (
            not self.reason
        )
        if not math.isnan(self.q):
            lower, upper = self.i2_interval
            span = "" if math.isnan(lower) else f" ({lower:.0%} to {upper:.0%})"
            yield f"I2 = {self.i2:.0%}{span}, Q = {self.q:.2f}, tau = {math.sqrt(self.tau2):.3f}."

    def _blocks(self) -> list[Block]:
        return [*self.answer(), *self.warnings]

    def _page(self) -> "Page":
        from ohdsi_lite.network.plots import Line, site_forest  # matplotlib is slow to load
        from ohdsi_lite.report.figures import Plot
        from ohdsi_lite.report.page import Page

        sites = [
            (r, RatioInterval.of(r), RatioInterval.of(r, "without_"))
            for r in self.sites.itertuples()
        ]
        pooled, further = RatioInterval.of(self), RatioInterval(math.nan, *self.prediction_interval)
        lines = [Line(r.database, (own,), note="left out", key=r.database) for r, own, _ in sites]
        lines.append(Line("Pooled", (pooled,), "pool"))
        if further.known:
            lines.append(Line("At a further site", (further,), "prediction"))
        return Page(
            "network/table.html",
            result=self,
            method=METHOD_NAMES[self.method],
            sites=sites,
            pooled=pooled,
            further=further,
            verdicts=[self._card()],
            forest=Plot(site_forest, tuple(lines), ("",), "ratio"),
        )

    def _card(self) -> Card:
        pooled, further = RatioInterval.of(self), RatioInterval(math.nan, *self.prediction_interval)
        if self.reason:
            span = [f"The 95% interval is {pooled.span}."] * pooled.known
            return Card("", "caution", "There is no pooled estimate", [self.reason, *span])
        tone, headline = "effect" if pooled.side else "open", _HEADLINES[pooled.side]
        said = [f"The pooled ratio is {pooled.figure} (95% interval {pooled.span})."]
        said.append(self.agreement.sentence)
        if self.agreement.answer == "No":
            tone = "caution"
            headline += f", {'but' if pooled.side else 'and'} the sites disagree"
            said[-1] += " One figure may describe none of them."
        if further.known:
            said.append(f"At a further site, the true ratio could be anything from {further.span}.")
        said.append("Pooling narrows chance, and removes no bias that the sites' estimates hold.")
        return Card("", tone, headline, said)


def meta(sites: pd.DataFrame | str | PathLike[str], *, method: Method = "bayesian") -> MetaAnalysis:
    """Pool the estimates of several sites, from any tool.

    Args:
        sites: A DataFrame or file with `database`, `log_rr` and `se_log_rr`, or with `rr`,
            `ci_95_lb` and `ci_95_ub`. With a column `log_likelihood`, the rows are the points of
            each site's likelihood profile.
        method: "bayesian" holds with few sites. The others are "fixed", "dl" (DerSimonian-Laird),
            "reml", and with the floored Hartung-Knapp interval "dl-hk" and "reml-hk".

    Returns:
        The pooled ratio, the heterogeneity and each site's weight.

    Example:
        >>> meta("sites.csv", method="reml-hk").rr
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

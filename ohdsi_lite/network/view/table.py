"""The report on a table of sites that were pooled without a study."""

import math
from typing import Any

from ohdsi_lite.network.view.plots import Line, site_forest
from ohdsi_lite.report.answers import Interval
from ohdsi_lite.report.card import HIGH_I2, Verdict
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import percent, ratio
from ohdsi_lite.report.page import Page
from ohdsi_lite.stats.meta import METHOD_NAMES

_HEADLINES = {
    1: "The pooled ratio is above 1",
    -1: "The pooled ratio is below 1",
    0: "No clear evidence that the ratio differs from 1",
}


def meta_page(result: Any) -> Page:
    """`result` is what `ohdsi_lite.meta` gives."""
    sites = [
        (row, Interval.of(row), Interval.of(row, "without_")) for row in result.sites.itertuples()
    ]
    pooled, further = Interval.of(result), Interval(math.nan, *result.prediction_interval)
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


def _verdict(result: Any, pooled: Interval, further: Interval) -> Verdict:
    if result.reason:
        span = [f"The 95% interval is {pooled.span}."] * pooled.known
        return Verdict("", "caution", "There is no pooled estimate", [result.reason, *span])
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
    return Verdict("", tone, headline, findings)

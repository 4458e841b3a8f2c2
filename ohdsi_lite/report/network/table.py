"""The report on a table of sites that were pooled without a study."""

import math
from typing import Any

from ohdsi_lite.report.answers import Interval
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.network.plots import Line, site_forest
from ohdsi_lite.report.page import Page
from ohdsi_lite.stats.meta import METHOD_NAMES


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
        forest=Plot(site_forest, tuple(lines), ("",), "ratio with 95% interval"),
    )

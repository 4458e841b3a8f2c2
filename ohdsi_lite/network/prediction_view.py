"""A risk model's calibration at each site of a network, as a forest."""

from ohdsi_lite.network.plots import Line, site_forest
from ohdsi_lite.prediction.on_cdm.view import PooledPrediction
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import RatioInterval


def calibration_forest(model: PooledPrediction) -> Plot | None:
    lines = []
    for site in model.sites:
        row, name = site.oe_ratio, site.about.site
        own = RatioInterval(row.estimate, row.lb, row.ub) if row else RatioInterval()
        lines.append(Line(name, (own,), note="no measures", key=name))
    pooled = next(row for row in model.measures if row.metric == "oe_ratio")
    if pooled.n_sites > 1:
        lines.append(
            Line("Pooled", (RatioInterval(pooled.estimate, pooled.lb, pooled.ub),), "pool")
        )
    return Plot(site_forest, tuple(lines), ("",), "observed / expected") if pooled.n_sites else None

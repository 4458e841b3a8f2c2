"""The validations in a results store, as a site's report and a network's tell them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ohdsi_lite.prediction.results import figure, holds, with_limits
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.prediction.validate.result import UNDECIDED, Validation, miscalibration
from ohdsi_lite.report.blocks import HIGH_I2, Block, Card, Heading
from ohdsi_lite.report.formats import MISSING, count, counted, listing, percent
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.schema import CURVES
from ohdsi_lite.stats.intervals import Interval
from ohdsi_lite.stats.meta import METHOD_NAMES
from ohdsi_lite.store.tables import Record, records


@dataclass(frozen=True)
class SitePrediction:
    """One model at one site. `about` is its row of `prediction`."""

    rows: Lookup
    about: Any

    def table(self, name: str) -> pd.DataFrame:
        keys = {"site": self.about.site, "prediction": self.about.prediction}
        return self.rows(f"prediction_{name}", **keys)

    @property
    def measures(self) -> dict[str, str]:
        return {row.metric: _with_limits(row) for row in self.table("metric").itertuples()}

    @property
    def validation(self) -> Validation | None:
        """None without measures, and where only a bundle's part of them is known."""
        if self.about.reason or pd.isna(self.about.observed_risk):
            return None
        sample, model = pd.DataFrame([self.about]).assign(resamples=0), self.about.model
        if pd.isna(self.about.deaths):  # a store in which deaths were censored
            sample = sample.assign(deaths=0, death_risk=0.0, loss_strata=1)
        tables = {"metrics": self.table("metric")} | {name: self.table(name) for name in CURVES}
        named = {name: _plain(rows).assign(model=model) for name, rows in tables.items()}
        return Validation(sample, sample[["model", "mean_risk", "sd_risk"]], **named)


@dataclass(frozen=True)
class PooledPrediction:
    """One model at all sites. `measures` are its rows of `pooled_prediction`."""

    sites: list[SitePrediction]
    measures: list[Any]

    @property
    def about(self) -> Any:
        return self.sites[0].about

    @property
    def method(self) -> str | None:
        widest = max(self.measures, key=lambda row: row.n_sites)
        return METHOD_NAMES[widest.method] if widest.n_sites else None

    @property
    def verdict(self) -> Card:
        return pooled_verdict(self.about.prediction, self.measures)

    def lines(self) -> list[list[str]]:
        """Under `POOLED_HEADERS`."""
        return list(map(_pooled_line, self.measures))


POOLED_HEADERS = ("Measure", "Sites", "Pooled (95% interval)", "I²", "At a further site")


def stored_predictions(rows: Lookup) -> list[SitePrediction]:
    return [SitePrediction(rows, about) for about in rows("prediction").itertuples(index=False)]


def pooled_predictions(rows: Lookup) -> list[PooledPrediction]:
    sites = stored_predictions(rows)
    return [
        PooledPrediction(
            [site for site in sites if site.about.prediction == name], list(own.itertuples())
        )
        for name, own in rows("pooled_prediction").groupby("prediction", sort=False)
    ]


def prediction_blocks(rows: Lookup) -> Iterator[Block]:
    pools = pooled_predictions(rows)
    for pool in pools:
        yield Heading(f"{pool.about.prediction}: {pool.about.model}, pooled")
        yield pd.DataFrame(pool.lines(), columns=POOLED_HEADERS)
    for site in [] if pools else stored_predictions(rows):
        about, validation = site.about, site.validation
        counts = f"{count(about.people)} people, {count(about.events)} events by the horizon"
        yield Heading(f"{about.prediction}: {counts}")
        yield from validation.answer() if validation else [about.reason]


def prediction_records(rows: Lookup) -> list[Record]:
    """One for each model and site. A network's pooled ones come first."""
    pools = rows("pooled_prediction").drop_duplicates("prediction")
    found = [(r, "pooled_prediction") for r in records(pools[["site", "prediction"]])]
    found += [(r, "prediction_metric") for r in records(rows("prediction"))]
    for record, table in found:
        own = rows(table, site=record["site"], prediction=record["prediction"])
        figures = records(own.drop(columns=["site", "protocol_hash", "prediction"]))
        record["measures"] = {each.pop("metric"): each for each in figures}
    return [record for record, _ in found]


def pooled_verdict(model: str, measures: Sequence[Any]) -> Card:
    """`measures` are rows of `pooled_prediction`."""
    rows = {row.metric: row for row in measures if row.n_sites}
    if not rows:
        return Card(model, "caution", "No site has measures to pool", [])
    found = {metric: Interval(row.estimate, row.lb, row.ub) for metric, row in rows.items()}
    ratios = ("oe_ratio", "calibration_slope")
    auc, oe, slope = (found.get(metric, Interval()) for metric in ("auc", *ratios))
    if any(rows[metric].i2 > HIGH_I2 for metric in ratios if metric in rows):
        tone, headline = "caution", "How well the predicted risks hold differs from site to site"
    elif faults := miscalibration(oe, slope):
        tone, headline = "caution", f"Over the sites, the predicted risks are {listing(faults)}"
    elif not auc.lb > 0.5:
        tone, headline = "caution", "The model is not shown to rank people better than chance"
    elif holds(oe) and holds(slope):
        tone, headline = "ready", "On average over the sites, the predicted risks hold"
    else:
        tone, headline = "open", UNDECIDED
    finding = (
        f"Pooled over {counted(max(row.n_sites for row in measures), 'site')}, observed over "
        f"expected events is {with_limits(oe, 'oe_ratio')} and the calibration slope "
        f"{with_limits(slope, 'calibration_slope')}; both are 1 where the risks hold. "
        f"The AUC is {with_limits(auc, 'auc')}; chance is 0.5."
    )
    return Card(model, tone, headline, [finding])


def _with_limits(row: Any) -> str:
    return with_limits(Interval(row.estimate, row.lb, row.ub), row.metric)


def _pooled_line(row: Any) -> list[str]:
    i2, further = percent(row.i2), MISSING
    if pd.notna(row.i2_lb):
        i2 += f" ({percent(row.i2_lb)} to {percent(row.i2_ub)})"
    if pd.notna(row.prediction_lb):
        further = " to ".join(figure(x, row.metric) for x in (row.prediction_lb, row.prediction_ub))
    return [LABELS[row.metric], str(row.n_sites), _with_limits(row), i2, further]


def _plain(rows: pd.DataFrame) -> pd.DataFrame:
    """The plots take NumPy's integers, and not the store's nullable ones."""
    whole = dict.fromkeys(rows.select_dtypes("Int64"), "int64")
    return rows.astype(whole).reset_index(drop=True)

"""The validations in a results store, for a site's report and a network's."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from ohdsi_lite.prediction.results import LABELS, Validation
from ohdsi_lite.prediction.validate.view.verdict import figure, pooled_verdict, with_limits
from ohdsi_lite.report.blocks import Card
from ohdsi_lite.report.formats import MISSING, percent
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.schema import CURVES
from ohdsi_lite.stats.intervals import Interval
from ohdsi_lite.stats.meta import METHOD_NAMES


@dataclass(frozen=True)
class Stored:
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
class Pooled:
    """One model at all sites. `measures` are its rows of `pooled_prediction`."""

    sites: list[Stored]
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
        return [
            [
                LABELS[row.metric],
                str(row.n_sites),
                _with_limits(row),
                percent(row.i2)
                + _span(row.i2_lb, f" ({percent(row.i2_lb)} to {percent(row.i2_ub)})"),
                _span(
                    row.prediction_lb,
                    " to ".join(
                        figure(x, row.metric) for x in (row.prediction_lb, row.prediction_ub)
                    ),
                )
                or MISSING,
            ]
            for row in self.measures
        ]


POOLED_HEADERS = ("Measure", "Sites", "Pooled (95% interval)", "I²", "At a further site")


def stored_predictions(rows: Lookup) -> list[Stored]:
    return [Stored(rows, about) for about in rows("prediction").itertuples(index=False)]


def pooled_predictions(rows: Lookup) -> list[Pooled]:
    sites = stored_predictions(rows)
    return [
        Pooled([site for site in sites if site.about.prediction == name], list(own.itertuples()))
        for name, own in rows("pooled_prediction").groupby("prediction", sort=False)
    ]


def _with_limits(row: Any) -> str:
    return with_limits(Interval(row.estimate, row.lb, row.ub), row.metric)


def _span(limit: float, text: str) -> str:
    return text if pd.notna(limit) else ""


def _plain(rows: pd.DataFrame) -> pd.DataFrame:
    """The plots take NumPy's integers, and not the store's nullable ones."""
    whole = dict.fromkeys(rows.select_dtypes("Int64"), "int64")
    return rows.astype(whole).reset_index(drop=True)

"""What developing and validating give: plain tables of aggregates, from which reports are drawn."""

# ruff: noqa: RUF009 (`_table` makes a field with a factory)

from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd

from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.stats.intervals import Interval

HEADLINE = (
    "harrell_c",
    "uno_c",
    "auc",
    "oe_ratio",
    "calibration_slope",
    "brier",
    "ipa",
    "net_benefit",
)
LABELS = {
    "harrell_c": "Harrell's C",
    "uno_c": "Uno's C",
    "auc": "AUC",
    "oe_ratio": "Observed / expected",
    "calibration_intercept": "Calibration intercept",
    "calibration_slope": "Calibration slope",
    "ici": "ICI",
    "e50": "E50",
    "e90": "E90",
    "oe_ratio_range": "Observed / expected over the time range",
    "calibration_slope_range": "Calibration slope over the time range",
    "brier": "Brier score",
    "ipa": "IPA",
    "net_benefit": "Net benefit",
}
_LIMITS = ("estimate", "lb", "ub")


def _table(*columns: str) -> Any:
    return field(default_factory=lambda: pd.DataFrame(columns=list(columns)), repr=False)


@dataclass(frozen=True, eq=False)
class _Tables:
    def tables(self) -> dict[str, pd.DataFrame]:
        found = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: table for name, table in found.items() if isinstance(table, pd.DataFrame)}


@dataclass(frozen=True, eq=False)
class Validation(_Tables):
    """`Validation(**validation.tables())` has the same figures. A table that is moot is empty.

    `sample` is one row: people; events, lost and event_free at the horizon; observed_risk; horizon
    (NaN if the outcome is binary); threshold; treat_all; median_follow_up; median_survival;
    resamples; deaths without the event, death_risk and its limits; loss_strata; doubt.
    `models` has model, mean_risk and sd_risk; a second row is the model compared.
    """

    sample: pd.DataFrame
    models: pd.DataFrame = field(repr=False)
    metrics: pd.DataFrame = field(default_factory=pd.DataFrame)  # model, metric and the limits
    # The second model less the first.
    differences: pd.DataFrame = _table("metric", *_LIMITS)
    notices: pd.DataFrame = _table("message")
    table_one: pd.DataFrame = _table(
        "variable", "level", "people", "mean", "sd", "median", "min", "max"
    )
    survival: pd.DataFrame = _table("time", "survival", "lb", "ub", "at_risk", "uncensored", "died")
    histogram: pd.DataFrame = _table("model", "above", "up_to", "people")
    calibration: pd.DataFrame = _table("model", "risk", "observed", "lb", "ub")
    risk_groups: pd.DataFrame = _table("model", "people", "risk", "observed", "lb", "ub")
    oe_by_lp: pd.DataFrame = _table("model", "lp", "oe", "lb", "ub")
    over_time: pd.DataFrame = _table("model", "metric", "time", *_LIMITS)
    decisions: pd.DataFrame = _table(
        "model", "threshold", "treated", "net_benefit", "lb", "ub", "treat_all", "avoided_per_100"
    )
    seed: int = field(default=0, repr=False)
    fingerprint: str = field(default="", repr=False)  # of the columns that were read

    @property
    def about(self) -> Any:
        return next(self.sample.itertuples(index=False))

    @property
    def binary(self) -> bool:
        return bool(pd.isna(self.about.horizon))

    @property
    def names(self) -> list[str]:
        return list(self.models.model)

    @property
    def shown(self) -> list[str]:
        """The metrics that apply. With a binary outcome, both kinds of C are the AUC."""
        present = set(self.metrics.metric)
        return [m for m in LABELS if m in present and not (self.binary and m.endswith("_c"))]

    def interval(self, metric: str, model: str | None = None) -> Interval:
        """Of the first model unless another is named; all NaN if the metric does not apply."""
        return _interval(self.metrics[self.metrics.model == (model or self.names[0])], metric)

    def difference(self, metric: str) -> Interval:
        return _interval(self.differences, metric)

    def as_record(self) -> dict[str, Any]:
        first, *others = (
            {metric: self.interval(metric, model).as_record() for metric in HEADLINE}
            for model in self.names
        )
        about = self.about
        if about.deaths:
            death = Interval(about.death_risk, about.death_risk_lb, about.death_risk_ub)
            first |= {"death_risk": death.as_record()}
        if about.doubt:
            first |= {"doubt": about.doubt}
        if not others:
            return first
        differences = {name: self.difference(name).as_record() for name in self.differences.metric}
        return {**first, "compared": others[0], "difference": differences}


@dataclass(frozen=True, eq=False)
class Development(_Tables):
    """`apparent` is the model's validation on the people that it was fitted to.

    `fit` is one row: people, events, terms, log_likelihood, lr_chisq, score_chisq, center, dxy,
    r2_nagelkerke, r2_adjusted_people, r2_adjusted_events and refits.
    """

    model: RiskModel = field(repr=False)
    apparent: Validation = field(repr=False)
    fit: pd.DataFrame
    coefficients: pd.DataFrame  # term, coefficient, se, z, p
    internal: pd.DataFrame  # metric, apparent, optimism, corrected
    notices: pd.DataFrame = _table("message")
    linearity: pd.DataFrame = _table("predictor", "chisq", "df", "p")
    shapes: pd.DataFrame = _table("predictor", "value", *_LIMITS)
    # The predictor "" stands for all together. The period is "horizon" or "all" follow-up.
    proportional_hazards: pd.DataFrame = _table("period", "predictor", "chisq", "df", "p")
    drift: pd.DataFrame = _table("term", "time", *_LIMITS, "constant")
    epochs: pd.DataFrame = _table("start", "end", "people", "events", "term", "coefficient", "se")


def _interval(table: pd.DataFrame, metric: str) -> Interval:
    rows = table[table.metric == metric]
    return Interval(*rows[list(_LIMITS)].iloc[0].tolist()) if len(rows) else Interval()

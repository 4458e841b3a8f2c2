"""What a threshold analysis gives: plain tables, from which the report is drawn."""

from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd

from ohdsi_lite.stats.intervals import Interval

# The `basis` of a row. The first respects censoring and the horizon. The second counts an event at
# any time, and takes whoever is censored as free of it.
HORIZON, CRUDE = "horizon", "crude"


@dataclass(frozen=True, eq=False)
class Thresholds:
    """Each table but `sample` and `notices` has the column `model`. One that is moot is empty.

    Thresholds are in the unit of their column. A marker whose `sign` is -1 is high at or below one.
    """

    # One row: people, events, events_by_horizon, lost, observed_risk, horizon, marker, prevalence,
    # non_event_weight, recalibrated, deaths, death_risk and its limits, loss_strata and doubt.
    sample: pd.DataFrame
    models: pd.DataFrame  # sign, high, middle, rates, log_rank_chisq, log_rank_df, log_rank_p
    measures: pd.DataFrame = field(repr=False)
    at_thresholds: pd.DataFrame = field(repr=False)
    key_points: pd.DataFrame = field(repr=False)
    groups: pd.DataFrame = field(repr=False)
    sweep: pd.DataFrame = field(repr=False)
    kaplan_meier: pd.DataFrame = field(repr=False)
    notices: pd.DataFrame = field(repr=False)
    cumulative: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    events_over_time: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    recalibration: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    differences: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    fingerprint: str = field(default="", repr=False)  # of the columns that were read

    @property
    def about(self) -> Any:
        return next(self.sample.itertuples(index=False))

    @property
    def names(self) -> list[str]:
        return list(self.models.model)

    def tables(self) -> dict[str, pd.DataFrame]:
        found = {f.name: getattr(self, f.name) for f in fields(self) if f.type is pd.DataFrame}
        return {name: table for name, table in found.items() if len(table.columns)}

    def rows(self, table: str, model: str | None = None, basis: str = HORIZON) -> pd.DataFrame:
        """Of the first model unless another is named, and on one basis if the table has two."""
        rows = getattr(self, table)
        for column, value in ("model", model or self.names[0]), ("basis", basis):
            if column in rows:
                rows = rows[rows[column] == value].drop(columns=column)
        return rows.reset_index(drop=True)

    def interval(self, measure: str, model: str | None = None) -> Interval:
        """All NaN if the measure does not apply."""
        rows = self.rows("measures", model).set_index("measure")
        return Interval(*rows.loc[measure].tolist()) if measure in rows.index else Interval()

    def as_record(self) -> dict[str, Any]:
        first, *others = map(self._model_record, self.names)
        record = {"sample": self.sample.to_dict("records")[0], **first}
        if others:
            gaps = self.differences.drop(columns="model").set_index("measure").to_dict("index")
            record |= {"compared": others[0], "difference": gaps}
        return record | {"notices": list(self.notices.message)}

    def _model_record(self, model: str) -> dict[str, Any]:
        def listed(table: str, basis: str = HORIZON) -> Any:
            return self.rows(table, model, basis).to_dict("records")

        by_basis = ("at_thresholds", "key_points")
        return {
            "model": model,
            **listed("models")[0],
            **self.rows("measures", model).set_index("measure").to_dict("index"),
            **{table: listed(table) for table in by_basis},
            **{f"crude_{table}": listed(table, CRUDE) for table in by_basis},
            "groups": listed("groups"),
            "recalibration": listed("recalibration"),
        }

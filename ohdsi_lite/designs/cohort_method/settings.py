"""An `[analyses.*]` table whose design is the cohort method."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ohdsi_lite.designs.settings import AnalysisSettings, Window
from ohdsi_lite.settings import MAX_DAYS, Days, Settings


class TimeAtRiskSettings(Window):
    min_days: Annotated[Days, Field(ge=1)] = 1
    max_days: Days = MAX_DAYS

    def describe(self) -> str:
        cap = f", ending at most {self.max_days:,} days on" if self.max_days < MAX_DAYS else ""
        return super().describe() + cap


class NoAdjustment(Settings):
    method: Literal["none"]

    def describe(self) -> str:
        return "No adjustment"


class Matching(Settings):
    method: Literal["match"]
    max_ratio: Annotated[int, Field(ge=1, le=999)] = 1
    caliper: Annotated[float, Field(ge=0)] = 0.2
    conditional: bool | None = None

    @model_validator(mode="after")
    def _unequal_sets_are_conditioned_on(self) -> Self:
        if self.max_ratio > 1 and self.conditional is False:
            raise ValueError("sets of unequal size must be conditioned on; remove conditional")
        return self

    @property
    def conditions_on_sets(self) -> bool:
        return self.max_ratio > 1 or bool(self.conditional)

    def describe(self) -> str:
        ratio = "1:1" if self.max_ratio == 1 else f"up to 1:{self.max_ratio}"
        caliper = f"caliper {self.caliper:g}" if self.caliper else "no caliper"
        return f"Matched {ratio} on the propensity score ({caliper})"


class Stratification(Settings):
    method: Literal["stratify"]
    strata: Annotated[int, Field(ge=2, le=1000)] = 10

    def describe(self) -> str:
        return f"Split into {self.strata} strata of the propensity score"


Adjustment = Annotated[NoAdjustment | Matching | Stratification, Field(discriminator="method")]

IN_BOTH_COHORTS = {
    "truncate": "People in both cohorts stay in the first, until they start the second",
    "keep_first": "People in both cohorts stay in the first",
    "remove": "People in both cohorts are removed",
    "keep_all": "People in both cohorts stay in both",
}


class CohortMethodSettings(AnalysisSettings):
    design: Literal["cohort_method"]
    first_exposure_only: bool = True
    in_both_cohorts: Literal["truncate", "keep_first", "remove", "keep_all"] = "truncate"
    common_period: bool = False
    remove_prior_outcomes: bool = True
    prior_outcome_days: Days = MAX_DAYS
    time_at_risk: TimeAtRiskSettings = TimeAtRiskSettings()
    adjustment: Adjustment = Matching(method="match")
    outcome_model: Literal["cox", "poisson"] = "cox"

    def describe(self) -> str:
        who = self.describe_restrictions()
        if self.common_period:
            who.append("while both exposures were in use")
        if self.remove_prior_outcomes:
            limited = self.prior_outcome_days < MAX_DAYS
            when = f"in the past {self.prior_outcome_days:,} days" if limited else "before"
            who.append(f"without the outcome {when}")
        model = {
            "cox": "Cox model of the time to the first event, giving a hazard ratio",
            "poisson": "Poisson model of all events, giving a rate ratio",
        }
        sentences = [
            f"Cohort method on {'first' if self.first_exposure_only else 'all'} exposures, "
            + ", ".join(who),
            IN_BOTH_COHORTS[self.in_both_cohorts],
            f"At risk {self.time_at_risk.describe()}",
            self.adjustment.describe(),
            model[self.outcome_model],
        ]
        return ". ".join(sentences) + "."

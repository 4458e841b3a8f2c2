"""An `[analyses.*]` table whose design is the cohort method."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ohdsi_lite.designs.settings import AnalysisSettings, Window
from ohdsi_lite.io.settings import MAX_DAYS, Days, Settings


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

    @property
    def conditions_on_sets(self) -> bool:
        return self.max_ratio > 1 if self.conditional is None else self.conditional

    @property
    def weighs_sets(self) -> bool:
        """Unless they are conditioned on, sets of unequal size are comparable only by weight."""
        return self.max_ratio > 1 and not self.conditions_on_sets

    def describe(self) -> str:
        ratio = "1:1" if self.max_ratio == 1 else f"up to 1:{self.max_ratio}"
        caliper = f"caliper {self.caliper:g}" if self.caliper else "no caliper"
        weighted = ", each set's comparators sharing a weight of 1" * self.weighs_sets
        return f"Matched {ratio} on the propensity score ({caliper}){weighted}"


class Stratification(Settings):
    method: Literal["stratify"]
    strata: Annotated[int, Field(ge=2, le=1000)] = 10

    def describe(self) -> str:
        return f"Split into {self.strata} strata of the propensity score"


Weight = Annotated[float, Field(gt=0)]


class Weighting(Settings):
    method: Literal["weight"]
    estimand: Literal["att", "ate", "overlap"] = "att"
    max_weight: Weight | None = None

    def describe(self) -> str:
        whom = {
            "att": "the target (ATT)",
            "ate": "everyone (ATE)",
            "overlap": "the people in whom the arms overlap (ATO)",
        }
        cap = f", with weights capped at {self.max_weight:g}" if self.max_weight else ""
        return f"Weighted by the propensity score to resemble {whom[self.estimand]}{cap}"


Adjustment = Annotated[
    NoAdjustment | Matching | Stratification | Weighting, Field(discriminator="method")
]


class ScoreTrimming(Settings):
    method: Literal["symmetric", "asymmetric", "reverse_asymmetric"]
    fraction: Annotated[float, Field(ge=0, lt=0.5)] = 0.05

    def describe(self) -> str:
        if self.method == "symmetric":
            return f"Trimmed to propensity scores from {self.fraction:g} to {1 - self.fraction:g}"
        return (
            f"Trimmed to the scores that both arms have, less the {100 * self.fraction:g}% of each "
            f"who were {'least' if self.method == 'asymmetric' else 'most'} likely to be in it"
        )


class PreferenceTrimming(Settings):
    method: Literal["preference"]
    lower: Annotated[float, Field(ge=0, le=1)] = 0.3
    upper: Annotated[float, Field(ge=0, le=1)] = 0.7

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.lower >= self.upper:
            raise ValueError(f"lower ({self.lower:g}) must be below upper ({self.upper:g})")
        return self

    def describe(self) -> str:
        return f"Trimmed to preference scores from {self.lower:g} to {self.upper:g}"


class WeightTrimming(Settings):
    method: Literal["weight"]
    max_weight: Weight = 10.0

    def describe(self) -> str:
        return f"Trimmed to weights of at most {self.max_weight:g}"


Trimming = Annotated[
    ScoreTrimming | PreferenceTrimming | WeightTrimming, Field(discriminator="method")
]

IN_BOTH_COHORTS = {
    "truncate": "People in both cohorts stay in the first, whose era ends as the second starts",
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
    prior_outcomes_before_observation: bool = False
    cut_overlaps: bool = True
    time_at_risk: TimeAtRiskSettings = TimeAtRiskSettings()
    trimming: Trimming | None = None
    adjustment: Adjustment = Matching(method="match")
    outcome_model: Literal["cox", "poisson", "logistic"] = "cox"
    # Whether the outcome model also adjusts for all covariates, under an L1 penalty.
    outcome_covariates: bool = False
    risk_horizons: list[Annotated[Days, Field(ge=1)]] = Field(default=[30, 90, 365])

    @model_validator(mode="after")
    def _trims_weights_that_exist(self) -> Self:
        if isinstance(self.trimming, WeightTrimming) and self.adjustment.method != "weight":
            raise ValueError('trimming by weight takes adjustment = { method = "weight" }')
        return self

    @property
    def uses_score(self) -> bool:
        return self.trimming is not None or self.adjustment.method != "none"

    @property
    def speaks_for_target(self) -> bool:
        """Whether the effect is that in the target's people, and not in those of both arms."""
        adjustment = self.adjustment
        if adjustment.method == "weight":
            return adjustment.estimand == "att"
        return adjustment.method == "match"

    def describe(self) -> str:
        who = self.describe_restrictions()
        if self.common_period:
            who.append("while both exposures were in use")
        if self.remove_prior_outcomes:
            limited = self.prior_outcome_days < MAX_DAYS
            when = f"in the past {self.prior_outcome_days:,} days" if limited else "before"
            even = ", even outside observation" * self.prior_outcomes_before_observation
            who.append(f"without the outcome {when}{even}")
        model = {
            "cox": "Cox model of the time to the first event, giving a hazard ratio",
            "poisson": "Poisson model of all events, giving a rate ratio",
            "logistic": "Logistic model of having any event, giving an odds ratio",
        }
        sentences = [
            f"Cohort method on {'first' if self.first_exposure_only else 'all'} exposures, "
            + ", ".join(who),
            IN_BOTH_COHORTS[self.in_both_cohorts],
            f"At risk {self.time_at_risk.describe()}"
            + ", even where a person's windows overlap" * (not self.cut_overlaps),
            *([self.trimming.describe()] if self.trimming else []),
            self.adjustment.describe(),
            model[self.outcome_model]
            + (", adjusted for all covariates under an L1 penalty" * self.outcome_covariates),
        ]
        return ". ".join(sentences) + "."

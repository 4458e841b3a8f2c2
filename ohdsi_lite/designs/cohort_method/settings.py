"""An `[analyses.*]` table whose design is the cohort method."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ohdsi_lite.designs.settings import AnalysisSettings, Window
from ohdsi_lite.io.settings import MAX_DAYS, Days, Settings


class TimeAtRiskSettings(Window):
    min_days: Annotated[Days, Field(ge=1)] = 1
    """Drop people with fewer days at risk."""
    max_days: Days = MAX_DAYS
    """Time at risk ends at most this many days after it starts."""


class NoAdjustment(Settings):
    method: Literal["none"]
    """none compares the arms as they are."""


class Matching(Settings):
    method: Literal["match"]
    """match makes sets of a target and its nearest comparators."""
    max_ratio: Annotated[int, Field(ge=1, le=999)] = 1
    """The most comparators for each person on the target."""
    caliper: Annotated[float, Field(ge=0)] = 0.2
    """The widest distance, in standard deviations of the score's logit; 0 for none."""
    conditional: bool | None = None
    """Condition the outcome model on the sets, as is the default when max_ratio is above 1. With
    false, such sets are weighted, which has more power."""

    @property
    def conditions_on_sets(self) -> bool:
        return self.max_ratio > 1 if self.conditional is None else self.conditional

    @property
    def weighs_sets(self) -> bool:
        """Unless they are conditioned on, sets of unequal size are comparable only by weight."""
        return self.max_ratio > 1 and not self.conditions_on_sets


class Stratification(Settings):
    method: Literal["stratify"]
    """stratify compares within bands of the score."""
    strata: Annotated[int, Field(ge=2, le=1000)] = 10
    """How many bands, cut at the score's quantiles."""


Weight = Annotated[float, Field(gt=0)]


class Weighting(Settings):
    method: Literal["weight"]
    """weight reweights each person by the score."""
    estimand: Literal["att", "ate", "overlap"] = "att"
    """The effect in the target's people (att), in everyone (ate), or in those who might get either
    (overlap)."""
    max_weight: Weight | None = None
    """Larger weights are capped at this."""


Adjustment = Annotated[
    NoAdjustment | Matching | Stratification | Weighting, Field(discriminator="method")
]


class ScoreTrimming(Settings):
    method: Literal["symmetric", "asymmetric", "reverse_asymmetric"]
    """symmetric cuts both ends of the score's range; asymmetric and reverse_asymmetric cut a tail
    of each arm."""
    fraction: Annotated[float, Field(ge=0, lt=0.5)] = 0.05
    """How much is cut at each end."""


class PreferenceTrimming(Settings):
    method: Literal["preference"]
    """preference keeps a range of preference scores."""
    lower: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The lowest preference score kept."""
    upper: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The highest preference score kept."""

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.lower >= self.upper:
            raise ValueError(f"lower ({self.lower:g}) must be below upper ({self.upper:g})")
        return self


class WeightTrimming(Settings):
    method: Literal["weight"]
    """weight drops people with large weights."""
    max_weight: Weight = 10.0
    """The largest weight kept."""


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
    """What to do with a person in both arms. truncate keeps the first entry, and ends it when the
    other starts."""
    common_period: bool = False
    """Keep only entries from the time when both cohorts were being entered."""
    remove_prior_outcomes: bool = True
    """Drop people who had the outcome before their time at risk."""
    prior_outcome_days: Days = MAX_DAYS
    """A prior outcome counts if it is fewer than this many days before the entry."""
    prior_outcomes_before_observation: bool = False
    """Count as prior also an outcome before the entry's observation period."""
    cut_overlaps: bool = True
    """End a person's time at risk when their next starts, so that no day counts twice."""
    time_at_risk: TimeAtRiskSettings = TimeAtRiskSettings()
    trimming: Trimming | None = None
    """Drop people with extreme propensity scores or weights."""
    adjustment: Adjustment = Matching(method="match")
    """How the propensity score makes the arms alike."""
    outcome_model: Literal["cox", "poisson", "logistic"] = "cox"
    """cox gives a hazard ratio, poisson a rate ratio and logistic an odds ratio."""
    outcome_covariates: bool = False
    """Also adjust the outcome model for all covariates, under an L1 penalty."""
    risk_horizons: list[Annotated[Days, Field(ge=1)]] = Field(default=[30, 90, 365])
    """The days at risk at which risk differences are read."""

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

"""An `[analyses.*]` table whose design is the cohort method."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ohdsi_lite.cdm.covariates.settings import CovariateId, Listed
from ohdsi_lite.core import Integers
from ohdsi_lite.designs.settings import OBSERVATION_END, AnalysisSettings, EndText, Moment, Window
from ohdsi_lite.io.settings import MAX_DAYS, Days, Name, Settings


class TimeAtRiskSettings(Window):
    end: EndText = "cohort_end"
    """The last day: "cohort_start", "cohort_end" or "observation_end", alone or with days, as in
    "cohort_end + 30"."""
    min_days: Days = 1
    """Drop people with fewer days at risk. Time at risk also ends with observation and at death."""
    max_days: Days = MAX_DAYS
    """Time at risk ends at most this many days after it starts."""

    def within(
        self, start_day: Integers, end_day: Integers, observed_to: Integers
    ) -> tuple[Integers, Integers]:
        """The first and last day for each cohort entry, whose observation may be the anchor."""
        end = Moment.parse(self.end)
        last = end.of(start_day, observed_to if end.anchor == OBSERVATION_END else end_day)
        return Moment.parse(self.start).of(start_day, end_day), last


class SecondPass(Settings):
    first_exposure_only: bool = False
    """Keep each person's first remaining entry in each arm."""
    common_period: bool = False
    """Keep only entries from the time in which both arms have remaining entries."""
    in_both_cohorts: Literal["keep_all", "earliest", "remove"] = "keep_all"
    """earliest drops two entries on one day, and keeps each person's first that is left. remove
    drops people who remain in both arms."""
    washout_days: Days = 0
    """Days of observation needed before an entry that remains."""


ArmSize = Annotated[int, Field(ge=1, lt=2**31)]
Exact = Annotated[list[CovariateId], Field(max_length=100)]


class PropensitySettings(Settings):
    fit_on: Literal["population", "entries", "each_outcome"] = "population"
    """Whom the model is fitted to: the people with enough days at risk; all entries, before
    second_pass and min_days; or for each outcome, those who have not had it."""
    variance: Annotated[float, Field(ge=1e-9, le=1e6)] | None = None
    """The variance of the Laplace prior. If unset, cross-validation chooses it, and each arm needs
    10 people."""
    folds: Annotated[int, Field(ge=2, le=15)] = 10
    """The folds of the cross-validation."""
    repeats: Annotated[int, Field(ge=1, le=100)] = 1
    """How many times the cross-validation is done, each on other folds."""
    max_rows: Annotated[int, Field(ge=10, lt=2**31)] | None = None
    """Fit on at most this many evenly spaced entries of each arm. Everyone gets a score."""
    check_correlation: bool = True
    """Fit no model if a covariate correlates with the treatment by 0.5 or more."""
    only_ids: list[CovariateId] = Field(default=[])
    """If not empty, the only covariates in the model. Balance is still judged on the others."""
    exclude_ids: list[CovariateId] = Field(default=[])
    """Covariates to leave out of the model. Balance is still judged on them."""
    force: Listed = Field(default=[])
    """Your own numbers or cohort covariates, by name, that the model takes without a penalty."""
    column: Name | None = None
    """On plain tables, the column of people with your own score: the chance of the target. Scores
    that favour the comparator are refused, and miscalibrated ones get a warning."""

    @model_validator(mode="after")
    def _fits_or_takes(self) -> Self:
        fields = type(self).model_fields.items()
        changed = [key for key, each in fields if getattr(self, key) != each.default]
        if self.column and changed != ["column"]:
            raise ValueError(f"with column no model is fitted, so remove {changed[0]}")
        return self


class CovariateList(Settings):
    analyses: list[Annotated[int, Field(ge=1, le=999)]] = Field(default=[])
    """Every covariate of these analysis ids."""
    ids: list[CovariateId] = Field(default=[])
    """Single covariates, by id."""

    @model_validator(mode="after")
    def _names_some(self) -> Self:
        if not (self.analyses or self.ids):
            raise ValueError("it lists no covariate. Give analyses or ids, or remove it for all")
        return self


class BalanceSettings(Settings):
    overall: CovariateList | None = None
    """The covariates on which overall balance is judged. By default all."""
    per_outcome: CovariateList | None = None
    """The covariates on which each outcome's balance is judged. By default all."""
    outcomes: Literal["all", "of_interest", "none"] = "all"
    """The outcomes whose own balance is judged. A control that is not judged is never left out of
    calibration for it."""
    unused_values: bool = True
    """On a CDM, also judge the latest values of up to 100 measurements that are not covariates, and
    that a tenth of the entries, and at least 50, have in one unit."""


class NoAdjustment(Settings):
    method: Literal["none"]
    """none compares the arms as they are. Equipoise and balance are still judged."""


class Matching(Settings):
    method: Literal["match"]
    """match is greedy and without replacement. Each round gives a set one more comparator, the
    closest pair first."""
    max_ratio: Annotated[int, Field(ge=1, le=999)] = 1
    """The most comparators for each person on the target."""
    caliper: Annotated[float, Field(ge=0)] = 0.2
    """The widest distance within a set, in the unit of caliper_scale; 0 for no limit."""
    caliper_scale: Literal["logit_sd", "sd", "score", "logit_sd_on_score"] = "logit_sd"
    """The caliper's unit: standard deviations of the score's logit (logit_sd) or of the score (sd),
    or the score itself. logit_sd_on_score repeats HADES's exact matching, whose caliper is far too
    wide."""
    reverse: bool = False
    """If the target is the larger arm, give each comparator up to max_ratio targets."""
    exact: Exact = Field(default=[])
    """Covariate ids on which the people of a set must be equal, such as [8532001] for sex."""
    weighted: bool = True
    """With false, sets that are not conditioned on are not weighted either, as in HADES. That
    leaves confounding, and balance is then judged without the sets too."""
    conditional: bool | None = None
    """Condition the outcome model on the sets, as is the default when max_ratio is above 1. With
    false, the comparators of each set share a weight of 1 and each set is a cluster, which has more
    power."""

    @property
    def conditions_on_sets(self) -> bool:
        return self.max_ratio > 1 if self.conditional is None else self.conditional

    @property
    def weighs_sets(self) -> bool:
        """Unless they are conditioned on, sets of unequal size are comparable only by weight."""
        return self.max_ratio > 1 and self.weighted and not self.conditions_on_sets

    @property
    def ignores_sets(self) -> bool:
        return self.max_ratio > 1 and not (self.weighted or self.conditions_on_sets)


class Stratification(Settings):
    method: Literal["stratify"]
    """stratify compares within bands of the score, on which the outcome model is conditional."""
    strata: Annotated[int, Field(ge=2, le=1000)] = 10
    """How many bands, cut at the score's quantiles."""
    quantiles_of: Literal["all", "target", "comparator"] = "all"
    """Whose scores give the quantiles."""
    exact: Exact = Field(default=[])
    """Covariate ids by whose values each band is split."""


Weight = Annotated[float, Field(gt=0)]


class Weighting(Settings):
    method: Literal["weight"]
    """weight reweights each person by the score."""
    estimand: Literal["att", "ate", "overlap"] = "att"
    """The effect in the target's people (att), in everyone (ate), or in those who might get either
    (overlap). With score e and the target's share p, the target and the comparator weigh p and
    (1-p)e/(1-e); p/e and (1-p)/(1-e); or 1-e and e."""
    max_weight: Weight | None = None
    """Larger weights are capped at this, which trades bias for precision."""
    robust: bool = True
    """With false, the interval takes weights for counts, as in HADES, so it need not cover the
    truth 95% of the time."""
    column: Name | None = None
    """On plain tables, the column of people with your own weights, for the stated estimand. People
    with a weight of 0 are left out."""


Adjustment = Annotated[
    NoAdjustment | Matching | Stratification | Weighting, Field(discriminator="method")
]


class ScoreTrimming(Settings):
    method: Literal["symmetric", "asymmetric", "reverse_asymmetric", "tails"]
    """symmetric keeps scores from fraction to 1 - fraction. asymmetric keeps the range that both
    arms have, less that fraction of the target's lowest scores and of the comparator's highest.
    reverse_asymmetric cuts the opposite tails. tails is asymmetric without first keeping to the
    common range."""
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
    """weight drops people with large weights. It needs adjustment by weight."""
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
    """truncate keeps a person in the arm that they entered first, and ends that entry the day
    before the other starts. keep_first does not cut the entry. Both drop a person who starts the
    two on one day. remove drops everyone in both arms, which uses the future. keep_all drops
    nobody."""
    common_period: bool = False
    """Keep only entries from the time when both cohorts were being entered."""
    max_entries: ArmSize | None = None
    """Take a random sample of this many entries from an arm that has more."""
    second_pass: SecondPass = SecondPass()
    """CohortMethod 5's filters, which act in turn on the entries that the other rules leave.
    Entries that they drop still count in the balance before adjustment."""
    remove_prior_outcomes: bool = True
    """Drop people who had the outcome before their time at risk."""
    prior_outcome_days: Days = MAX_DAYS
    """A prior outcome counts if it is fewer than this many days before the entry. The default
    counts all."""
    prior_outcomes_before_observation: bool = False
    """Count as prior also an outcome before the entry's observation period."""
    cut_overlaps: bool = True
    """End a person's time at risk the day before their next starts, in either arm, so that no day
    or event counts twice. false gives HADES's counts."""
    next_window: Literal["by_date", "by_offset"] = "by_date"
    """Which time at risk is next, for cut_overlaps. by_offset is HADES's order, by the days from
    entry to its start, which is wrong if risk starts from cohort_end."""
    time_at_risk: TimeAtRiskSettings = TimeAtRiskSettings()
    propensity: PropensitySettings = PropensitySettings()
    """How the propensity model is fitted."""
    balance: BalanceSettings = BalanceSettings()
    """Where covariate balance is judged."""
    trimming: Trimming | None = None
    """Drop people with extreme propensity scores or weights."""
    adjustment: Adjustment = Matching(method="match")
    """How the propensity score makes the arms alike."""
    outcome_model: Literal["cox", "fine_gray", "poisson", "logistic"] = "cox"
    """cox gives a hazard ratio for the first event, and fine_gray a subdistribution hazard ratio,
    for which the dead stay at risk. poisson gives a rate ratio of all events. logistic gives an
    odds ratio, and ignores the length of follow-up."""
    outcome_covariates: bool = False
    """Also adjust the outcome model for all covariates, under an L1 penalty that 10-fold
    cross-validation chooses. The treatment is not penalised."""
    risk_horizons: list[Annotated[Days, Field(ge=1)]] = Field(default=[30, 90, 365])
    """The days at risk at which absolute effects are read. A horizon that fewer than 10 people of
    an arm reach has no value."""

    @model_validator(mode="after")
    def _trims_weights_that_exist(self) -> Self:
        if isinstance(self.trimming, WeightTrimming) and self.adjustment.method != "weight":
            raise ValueError('trimming by weight takes adjustment = { method = "weight" }')
        return self

    @property
    def own_weights(self) -> str | None:
        return getattr(self.adjustment, "column", None)

    @property
    def supplied_columns(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.propensity.column, self.own_weights)))

    @property
    def forced_names(self) -> list[str]:
        return self.propensity.force

    @property
    def shared_population(self) -> dict[str, Any]:
        later = ["propensity", "balance", "trimming", "adjustment", "outcome_covariates"]
        apart: dict[str, Any] = dict.fromkeys([*later, "risk_horizons", "diagnostics"], True)
        return self.model_dump(mode="json", exclude=apart | {"covariates": {"exclude"}})

    @property
    def uses_score(self) -> bool:
        return self.trimming is not None or self.adjustment.method != "none"

    @property
    def speaks_for_target(self) -> bool:
        """Whether the effect is that in the target's people, and not in those of both arms."""
        adjustment = self.adjustment
        if adjustment.method == "weight":
            return adjustment.estimand == "att"
        if adjustment.method == "stratify":
            return adjustment.quantiles_of == "target"
        return adjustment.method == "match" and not adjustment.reverse

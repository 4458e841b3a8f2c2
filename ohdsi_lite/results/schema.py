"""The results store's tables: aggregates only, each column declaring what it discloses.

A row with an `exposure_id` and no `question_id` holds for all outcomes of that exposure.
"""

from enum import StrEnum

import sqlalchemy as sa

from ohdsi_lite.designs import DESIGN_TABLES
from ohdsi_lite.store.columns import (
    COUNT,
    EFFECT,
    EFFECT_COUNT,
    FLAG,
    ID,
    LOOK,
    SETTING,
    SHOWN,
    SUMMARY,
    TALLY,
    TEXT,
    TIME,
    ColumnKind,
)

metadata = sa.MetaData()

# Ends the description of a cohort whose size is withheld, and so is not known to be small.
PLAIN_TABLES = "none"  # the cdm_version of a study that ran on no CDM
UNCOUNTED = " Its size is not shown while blinded."

STUDY_IDS = ("analysis_id", "target_id", "comparator_id", "nesting_id", "outcome_id")


def table(name: str, /, **columns: ColumnKind) -> sa.Table:
    every = {"site": TEXT, "protocol_hash": TEXT} | columns
    return sa.Table(
        name,
        metadata,
        *(sa.Column(key, k.type, info={"discloses": k.discloses}) for key, k in every.items()),
    )


def design_table(name: str, /, **columns: ColumnKind) -> sa.Table:
    return table(name, analysis=TEXT, exposure_id=TEXT, question_id=TEXT, **columns)


# What was asked, and of which data.

table(
    "study",
    title=TEXT,
    seed=ID,
    protocol=TEXT,  # the study's settings as JSON, with defaults filled in
    version=TEXT,
    written_at=TIME,
    cdm_name=TEXT,
    cdm_version=TEXT,
    vocabulary_version=TEXT,
    fingerprint=TEXT,
    persons=COUNT,
)
table("analysis", analysis=TEXT, design=TEXT, description=TEXT, label=TEXT)
table("cohort", cohort=TEXT, concept_id=ID, description=TEXT, entries=COUNT, persons=COUNT)
table("data_finding", finding=TEXT, cdm_table=TEXT, records=COUNT, share=SUMMARY, rule=TEXT)
table("notice", message=TEXT)
table(
    "unblinding",
    unblinded_at=TIME,
    reason=TEXT,
    override=FLAG,
    unblinded_protocol_hash=TEXT,
    in_force=FLAG,  # false once the protocol or the data have changed
)


# The tables that every design fills.

design_table(
    "estimate",
    control_set=TEXT,
    target=TEXT,
    comparator=TEXT,
    nesting=TEXT,
    subgroup=TEXT,  # missing for everyone
    outcome=TEXT,
    outcome_concept_id=ID,
    # The numbers that the study file gives to the analysis and the cohorts, if any.
    **dict.fromkeys(STUDY_IDS, ID),
    question_label=TEXT,
    own_settings=TEXT,  # as JSON, the settings that it has in place of its analysis's
    true_rr=SETTING,
    believed_effect=FLAG,  # a reference set's real positive control
    parent_id=TEXT,
    cluster=TEXT,  # the same for controls that the vocabulary relates
    status=TEXT,
    reason=TEXT,
    verdict=TEXT,  # of a question of interest
    overridden=FLAG,  # opened against its verdict
    used_for_calibration=FLAG,  # of a control
    left_out=TEXT,  # why a control has no part in the error model
    outlier=FLAG,  # a negative control that the others cannot account for
    target_subjects=COUNT,
    comparator_subjects=COUNT,
    **dict.fromkeys(
        ["target_outcomes", "comparator_outcomes", "target_days", "comparator_days"], EFFECT_COUNT
    ),
    # The events that the estimate rests on: under strata or matching, those with both arms beside.
    **dict.fromkeys(["target_informative", "comparator_informative"], EFFECT_COUNT),
    protected=FLAG,  # in a bundle: its figures follow from a protected likelihood
    cal_q=EFFECT,  # the false discovery rate at which this question would be a finding
    **dict.fromkeys(["log_rr", "se_log_rr", "rr", "ci_95_lb", "ci_95_ub", "p"], EFFECT),
    **dict.fromkeys(
        ["cal_log_rr", "cal_se_log_rr", "cal_rr", "cal_ci_95_lb", "cal_ci_95_ub", "cal_p"], EFFECT
    ),
    # One-sided, against a raised and a lowered risk; then the credible interval of a question's p.
    **dict.fromkeys(["cal_p_upper", "cal_p_lower", "cal_p_lb", "cal_p_ub"], EFFECT),
)
# What a question was first unblinded as, where another version has since given other figures.
design_table("recomputed", **dict.fromkeys(SHOWN, EFFECT))
# At a horizon, the `measure` risk, or time_lost in days. Each arm's value is as precise as a
# proportion of `size` people. Negative controls have rows too, which are not calibrated.
ABSOLUTE_FIGURES = {
    **{
        prefix + name + end: EFFECT
        for prefix in ("", "cal_")
        for name in ("difference", "ratio", "nnh")
        for end in ("", "_lb", "_ub")
    },
    "cal_comparator_value": EFFECT,
    "n_negative": TALLY,
    "reason": TEXT,  # why it is not calibrated
}
design_table(
    "absolute_effect",
    day=ID,
    measure=TEXT,
    **dict.fromkeys(["target_outcomes", "comparator_outcomes"], EFFECT_COUNT),
    **dict.fromkeys(["target_value", "comparator_value", "target_size", "comparator_size"], EFFECT),
    **ABSOLUTE_FIGURES,
    n_sites=TALLY,  # in a pool
)
# A subgroup's ratio over that of its reference. The ids are those of the subgroup.
design_table(
    "interaction",
    subgroup=TEXT,
    reference=TEXT,
    status=TEXT,
    reason=TEXT,
    overridden=FLAG,
    # Of the negative controls' own contrasts.
    n_negative=TALLY,
    null_mean=SUMMARY,
    null_sd=SUMMARY,
    **dict.fromkeys(["log_rr", "se_log_rr", *SHOWN, "cal_q"], EFFECT),
)
table("look", **LOOK)
design_table("likelihood_profile", log_rr=SETTING, log_likelihood=EFFECT, slope=EFFECT)
design_table("diagnostic", name=TEXT, value=SUMMARY, threshold=SETTING, status=TEXT, detail=TEXT)
design_table(
    "positive_control",
    parent_id=TEXT,
    outcome=TEXT,
    true_rr=SETTING,
    form=TEXT,
    achieved_rr=SUMMARY,
    observed_events=COUNT,
    injected_events=COUNT,
    model_covariates=TALLY,
    reason=TEXT,  # why there is no such control
)
design_table(
    "attrition",
    step=ID,
    description=TEXT,
    target_subjects=COUNT,
    comparator_subjects=COUNT,
    target_entries=COUNT,
    comparator_entries=COUNT,
)


# Each design declares its own, so they are all here however the package is entered.
for _name, _kinds in DESIGN_TABLES.items():
    design_table(_name, **_kinds)

# How biased each analysis is, going by its controls.

table(
    "calibration",
    analysis=TEXT,
    control_set=TEXT,
    method=TEXT,
    form=TEXT,
    n_negative=TALLY,
    n_by_profile=TALLY,  # negative controls with few events, read from their likelihood profile
    n_positive=TALLY,
    largest_true_rr=SETTING,  # that the error model was fitted on
    # Each with its 95% credible interval.
    **dict.fromkeys(["null_mean", "null_mean_lb", "null_mean_ub"], SUMMARY),
    **dict.fromkeys(["null_sd", "null_sd_lb", "null_sd_ub", "ease", "ease_lb", "ease_ub"], SUMMARY),
    **dict.fromkeys(["mean_intercept", "mean_slope", "spread_intercept", "spread_slope"], SUMMARY),
    non_normality=SUMMARY,  # Anderson-Darling
    not_normal=FLAG,
    reason=TEXT,  # why there is no calibration
)
# The log ratios at which the calibrated p is 0.05, by standard error, with credible intervals.
table(
    "calibration_bound",
    analysis=TEXT,
    control_set=TEXT,
    se_log_rr=SETTING,
    **dict.fromkeys(["lower", "lower_lb", "lower_ub", "upper", "upper_lb", "upper_ub"], SUMMARY),
)
# Tests at each alpha, and intervals at 1 minus it, on the controls that have an estimate.
table(
    "calibration_level",
    analysis=TEXT,
    control_set=TEXT,
    true_rr=SETTING,  # missing where the row covers all controls
    calibrated=FLAG,
    alpha=SETTING,
    n=TALLY,
    significant=SUMMARY,
    coverage=SUMMARY,
)
METRICS = {
    "true_rr": SETTING,  # missing where the row covers all controls
    "calibrated": FLAG,
    "estimable_only": FLAG,
    "n": TALLY,
    **dict.fromkeys(["auc", "coverage", "mean_precision", "mse"], SUMMARY),
    **dict.fromkeys(["type_1_error", "type_2_error", "non_estimable"], SUMMARY),
}
table("metric", analysis=TEXT, control_set=TEXT, **METRICS)

# A negative control's estimate, shifted to stand in for a positive control that could not be made.
# `question_id` is the negative control's. These are scored apart, and never fitted on.
IMPUTED_EFFECTS = [
    prefix + name
    for prefix in ("", "cal_")
    for name in ("log_rr", "se_log_rr", "rr", "ci_95_lb", "ci_95_ub", "p")
]
design_table(
    "imputed_control", control_set=TEXT, true_rr=SETTING, **dict.fromkeys(IMPUTED_EFFECTS, EFFECT)
)
table("imputed_metric", analysis=TEXT, control_set=TEXT, **METRICS)


# The methods benchmark's own tables. A row without a stratum covers all strata.

table(
    "benchmark_pair",
    question_id=TEXT,
    stratum=TEXT,
    target=TEXT,
    outcome=TEXT,
    believed_effect=FLAG,
    mdrr=SUMMARY,
    powered=FLAG,
)
table("benchmark_metric", analysis=TEXT, stratum=TEXT, powered_only=FLAG, **METRICS)
table(
    "benchmark_verdict",
    analysis=TEXT,
    stratum=TEXT,
    powered_only=FLAG,
    verdict=TEXT,
    n_negative=TALLY,  # with an estimate
    n_believed_effects=TALLY,
    believed_effect_auc=SUMMARY,
)


# A network's own tables. Its store also holds each site's rows, and pooled ones under `POOLED`.

POOLED = "pooled"


class Stage(StrEnum):
    UNCALIBRATED = "uncalibrated"
    AT_SITES = "calibrated_at_sites"
    AFTER_POOLING = "calibrated_after_pooling"


class Role(StrEnum):
    JOINS = "joins"
    PROFILE_ONLY = "profile_only"  # it lacks only power
    WAITING = "waiting"  # it may join, but is not yet unblinded
    FAILS = "fails"
    OVERRIDDEN = "overridden"
    NO_EVENTS = "no_events"
    ABSENT = "absent"


JOINING = (Role.JOINS, Role.PROFILE_ONLY)

design_table("pool_member", role=TEXT)
design_table(
    "pool_diagnostic", name=TEXT, value=SUMMARY, threshold=SETTING, status=TEXT, detail=TEXT
)
design_table(
    "pooled_estimate",
    stage=TEXT,
    without_site=TEXT,  # missing where no site is left out on purpose
    method=TEXT,
    n_sites=TALLY,
    **dict.fromkeys(["log_rr", "se_log_rr", "rr", "ci_95_lb", "ci_95_ub", "p"], EFFECT),
    **dict.fromkeys(["tau", "q", "i2", "i2_lb", "i2_ub", "prediction_lb", "prediction_ub"], EFFECT),
    # Of the pooled controls, where they calibrate.
    n_negative=TALLY,
    largest_true_rr=SUMMARY,
    reason=TEXT,
)


# Incidence, in CohortIncidence's columns. A blinded combination has no row in `incidence`.

_RATE = {"incidence": TEXT} | dict.fromkeys(
    ["ref_id", "target_cohort_definition_id", "tar_id", "subgroup_id", "outcome_id"], ID
)
table(
    "incidence_definition",
    **_RATE,
    **dict.fromkeys(["target", "target_name", "time_at_risk"], TEXT),
    **dict.fromkeys(["tar_start_with", "tar_end_with"], TEXT),
    **dict.fromkeys(["tar_start_offset", "tar_end_offset", "clean_window"], ID),
    **dict.fromkeys(["subgroup_name", "outcome", "outcome_name", "excluded_cohort"], TEXT),
    **dict.fromkeys(["outcome_cohort_definition_id", "excluded_cohort_definition_id"], ID),
    status=TEXT,
)
table(
    "incidence_age_group", ref_id=ID, age_group_id=ID, age_group_name=TEXT, min_age=ID, max_age=ID
)
table(
    "incidence",
    **_RATE,
    # Each is missing where the row covers all.
    age_group_id=ID,
    gender_id=ID,
    gender_name=TEXT,
    start_year=ID,
    **{
        name + when: COUNT
        for name in ("persons_at_risk", "person_days", "person_outcomes", "outcomes")
        for when in ("_pe", "")
    },
    **dict.fromkeys(["incidence_proportion_p100p", "proportion_lb", "proportion_ub"], SUMMARY),
    **dict.fromkeys(["incidence_rate_p100py", "rate_lb", "rate_ub"], SUMMARY),
)


# Risk models validated on the CDM. Times are in the model's unit.

_LIMITS = ("estimate", "lb", "ub")
_SAMPLE = ("observed_risk", "treat_all", "median_follow_up", "median_survival")

table(
    "prediction",
    prediction=TEXT,
    model=TEXT,
    description=TEXT,
    time_unit=TEXT,
    horizon=SETTING,
    threshold=SETTING,
    **dict.fromkeys(["people", "events", "lost", "event_free"], COUNT),
    **dict.fromkeys([*_SAMPLE, "mean_risk", "sd_risk"], SUMMARY),
    varied=COUNT,  # the fewer, of those with the event and without, who lack their commonest risk
    reason=TEXT,  # why there are no measures
    deaths=COUNT,  # by the horizon, without the event
    **dict.fromkeys(["death_risk", "death_risk_lb", "death_risk_ub"], SUMMARY),
    loss_strata=TALLY,
    doubt=TEXT,  # why the verdict is inconclusive, whatever the measures
    # In a bundle: whether acting on the model surely beats treating everyone and nobody at any
    # round threshold, and from which to which.
    useful=FLAG,
    useful_from=SUMMARY,
    useful_to=SUMMARY,
)
table("prediction_attrition", prediction=TEXT, step=ID, description=TEXT, people=COUNT)
# The standard error of O/E is that of its logarithm.
table("prediction_metric", prediction=TEXT, metric=TEXT, **dict.fromkeys([*_LIMITS, "se"], SUMMARY))
# As the model is given them: a row for a number, or one for each level.
table(
    "prediction_predictor",
    prediction=TEXT,
    predictor=TEXT,
    description=TEXT,
    level=TEXT,
    people=COUNT,
    filled=COUNT,  # those given the value that stands in for a missing one
    varied=COUNT,  # those without a number's commonest value
    mean=SUMMARY,
    sd=SUMMARY,
)

# A validation's tables of the same names.
CURVES = {
    "survival": ("time", "survival", "lb", "ub", "at_risk", "uncensored", "died"),
    "histogram": ("above", "up_to", "people"),
    "calibration": ("risk", "observed", "lb", "ub"),
    "risk_groups": ("people", "risk", "observed", "lb", "ub"),
    "oe_by_lp": ("lp", "oe", "lb", "ub"),
    "over_time": ("metric", "time", *_LIMITS),
    "decisions": (
        *("threshold", "treated", "net_benefit", "lb", "ub", "treat_all", "avoided_per_100"),
        *(side + end for side in ("treated_risk", "spared_risk") for end in ("", "_lb", "_ub")),
    ),
}
_KINDS = {"people": COUNT, "at_risk": COUNT, "metric": TEXT}
for _name, _columns in CURVES.items():
    table(f"prediction_{_name}", prediction=TEXT, **{c: _KINDS.get(c, SUMMARY) for c in _columns})

table(
    "pooled_prediction",
    prediction=TEXT,
    metric=TEXT,
    method=TEXT,
    n_sites=TALLY,
    **dict.fromkeys([*_LIMITS, "i2", "i2_lb", "i2_ub", "prediction_lb", "prediction_ub"], SUMMARY),
)

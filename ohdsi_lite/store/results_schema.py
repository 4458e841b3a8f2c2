"""The results store's tables: aggregates only, each column declaring what it discloses.

A row with an `exposure_id` and no `question_id` holds for all outcomes of that exposure.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import sqlalchemy as sa


class Discloses(StrEnum):
    PROTOCOL = "protocol"  # what was asked, and words about it
    COUNT = "count"  # a number of people or events
    SUMMARY = "summary"  # a statistic that does not hint at an effect
    EFFECT = "effect"  # an effect, or a hint at one: never present for a blinded question


@dataclass(frozen=True)
class _Kind:
    type: type[sa.types.TypeEngine[Any]]
    discloses: Discloses


TEXT = _Kind(sa.Text, Discloses.PROTOCOL)
ID = _Kind(sa.BigInteger, Discloses.PROTOCOL)
SETTING = _Kind(sa.Double, Discloses.PROTOCOL)
FLAG = _Kind(sa.Boolean, Discloses.PROTOCOL)
TIME = _Kind(sa.DateTime, Discloses.PROTOCOL)
COUNT = _Kind(sa.BigInteger, Discloses.COUNT)
TALLY = _Kind(sa.BigInteger, Discloses.SUMMARY)
SUMMARY = _Kind(sa.Double, Discloses.SUMMARY)
EFFECT = _Kind(sa.Double, Discloses.EFFECT)
EFFECT_COUNT = _Kind(sa.BigInteger, Discloses.EFFECT)

metadata = sa.MetaData()


def _table(name: str, /, **columns: _Kind) -> sa.Table:
    every = {"site": TEXT, "protocol_hash": TEXT} | columns
    return sa.Table(
        name,
        metadata,
        *(sa.Column(key, k.type, info={"discloses": k.discloses}) for key, k in every.items()),
    )


def _design_table(name: str, /, **columns: _Kind) -> sa.Table:
    return _table(name, analysis=TEXT, exposure_id=TEXT, question_id=TEXT, **columns)


_table(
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
_table("analysis", analysis=TEXT, design=TEXT, description=TEXT)
_table("cohort", cohort=TEXT, concept_id=ID, description=TEXT, entries=COUNT, persons=COUNT)
_table("data_finding", finding=TEXT, cdm_table=TEXT, records=COUNT, share=SUMMARY, rule=TEXT)
_table("notice", message=TEXT)
_table(
    "unblinding",
    unblinded_at=TIME,
    reason=TEXT,
    override=FLAG,
    unblinded_protocol_hash=TEXT,
    in_force=FLAG,  # false once the protocol or the data have changed
)

_design_table(
    "estimate",
    control_set=TEXT,
    target=TEXT,
    comparator=TEXT,
    outcome=TEXT,
    outcome_concept_id=ID,
    true_rr=SETTING,
    parent_id=TEXT,
    status=TEXT,
    reason=TEXT,
    verdict=TEXT,  # of a question of interest
    overridden=FLAG,  # opened against its verdict
    used_for_calibration=FLAG,  # of a control
    target_subjects=COUNT,
    comparator_subjects=COUNT,
    **dict.fromkeys(
        ["target_outcomes", "comparator_outcomes", "target_days", "comparator_days"], EFFECT_COUNT
    ),
    **dict.fromkeys(["log_rr", "se_log_rr", "rr", "ci_95_lb", "ci_95_ub", "p"], EFFECT),
    **dict.fromkeys(
        ["cal_log_rr", "cal_se_log_rr", "cal_rr", "cal_ci_95_lb", "cal_ci_95_ub", "cal_p"], EFFECT
    ),
)
_design_table("likelihood_profile", log_rr=SETTING, log_likelihood=EFFECT, slope=EFFECT)
_design_table("diagnostic", name=TEXT, value=SUMMARY, threshold=SETTING, status=TEXT, detail=TEXT)
_design_table(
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
_table(
    "calibration",
    analysis=TEXT,
    control_set=TEXT,
    method=TEXT,
    form=TEXT,
    n_negative=TALLY,
    n_positive=TALLY,
    **dict.fromkeys(["null_mean", "null_sd", "ease"], SUMMARY),
    **dict.fromkeys(["mean_intercept", "mean_slope", "spread_intercept", "spread_slope"], SUMMARY),
    reason=TEXT,  # why there is no calibration
)
# The log ratios at which the calibrated p is 0.05, by standard error.
_table(
    "calibration_bound",
    analysis=TEXT,
    control_set=TEXT,
    se_log_rr=SETTING,
    lower=SUMMARY,
    upper=SUMMARY,
)
_table(
    "metric",
    analysis=TEXT,
    control_set=TEXT,
    true_rr=SETTING,  # missing where the row covers all controls
    calibrated=FLAG,
    estimable_only=FLAG,
    n=TALLY,
    **dict.fromkeys(["auc", "coverage", "mean_precision", "mse"], SUMMARY),
    **dict.fromkeys(["type_1_error", "type_2_error", "non_estimable"], SUMMARY),
)

_design_table(
    "attrition",
    step=ID,
    description=TEXT,
    target_subjects=COUNT,
    comparator_subjects=COUNT,
    target_entries=COUNT,
    comparator_entries=COUNT,
)
_design_table(
    "propensity_summary",
    covariates=TALLY,
    covariates_in_model=TALLY,
    non_zero=TALLY,
    penalty=SUMMARY,
    auc=SUMMARY,
    equipoise=SUMMARY,
    target_equipoise=SUMMARY,
    comparator_equipoise=SUMMARY,
)
_design_table("propensity_model", covariate_id=ID, covariate_name=TEXT, coefficient=SUMMARY)
_design_table(
    "preference_score", preference=SETTING, target_density=SUMMARY, comparator_density=SUMMARY
)
_design_table(
    "covariate_balance",
    covariate_id=ID,
    covariate_name=TEXT,
    **dict.fromkeys(["target_mean_before", "comparator_mean_before", "sdm_before"], SUMMARY),
    **dict.fromkeys(["target_mean_after", "comparator_mean_after", "sdm_after"], SUMMARY),
)
# Days at risk by arm, whatever the outcome.
_design_table("follow_up", arm=TEXT, **dict.fromkeys(["p10", "p25", "p50", "p75", "p90"], SUMMARY))
_design_table(
    "kaplan_meier",
    arm=TEXT,
    day=ID,
    survival=EFFECT,
    lb=EFFECT,
    ub=EFFECT,
    at_risk=EFFECT_COUNT,
)

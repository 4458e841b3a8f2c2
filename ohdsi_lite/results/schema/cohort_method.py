"""The cohort method's own tables."""

from ohdsi_lite.results.schema.columns import (
    EFFECT,
    EFFECT_COUNT,
    ID,
    SETTING,
    SUMMARY,
    TALLY,
    TEXT,
    design_table,
)

design_table(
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
design_table("propensity_model", covariate_id=ID, covariate_name=TEXT, coefficient=SUMMARY)
design_table(
    "preference_score", preference=SETTING, target_density=SUMMARY, comparator_density=SUMMARY
)
design_table(
    "covariate_balance",
    covariate_id=ID,
    covariate_name=TEXT,
    **dict.fromkeys(["target_mean_before", "comparator_mean_before", "sdm_before"], SUMMARY),
    **dict.fromkeys(["target_mean_after", "comparator_mean_after", "sdm_after"], SUMMARY),
)
# The covariates in which the people compared differ most from those who entered.
design_table(
    "generalizability",
    covariate_id=ID,
    covariate_name=TEXT,
    population=TEXT,
    **dict.fromkeys(["mean_before", "mean_after", "sdm"], SUMMARY),
)
# Each arm's effective size under its weights, over its head count.
design_table("weight_summary", target_effective_share=SUMMARY, comparator_effective_share=SUMMARY)
# Days at risk by arm, whatever the outcome.
design_table("follow_up", arm=TEXT, **dict.fromkeys(["p10", "p25", "p50", "p75", "p90"], SUMMARY))
# Aalen-Johansen curves: `survival` is 1 less the risk of the outcome, and death competes.
design_table(
    "kaplan_meier",
    arm=TEXT,
    day=ID,
    survival=EFFECT,
    lb=EFFECT,
    ub=EFFECT,
    death_risk=EFFECT,
    at_risk=EFFECT_COUNT,
)
_RISKS = ["target_risk", "comparator_risk", "difference", "lb", "ub"]
design_table(
    "risk_difference",
    day=ID,
    **dict.fromkeys(_RISKS, EFFECT),
    **dict.fromkeys([f"death_{column}" for column in _RISKS], EFFECT),  # without the outcome
)
design_table("proportional_hazards", change=EFFECT, p=EFFECT)

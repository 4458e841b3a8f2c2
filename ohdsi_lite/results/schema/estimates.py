"""The tables that every design fills."""

from ohdsi_lite.results.schema.columns import (
    COUNT,
    EFFECT,
    EFFECT_COUNT,
    FLAG,
    ID,
    SETTING,
    SUMMARY,
    TALLY,
    TEXT,
    design_table,
)

design_table(
    "estimate",
    control_set=TEXT,
    target=TEXT,
    comparator=TEXT,
    nesting=TEXT,
    outcome=TEXT,
    outcome_concept_id=ID,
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
SHOWN = [prefix + name for prefix in ("", "cal_") for name in ("rr", "ci_95_lb", "ci_95_ub", "p")]
design_table("recomputed", **dict.fromkeys(SHOWN, EFFECT))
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

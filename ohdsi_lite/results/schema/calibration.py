"""How biased each analysis is, going by its controls."""

from ohdsi_lite.results.schema.columns import (
    EFFECT,
    FLAG,
    SETTING,
    SUMMARY,
    TALLY,
    TEXT,
    design_table,
    table,
)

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

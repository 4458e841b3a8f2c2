"""How biased each analysis is, going by its controls."""

from ohdsi_lite.store.results_schema.columns import FLAG, SETTING, SUMMARY, TALLY, TEXT, table

table(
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
table(
    "calibration_bound",
    analysis=TEXT,
    control_set=TEXT,
    se_log_rr=SETTING,
    lower=SUMMARY,
    upper=SUMMARY,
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

"""Risk models validated on the CDM. Times are in the model's unit."""

from ohdsi_lite.results.schema.columns import COUNT, ID, SETTING, SUMMARY, TALLY, TEXT, table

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

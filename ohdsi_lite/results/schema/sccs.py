"""The self-controlled case series' own tables."""

from ohdsi_lite.results.schema.columns import (
    COUNT,
    EFFECT,
    EFFECT_COUNT,
    ID,
    SUMMARY,
    TALLY,
    TEXT,
    design_table,
)

design_table(
    "sccs_attrition",
    step=ID,
    description=TEXT,
    subjects=COUNT,
    cases=COUNT,
    events=COUNT,
    days=TALLY,
)
# Cases by the days from their first event to the end of observation.
design_table("sccs_time_to_end", first_day=ID, last_day=ID, censored=COUNT, uncensored=COUNT)
design_table(
    "sccs_time_trend", year=ID, month=ID, events=COUNT, expected_steady=SUMMARY, expected=SUMMARY
)
# Every window in the model, uncalibrated.
design_table(
    "sccs_window",
    position=ID,
    label=TEXT,
    role=TEXT,
    **dict.fromkeys(["subjects", "events", "days"], EFFECT_COUNT),
    **dict.fromkeys(["rr", "ci_95_lb", "ci_95_ub"], EFFECT),
    reason=TEXT,
)

"""A network's own tables. Its store also holds each site's rows, and pooled ones under `POOLED`."""

from enum import StrEnum

from ohdsi_lite.results.schema.columns import EFFECT, SUMMARY, TALLY, TEXT, design_table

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

"""The case-crossover design: a case's exposure on the day of the outcome against an earlier day."""

from ohdsi_lite.designs import timeline, words
from ohdsi_lite.designs.case_crossover.settings import CaseCrossoverSettings
from ohdsi_lite.designs.common import (
    CASE_MODEL,
    CASE_STAND_INS,
    CASE_TABLES,
    case_bytes,
    case_methods,
    case_timeline,
)
from ohdsi_lite.designs.declaration import COMMON_GAUGES, Design, RangeGauge
from ohdsi_lite.designs.timeline import Stretch, Timeline
from ohdsi_lite.designs.words import Sentences, StoredSettings, days, ratio_within


def _methods(settings: StoredSettings) -> Sentences:
    before = settings["control_days_before"]
    return {
        "design": "In a case-crossover design, we compared each case's exposure to the target on "
        f"the day of their outcome with their own exposure {days(before)} earlier.",
        **case_methods(settings, max(settings["washout_days"], before)),
        "trend": "The cases' ratio was divided by the controls', as in a case-time-control design, "
        "and cases without a control were dropped."
        if settings["time_control"]
        else "The controls served only to check for a trend in exposure.",
        "model": CASE_MODEL,
    }


def _checks(settings: StoredSettings, limits: StoredSettings) -> list[str]:
    trend = (
        "the earlier trend in exposure in cases over that in controls"
        if settings["time_control"]
        else "the trend in exposure among controls"
    )
    return [ratio_within(trend, settings["max_exposure_trend_ratio"])]


def _timeline(settings: StoredSettings) -> Timeline:
    before = settings["control_days_before"]
    control = Stretch("reference", "Exposure on the control day", *[timeline.day(-before)] * 2)
    return case_timeline(settings, max(settings["washout_days"], before), control)


DESIGN = Design(
    settings=CaseCrossoverSettings,
    analysis="ohdsi_lite.designs.case_crossover.study.CaseCrossover",
    view="ohdsi_lite.designs.common.view.CasesView",
    template="designs/case_crossover.html",
    needs_comparator=False,
    outcome_bytes=case_bytes,
    tables=CASE_TABLES,
    stand_ins=CASE_STAND_INS,
    most_matches=lambda settings: settings["controls_per_case"] if settings["time_control"] else 1,
    estimand=lambda settings: words.estimand(settings, words.OWN_TIME),
    gauges={
        "exposure_trend": RangeGauge(
            "stability of exposure over time",
            "odds ratio from the trend",
            "The control day always comes earlier, so growing use passes for harm. Setting "
            "time_control divides the trend out, but only if the controls share it with the cases.",
        )
    }
    | COMMON_GAUGES,
    people="cases / controls (the cases again, without a time control)",
    events="cases exposed only on the day of the outcome / only on the control day",
    measure=lambda settings: "odds ratio",
    methods=_methods,
    checks=_checks,
    timeline=_timeline,
)

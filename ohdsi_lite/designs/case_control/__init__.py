"""The case-control design: exposure on the day of the outcome, in cases against matched people."""

from ohdsi_lite.designs import words
from ohdsi_lite.designs.case_control.settings import CaseControlSettings
from ohdsi_lite.designs.common import (
    CASE_MODEL,
    CASE_STAND_INS,
    CASE_TABLES,
    case_bytes,
    case_methods,
    case_timeline,
)
from ohdsi_lite.designs.declaration import COMMON_GAUGES, Design, RangeGauge
from ohdsi_lite.designs.words import Sentences, StoredSettings, ratio_within


def _methods(settings: StoredSettings) -> Sentences:
    return {
        "design": "In a case-control design, we compared cases' exposure to the target on the day "
        "of their outcome with that of matched controls on the same day.",
        **case_methods(settings, settings["washout_days"]),
        "model": CASE_MODEL,
    }


def _checks(settings: StoredSettings, limits: StoredSettings) -> list[str]:
    return [ratio_within("the odds ratio of past use", settings["max_case_balance_ratio"])]


DESIGN = Design(
    settings=CaseControlSettings,
    analysis="ohdsi_lite.designs.case_control.study.CaseControl",
    view="ohdsi_lite.designs.common.view.CasesView",
    template="designs/case_control.html",
    needs_comparator=False,
    outcome_bytes=case_bytes,
    tables=CASE_TABLES,
    stand_ins=CASE_STAND_INS,
    most_matches=lambda settings: settings["controls_per_case"],
    estimand=lambda settings: words.estimand(settings, "people who are not exposed"),
    gauges={
        "case_balance": RangeGauge(
            "balance of the exposed and the unexposed",
            "odds ratio of past use",
            "Past users share the reasons for treatment but not its effect. A ratio away from 1 "
            "points to confounding by indication, or to an effect that outlasts the time at risk.",
        )
    }
    | COMMON_GAUGES,
    people="cases / controls",
    events="exposed / unexposed cases",
    measure=lambda settings: "odds ratio",
    methods=_methods,
    checks=_checks,
    timeline=lambda settings: case_timeline(settings, settings["washout_days"]),
)

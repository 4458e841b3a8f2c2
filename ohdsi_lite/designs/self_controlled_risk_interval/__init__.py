"""The self-controlled risk interval: a short window after exposure against a control window."""

from ohdsi_lite.designs import timeline, words
from ohdsi_lite.designs.declaration import COMMON_GAUGES, Design, Gauge, RangeGauge
from ohdsi_lite.designs.self_controlled_risk_interval.settings import (
    RiskIntervalSettings,
    precedes_exposure,
)
from ohdsi_lite.designs.timeline import Timeline
from ohdsi_lite.designs.words import Sentences, StoredSettings, ratio_within, share
from ohdsi_lite.store.columns import EFFECT_COUNT, ID


def _methods(settings: StoredSettings) -> Sentences:
    return {
        "design": "In a self-controlled risk interval design, we compared users' events while at "
        "risk from the target with their own events in a control window.",
        "counting": words.counting(settings),
        "washout": words.washout(settings["washout_days"], "the start of exposure"),
        "restrictions": words.restrictions(settings, "exposures that started"),
        "time at risk": f"Time at risk ran {words.window(settings['time_at_risk'])}.",
        "comparison": f"The control window ran {words.window(settings['control_window'])}.",
        "observed": "Each window was cut to the time observed, and the control window held no day "
        "at risk or of another exposure. People needed time in both.",
        "model": "The rate ratio came from Poisson regression conditional on the person, with a "
        f"95% {words.THIN_INTERVAL}",
    }


def _checks(settings: StoredSettings, limits: StoredSettings) -> list[str]:
    before, at_the_end = words.window_checks(settings)
    if not precedes_exposure(settings["control_window"]["end"]):
        before += " (waived, as the control window followed exposure)"
    trend = ratio_within("the rate ratio in matched non-users", settings["max_time_trend_ratio"])
    rare = f"a risk of at most {share(settings['max_outcome_prevalence'])} in the control window"
    return [before, at_the_end, trend, *[rare] * settings["first_outcome_only"]]


def _timeline(settings: StoredSettings) -> Timeline:
    stretches = [
        *timeline.washout(settings["washout_days"]),
        *timeline.first_only(settings, "exposure"),
        timeline.between_ends("at risk", "Time at risk", settings["time_at_risk"]),
        timeline.between_ends("reference", "Control window", settings["control_window"]),
    ]
    return Timeline(timeline.FIRST_EXPOSURE_DAY, stretches)


DESIGN = Design(
    settings=RiskIntervalSettings,
    analysis="ohdsi_lite.designs.self_controlled_risk_interval.study.RiskInterval",
    view="ohdsi_lite.designs.self_controlled_risk_interval.view.IntervalView",
    template="designs/self_controlled_risk_interval.html",
    needs_comparator=False,
    tables={
        "window_part": {"at_risk": ID, "part": ID, "events": EFFECT_COUNT, "days": EFFECT_COUNT}
    },
    most_matches=lambda _: 1,
    estimand=lambda settings: words.estimand(settings, words.OWN_TIME),
    gauges={
        "pre_exposure": RangeGauge(
            "events just before exposure",
            "rate ratio before exposure",
            "People put off a dose after an event, or take it because of one, which distorts a "
            "control window before exposure. End it earlier, or put it after the time at risk.",
        ),
        "time_trend": RangeGauge(
            "stability over time",
            "rate ratio in non-users",
            "The windows always come in the same order, so a season or a trend with age passes "
            "for an effect. Bring them closer together.",
        ),
        "end_of_observation": RangeGauge(
            "events near the end of observation",
            "rate ratio in the last days",
            "A high ratio means that the event ends observation, as a fatal one does. Its cases "
            "then lack the later window, so the design does not hold.",
        ),
        "rare_outcome": Gauge(
            "rarity of the outcome",
            "share of people with it",
            "A first event in the earlier window rules one out in the later, so the rate of a "
            "common outcome seems to fall.",
            passes="at most",
            is_share=True,
        ),
    }
    | COMMON_GAUGES,
    people="the same users twice",
    events="in the time at risk / in the control window",
    measure=lambda settings: "rate ratio",
    methods=_methods,
    checks=_checks,
    timeline=_timeline,
)

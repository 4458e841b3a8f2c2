"""The self-controlled cohort: users' rate of the outcome on exposure against their rate before."""

from ohdsi_lite.designs import timeline, words
from ohdsi_lite.designs.declaration import COMMON_GAUGES, Design, Gauge, RangeGauge
from ohdsi_lite.designs.self_controlled_cohort.settings import SelfControlledCohortSettings
from ohdsi_lite.designs.settings import Moment
from ohdsi_lite.designs.timeline import Stretch, Timeline
from ohdsi_lite.designs.words import Sentences, StoredSettings, days, ratio_within, share
from ohdsi_lite.store.columns import COUNT, EFFECT_COUNT, ID, TALLY


def _methods(settings: StoredSettings) -> Sentences:
    before, after = settings["unexposed_time"], settings["min_follow_up_days"]
    length = days(before["days"]) if "days" in before else "as long as the time at risk"
    length += " plus the length of exposure" * before["plus_exposure_length"]
    return {
        "design": "In a self-controlled cohort, we compared users' rate of the outcome while at "
        "risk from the target with their own rate before they started it.",
        "counting": words.counting(settings),
        "washout": words.washout(settings["washout_days"], "the start of exposure"),
        "follow-up": f"People needed {days(after)} of observation after the start of exposure."
        if after
        else "No observation was required after the start of exposure.",
        "restrictions": words.restrictions(settings, "exposures that started"),
        "time at risk": f"Time at risk ran {words.window(settings['time_at_risk'])}.",
        "comparison": f"The unexposed window lasted {length}, and ended "
        f"{days(before['gap_days'] + 1)} before the first day of exposure.",
        "observed": "An exposure was used only if both windows were observed in full."
        if settings["fully_observed"]
        else "Each window was cut to the time observed.",
        "model": "The estimate was the ratio of the pooled rates, with an exact conditional 95% "
        "interval. Where the people with events had their time split unlike other users, the "
        "rates were compared within each person instead.",
    }


def _checks(settings: StoredSettings, limits: StoredSettings) -> list[str]:
    needs = [
        *words.window_checks(settings),
        ratio_within("the rate ratio in matched non-users", settings["max_time_trend_ratio"]),
    ]
    if settings["first_outcome_only"]:
        most = share(settings["max_outcome_prevalence"])
        needs.append(f"a risk of at most {most} in the unexposed window")
    return needs


def _timeline(settings: StoredSettings) -> Timeline:
    before = settings["unexposed_time"]
    at_risk = timeline.between_ends("at risk", "Time at risk", settings["time_at_risk"])
    length, name = before.get("days"), "Unexposed time"
    if not length and at_risk.first.anchor == at_risk.last.anchor:
        length = at_risk.last.days - at_risk.first.days + 1
    first = Moment(timeline.VARYING, 0)
    if not length:
        name += ", as long as the time at risk"
    elif before["plus_exposure_length"]:
        name += f", {days(length)} plus the length of exposure"
    else:
        first = timeline.day(-before["gap_days"] - length)
    stretches = timeline.washout(settings["washout_days"])
    stretches += timeline.first_only(settings, "exposure")
    if after := settings["min_follow_up_days"]:
        stretches.append(Stretch("eligibility", "Observed", timeline.day(0), timeline.day(after)))
    stretches += [Stretch("reference", name, first, timeline.day(-before["gap_days"] - 1)), at_risk]
    return Timeline(timeline.FIRST_EXPOSURE_DAY, stretches)


DESIGN = Design(
    settings=SelfControlledCohortSettings,
    analysis="ohdsi_lite.designs.self_controlled_cohort.study.SelfControlledCohort",
    view="ohdsi_lite.designs.self_controlled_cohort.view.RatesView",
    template="designs/self_controlled_cohort.html",
    needs_comparator=False,
    tables={
        # Users' events and person-days, by days from the start of exposure.
        "rate_before_exposure": {"first_day": ID, "last_day": ID, "events": COUNT, "days": TALLY},
        "rate_after_exposure": {
            "first_day": ID,
            "last_day": ID,
            "events": EFFECT_COUNT,
            "days": TALLY,
        },
    },
    most_matches=lambda _: 1,
    estimand=lambda settings: words.estimand(settings, words.OWN_TIME),
    gauges={
        "pre_exposure": RangeGauge(
            "events just before exposure",
            "rate ratio before exposure",
            "A high ratio means that the event prompts the exposure, and a low one that it delays "
            "or prevents it. Leave those days out with gap_days in unexposed_time.",
        ),
        "time_trend": RangeGauge(
            "stability over time",
            "rate ratio in non-users",
            "The exposed window always comes later, so any trend with age, season or calendar "
            "time passes for an effect. Shorter windows lessen it.",
        ),
        "end_of_observation": RangeGauge(
            "events near the end of observation",
            "rate ratio in the last days",
            "A high ratio means that the event ends observation, as a fatal one does. Users lived "
            "to be exposed, so such events are missing from their unexposed time.",
        ),
        "rare_outcome": Gauge(
            "rarity of the outcome",
            "share of people with it",
            "People who have had a first event cannot have another, so the rate of a common "
            "outcome seems to fall in the later window.",
            passes="at most",
            is_share=True,
        ),
    }
    | COMMON_GAUGES,
    people="the same users twice",
    events="in the time at risk / in the unexposed time",
    measure=lambda settings: "rate ratio",
    methods=_methods,
    checks=_checks,
    timeline=_timeline,
)

"""The self-controlled case series: each case's time at risk against the rest of their own time."""

from ohdsi_lite.designs import timeline, words
from ohdsi_lite.designs.declaration import COMMON_GAUGES, Design, Gauge, OutcomeLoad, RangeGauge
from ohdsi_lite.designs.sccs.settings import SccsSettings
from ohdsi_lite.designs.timeline import Stretch, Timeline
from ohdsi_lite.designs.words import Sentences, StoredSettings, days, share
from ohdsi_lite.report.formats import listing
from ohdsi_lite.store.columns import (
    COUNT,
    EFFECT,
    EFFECT_COUNT,
    ID,
    SUMMARY,
    TALLY,
    TEXT,
    TablePolicy,
)

_TABLES = {
    "sccs_attrition": {
        "step": ID,
        "description": TEXT,
        "subjects": COUNT,
        "cases": COUNT,
        "events": COUNT,
        "days": TALLY,
    },
    # Cases by the days from their first event to the end of observation.
    "sccs_time_to_end": {"first_day": ID, "last_day": ID, "censored": COUNT, "uncensored": COUNT},
    "sccs_time_trend": {
        "year": ID,
        "month": ID,
        "events": COUNT,
        "expected_steady": SUMMARY,
        "expected": SUMMARY,
    },
    # Every window in the model, uncalibrated.
    "sccs_window": {
        "position": ID,
        "label": TEXT,
        "role": TEXT,
        **dict.fromkeys(["subjects", "events", "days"], EFFECT_COUNT),
        **dict.fromkeys(["rr", "ci_95_lb", "ci_95_ub"], EFFECT),
        "reason": TEXT,
    },
}


def _methods(settings: StoredSettings) -> Sentences:
    washout, splines = settings["washout_days"], settings["splines"]
    return {
        "design": "In a self-controlled case series, we compared each case's rate of the outcome "
        "while at risk from the target with their rate at all other times.",
        "counting": f"We used {words.which(settings, 'outcome')}.",
        "washout": f"The first {days(washout)} of observation were not studied."
        if washout
        else "Observation was studied from its first day.",
        "restrictions": words.restrictions(settings, "time")
        + " Ages were rounded to the nearest day." * bool(settings.get("rounded_ages"))
        + " People of unknown sex were left out." * bool(settings.get("known_sex")),
        "period": "Only the calendar time in which the target was in use was studied."
        if settings.get("exposure_period")
        else "Time before the target came into use was studied too.",
        "sampling": _sampling(settings),
        "time at risk": f"Time at risk ran {words.window(settings['time_at_risk'])}.",
        "windows": _windows(settings),
        "adjustment": f"We adjusted for {listing(s.replace('_', ' ') for s in reversed(splines))} "
        f"by quadratic splines with {settings['spline_knots']} knots, where there were at least "
        f"five events for each of their terms.{_shrinkage(settings)}"
        if splines
        else "We did not adjust for age, season or calendar time.",
        "other drugs": "Other drug ingredients entered under a cross-validated L1 penalty."
        if settings["other_exposures"]
        else "Other drugs were not adjusted for.",
        "censoring": "We allowed for outcomes that end observation by Farrington's correction."
        if settings["event_dependent_observation"]
        else "The likelihood was not corrected for outcomes that end observation.",
        "model": "The rate ratio came from a conditional Poisson model, with a 95% "
        + words.THIN_INTERVAL,
    }


def _sampling(settings: StoredSettings) -> str:
    said = []
    if most := settings.get("max_cases"):
        said.append(f"We studied a random sample of at most {most:,} cases of each outcome.")
    if (most := settings.get("spline_cases")) and settings["splines"]:
        said.append(
            f"Cases without exposure were kept only from a random sample of {most:,} cases."
        )
    return " ".join(said) or "All cases among the people studied were used."


def _shrinkage(settings: StoredSettings) -> str:
    if settings.get("spline_penalty", "none") == "none":
        return ""
    if variance := settings.get("spline_variance"):
        return f" The terms had a Laplace prior with a variance of {variance:g}."
    return " The terms were shrunk under a cross-validated L1 penalty."


def _checks(settings: StoredSettings, limits: StoredSettings) -> list[str]:
    return [
        *words.window_checks(settings),
        "no significant departure of monthly outcomes from expectation by a ratio above "
        f"{settings['max_time_trend_ratio']:g}",
        "where nobody had two outcomes, an outcome in at most "
        f"{share(settings['max_outcome_prevalence'])} of people",
    ]


def _windows(settings: StoredSettings) -> str:
    terms = [
        f"“{name}” ({words.window(ends)})" for name, ends in settings["further_windows"].items()
    ]
    starts = settings["pre_exposure_days"]
    terms += [
        f"days {first:,} to {following + 1:,} before exposure"
        for first, following in zip(starts, [*starts[1:], 0], strict=False)
    ]
    if last := settings["end_of_observation_days"]:
        terms.append(f"the last {days(last)} of observation")
    if not terms:
        return "No other window had a term of its own."
    return f"The model also had a term for {listing(terms)}."


def _timeline(settings: StoredSettings) -> Timeline:
    studied = timeline.FIRST_OBSERVED._replace(days=settings["washout_days"])
    stretches = [Stretch("reference", "All other time studied", studied, timeline.LAST_OBSERVED)]
    starts = settings["pre_exposure_days"]
    stretches += [
        Stretch("other", "Before exposure", timeline.day(-first), timeline.day(-following - 1))
        for first, following in zip(starts, [*starts[1:], 0], strict=False)
    ]
    stretches.append(timeline.between_ends("at risk", "Time at risk", settings["time_at_risk"]))
    stretches += [timeline.between_ends("other", *w) for w in settings["further_windows"].items()]
    if last := settings["end_of_observation_days"]:
        first = timeline.LAST_OBSERVED._replace(days=1 - last)
        stretches.append(Stretch("other", "Last days observed", first, timeline.LAST_OBSERVED))
    return Timeline("the first day of each exposure", stretches)


def _outcome_bytes(settings: SccsSettings, load: OutcomeLoad) -> float:
    """A case that is not summed has an interval for each month, and a few more."""
    others = 0 if settings.sums_unexposed else load.events
    if settings.splines and settings.spline_cases:
        others = min(others, settings.spline_cases)
    cases = min(load.users_events, load.users_periods) + others
    cases = min(cases, settings.max_cases or cases)
    an_interval = 400 if settings.other_exposures else 200
    return 300 * load.events + an_interval * cases * (load.mean_days_observed / 30 + 6)


DESIGN = Design(
    settings=SccsSettings,
    analysis="ohdsi_lite.designs.sccs.series.Series",
    view="ohdsi_lite.designs.sccs.view.SeriesView",
    template="designs/sccs.html",
    needs_comparator=False,
    outcome_bytes=_outcome_bytes,
    tables=_TABLES,
    stand_ins={"sccs_attrition": "step", "sccs_time_to_end": "first_day"},
    attrition="sccs_attrition",
    exports={
        "sccs_attrition": TablePolicy(
            "The same for a case series: rounded people, cases and events.",
            as_stored="analysis exposure_id question_id step description",
            counts="subjects cases events",
        )
    },
    most_matches=lambda _: 1,
    estimand=lambda settings: words.estimand(settings, words.OWN_TIME),
    gauges={
        "pre_exposure": RangeGauge(
            "events just before exposure",
            "rate ratio before exposure",
            "A high ratio means that the event prompts the exposure, and a low one that it delays "
            "or prevents it. The design assumes neither.",
            passes="interval reaches",
        ),
        "end_of_observation": RangeGauge(
            "events near the end of observation",
            "rate ratio in the last days",
            "A high ratio means that the event ends observation, as a fatal one does. "
            "Setting event_dependent_observation corrects for that.",
            passes="interval reaches",
        ),
        "time_trend": Gauge(
            "stability over time",
            "observed against expected",
            "If the outcome and the exposure both change over time, one passes for the cause of "
            "the other. Splines for season and calendar time allow for smooth changes.",
        ),
        "rare_outcome": Gauge(
            "rarity of the outcome",
            "share of people with it",
            "The first events of a common outcome crowd into the start of observation.",
            passes="at most",
            is_share=True,
        ),
    }
    | COMMON_GAUGES,
    people="cases with time at risk / with other time",
    events="in the time at risk / in the other time",
    measure=lambda settings: "rate ratio",
    methods=_methods,
    checks=_checks,
    timeline=_timeline,
)

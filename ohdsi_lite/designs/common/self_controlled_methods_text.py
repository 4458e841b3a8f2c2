"""The case series and the self-controlled cohort, as a paper tells them."""

from ohdsi_lite.designs.common import phrases
from ohdsi_lite.designs.common.case_methods_text import THIN_INTERVAL
from ohdsi_lite.designs.common.phrases import Sentences, Settings, days, ratio_within, share
from ohdsi_lite.report.formats import listing


def case_series(settings: Settings) -> Sentences:
    washout, splines = settings["washout_days"], settings["splines"]
    return {
        "design": "In a self-controlled case series, we compared each case's rate of the outcome "
        "while at risk from the target with their rate at all other times.",
        "outcomes": f"We used {phrases.which(settings, 'outcome')}.",
        "washout": f"The first {days(washout)} of observation were not studied."
        if washout
        else "Observation was studied from its first day.",
        "restrictions": phrases.restrictions(settings, "time"),
        "time at risk": f"Time at risk ran {phrases.window(settings['time_at_risk'])}.",
        "windows": _windows(settings),
        "splines": f"We adjusted for {listing(s.replace('_', ' ') for s in reversed(splines))} "
        f"by quadratic splines with {settings['spline_knots']} knots, where there were at least "
        "five events for each of their terms."
        if splines
        else "We did not adjust for age, season or calendar time.",
        "other drugs": "Other drug ingredients entered under a cross-validated L1 penalty."
        if settings["other_exposures"]
        else "Other drugs were not adjusted for.",
        "censoring": "We allowed for outcomes that end observation by Farrington's correction."
        if settings["event_dependent_observation"]
        else "The likelihood was not corrected for outcomes that end observation.",
        "model": "The rate ratio came from a conditional Poisson model, with a 95% "
        + THIN_INTERVAL,
    }


def _windows(settings: Settings) -> str:
    terms = [
        f"“{name}” ({phrases.window(ends)})" for name, ends in settings["further_windows"].items()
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


def case_series_checks(settings: Settings, limits: Settings) -> list[str]:
    return [
        *_window_checks(settings),
        "no significant departure of monthly outcomes from expectation by a ratio above "
        f"{settings['max_time_trend_ratio']:g}",
        "where nobody had two outcomes, an outcome in at most "
        f"{share(settings['max_outcome_prevalence'])} of people",
    ]


def _window_checks(settings: Settings) -> list[str]:
    return [
        ratio_within("the rate ratio before exposure", settings["max_pre_exposure_ratio"]),
        ratio_within(
            "the rate ratio at the end of observation", settings["max_end_of_observation_ratio"]
        ),
    ]


def cohort(settings: Settings) -> Sentences:
    before, after = settings["unexposed_time"], settings["min_follow_up_days"]
    length = days(before["days"]) if "days" in before else "as long as the time at risk"
    length += " plus the length of exposure" * before["plus_exposure_length"]
    return {
        "design": "In a self-controlled cohort, we compared users' rate of the outcome while at "
        "risk from the target with their own rate before they started it.",
        "counting": phrases.counting(settings),
        "washout": phrases.washout(settings["washout_days"], "the start of exposure"),
        "follow-up": f"People needed {days(after)} of observation after the start of exposure."
        if after
        else "No observation was required after the start of exposure.",
        "restrictions": phrases.restrictions(settings, "exposures that started"),
        "time at risk": f"Time at risk ran {phrases.window(settings['time_at_risk'])}.",
        "unexposed time": f"The unexposed window lasted {length}, and ended "
        f"{days(before['gap_days'] + 1)} before the first day of exposure.",
        "observed": "An exposure was used only if both windows were observed in full."
        if settings["fully_observed"]
        else "Each window was cut to the time observed.",
        "model": "The estimate was the ratio of the pooled rates, with an exact conditional 95% "
        "interval. Where the people with events had their time split unlike other users, the "
        "rates were compared within each person instead.",
    }


def cohort_checks(settings: Settings, limits: Settings) -> list[str]:
    needs = [
        *_window_checks(settings),
        ratio_within("the rate ratio in matched non-users", settings["max_time_trend_ratio"]),
    ]
    if settings["first_outcome_only"]:
        most = share(settings["max_outcome_prevalence"])
        needs.append(f"a risk of at most {most} in the unexposed window")
    return needs

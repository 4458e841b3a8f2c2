"""The case-control and case-crossover designs, as a paper tells them."""

from ohdsi_lite.designs.common import phrases
from ohdsi_lite.designs.common.phrases import Sentences, Settings, days, ratio_within
from ohdsi_lite.report.formats import counted
from ohdsi_lite.stats.ratios import FEW_EVENTS

THIN_INTERVAL = (
    "profile-likelihood interval, widened to the exact mid-p interval where fewer than "
    f"{FEW_EVENTS} events were informative."
)
_MODEL = f"The odds ratio came from conditional logistic regression, with a 95% {THIN_INTERVAL}"


def case_control(settings: Settings) -> Sentences:
    return {
        "design": "In a case-control design, we compared cases' exposure to the target on the day "
        "of their outcome with that of matched controls on the same day.",
        **_cases(settings, settings["washout_days"]),
        "model": _MODEL,
    }


def case_control_checks(settings: Settings, limits: Settings) -> list[str]:
    return [ratio_within("the odds ratio of past use", settings["max_case_balance_ratio"])]


def case_crossover(settings: Settings) -> Sentences:
    before = settings["control_days_before"]
    return {
        "design": "In a case-crossover design, we compared each case's exposure to the target on "
        f"the day of their outcome with their own exposure {days(before)} earlier.",
        **_cases(settings, max(settings["washout_days"], before)),
        "trend": "The cases' ratio was divided by the controls', as in a case-time-control design, "
        "and cases without a control were dropped."
        if settings["time_control"]
        else "The controls served only to check for a trend in exposure.",
        "model": _MODEL,
    }


def case_crossover_checks(settings: Settings, limits: Settings) -> list[str]:
    trend = (
        "the earlier trend in exposure in cases over that in controls"
        if settings["time_control"]
        else "the trend in exposure among controls"
    )
    return [ratio_within(trend, settings["max_exposure_trend_ratio"])]


def _cases(settings: Settings, washout: int) -> Sentences:
    most = counted(settings["controls_per_case"], "control")
    sex = ", on sex" * settings["match_on_sex"]
    return {
        "counting": phrases.counting(settings),
        "washout": phrases.washout(washout, "the case's date"),
        "restrictions": phrases.restrictions(settings, "outcomes"),
        "exposure": f"People counted as exposed {phrases.window(settings['time_at_risk'])}.",
        "controls": f"For each case, we drew up to {most} at random from those at risk,"
        f" matched on date{sex} and on birth within "
        f"{settings['age_caliper_years']:g} years.",
    }

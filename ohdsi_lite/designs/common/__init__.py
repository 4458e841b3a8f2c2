"""What several designs share. Here is what those that match controls to cases declare alike."""

from ohdsi_lite.designs import timeline, words
from ohdsi_lite.designs.common.settings import MatchingSettings
from ohdsi_lite.designs.declaration import OutcomeLoad
from ohdsi_lite.designs.timeline import Stretch, Timeline
from ohdsi_lite.designs.words import Sentences, StoredSettings
from ohdsi_lite.report.formats import counted
from ohdsi_lite.store.columns import COUNT, EFFECT_COUNT, ID

CASE_TABLES = {
    # How many were observed and exposed, by days from the case's outcome.
    "control_exposure": {"day": ID, "observed": COUNT, "exposed": COUNT},
    "case_exposure": {"day": ID, "observed": COUNT, "exposed": EFFECT_COUNT},
}
CASE_STAND_INS = {"control_exposure": "day"}
CASE_MODEL = (
    f"The odds ratio came from conditional logistic regression, with a 95% {words.THIN_INTERVAL}"
)


def case_timeline(settings: StoredSettings, washout: int, *control_days: Stretch) -> Timeline:
    read = Stretch("at risk", "Exposure at the outcome", timeline.day(0), timeline.day(0))
    eligibility = [*timeline.washout(washout), *timeline.first_only(settings, "outcome")]
    return Timeline("the day of the case's outcome", [*eligibility, *control_days, read])


def case_bytes(settings: MatchingSettings, load: OutcomeLoad) -> float:
    cases = load.events + load.users_events
    if settings.first_outcome_only:
        cases = min(cases, load.cases + load.users_periods)
    return 100 * load.events + cases * (100 + 60 * settings.controls_per_case)


def case_methods(settings: StoredSettings, washout: int) -> Sentences:
    most = counted(settings["controls_per_case"], "control")
    sex = ", on sex" * settings["match_on_sex"]
    return {
        "counting": words.counting(settings),
        "washout": words.washout(washout, "the case's date"),
        "restrictions": words.restrictions(settings, "outcomes"),
        "time at risk": f"People counted as exposed {words.window(settings['time_at_risk'])}.",
        "comparison": f"For each case, we drew up to {most} at random from those at risk,"
        f" matched on date{sex} and on birth within "
        f"{settings['age_caliper_years']:g} years.",
    }

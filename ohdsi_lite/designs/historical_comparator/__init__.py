"""The historical comparator: users' events against those expected from earlier rates."""

from ohdsi_lite.core import FEW_EVENTS
from ohdsi_lite.designs import timeline, words
from ohdsi_lite.designs.declaration import COMMON_GAUGES, Design, RangeGauge
from ohdsi_lite.designs.historical_comparator.settings import HistoricalComparatorSettings
from ohdsi_lite.designs.settings import Moment
from ohdsi_lite.designs.timeline import Stretch, Timeline
from ohdsi_lite.designs.words import Sentences, StoredSettings, ratio_within
from ohdsi_lite.store.columns import EFFECT, EFFECT_COUNT, ID


def _history(settings: StoredSettings) -> str:
    if dates := settings.get("history"):
        return f"the period from {dates['start']} to {dates['end']}"
    return "the calendar year before the exposure's"


def _methods(settings: StoredSettings) -> Sentences:
    after = " Only exposures that started after that period were used." * ("history" in settings)
    stopped = " It stopped at the first outcome." * settings["first_outcome_only"]
    return {
        "design": "In a historical comparator design, we compared users' events while at risk "
        "from the target with those expected from the population's earlier rates.",
        "counting": words.counting(settings),
        "washout": words.washout(settings["washout_days"], "an exposure or a day of history"),
        "restrictions": words.restrictions(settings, "exposures that started"),
        "time at risk": f"Time at risk ran {words.window(settings['time_at_risk'])}.{stopped}",
        "comparison": f"The earlier rates were those of {_history(settings)}, in everybody who had "
        f"not yet used the target.{after}",
        "adjustment": f"Rates were compared by sex and in {settings['age_band_years']}-year bands "
        "of age, which were narrower below the age of 5.",
        "model": "The rate ratio came from conditional Poisson regression, which allows for the "
        "error in the earlier rates. Its 95% profile-likelihood interval was widened to the exact "
        f"mid-p interval where either side had fewer than {FEW_EVENTS} events.",
    }


def _checks(settings: StoredSettings, limits: StoredSettings) -> list[str]:
    return [
        ratio_within("the rate ratio in matched non-users", settings["max_time_trend_ratio"]),
        ratio_within("users' earlier rate over everybody's", settings["max_earlier_rate_ratio"]),
    ]


def _timeline(settings: StoredSettings) -> Timeline:
    earlier = Moment(timeline.VARYING, 0)
    stretches = [
        *timeline.washout(settings["washout_days"]),
        *timeline.first_only(settings, "exposure"),
        *timeline.first_only(settings, "outcome"),
        Stretch("reference", "Everybody's earlier rates", earlier, earlier),
        timeline.between_ends("at risk", "Time at risk", settings["time_at_risk"]),
    ]
    return Timeline(timeline.FIRST_EXPOSURE_DAY, stretches)


DESIGN = Design(
    settings=HistoricalComparatorSettings,
    analysis="ohdsi_lite.designs.historical_comparator.study.HistoricalComparator",
    view="ohdsi_lite.designs.historical_comparator.view.ExpectedView",
    template="designs/historical_comparator.html",
    needs_comparator=False,
    outcome_bytes=lambda settings, load: 250 * (load.events + load.users_events),
    tables={
        "expected_events": {"from_months": ID, "expected": EFFECT}
        | dict.fromkeys(["events", "days", "history_events", "history_days"], EFFECT_COUNT)
    },
    most_matches=lambda _: 1,
    estimand=lambda settings: words.estimand(settings, "the population's earlier rates"),
    gauges={
        "time_trend": RangeGauge(
            "stability over time",
            "rate ratio in non-users",
            "The history always comes earlier, so a season, an epidemic or a change in coding "
            "passes for an effect. Choose a history that is more like the time at risk.",
        ),
        "earlier_rate": RangeGauge(
            "users' likeness to the population",
            "users' earlier rate ratio",
            "Users who were already sicker or healthier than others of their age and sex would "
            "show that ratio with no effect. Nest the question in those who could be exposed.",
        ),
    }
    | COMMON_GAUGES,
    people="users / people in the history",
    events="in the time at risk / in the history",
    measure=lambda settings: "rate ratio",
    methods=_methods,
    checks=_checks,
    timeline=_timeline,
)

"""Case series in memory with planted biases, and trials on them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.core import POWER, Check, Cohort, Exposure
from ohdsi_lite.designs.inputs import DrugEras, StudyData
from ohdsi_lite.designs.sccs import DESIGN
from ohdsi_lite.results.verdict import BLOCKING
from ohdsi_lite.stats.events import Events

TARGET = Cohort(1, "target", "target")
FIRST_DAY, WASHOUT, ERA_DAYS, OTHER_DRUGS = 16_000, 365, 45, 20
# Outcomes that leave exposure and observation alone can share one population.
OUTCOMES_A_WORLD = 50


PLAIN = {
    "first_outcome_only": False,
    "pre_exposure_days": [],
    "end_of_observation_days": 0,
    "splines": [],
}
VARIANTS = {
    "plain": PLAIN,
    "from day 0": PLAIN | {"time_at_risk": {"start": "cohort_start"}},
    "pre-exposure windows": PLAIN | {"pre_exposure_days": [60, 30]},
    "age and season": PLAIN | {"splines": ["age", "season"]},
    "event-dependent observation": PLAIN | {"event_dependent_observation": True},
    "other drugs": PLAIN | {"other_exposures": True},
    "defaults": {},
    "calendar time": PLAIN | {"splines": ["calendar_time"]},
    "first outcomes": PLAIN | {"first_outcome_only": True},
}


@dataclass(frozen=True)
class Scenario:
    name: str
    variants: tuple[str, ...]
    diagnostic: str = "any"
    true_rrs: tuple[float, ...] = (1.0, 2.0)
    people: int = 5000
    days: int = 730
    events_a_person: float = 0.06
    eras_a_person: float = 2.0
    # The share of the study's days within which eras start.
    eras_within: float = 1.0
    log_trend: float = 0.0
    delays: float = 0.0
    prompts: float = 0.0
    kills: float = 0.0
    companion_rr: float = 1.0
    # Single doses with a fixed time at risk, which never merge into one era.
    doses: bool = False
    # Everybody is followed equally long from a start of their own, give or take these days.
    fixed_length_within: int | None = None


UNBIASED = Scenario("no bias", tuple(VARIANTS)[:7])
# These two change exposure once the events are drawn, which holds only where it has no effect.
_REACTIVE = Scenario("", ("plain", "pre-exposure windows"), "pre_exposure", (1.0,), 3000, 365, 0.2)
_EARLY = Scenario("", (), people=3000, events_a_person=0.2, eras_within=0.4)
_CORRECTED = "event-dependent observation"
_FATAL = Scenario(
    "", (_CORRECTED,), "end_of_observation", people=10_000, eras_within=0.4, kills=0.4
)
PLANTED = (
    replace(_REACTIVE, name="outcome delays exposure", delays=1.0, doses=True),
    replace(_REACTIVE, name="outcome prompts exposure", prompts=0.3, doses=True),
    # No window can mend this one: an event during an era leaves no new start to look back from.
    replace(_REACTIVE, name="outcome prompts or prolongs exposure", prompts=0.3),
    replace(_FATAL, name="fatal outcome", variants=("plain", "defaults", _CORRECTED)),
    replace(_FATAL, name="fatal outcome, fixed follow-up", fixed_length_within=0),
    replace(_FATAL, name="fatal outcome, nearly fixed follow-up", fixed_length_within=30),
    replace(_FATAL, name="harmless outcome, fixed follow-up", fixed_length_within=0, kills=0),
    replace(
        _EARLY,
        name="time trend",
        variants=("plain", "calendar time"),
        diagnostic="time_trend",
        log_trend=1.5,
    ),
    replace(
        _EARLY,
        name="common outcome",
        variants=("first outcomes", "plain"),
        diagnostic="rare_outcome",
        people=800,
        events_a_person=1.5,
    ),
    Scenario("a harmful companion drug", ("plain", "other drugs"), companion_rr=3.0),
)


class World:
    """People who enter within three months of each other, and drop out at 15% a year."""

    def __init__(self, scenario, rng):
        self.scenario, self.rng, n = scenario, rng, scenario.people
        self.start = FIRST_DAY + rng.integers(0, 90, n)
        self.end = np.minimum(self.start + rng.geometric(0.15 / 365, n), FIRST_DAY + scenario.days)
        if scenario.fixed_length_within is not None:
            self.end = self.start + scenario.days - 90
            self.end -= rng.integers(0, scenario.fixed_length_within + 1, n)
        self.birth = self.start - rng.integers(20 * 365, 80 * 365, n)
        self.frailty = rng.gamma(4, 1 / 4, n)
        self.eras = self._eras(scenario.eras_a_person, scenario.eras_within)
        # The companion starts about when the target does, in half of its eras.
        near = self.eras[rng.random(len(self.eras)) < 0.5]
        self.companion = near.assign(day=near.day + rng.integers(-15, 16, len(near)))
        self.companion = pd.concat([self.companion, self._eras(1, 1)])

    def _eras(self, a_person, within):
        person = np.repeat(np.arange(self.start.size), self.rng.poisson(a_person, self.start.size))
        day = self.rng.integers(-ERA_DAYS, int(within * self.scenario.days), person.size)
        return pd.DataFrame({"person": person, "day": FIRST_DAY + day})

    def events(self, rr, first_day_at_risk):
        """A Poisson process for each person, by thinning."""
        scenario, rng = self.scenario, self.rng
        peak = rr * scenario.companion_rr * math.exp(scenario.log_trend / 2)
        days = self.end - self.start + 1
        counts = rng.poisson(peak * scenario.events_a_person * self.frailty * days / scenario.days)
        person = np.repeat(np.arange(days.size), counts)
        day = self.start[person] + rng.integers(0, days[person])

        def on(eras, first):
            starts = Events.of(eras.person.to_numpy(), eras.day.to_numpy())
            return starts.within(person, day - ERA_DAYS, day - first).count > 0

        rate = np.where(on(self.eras, first_day_at_risk), rr, 1.0)
        rate *= np.where(on(self.companion, 1), scenario.companion_rr, 1.0)
        rate *= np.exp(scenario.log_trend * ((day - FIRST_DAY) / scenario.days - 0.5))
        happens = rng.random(day.size) < rate / peak
        return Events.of(person[happens], day[happens])

    def react_to(self, events):
        """Let events change what follows them, and give those that are still observed."""
        scenario, rng, eras = self.scenario, self.rng, self.eras
        person, day = events.person, events.day
        recent = (
            events.within(
                eras.person.to_numpy(), eras.day.to_numpy() - 30, eras.day.to_numpy() - 1
            ).count
            > 0
        )
        kept = eras[~(recent & (rng.random(len(eras)) < scenario.delays))]
        new = pd.DataFrame({"person": person, "day": day + rng.integers(1, 31, day.size)})
        self.eras = pd.concat([kept, new[rng.random(day.size) < scenario.prompts]])
        fatal = rng.random(day.size) < scenario.kills
        waits = rng.exponential(20, fatal.sum()).astype(int)
        np.minimum.at(self.end, person[fatal], day[fatal] + waits)
        return Events(events.moments[day <= self.end[person]])

    def other_drugs(self):
        others = self._eras(3, 1)
        others["concept_id"] = self.rng.integers(3, 3 + OTHER_DRUGS, len(others))
        eras = pd.concat([self.companion.assign(concept_id=2), others])
        return DrugEras(_spans(eras, "person").sort_values("person"), left_out=np.array([1]))

    def study_data(self, settings):
        periods = pd.DataFrame(
            {
                "person_id": np.arange(self.start.size),
                "start_day": self.start - WASHOUT,
                "end_day": self.end,
                "birth_day": self.birth,
                "gender_concept_id": 8532,
            }
        )
        eras = _spans(self.eras, "subject_id").assign(cohort_definition_id=TARGET.id)
        if self.scenario.doses:
            eras["end_day"] = eras.start_day
        return StudyData.of(
            {"cohort": eras, "observation": periods},
            {TARGET.id: CohortDefinition(drugs=[1])},
            other_drugs=self.other_drugs() if settings.other_exposures else None,
        )


def _spans(eras, person):
    renamed = eras.rename(columns={"person": person, "day": "start_day"})
    return renamed.assign(end_day=renamed.start_day + ERA_DAYS)


def trials_of(scenario, variant, replicates, seed):
    """For each replicate: the error, and whether it is covered, fails the check, or passes it."""
    # The variants of a planted bias see the same data.
    rng = np.random.default_rng(
        [seed, *(variant if scenario is UNBIASED else scenario.name).encode()]
    )
    window = {"time_at_risk": {"end": f"cohort_start + {ERA_DAYS}"}} if scenario.doses else {}
    settings = DESIGN.settings.model_validate({"design": "sccs"} | VARIANTS[variant] | window)
    reacts = scenario.delays or scenario.prompts or scenario.kills
    for replicate in range(replicates):
        rr = scenario.true_rrs[replicate % len(scenario.true_rrs)]
        if is_new := reacts or replicate % OUTCOMES_A_WORLD == 0:
            world = World(scenario, rng.spawn(1)[0])
        events = world.events(rr, 0 if variant == "from day 0" else 1)
        if reacts:
            events = world.react_to(events)
        if is_new:
            prepared = DESIGN.prepare(
                world.study_data(settings), settings, Exposure("target", TARGET)
            )
        sample = prepared.sample(events)
        states = {
            check.status
            for check in sample.diagnose(detailed=False).diagnostics
            if check.name != POWER and scenario.diagnostic in (check.name, "any")
        }
        verdict = bool(states.intersection(BLOCKING)), states <= {Check.PASS}
        found, truth = sample.estimate(detailed=False).estimate, math.log(rr)
        yield found.log_rr - truth, found.log_lb < truth < found.log_ub, *verdict

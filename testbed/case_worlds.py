"""People, eras and outcomes in memory, for the designs without a comparator, and trials on them."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.core import POWER, Check, Cohort, Exposure
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.common.checks import exact_ends
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.results.verdict import BLOCKING
from ohdsi_lite.run.samples import narrowed
from ohdsi_lite.stats.events import Events

DRUG, INDICATION = Cohort(1, "drug", "drug"), Cohort(2, "indication", "indication")
DEFINITIONS = {1: CohortDefinition(drugs=[1]), 2: CohortDefinition(conditions=[2])}
OUTCOMES_A_WORLD = 50


@dataclass(frozen=True)
class Scenario:
    name: str
    # Of the average person, a day.
    rate: float = 6e-5
    indicated_share: float = 0.4
    # The risk of people with the indication, relative to the others.
    indication_ratio: float = 1.0
    # The chance of being a user, without and with the indication.
    use: tuple[float, float] = (0.1, 0.7)
    # Growth a day, on the log scale, of new eras without and with the indication.
    exposure_growth: tuple[float, float] = (0.0, 0.0)
    outcome_growth: float = 0.0
    # The rate in the 30 days before an era, relative to other days.
    pre_exposure_ratio: float = 1.0
    fatal_share: float = 0.0
    # The chance a day that someone with the indication leaves, after their first year.
    leaving: float = 0.0


NO_BIAS = Scenario("no bias")
CONFOUNDED = Scenario("the indication triples the risk", indication_ratio=3)
OUTCOME_TREND = Scenario("the outcome doubles each year", outcome_growth=0.0019)
PROMPTS = Scenario("the outcome prompts exposure", pre_exposure_ratio=4)
PREVENTS = Scenario("the outcome delays exposure", pre_exposure_ratio=0.1)
FATAL = Scenario("a third of events are fatal", fatal_share=1 / 3)
COMMON = Scenario("a common outcome", rate=1.2e-3)
RARE = Scenario("a rare outcome", rate=6e-6)
FEW_USERS = Scenario("few users", use=(0.004, 0.02))
FEW_SICK_USERS = Scenario(
    "few users, at three times the risk", indicated_share=0.03, indication_ratio=3, use=(0, 0.4)
)
EXPOSURE_TREND = Scenario("use doubles each year", exposure_growth=(0.0019, 0.0019))
UNEQUAL_TRENDS = Scenario(
    "use rises only in people at high risk",
    indicated_share=0.2,
    indication_ratio=10,
    use=(0.7, 0.7),
    exposure_growth=(0.0, 0.003),
)
OPPOSITE_TRENDS = replace(
    UNEQUAL_TRENDS,
    name="use rises in people at high risk, and falls in others",
    exposure_growth=(-0.003, 0.003),
)


def study_data(periods: pd.DataFrame, entries: pd.DataFrame, seed: int = 1) -> StudyData:
    return StudyData.of({"cohort": entries, "observation": periods}, DEFINITIONS, seed=seed)


class World:
    """Sex and year of birth bear on both use and risk, so matching has work to do."""

    def __init__(self, scenario: Scenario, rng: np.random.Generator, people: int = 40_000) -> None:
        self.scenario, self.rng = scenario, rng
        self.start = rng.integers(0, 600, people)
        self.end = self.start + rng.integers(900, 1500, people)
        self.male, old = rng.random(people) < 0.5, rng.random(people)
        self.birth = (-365.25 * (20 + 60 * old)).astype(int)
        self.indicated = rng.random(people) < scenario.indicated_share
        risk = np.exp(old + 0.5 * self.male) * scenario.indication_ratio**self.indicated
        self.risk = risk / risk.mean()
        use = np.take(scenario.use, self.indicated.astype(int)) * (0.7 + 0.3 * (old + self.male))
        self.eras = self._eras(np.flatnonzero(rng.random(people) < use))
        if scenario.leaving:
            left = self.start + 365 + rng.geometric(scenario.leaving, people)
            self.end = np.where(self.indicated, np.minimum(self.end, left), self.end)

    def _eras(self, users: np.ndarray) -> pd.DataFrame:
        """Two courses a user, some begun before observation, joined where they overlap."""
        person = np.repeat(users, 2)
        first = self.start[person] - 300
        days, share = self.end[person] + 1 - first, self.rng.random(person.size)
        growth = np.take(self.scenario.exposure_growth, self.indicated[person].astype(int)) + 1e-9
        start = first + (np.log1p(share * np.expm1(growth * days)) / growth).astype(int)
        start = np.sort(start.reshape(-1, 2)).ravel()
        end = start + self.rng.integers(60, 300, person.size)
        joined = start[1::2] <= end[::2] + 1
        end[::2] = np.where(joined, np.maximum(end[::2], end[1::2]), end[::2])
        start, end = np.maximum(start, self.start[person]), np.minimum(end, self.end[person])
        kept = start <= end
        kept[1::2] &= ~joined
        return pd.DataFrame({"subject_id": person, "start_day": start, "end_day": end})[kept]

    def outcome(self, rr: float, scale: float = 1.0) -> Events:
        """A Poisson process, by thinning one whose rate is never below the true one."""
        scenario, rng = self.scenario, self.rng
        days = self.end - self.start + 1
        highest = max(rr, 1) * max(scenario.pre_exposure_ratio, 1)
        trend = np.exp(scenario.outcome_growth * (self.end - 1000))
        count = rng.poisson(scale * scenario.rate * self.risk * highest * trend * days)
        person = np.repeat(np.arange(days.size), count)
        day = self.start[person] + rng.integers(days[person])
        starts, ends = (
            (self.eras.subject_id * 10_000 + self.eras[side]).to_numpy()
            for side in ("start_day", "end_day")
        )
        moment = person * 10_000 + day
        begun = np.searchsorted(starts, moment, side="right")
        exposed = begun > np.searchsorted(ends, moment)
        soon = np.searchsorted(starts, moment + 30, side="right") > begun
        ratio = np.where(exposed, rr, np.where(soon, scenario.pre_exposure_ratio, 1))
        chance = ratio / highest * np.exp(scenario.outcome_growth * (day - self.end[person]))
        real = rng.random(day.size) < chance
        return Events.of(person[real], day[real])

    def deaths(self, outcome: Events) -> tuple[np.ndarray, Events]:
        """Each person's last observed day, and the events up to it."""
        end, fatal = self.end.copy(), self.rng.random(outcome.day.size) < self.scenario.fatal_share
        np.minimum.at(end, outcome.person[fatal], outcome.day[fatal])
        return end, Events(outcome.moments[outcome.day <= end[outcome.person]])

    def data(self, end: np.ndarray) -> StudyData:
        periods = pd.DataFrame(
            {
                "person_id": np.arange(end.size),
                "start_day": self.start,
                "end_day": end,
                "birth_day": self.birth,
                "gender_concept_id": np.where(self.male, 8507, 8532),
            }
        )
        eras = self.eras.assign(end_day=np.minimum(self.eras.end_day, end[self.eras.subject_id]))
        diagnosed = np.flatnonzero(self.indicated)
        day = self.start[diagnosed]
        entries = [
            eras[eras.start_day <= eras.end_day].assign(cohort_definition_id=DRUG.id),
            pd.DataFrame({"subject_id": diagnosed, "start_day": day, "end_day": day}).assign(
                cohort_definition_id=INDICATION.id
            ),
        ]
        return study_data(periods, pd.concat(entries), int(self.rng.integers(2**62)))


def prepare(data: StudyData, design: str, one_in: int | None = None, **chosen):
    settings = DESIGNS[design].settings(design=design, **{"nested": False} | chosen)
    exposure = Exposure("exposure", DRUG, nesting=INDICATION if settings.nested else None)
    data = narrowed(data, exposure, one_in) if one_in else data
    return DESIGNS[design].prepare(data, settings, exposure)


ON_EXPOSURE = {"time_at_risk": {"end": "cohort_end"}}
VARIANTS = {
    "self_controlled_cohort": {
        "length of exposure": ON_EXPOSURE,
        "all exposures and outcomes": ON_EXPOSURE
        | {"first_exposure_only": False, "first_outcome_only": False},
        "fully observed": ON_EXPOSURE | {"fully_observed": True, "min_follow_up_days": 183},
    },
    "case_control": {
        "2 controls": {"controls_per_case": 2},
        "10 controls": {},
        "10 controls, nested": {"nested": True},
    },
    "case_crossover": {
        "30 days": {},
        "180 days": {"control_days_before": 180},
        "180 days, time control": {"control_days_before": 180, "time_control": True},
    },
    "historical_comparator": {
        "the year before": {},
        "the year before, nested": {"nested": True},
        "a history of 60 days": ON_EXPOSURE
        | {"history": {"start": "1972-01-01", "end": "1972-02-29"}},
    },
    "self_controlled_risk_interval": {
        "control after": {},
        "control before": {
            "control_window": {"start": "cohort_start - 43", "end": "cohort_start - 15"}
        },
    },
}
# Design, variant, scenario, and the diagnostic that should fail; None where the design is sound.
RUNS = [
    ("self_controlled_cohort", "length of exposure", NO_BIAS, None),
    ("self_controlled_cohort", "all exposures and outcomes", NO_BIAS, None),
    ("self_controlled_cohort", "fully observed", CONFOUNDED, None),
    ("self_controlled_cohort", "length of exposure", OUTCOME_TREND, "time_trend"),
    ("self_controlled_cohort", "length of exposure", PROMPTS, "pre_exposure"),
    ("self_controlled_cohort", "length of exposure", PREVENTS, "pre_exposure"),
    ("self_controlled_cohort", "length of exposure", FATAL, "end_of_observation"),
    ("self_controlled_cohort", "length of exposure", COMMON, "rare_outcome"),
    ("case_control", "2 controls", NO_BIAS, None),
    ("case_control", "10 controls", NO_BIAS, None),
    ("case_control", "10 controls, nested", CONFOUNDED, None),
    ("case_control", "10 controls", CONFOUNDED, "case_balance"),
    ("case_crossover", "30 days", NO_BIAS, None),
    ("case_crossover", "180 days", CONFOUNDED, None),
    ("case_crossover", "180 days, time control", NO_BIAS, None),
    ("case_crossover", "180 days, time control", EXPOSURE_TREND, None),
    ("case_crossover", "180 days", EXPOSURE_TREND, "exposure_trend"),
    ("case_crossover", "180 days, time control", UNEQUAL_TRENDS, "exposure_trend"),
    ("case_crossover", "180 days, time control", OPPOSITE_TRENDS, "exposure_trend"),
    ("historical_comparator", "the year before", NO_BIAS, None),
    ("historical_comparator", "the year before", RARE, None),
    ("historical_comparator", "a history of 60 days", NO_BIAS, None),
    ("historical_comparator", "the year before, nested", CONFOUNDED, None),
    ("historical_comparator", "the year before", OUTCOME_TREND, "time_trend"),
    ("historical_comparator", "the year before", CONFOUNDED, "earlier_rate"),
    ("self_controlled_risk_interval", "control after", NO_BIAS, None),
    ("self_controlled_risk_interval", "control before", CONFOUNDED, None),
    ("self_controlled_risk_interval", "control after", OUTCOME_TREND, "time_trend"),
    ("self_controlled_risk_interval", "control after", FATAL, "end_of_observation"),
    ("self_controlled_risk_interval", "control before", PROMPTS, "pre_exposure"),
]


def measure(run: tuple, replicates: int, rng: np.random.Generator) -> dict:
    """`fails` is the share of estimates that fail the diagnostic, or any but power, and
    `passes` the share that pass it, or all of them. The rest are inconclusive."""
    design, variant, scenario, diagnostic = run
    covered = failed = passed = 0
    for number in range(replicates):
        if fresh := number % OUTCOMES_A_WORLD == 0:
            world = World(scenario, rng)
        rr = 1 + number % 2
        end, outcome = world.deaths(world.outcome(rr))
        if fresh or scenario.fatal_share:
            prepared = prepare(world.data(end), design, **VARIANTS[design][variant])
        sample = prepared.sample(outcome)
        checks = sample.diagnose(detailed=False).diagnostics
        states = {c.status for c in checks if c.name != POWER and diagnostic in (c.name, None)}
        failed += bool(states.intersection(BLOCKING))
        passed += states == {Check.PASS}
        estimate = sample.estimate(detailed=False).estimate
        lower, upper = exact_ends(estimate)
        covered += bool(lower < np.log(rr) < upper)
    return {
        "design": design,
        "variant": variant,
        "scenario": scenario.name,
        "estimates": replicates,
        "coverage": covered / replicates,
        "diagnostic": diagnostic or "any",
        "fails": failed / replicates,
        "passes": passed / replicates,
    }


ANALYSES = {
    "case series": {"design": "sccs", "time_at_risk": {"start": "cohort_start"}},
    "self-controlled cohort": {"design": "self_controlled_cohort"} | ON_EXPOSURE,
    "case-control": {"design": "case_control"},
    "case-crossover": {"design": "case_crossover", "control_days_before": 180},
    "case-time-control": {
        "design": "case_crossover",
        "control_days_before": 180,
        "time_control": True,
    },
}
# Leaving cuts this window but not the one before it, as it would an era's. It suits a ratio of 1.
A_YEAR = {"time_at_risk": {"end": "cohort_start + 365"}}
# The indication raises the risk but does not bear on use, so every design is sound.
SOUND = Scenario("sound", indicated_share=0.3, indication_ratio=4, use=(0.7, 0.7))
SICK_LEAVE = replace(SOUND, name="the sick leave early", leaving=1 / 250)
SAMPLED_ANALYSES = ANALYSES | {
    "historical comparator": {"design": "historical_comparator"} | ON_EXPOSURE,
    "risk interval": {"design": "self_controlled_risk_interval"},
}

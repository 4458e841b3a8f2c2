"""Draw lives: who people are, when they are seen, what befalls them and which drugs they take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import exprel

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.simulation.spans import YEAR, day_number, locate
from ohdsi_lite.simulation.tables import concept_id
from ohdsi_lite.simulation.world import Code, DrugPair, Event, Prescribing, Reading, Risk, World

REFERENCE_AGE = 60
PERIOD_DAYS = (900, 2400)
GAP_DAYS = (60, 500)  # longer than an era can bridge
RETURN_SHARE = 0.15

MEAN_DAYS_TO_FIRST_FILL = 650
CHART_DAYS = 365
# Days from the end of one supply to the next fill.
REFILL_DELAY = (-5, 20)
SWITCH_DELAY = (-10, 60)
RESTART_DELAY = (45, 400)


@dataclass(frozen=True)
class SimulatedPeople:
    """Arrays with an entry for each person; a `person` elsewhere is a position in them."""

    birth: Integers
    female: Flags
    frailty: Floats
    illnesses: dict[str, Flags]
    first_day: Integers
    last_day: Integers
    periods: pd.DataFrame  # as they would be if nobody died

    def __len__(self) -> int:
        return len(self.birth)

    def ratio(self, risk: Risk, day: Integers) -> Floats:
        """Each person's multiple of a rate or odds, at their age on that day."""
        decades = ((day - self.birth) / YEAR - REFERENCE_AGE) / 10
        ratio = risk.age**decades * risk.female**self.female * risk.frailty**self.frailty
        for illness, factor in risk.illnesses.items():
            ratio[self.illnesses[illness]] *= factor
        return ratio


def draw_flags(share: float, odds_ratio: Floats, rng: Generator) -> Flags:
    weighted = share * odds_ratio
    return rng.random(len(weighted)) < weighted / (weighted + 1 - share)


def draw_people(world: World, size: int, rng: Generator) -> SimulatedPeople:
    closing = day_number(world.last_day)
    first_day = rng.integers(day_number(world.first_day), closing - PERIOD_DAYS[0], size)
    periods = _draw_periods(first_day, closing, rng)
    age = 25 + 60 * rng.beta(3, 2.5, size)
    people = SimulatedPeople(
        birth=first_day - (age * YEAR).astype(np.int64),
        female=rng.random(size) < 0.55,
        frailty=rng.standard_normal(size),
        illnesses={},
        first_day=first_day,
        last_day=periods.groupby("person").end.max().to_numpy(),
        periods=periods,
    )
    for illness in world.illnesses:
        odds_ratio = people.ratio(illness.risk, first_day)
        people.illnesses[illness.name] = draw_flags(illness.prevalence, odds_ratio, rng)
    return people


def draw_natural_deaths(world: World, people: SimulatedPeople, rng: Generator) -> Integers:
    """Each person's day of death, or the day after they were last seen if they live so long."""
    yearly = world.yearly_mortality * people.ratio(world.mortality_risk, people.first_day)
    death = people.first_day + rng.exponential(YEAR / yearly)
    return np.minimum(death, people.last_day + 1).astype(np.int64)


def _draw_periods(start: Integers, closing: int, rng: Generator) -> pd.DataFrame:
    person = np.arange(len(start))
    rounds = []
    while len(person):
        end = np.minimum(start + rng.integers(*PERIOD_DAYS, len(person)), closing)
        rounds.append(pd.DataFrame({"person": person, "start": start, "end": end}))
        start = end + rng.integers(*GAP_DAYS, len(person))
        returns = (rng.random(len(person)) < RETURN_SHARE) & (start <= closing)
        person, start = person[returns], start[returns]
    return pd.concat(rounds).sort_values(["person", "start"], ignore_index=True)


def records_of(
    code: Code, person: Integers, start: Integers, days: int, rng: Generator
) -> pd.DataFrame:
    """Plain records of a code: `concept` is the code's own, `recorded` that of a variant."""
    variants = [concept_id(name) for name in code.variants or [code.name]]
    return pd.DataFrame(
        {
            "person": person,
            "concept": concept_id(code.name),
            "recorded": rng.choice(variants, len(person)),
            "start": start,
            "end": start + days - 1,
            "value": np.nan,
            "refill": False,
            "admitted": False,
            "fatal": False,
        }
    )


def years_from_midpoint(world: World, day: Integers) -> Floats:
    return (day - (day_number(world.first_day) + day_number(world.last_day)) / 2) / YEAR


def draw_event(
    world: World,
    event: Event,
    people: SimulatedPeople,
    exposures: Sequence[tuple[pd.DataFrame, float]],
    rng: Generator,
) -> pd.DataFrame:
    """An event's records, seen or not. Each exposure is a drug's eras and its hazard ratio.

    The rate changes with time, so candidates are drawn at its peak and then thinned.
    """
    ends = np.array([day_number(world.first_day), day_number(world.last_day)])
    peak = np.max(event.trend ** years_from_midpoint(world, ends))
    peak *= np.prod([max(ratio, 1) for _, ratio in exposures])
    yearly = event.yearly_rate * people.ratio(event.risk, people.first_day)
    if event.among:
        yearly *= people.illnesses[event.among]
    years = (people.last_day - people.first_day + 1) / YEAR
    person = np.repeat(np.arange(len(people)), rng.poisson(peak * yearly * years))
    day = rng.integers(people.first_day[person], people.last_day[person], endpoint=True)

    level = event.trend ** years_from_midpoint(world, day)
    for drug_eras, ratio in exposures:
        level[locate(drug_eras, person, day) >= 0] *= ratio
    happens = rng.random(len(day)) * peak < level
    person, day = person[happens], day[happens]

    records = records_of(event.code, person, day, event.days, rng)
    records["admitted"] = rng.random(len(day)) < event.admitted
    records["fatal"] = rng.random(len(day)) < event.fatal
    if event.reading:
        records["value"] = _draw_values(event.reading, people, person, rng)
    return records


def _draw_values(
    reading: Reading, people: SimulatedPeople, person: Integers, rng: Generator
) -> Floats:
    values = rng.normal(reading.mean, reading.sd, len(person))
    for illness, shift in reading.shifts.items():
        values += shift * people.illnesses[illness][person]
    return np.maximum(values, 0.1).round(1)


def draw_treatment(
    world: World, pair: DrugPair, people: SimulatedPeople, chart: pd.DataFrame, rng: Generator
) -> pd.DataFrame:
    """The fills of both drugs, and the diagnosis that comes with the first."""
    first_fill: Integers = people.first_day + _days_to_first_fill(pair, people, rng)
    on_target = _choose(world, pair.choice, people, chart, first_fill, rng)
    treated = (
        people.illnesses[pair.indication]
        & (rng.random(len(people)) < pair.treated_share)
        & (locate(people.periods, np.arange(len(people)), first_fill) >= 0)
    )
    person, start, on_target = np.flatnonzero(treated), first_fill[treated], on_target[treated]
    records = [_diagnoses(world, pair, person, start, rng)]
    while len(person):
        fills, end = _draw_courses(pair, person, start, on_target, rng)
        records += fills
        sequel = rng.random(len(person))
        switches = sequel < pair.switch_share
        start = end + np.where(
            switches,
            rng.integers(*SWITCH_DELAY, len(person)),
            rng.integers(*RESTART_DELAY, len(person)),
        )
        more = sequel < pair.switch_share + pair.restart_share
        more &= start <= people.last_day[person]
        person, start, on_target = person[more], start[more], (on_target ^ switches)[more]
    return pd.concat(records, ignore_index=True)


def draw_prompted(world: World, records: pd.DataFrame, rng: Generator) -> Iterator[pd.DataFrame]:
    """The courses that outcomes among the `records` bring about."""
    concept, people, days = (records[name].to_numpy() for name in ("concept", "person", "start"))
    for prompt in world.prompts:
        rows = np.flatnonzero(concept == concept_id(prompt.outcome))
        rows = rows[rng.random(len(rows)) < prompt.share]
        start = days[rows] + rng.integers(*prompt.days_after, len(rows), endpoint=True)
        yield _diagnoses(world, prompt.pair, people[rows], start, rng)
        yield from _draw_courses(prompt.pair, people[rows], start, np.full(len(rows), True), rng)[0]


def _diagnoses(
    world: World, pair: DrugPair, person: Integers, day: Integers, rng: Generator
) -> pd.DataFrame:
    diagnosis = next(code for code in world.codes if code.name == pair.indication)
    return records_of(diagnosis, person, day, 1, rng)


def _days_to_first_fill(pair: DrugPair, people: SimulatedPeople, rng: Generator) -> Integers:
    if pair.uptake is None:
        return rng.gamma(8, MEAN_DAYS_TO_FIRST_FILL / 8, len(people)).astype(np.int64)
    # A course is as likely to end after any fill. So the courses under way on a person's first
    # day are as if begun on it, and as many as begin in the length of one.
    course = pair.mean_fills * (pair.days_supply + (sum(REFILL_DELAY) - 1) / 2)
    days, growth = people.last_day - people.first_day + 1, np.log(pair.uptake) / YEAR
    under_way, to_come = course / (1 + growth * course), days * exprel(growth * days)
    position = np.maximum(rng.uniform(-under_way, to_come), 0)
    wait: Floats = np.log1p(growth * position) / growth if growth else position
    return wait.astype(np.int64)


def _choose(
    world: World,
    choice: Prescribing,
    people: SimulatedPeople,
    chart: pd.DataFrame,
    day: Integers,
    rng: Generator,
) -> Flags:
    """Prescribers act on the record, so adjusting for the record removes this confounding."""
    odds_ratio = people.ratio(choice.risk, day) * choice.trend ** years_from_midpoint(world, day)
    today = day[chart.person]
    recent = chart[(chart.start <= today) & (chart.end >= today - CHART_DAYS)]
    for name, factor in choice.chart.items():
        odds_ratio[recent.person[recent.concept == concept_id(name)].unique()] *= factor
    return draw_flags(choice.target_share, odds_ratio, rng)


def _draw_courses(
    pair: DrugPair, person: Integers, start: Integers, on_target: Flags, rng: Generator
) -> tuple[list[pd.DataFrame], Integers]:
    """One unbroken course for each person: its fills by drug, and its last day."""
    fills = rng.geometric(1 / pair.mean_fills, len(person))
    course = np.repeat(np.arange(len(person)), fills)
    first = np.cumsum(fills) - fills
    elapsed = np.cumsum(pair.days_supply + rng.integers(*REFILL_DELAY, len(course)))
    day = start[course] + elapsed - elapsed[first][course]
    records = [
        records_of(drug, person[course[rows]], day[rows], pair.days_supply, rng).assign(
            refill=day[rows] > start[course[rows]]
        )
        for drug, rows in ((pair.target, on_target[course]), (pair.comparator, ~on_target[course]))
    ]
    return records, day[first + fills - 1] + pair.days_supply - 1

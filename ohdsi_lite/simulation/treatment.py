"""Who starts which drug of a pair, and the refills, breaks and switches that follow."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import exprel

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.simulation.events import records_of, years_from_midpoint
from ohdsi_lite.simulation.people import People, draw_flags
from ohdsi_lite.simulation.spans import YEAR, locate
from ohdsi_lite.simulation.vocabulary import concept_id
from ohdsi_lite.simulation.world import Choice, DrugPair, World

MEAN_DAYS_TO_FIRST_FILL = 650
CHART_DAYS = 365
# Days from the end of one supply to the next fill.
REFILL_DELAY = (-5, 20)
SWITCH_DELAY = (-10, 60)
RESTART_DELAY = (45, 400)


def draw_treatment(
    world: World, pair: DrugPair, people: People, chart: pd.DataFrame, rng: Generator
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


def _days_to_first_fill(pair: DrugPair, people: People, rng: Generator) -> Integers:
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
    world: World, choice: Choice, people: People, chart: pd.DataFrame, day: Integers, rng: Generator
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

"""Who starts which drug of a pair, and the refills, breaks and switches that follow."""

import numpy as np
import pandas as pd
from numpy.random import Generator

from ohdsi_lite.core import Flags, Integers
from ohdsi_lite.simulation.events import records_of, years_from_midpoint
from ohdsi_lite.simulation.people import People, draw_flags
from ohdsi_lite.simulation.spans import locate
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
    wait = rng.gamma(8, MEAN_DAYS_TO_FIRST_FILL / 8, len(people))
    first_fill = people.first_day + wait.astype(np.int64)
    on_target = _choose(world, pair.choice, people, chart, first_fill, rng)
    treated = (
        people.illnesses[pair.indication]
        & (rng.random(len(people)) < pair.treated_share)
        & (locate(people.periods, np.arange(len(people)), first_fill) >= 0)
    )
    person, start, on_target = np.flatnonzero(treated), first_fill[treated], on_target[treated]
    diagnosis = next(code for code in world.codes if code.name == pair.indication)
    records = [records_of(diagnosis, person, start, 1, rng)]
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

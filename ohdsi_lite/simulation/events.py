"""Draw the days on which an event happens to each person."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.random import Generator

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.simulation.people import People
from ohdsi_lite.simulation.spans import YEAR, day_number, locate
from ohdsi_lite.simulation.vocabulary import concept_id
from ohdsi_lite.simulation.world import Code, Event, Reading, World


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
    people: People,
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


def _draw_values(reading: Reading, people: People, person: Integers, rng: Generator) -> Floats:
    values = rng.normal(reading.mean, reading.sd, len(person))
    for illness, shift in reading.shifts.items():
        values += shift * people.illnesses[illness][person]
    return np.maximum(values, 0.1).round(1)

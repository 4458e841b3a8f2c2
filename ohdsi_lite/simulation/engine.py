"""Simulate any world, a chunk of people at a time, into one Parquet file a table."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from numpy.random import Generator

from ohdsi_lite.simulation.events import draw_event
from ohdsi_lite.simulation.people import draw_natural_deaths, draw_people
from ohdsi_lite.simulation.schema import SCHEMAS, as_table
from ohdsi_lite.simulation.spans import clip, eras, locate
from ohdsi_lite.simulation.tables import Histories, patient_tables
from ohdsi_lite.simulation.treatment import draw_prompted, draw_treatment
from ohdsi_lite.simulation.vocabulary import concept_id, reference_tables
from ohdsi_lite.simulation.world import World

CHUNK_PERSONS = 10_000


def write_cdm(
    world: World,
    folder: Path,
    persons: int,
    seed: int,
    on_progress: Callable[[int], None] | None = None,
) -> None:
    folder.mkdir()
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(pq.ParquetWriter(folder / f"{name}.parquet", schema))
            for name, schema in SCHEMAS.items()
        }
        for name, rows in reference_tables(world).items():
            writers[name].write_table(as_table(name, rows))
        written: Counter[str] = Counter()
        for done in range(0, persons, CHUNK_PERSONS):
            size = min(CHUNK_PERSONS, persons - done)
            rng = np.random.default_rng([seed, done])
            histories = _draw_histories(world, size, rng)
            for name, rows in patient_tables(world, histories, written.copy(), rng):
                writers[name].write_table(as_table(name, rows))
                written[name] += len(rows)
            if on_progress:
                on_progress(size)


def _draw_histories(world: World, size: int, rng: Generator) -> Histories:
    """Let lives unfold in full, then keep what the database sees before each death."""
    people = draw_people(world, size, rng)
    chart = pd.concat(draw_event(world, event, people, [], rng) for event in world.chart)
    seen = clip(chart, people.periods)
    treatment = pd.concat(draw_treatment(world, pair, people, seen, rng) for pair in world.pairs)
    exposed = eras(treatment)
    parts = [chart, treatment]
    for event in world.outcomes + world.negative_controls:
        exposures = [
            (exposed[exposed.concept == concept_id(effect.drug)], effect.ratio)
            for effect in world.effects
            if effect.outcome == event.code.name
        ]
        parts.append(draw_event(world, event, people, exposures, rng))
    records = pd.concat(parts, ignore_index=True)
    records = pd.concat([records, *draw_prompted(world, records, rng)], ignore_index=True)

    death = draw_natural_deaths(world, people, rng)
    fatal = records[records.fatal]
    np.minimum.at(death, fatal.person.to_numpy(), fatal.start.to_numpy())
    periods = people.periods.assign(
        end=np.minimum(people.periods.end, death[people.periods.person])
    )
    periods = periods[periods.start <= periods.end]
    died = np.flatnonzero(locate(periods, np.arange(size), death) >= 0)
    return Histories(
        people=people,
        periods=periods,
        deaths=pd.DataFrame({"person": died, "day": death[died]}),
        records=clip(records, periods).sort_values(["person", "start"], ignore_index=True),
    )

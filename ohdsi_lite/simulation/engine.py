"""Simulate any world, a chunk of people at a time, into one Parquet file a table."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from numpy.random import Generator

from ohdsi_lite.core import Integers
from ohdsi_lite.simulation.lives import (
    SimulatedPeople,
    draw_event,
    draw_natural_deaths,
    draw_people,
    draw_prompted,
    draw_treatment,
)
from ohdsi_lite.simulation.spans import clip, eras, locate, moment
from ohdsi_lite.simulation.tables import SCHEMAS, as_table, concept_id, reference_tables
from ohdsi_lite.simulation.world import Domain, World

CHUNK_PERSONS = 10_000

LONGEST_STAY_DAYS = 7
RACE_SHARES = {"White": 0.72, "Black or African American": 0.18, "Asian": 0.10}
ETHNICITY_SHARES = {"Hispanic or Latino": 0.15, "Not Hispanic or Latino": 0.85}

# For each domain: its table, and the columns of a record's first and last day.
EVENT_TABLES: dict[Domain, tuple[str, str, str | None]] = {
    "Condition": ("condition_occurrence", "condition_start_date", "condition_end_date"),
    "Drug": ("drug_exposure", "drug_exposure_start_date", "drug_exposure_end_date"),
    "Device": ("device_exposure", "device_exposure_start_date", "device_exposure_end_date"),
    "Procedure": ("procedure_occurrence", "procedure_date", "procedure_end_date"),
    "Measurement": ("measurement", "measurement_date", None),
    "Observation": ("observation", "observation_date", None),
}

Tables = Iterator[tuple[str, pd.DataFrame]]


@dataclass(frozen=True)
class Histories:
    """What the database holds on one chunk of people."""

    people: SimulatedPeople
    periods: pd.DataFrame
    deaths: pd.DataFrame
    records: pd.DataFrame  # sorted by person and start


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


def patient_tables(
    world: World, histories: Histories, written: Counter[str], rng: Generator
) -> Tables:
    """Each table's rows, with ids that go on from the rows `written` before."""
    for name, rows in _unnumbered_tables(world, histories, rng):
        rows = rows.assign(person_id=written["person"] + 1 + rows.person)
        if "visit" in rows:
            visit_id = written["visit_occurrence"] + 1 + rows.visit
            rows["visit_occurrence_id"] = visit_id.astype("Int64").mask(rows.visit < 0)
        if f"{name}_id" in SCHEMAS[name].names:
            rows[f"{name}_id"] = written[name] + 1 + np.arange(len(rows))
        yield name, rows


def _unnumbered_tables(world: World, histories: Histories, rng: Generator) -> Tables:
    ehr = concept_id("EHR")
    yield "person", _persons(histories.people, rng)
    periods = _dated(histories.periods, "observation_period")
    yield "observation_period", periods.assign(period_type_concept_id=ehr)
    deaths = histories.deaths.rename(columns={"day": "death_date"})
    yield "death", deaths.assign(death_type_concept_id=ehr)
    visits, visit_of_record = _visits(histories, rng)
    yield "visit_occurrence", _dated(visits, "visit").assign(visit_type_concept_id=ehr)

    records = histories.records.assign(visit=visit_of_record)
    for domain, (name, start, end) in EVENT_TABLES.items():
        concepts = [concept_id(code.name) for code in world.codes if code.domain == domain]
        rows = records[records.concept.isin(concepts)]
        prefix = domain.lower()
        columns = {
            f"{prefix}_concept_id": rows.recorded,
            f"{prefix}_type_concept_id": ehr,
            start: rows.start,
        }
        if end:
            columns[end] = rows.end
        if domain == "Measurement":
            rows = rows.join(_units_and_ranges(world), on="concept")
            columns["value_as_number"] = rows.value
        elif domain == "Drug":
            columns["days_supply"] = rows.end - rows.start + 1
            yield "drug_era", _era_rows(rows, prefix, "drug_exposure_count")
        elif domain == "Condition":
            as_recorded = rows.assign(concept=rows.recorded)
            yield "condition_era", _era_rows(as_recorded, prefix, "condition_occurrence_count")
        yield name, rows.assign(**columns)


def _dated(spans: pd.DataFrame, prefix: str) -> pd.DataFrame:
    return spans.rename(columns={"start": f"{prefix}_start_date", "end": f"{prefix}_end_date"})


def _era_rows(records: pd.DataFrame, prefix: str, count: str) -> pd.DataFrame:
    rows = _dated(eras(records), f"{prefix}_era")
    return rows.rename(columns={"concept": f"{prefix}_concept_id", "records": count})


def _persons(people: SimulatedPeople, rng: Generator) -> pd.DataFrame:
    def draw(shares: dict[str, float]) -> Integers:
        concepts = [concept_id(name) for name in shares]
        return rng.choice(concepts, len(people), p=list(shares.values()))

    birth = pd.to_datetime(people.birth, unit="D")
    return pd.DataFrame(
        {
            "person": np.arange(len(people)),
            "gender_concept_id": np.where(people.female, concept_id("FEMALE"), concept_id("MALE")),
            "year_of_birth": birth.year,
            "month_of_birth": birth.month,
            "day_of_birth": birth.day,
            "race_concept_id": draw(RACE_SHARES),
            "ethnicity_concept_id": draw(ETHNICITY_SHARES),
        }
    )


def _visits(histories: Histories, rng: Generator) -> tuple[pd.DataFrame, Integers]:
    """A visit for each day with a record, and each record's visit: -1 for a refill."""
    records = histories.records
    attended = records[~records.refill]
    _, first, visit = np.unique(
        moment(attended.person, attended.start), return_index=True, return_inverse=True
    )
    admitted = np.bincount(visit, attended.admitted, len(first)) > 0
    visits = attended[["person", "start"]].iloc[first]
    nights = admitted * rng.integers(1, LONGEST_STAY_DAYS, len(visits))
    visits = visits.assign(
        end=visits.start + nights,
        visit_concept_id=np.where(
            admitted, concept_id("Inpatient Visit"), concept_id("Outpatient Visit")
        ),
    )
    visit_of_record = np.full(len(records), -1)
    visit_of_record[~records.refill] = visit
    return clip(visits, histories.periods), visit_of_record


def _units_and_ranges(world: World) -> pd.DataFrame:
    return pd.DataFrame.from_dict(
        {
            concept_id(event.code.name): (concept_id(reading.unit), *reading.normal_range)
            for event in world.events
            if (reading := event.reading)
        },
        orient="index",
        columns=["unit_concept_id", "range_low", "range_high"],
    )

"""Lay out simulated lives as the rows of the CDM's patient tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator

from ohdsi_lite.core import Integers
from ohdsi_lite.simulation.people import People
from ohdsi_lite.simulation.schema import SCHEMAS
from ohdsi_lite.simulation.spans import clip, eras, moment
from ohdsi_lite.simulation.vocabulary import concept_id
from ohdsi_lite.simulation.world import Domain, World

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

    people: People
    periods: pd.DataFrame
    deaths: pd.DataFrame
    records: pd.DataFrame  # sorted by person and start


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


def _persons(people: People, rng: Generator) -> pd.DataFrame:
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

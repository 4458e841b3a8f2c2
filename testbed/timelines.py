"""Builds tiny CDMs from patient timelines.

    timelines = Timelines()
    timelines.person(1).drug(LISINOPRIL_TABLET, 0, 29).condition(ANGIOEDEMA, 10).dies(100)
    with timelines.open(tmp_path) as cdm: ...

A day is an ISO date, or a number of days from 2020-01-01. Era tables are absent unless written.
"""

import csv
from collections import defaultdict
from datetime import date, timedelta

import pyarrow as pa
import pyarrow.parquet as pq

from ohdsi_lite.cdm.schema import RECORDS, TABLES, column_type
from ohdsi_lite.cdm.source import open_cdm

DAY_ZERO = date(2020, 1, 1)
MALE, FEMALE = 8507, 8532
INPATIENT, OUTPATIENT = 9201, 9202
ACE_INHIBITORS = 900
LISINOPRIL, LISINOPRIL_TABLET, RAMIPRIL = 100, 101, 110
THIAZIDE, THIAZIDE_TABLET, LISINOPRIL_WITH_THIAZIDE = 200, 201, 202
METFORMIN = 210
CLINICAL_FINDING, LUNG_DISEASE, ASTHMA, SEVERE_ASTHMA, ANGIOEDEMA = 441840, 300, 301, 302, 310
BIOPSY, GLUCOSE, SMOKING, STENT = 400, 500, 600, 700


def to_date(when):
    if isinstance(when, str):
        return date.fromisoformat(when)
    return None if when is None else DAY_ZERO + timedelta(int(when))


def day(when):
    """The day number that the product gives this day."""
    return (to_date(when) - date(1970, 1, 1)).days


class Timelines:
    def __init__(self):
        self.tables = defaultdict(list)
        self._ancestors = {}
        self.concept(MALE, "MALE", "Gender")
        self.concept(FEMALE, "FEMALE", "Gender")
        self.concept(INPATIENT, "Inpatient visit", "Visit")
        self.concept(OUTPATIENT, "Outpatient visit", "Visit")
        atc = {"vocabulary_id": "ATC", "standard_concept": "C", "concept_code": "C09AA"}
        self.concept(ACE_INHIBITORS, "ACE inhibitors", "Drug", **atc)
        self.ingredient(LISINOPRIL, "lisinopril", ACE_INHIBITORS)
        self.ingredient(RAMIPRIL, "ramipril", ACE_INHIBITORS)
        self.ingredient(THIAZIDE, "thiazide")
        self.ingredient(METFORMIN, "metformin")
        self.concept(LISINOPRIL_TABLET, "lisinopril tablet", "Drug", LISINOPRIL)
        self.concept(THIAZIDE_TABLET, "thiazide tablet", "Drug", THIAZIDE)
        self.concept(LISINOPRIL_WITH_THIAZIDE, "combined tablet", "Drug", LISINOPRIL, THIAZIDE)
        # Conditions become covariates from the third level below "Clinical finding".
        self.concept(CLINICAL_FINDING, "Clinical finding", "Condition")
        self.concept(290, "Disease", "Condition", CLINICAL_FINDING)
        self.concept(291, "Disease by organ", "Condition", 290)
        self.concept(LUNG_DISEASE, "Lung disease", "Condition", 291)
        self.concept(ASTHMA, "Asthma", "Condition", LUNG_DISEASE)
        self.concept(SEVERE_ASTHMA, "Severe asthma", "Condition", ASTHMA)
        self.concept(ANGIOEDEMA, "Angioedema", "Condition", 291)
        self.concept(BIOPSY, "Biopsy", "Procedure")
        self.concept(GLUCOSE, "Glucose", "Measurement")
        self.concept(SMOKING, "Smoking", "Observation")
        self.concept(STENT, "Stent", "Device")

    def add(self, table, **row):
        self.tables[table].append(row)

    def concept(self, concept_id, name, domain, *parents, **columns):
        row = {"vocabulary_id": "Test", "concept_class_id": domain, "standard_concept": "S"}
        row |= {"concept_code": str(concept_id), **columns}
        self.add("concept", concept_id=concept_id, concept_name=name, domain_id=domain, **row)
        levels = {concept_id: 0}
        for parent in parents:
            for ancestor, above in self._ancestors[parent].items():
                levels[ancestor] = min(above + 1, levels.get(ancestor, above + 1))
        self._ancestors[concept_id] = levels
        for ancestor, above in levels.items():
            self.add(
                "concept_ancestor",
                ancestor_concept_id=ancestor,
                descendant_concept_id=concept_id,
                min_levels_of_separation=above,
            )

    def ingredient(self, concept_id, name, *parents):
        self.concept(concept_id, name, "Drug", *parents, concept_class_id="Ingredient")

    def person(self, person_id, born=1960, sex=FEMALE, observed=((-1000, 1000),), **columns):
        self.add(
            "person", person_id=person_id, year_of_birth=born, gender_concept_id=sex, **columns
        )
        person = Person(self, person_id)
        for start, end in observed:
            person.observed(start, end)
        return person

    def arrow(self):
        """Each table with the columns that the product reads, and any others that rows have."""
        types = {"BIGINT": "int64", "DOUBLE": "float64", "DATE": "date32", "VARCHAR": "string"}
        tables = {}
        for name, rows in self.tables.items():
            read = TABLES[name].all if name in TABLES else ()
            columns = dict.fromkeys([*read, *(column for row in rows for column in row)])
            schema = pa.schema({column: types[column_type(column)] for column in columns})
            tables[name] = pa.Table.from_pylist(rows, schema)
        return tables

    def write(self, folder, file_type="parquet"):
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in self.arrow().items():
            if file_type == "parquet":
                pq.write_table(table, folder / f"{name}.parquet")
                continue
            with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, table.column_names, lineterminator="\n")
                writer.writeheader()
                writer.writerows(table.to_pylist())
        return folder

    def open(self, tmp_path, threads=1):
        folder = self.write(tmp_path / "cdm")
        return open_cdm(str(folder), threads=threads, scratch=tmp_path / "scratch")


class Person:
    """Each method adds a record and returns the person. Keywords are further columns."""

    def __init__(self, timelines, person_id):
        self._timelines = timelines
        self._id = person_id

    def observed(self, start, end):
        return self._add(
            "observation_period",
            observation_period_start_date=to_date(start),
            observation_period_end_date=to_date(end),
        )

    def dies(self, when):
        return self._add("death", death_date=to_date(when))

    def drug(self, concept, start, end=None, **columns):
        return self.record("drug_exposure", concept, start, end, **columns)

    def drug_era(self, concept, start, end):
        return self.record("drug_era", concept, start, end)

    def condition(self, concept, start, end=None, **columns):
        return self.record("condition_occurrence", concept, start, end, **columns)

    def condition_era(self, concept, start, end):
        return self.record("condition_era", concept, start, end)

    def procedure(self, concept, when, **columns):
        return self.record("procedure_occurrence", concept, when, **columns)

    def measurement(self, concept, when, **columns):
        return self.record("measurement", concept, when, **columns)

    def observation(self, concept, when, **columns):
        return self.record("observation", concept, when, **columns)

    def device(self, concept, start, end=None, **columns):
        return self.record("device_exposure", concept, start, end, **columns)

    def visit(self, concept, start, end=None, **columns):
        return self.record("visit_occurrence", concept, start, end, **columns)

    def record(self, table, concept, start, end=None, **columns):
        names = RECORDS[table]
        columns |= {names.concept: concept, names.start: to_date(start)}
        if names.end:
            columns[names.end] = to_date(end)
        return self._add(table, **columns)

    def _add(self, table, **row):
        self._timelines.add(table, person_id=self._id, **row)
        return self

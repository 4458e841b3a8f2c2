"""Generates a CDM from the concepts, values and dates that ATLAS definitions ask for.

Each person has a few of the criteria, with records that fit them more often than not, close
together in time. No two records share an id, so that Circe's own SQL has one right answer.
"""

import itertools
import random
import re
from collections import defaultdict
from datetime import date, timedelta

import duckdb
import pyarrow as pa

from ohdsi_lite.cdm.cohorts.atlas_expression import objects, table_of
from ohdsi_lite.cdm.schema import cdm_columns, column_type

# The stem of each kind's concept columns, and its start and end columns.
KINDS = {
    "ConditionOccurrence": ("condition", "condition_start_date", "condition_end_date"),
    "DrugExposure": ("drug", "drug_exposure_start_date", "drug_exposure_end_date"),
    "DeviceExposure": ("device", "device_exposure_start_date", "device_exposure_end_date"),
    "ProcedureOccurrence": ("procedure", "procedure_date", None),
    "Measurement": ("measurement", "measurement_date", None),
    "Observation": ("observation", "observation_date", None),
    "Specimen": ("specimen", "specimen_date", None),
    "VisitOccurrence": ("visit", "visit_start_date", "visit_end_date"),
    "VisitDetail": ("visit_detail", "visit_detail_start_date", "visit_detail_end_date"),
    "ConditionEra": ("condition", "condition_era_start_date", "condition_era_end_date"),
    "DrugEra": ("drug", "drug_era_start_date", "drug_era_end_date"),
    "DoseEra": ("drug", "dose_era_start_date", "dose_era_end_date"),
    "Death": ("cause", "death_date", None),
}
NUMBERS = {"ValueAsNumber": "value_as_number", "RangeLow": "range_low", "RangeHigh": "range_high"}
LISTS = {"ValueAsConcept": "value_as_concept_id", "Unit": "unit_concept_id"}
CHILD, RETIRED_CHILD, SOURCE = 1_000_000_000, 1_300_000_000, 1_600_000_000
TYPES = {"BIGINT": "int64", "DOUBLE": "float64", "DATE": "date32", "TIMESTAMP": "timestamp[us]"}


def seeded_tables(expressions, people):
    generator = _Generator()
    for expression in expressions:
        generator.add(expression, people)
    return generator.arrow()


def write_database(tables, file):
    with duckdb.connect(file, config={"threads": 1}) as connection:
        for name, table in tables.items():
            connection.register("given", table)
            connection.execute(f"CREATE TABLE {name} AS FROM given")
    return file


def _relatives(concept):
    """The concept, a child, a child that is no longer valid, and a code that maps to it."""
    small = concept % (RETIRED_CHILD - CHILD)
    return concept, CHILD + small, RETIRED_CHILD + small, SOURCE + small


class _Generator:
    def __init__(self):
        self.rng, self.ids = random.Random(0), itertools.count(1)
        self.rows, self.known = defaultdict(list), set()
        self._concept({"CONCEPT_ID": 9202, "DOMAIN_ID": "Visit"})

    def add(self, expression, people):
        self.sets = {each["id"]: each["expression"]["items"] for each in expression["ConceptSets"]}
        for items in self.sets.values():
            for item in items:
                self._concept(item["concept"])
        self.specialties = self._listed(expression, "ProviderSpecialty")
        dates = re.findall(r"\d{4}-\d\d-\d\d", str(expression["PrimaryCriteria"]))
        dates += re.findall(r"\d{4}-\d\d-\d\d", str(expression.get("InclusionRules")))
        entering = self._criteria(expression["PrimaryCriteria"])
        criteria = self._criteria(expression)
        if era := expression.get("EndStrategy", {}).get("CustomEra"):
            criteria.append(("DrugExposure", {"CodesetId": era["DrugCodesetId"]}))
        # The tables that criteria join must not be empty.
        criteria.append(("VisitOccurrence", {}))
        for _ in range(people):
            share = self.rng.choice([0.1, 0.4, 0.7, 0.95])
            own = [each for each in criteria if self.rng.random() < share]
            own += self.rng.sample(entering, min(len(entering), 2))
            self._person(own, date.fromisoformat(self.rng.choice([*dates, "2021-06-01"])))

    def arrow(self):
        return {
            name: pa.Table.from_pylist(
                self.rows[name],
                pa.schema({column: TYPES.get(column_type(column), "string") for column in columns}),
            )
            for name, columns in cdm_columns().items()
            if name != "cohort"
        }

    def _criteria(self, value):
        return [(kind, each) for kind, each in objects(value) if kind in KINDS]

    def _listed(self, value, key):
        return [each["CONCEPT_ID"] for kind, each in objects(value) if kind == key]

    def _concept(self, concept):
        if concept["CONCEPT_ID"] in self.known:
            return
        self.known.add(concept["CONCEPT_ID"])
        own, child, retired, source = _relatives(concept["CONCEPT_ID"])
        for each in (own, child, retired, source):
            self.rows["concept"].append(
                {
                    "concept_id": each,
                    "concept_name": f"concept {each}",
                    "domain_id": concept.get("DOMAIN_ID"),
                    "standard_concept": "S" if each in (own, child) else None,
                    "invalid_reason": "D" if each == retired else None,
                }
            )
        self.rows["concept_ancestor"] += [
            {"ancestor_concept_id": own, "descendant_concept_id": each}
            for each in (own, child, retired)
        ]
        self.rows["concept_relationship"].append(
            {"concept_id_1": source, "concept_id_2": own, "relationship_id": "Maps to"}
        )

    def _person(self, criteria, around):
        rng, person = self.rng, next(self.ids)
        index = around + timedelta(rng.randint(-200, 200))
        self.rows["person"].append(
            {
                "person_id": person,
                "gender_concept_id": rng.choice([8507, 8532]),
                "year_of_birth": index.year - rng.choice([0, 1, 5, 15, *range(18, 90, 8)]),
            }
        )
        first, last = -rng.choice([0, 100, 400, 1200, 4000]), rng.choice([20, 400, 1500])
        periods = [(first, last), (last + 60, last + 900)][: rng.choice([1, 1, 2])]
        self.rows["observation_period"] += [
            {
                "observation_period_id": next(self.ids),
                "person_id": person,
                "observation_period_start_date": index + timedelta(start),
                "observation_period_end_date": index + timedelta(end),
            }
            for start, end in periods
        ]
        visits, dead = [], False
        spread = rng.choice([0, 3, 30, 200, 700])
        for kind, criterion in sorted(criteria, key=lambda each: each[0] != "VisitOccurrence"):
            for _ in range(int(not dead) if kind == "Death" else rng.choice([1, 1, 2, 3, 5])):
                start = index + timedelta(rng.choice([0, rng.randint(-spread, spread)]))
                row = self._record(kind, criterion, person, start)
                if kind == "VisitOccurrence":
                    visits.append(row["visit_occurrence_id"])
                elif types := self._listed(criterion.get("VisitType"), ""):
                    visit = self._record("VisitOccurrence", {}, person, start)
                    visit["visit_concept_id"] = rng.choice([*types, 9202])
                    row["visit_occurrence_id"] = visit["visit_occurrence_id"]
                else:
                    row["visit_occurrence_id"] = rng.choice([*visits, None])
                dead |= kind == "Death"

    def _record(self, kind, criterion, person, start):
        rng, table, (stem, start_column, end_column) = self.rng, table_of(kind), KINDS[kind]
        source_set = next((v for k, v in criterion.items() if k.endswith("SourceConcept")), None)
        row = {
            f"{table}_id": next(self.ids),
            "person_id": person,
            f"{stem}_concept_id": self._member(criterion.get("CodesetId")),
            f"{stem}_source_concept_id": self._member(source_set),
            start_column: start,
            "days_supply": rng.choice([None, 7, 30]),
            "condition_occurrence_count": rng.randint(1, 4),
            "value_as_number": rng.uniform(0, 60),
            "range_low": 5.0,
            "range_high": 10.0,
        }
        if end_column and (kind.startswith("Visit") or "Era" in kind or rng.random() < 0.7):
            row[end_column] = start + timedelta(rng.choice([0, 1, 5, 30, 90, 400]))
        for key, column in NUMBERS.items():
            if bounds := criterion.get(key):
                low, high = bounds["Value"], bounds.get("Extent", bounds["Value"])
                row[column] = rng.choice([low, high, (low + high) / 2, low - 0.5, high + 0.5])
        for key, column in (LISTS | {f"{stem.title()}Type": f"{stem}_type_concept_id"}).items():
            row[column] = rng.choice([*self._listed(criterion.get(key), "") * 3, 0])
        if self.specialties:
            row["provider_id"] = next(self.ids)
            specialty = rng.choice([*self.specialties, 0])
            self.rows["provider"].append(
                {"provider_id": row["provider_id"], "specialty_concept_id": specialty}
            )
        self.rows[table].append(row)
        return row

    def _member(self, number):
        items = self.sets.get(number)
        if not items:
            return 9202
        included = [item for item in items if not item.get("isExcluded")]
        item = self.rng.choice(included if included and self.rng.random() < 0.8 else items)
        return self.rng.choices(_relatives(item["concept"]["CONCEPT_ID"]), [12, 4, 1, 1])[0]

"""The CDM's tables and columns. CDM 5.3 and 5.4 agree on all that our templates read."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

SqlType = Literal["BIGINT", "DOUBLE", "DATE", "TIMESTAMP", "VARCHAR"]


@dataclass(frozen=True)
class Columns:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def all(self) -> tuple[str, ...]:
        return self.required + self.optional


@dataclass(frozen=True)
class Records:
    """A table of dated records, and what its columns mean."""

    concept: str
    start: str
    end: str | None = None
    extras: tuple[str, ...] = ()
    needs_end: bool = False

    @property
    def columns(self) -> Columns:
        required = ("person_id", self.concept, self.start)
        end = (self.end,) if self.end else ()
        if self.needs_end:
            return Columns(required + end, self.extras)
        return Columns(required, end + self.extras)


VISIT = "visit_occurrence_id"
EVENTS = {
    "drug_exposure": Records(
        "drug_concept_id",
        "drug_exposure_start_date",
        "drug_exposure_end_date",
        (VISIT, "days_supply"),
    ),
    "condition_occurrence": Records(
        "condition_concept_id", "condition_start_date", "condition_end_date", (VISIT,)
    ),
    "procedure_occurrence": Records("procedure_concept_id", "procedure_date", None, (VISIT,)),
    "measurement": Records(
        "measurement_concept_id",
        "measurement_date",
        None,
        (
            VISIT,
            "value_as_number",
            "value_as_concept_id",
            "unit_concept_id",
            "range_low",
            "range_high",
        ),
    ),
    "observation": Records(
        "observation_concept_id", "observation_date", None, (VISIT, "value_as_concept_id")
    ),
    "device_exposure": Records(
        "device_concept_id", "device_exposure_start_date", "device_exposure_end_date", (VISIT,)
    ),
}
RECORDS = EVENTS | {
    "drug_era": Records(
        "drug_concept_id", "drug_era_start_date", "drug_era_end_date", needs_end=True
    ),
    "condition_era": Records(
        "condition_concept_id", "condition_era_start_date", "condition_era_end_date", needs_end=True
    ),
    "visit_occurrence": Records("visit_concept_id", "visit_start_date", "visit_end_date", (VISIT,)),
}
ERA_SOURCES = {"drug_era": "drug_exposure", "condition_era": "condition_occurrence"}
ERA_GAP_DAYS = 30
SEX_CONCEPTS = {"male": 8507, "female": 8532}

REQUIRED_TABLES = ("person", "observation_period", "concept")
TABLES = {
    "person": Columns(
        ("person_id", "gender_concept_id", "year_of_birth"),
        ("month_of_birth", "day_of_birth", "race_concept_id", "ethnicity_concept_id"),
    ),
    "observation_period": Columns(
        ("person_id", "observation_period_start_date", "observation_period_end_date")
    ),
    "death": Columns(("person_id", "death_date")),
    **{name: records.columns for name, records in RECORDS.items()},
    "concept": Columns(
        (
            "concept_id",
            "concept_name",
            "domain_id",
            "vocabulary_id",
            "concept_class_id",
            "standard_concept",
            "concept_code",
        )
    ),
    "concept_ancestor": Columns(
        ("ancestor_concept_id", "descendant_concept_id", "min_levels_of_separation")
    ),
    "concept_relationship": Columns(("concept_id_1", "concept_id_2", "relationship_id")),
    "cdm_source": Columns((), ("cdm_source_name", "cdm_version", "vocabulary_version")),
}

VOCABULARY_TABLES = (
    *("concept", "concept_ancestor", "concept_class", "concept_relationship", "concept_synonym"),
    *("domain", "drug_strength", "relationship", "vocabulary"),
)

# In a copy of a warehouse, the table that says what was left out.
EXTENT_TABLE = "ohdsi_lite_copy"

# Those that our templates read. In Athena's download they have a hundred million rows.
LOOKED_UP = ("concept", "concept_ancestor", "concept_relationship")

# The CDM names its columns by type. The first ending that fits decides; the rest are text.
_ENDINGS: tuple[tuple[SqlType, tuple[str, ...]], ...] = (
    ("VARCHAR", ("domain_id", "vocabulary_id", "concept_class_id", "relationship_id")),
    ("VARCHAR", ("unique_device_id", "production_id", "specimen_source_id")),
    ("BIGINT", ("_id", "_id_1", "_id_2", "_of_birth", "_of_separation", "_count", "_days")),
    ("BIGINT", ("days_supply", "refills", "box_size", "episode_number")),
    ("DATE", ("_date",)),
    ("TIMESTAMP", ("_datetime",)),
    ("DOUBLE", ("value_as_number", "range_low", "range_high", "quantity", "latitude", "longitude")),
    ("DOUBLE", ("amount_value", "numerator_value", "denominator_value", "dose_value")),
    ("DOUBLE", ("total_charge", "_cost", "total_paid", "amount_allowed", "_fee")),
    ("DOUBLE", ("_by_payer", "_by_patient", "_by_primary", "_copay", "_coinsurance", "deductible")),
)


def column_type(column: str) -> SqlType:
    return next((kind for kind, endings in _ENDINGS if column.endswith(endings)), "VARCHAR")


@cache
def cdm_columns() -> Mapping[str, tuple[str, ...]]:
    listed = tomllib.loads(Path(__file__).with_name("cdm_columns.toml").read_text("utf-8"))
    return {table: tuple(columns.split()) for table, columns in listed.items()}

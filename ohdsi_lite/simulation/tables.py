"""The CDM 5.4 tables that are written, and a world's concepts with their hierarchy."""

import zlib
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.schema import cdm_columns, column_type
from ohdsi_lite.simulation.spans import day_number
from ohdsi_lite.simulation.world import Code, World
from ohdsi_lite.version import __version__

WRITTEN = (
    *("person", "observation_period", "death", "visit_occurrence", "condition_occurrence"),
    *("drug_exposure", "procedure_occurrence", "device_exposure", "measurement", "observation"),
    *("condition_era", "drug_era", "concept", "concept_ancestor", "vocabulary", "cdm_source"),
)
# Of the columns that only CDM 5.3 has, those in these tables.
_RETIRED = ("admitting_source_", "discharge_to_")
# The whole numbers that are written in 32 bits.
_NARROW = ("concept_id", "_of_birth", "_count", "_separation", "refills", "days_supply", "gap_days")
_TYPES = {
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
    "VARCHAR": pa.string(),
}
SCHEMAS = {
    table: pa.schema(
        (column, pa.int32() if column.endswith(_NARROW) else _TYPES[column_type(column)])
        for column in cdm_columns()[table]
        if not column.startswith(_RETIRED)
    )
    for table in WRITTEN
}

FIRST_LOCAL_ID = 2_000_000_000
LOCAL_VOCABULARY = "Simulated"
ATC_LEVELS = {1: "ATC 1st", 3: "ATC 2nd", 4: "ATC 3rd", 5: "ATC 4th"}  # by length of code

# The few OMOP concepts that analyses know by id: id, domain, vocabulary, class and code.
STANDARD = {
    "Clinical finding": (441840, "Condition", "SNOMED", "Clinical Finding", "404684003"),
    "MALE": (8507, "Gender", "Gender", "Gender", "M"),
    "FEMALE": (8532, "Gender", "Gender", "Gender", "F"),
    "Asian": (8515, "Race", "Race", "Race", "2"),
    "Black or African American": (8516, "Race", "Race", "Race", "3"),
    "White": (8527, "Race", "Race", "Race", "5"),
    "Hispanic or Latino": (38003563, "Ethnicity", "Ethnicity", "Ethnicity", "Hispanic"),
    "Not Hispanic or Latino": (38003564, "Ethnicity", "Ethnicity", "Ethnicity", "Not Hispanic"),
    "Inpatient Visit": (9201, "Visit", "Visit", "Visit", "IP"),
    "Outpatient Visit": (9202, "Visit", "Visit", "Visit", "OP"),
    "EHR": (32817, "Type Concept", "Type Concept", "Type Concept", "OMOP4976890"),
    "percent": (8554, "Unit", "UCUM", "Unit", "%"),
    "gram per deciliter": (8713, "Unit", "UCUM", "Unit", "g/dL"),
    "milligram per deciliter": (8840, "Unit", "UCUM", "Unit", "mg/dL"),
    "millimeter mercury column": (8876, "Unit", "UCUM", "Unit", "mm[Hg]"),
}
# The tutorial's drugs and outcomes, in the worlds that have them.
REAL_IDS = {
    "Lisinopril": 1308216,
    "Enalapril": 1341927,
    "Ramipril": 1334456,
    "Hydrochlorothiazide": 974166,
    "Chlorthalidone": 1395058,
    "Angioedema": 432791,
    "Myocardial infarction": 4329847,
}
CDM_5_4 = 756265


def as_table(name: str, rows: pd.DataFrame) -> pa.Table:
    """The CDM's columns of `rows`, with day numbers as dates and absent columns left empty."""

    def column(field: pa.Field) -> pa.Array:
        if field.name not in rows:
            return pa.nulls(len(rows), field.type)
        if field.type == pa.date32():
            return pa.array(rows[field.name], pa.int32()).cast(field.type)
        return pa.array(rows[field.name], field.type)

    return pa.table([column(field) for field in SCHEMAS[name]], schema=SCHEMAS[name])


class Concept(NamedTuple):
    name: str
    domain: str
    concept_class: str
    parent: str | None = None
    vocabulary: str = LOCAL_VOCABULARY
    code: str | None = None


def concept_id(name: str) -> int:
    """An invented concept's id follows from its name, so a study file outlives a changed world."""
    if name in STANDARD:
        return STANDARD[name][0]
    return REAL_IDS.get(name) or FIRST_LOCAL_ID + zlib.crc32(name.encode()) % 100_000_000


def reference_tables(world: World) -> dict[str, pd.DataFrame]:
    """The tables that do not grow with the number of people."""
    concepts = list(dict.fromkeys(_concepts(world)))
    ids = [concept_id(concept.name) for concept in concepts]
    if len(set(ids)) < len(ids):
        raise ValueError("Two concepts of this world have the same id: rename one.")
    vocabularies = sorted({concept.vocabulary for concept in concepts})
    return {
        "concept": pd.DataFrame(
            {
                "concept_id": id_,
                "concept_name": concept.name,
                "domain_id": concept.domain,
                "vocabulary_id": concept.vocabulary,
                "concept_class_id": concept.concept_class,
                "standard_concept": "C" if concept.vocabulary == "ATC" else "S",
                "concept_code": concept.code or str(id_),
                "valid_start_date": day_number(date(1970, 1, 1)),
                "valid_end_date": day_number(date(2099, 12, 31)),
            }
            for id_, concept in zip(ids, concepts, strict=True)
        ),
        "concept_ancestor": pd.DataFrame(_ancestry(concepts)),
        "vocabulary": pd.DataFrame(
            {
                "vocabulary_id": vocabularies,
                "vocabulary_name": vocabularies,
                "vocabulary_concept_id": 0,
            }
        ),
        "cdm_source": pd.DataFrame([_source(world)]),
    }


def _concepts(world: World) -> Iterator[Concept]:
    for name, (_, domain, vocabulary, concept_class, code) in STANDARD.items():
        yield Concept(name, domain, concept_class, None, vocabulary, code)
    # Conditions are then on the third level: the first that gives covariates and controls.
    yield Concept("Disease", "Condition", "Disorder", "Clinical finding")
    for code, name in world.drug_classes.items():
        parent = world.drug_classes.get(code[: 1 if len(code) == 3 else -1])
        yield Concept(name, "Drug", ATC_LEVELS[len(code)], parent, "ATC", code)
    for recorded in world.codes:
        yield from _family(world, recorded)


def _family(world: World, code: Code) -> Iterator[Concept]:
    own_class = variant_class = str(code.domain)
    parent = code.group
    if code.domain == "Drug":
        own_class, variant_class = "Ingredient", "Clinical Drug"
        parent = code.group and world.drug_classes[code.group]
    elif code.domain == "Condition":
        own_class = variant_class = "Disorder"
        if code.group:
            yield Concept(code.group, code.domain, own_class, "Disease")
    yield Concept(code.name, code.domain, own_class, parent)
    for variant in code.variants:
        yield Concept(variant, code.domain, variant_class, code.name)


def _ancestry(concepts: list[Concept]) -> Iterator[dict[str, int]]:
    parents = {concept.name: concept.parent for concept in concepts}
    for name in parents:
        line = [name]
        while parent := parents[line[-1]]:
            line.append(parent)
        for levels, ancestor in enumerate(line):
            yield {
                "ancestor_concept_id": concept_id(ancestor),
                "descendant_concept_id": concept_id(name),
                "min_levels_of_separation": levels,
                "max_levels_of_separation": levels,
            }


def _source(world: World) -> dict[str, object]:
    return {
        "cdm_source_name": world.name,
        "cdm_source_abbreviation": "Simulated",
        "cdm_holder": "ohdsi-lite",
        "source_description": "Invented people and drugs. Nothing here is evidence about medicine.",
        "cdm_etl_reference": f"ohdsi-lite {__version__}",
        "source_release_date": day_number(world.last_day),
        "cdm_release_date": day_number(world.last_day),
        "cdm_version": "5.4",
        "cdm_version_concept_id": CDM_5_4,
        "vocabulary_version": LOCAL_VOCABULARY,
    }

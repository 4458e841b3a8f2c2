"""Describes a CDM, and counts the records that one of our rules for dirty data applies to."""

from collections.abc import Iterator

import pandas as pd

from ohdsi_lite.cdm.schema import ERA_SOURCES, EVENTS, RECORDS
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.errors import InputError

Finding = tuple[str, str, int, float, str]

EMPTY_TABLE = "Empty or absent table"

# By the name of the count in sql/checks: the check, and what we do about it.
DIRTY_RECORDS = {
    "repeated_person": ("Repeated person", "One row is used for each person."),
    "no_birth_year": ("No year of birth", "These people are left out, with all their records."),
    "orphan": ("No such person", "Rows whose person is missing or left out are ignored."),
    "unusable_period": (
        "Period without dates, or ending before it starts",
        "These periods are ignored.",
    ),
    "overlapping_period": ("Overlapping periods", "A person's overlapping periods are merged."),
    "implausible_end": (
        "Implausible period end",
        "These periods end on the last day on which the CDM has data.",
    ),
    "repeated_death": ("More than one death", "A person's earliest date of death is used."),
    "no_date": ("No date", "Rows without a date are ignored."),
    "after_death": (
        "After death",
        "Observation ends at death, so these records count as neither entries nor outcomes.",
    ),
    "unobserved": (
        "Outside observation",
        "These records count as neither entries nor outcomes, but as earlier exposures and "
        "in covariates.",
    ),
    "end_before_start": (
        "End before start",
        "The end is ignored: the record lasts for its days' supply if it has one, else one day.",
    ),
    "no_end": ("No end", "With no end date and no days' supply, a record lasts one day."),
    "negative_supply": (
        "Negative days' supply",
        "The supply is ignored: the record lasts until its end date if it has one, else one day.",
    ),
    "concept_zero": ("Concept 0", "Records without a concept are in no cohort or covariate."),
}


def describe(cdm: Cdm) -> pd.DataFrame:
    """One row: name, cdm_version, vocabulary_version, persons, first_day and last_day."""
    described = cdm.fetch("checks/describe").to_pandas()
    if described.first_day.isna().any():
        raise InputError(
            "No person has both a year of birth and an observation period with a start and an "
            "end. Check that person and observation_period use the same person_id."
        )
    defaults = {"name": cdm.name, "cdm_version": "unknown", "vocabulary_version": "unknown"}
    return described.assign(**{key: described[key][0] or value for key, value in defaults.items()})


def data_findings(cdm: Cdm) -> pd.DataFrame:
    """check, table, rows, share and rule, for each check that some rows fail."""
    with (
        cdm.staged("checked_person", "checks/people"),
        cdm.staged("checked_period", "checks/observed"),
    ):
        counts = {
            table: cdm.fetch(f"checks/{table}").to_pylist()[0]
            for table in ("person", "observation_period", "death")
        } | {
            table: cdm.fetch("checks/records", table=table).to_pylist()[0]
            for table in RECORDS
            if table in cdm.filled and table != "visit_occurrence"
        }
    totals = {table: row.pop("total") for table, row in counts.items()}
    findings = [*_empty_tables(cdm, totals), *_missing_eras(cdm, totals)] + [
        (DIRTY_RECORDS[name][0], table, rows, rows / totals[table], DIRTY_RECORDS[name][1])
        for table, row in counts.items()
        for name, rows in row.items()
        if rows
    ]
    frame = pd.DataFrame(findings, columns=["check", "table", "rows", "share", "rule"])
    return frame.astype({"rows": "int64", "share": "float64"})


def _missing_eras(cdm: Cdm, totals: dict[str, int]) -> Iterator[Finding]:
    if rows := int(cdm.without_eras.drop_duplicates("drug_id").exposures.sum()):
        rule = "The eras of ingredients that drug_era lacks are built from these rows."
        yield "Ingredient without eras", "drug_exposure", rows, rows / totals["drug_exposure"], rule


def _empty_tables(cdm: Cdm, totals: dict[str, int]) -> Iterator[Finding]:
    """An empty table has no rows to count, so these count the rows that its absence touches."""
    check = EMPTY_TABLE
    records = sum(totals.get(table, 0) for table in EVENTS)
    if "concept_ancestor" not in cdm.filled and records:
        rule = (
            "No descendants are known: for all these records, a concept finds only itself, and "
            "covariates are not grouped."
        )
        yield check, "concept_ancestor", records, 1.0, rule
    for eras, source in ERA_SOURCES.items():
        if eras not in cdm.filled and source in cdm.filled:
            rule = f"Eras are built from the rows of {source}."
            yield check, eras, totals[source], 1.0, rule
    for table in EVENTS:
        stand_ins = [eras for eras, source in ERA_SOURCES.items() if source == table]
        if cdm.filled.isdisjoint([table, *stand_ins]):
            yield check, table, totals["person"], 1.0, "No person has covariates of this kind."

"""Builds all of a study's cohorts together, with one scan of each table."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack

import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.cohorts.checks import definition_faults
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.imported import fingerprint, staged_entries
from ohdsi_lite.cdm.cohorts.members import Members
from ohdsi_lite.cdm.cohorts.routes import tables_for
from ohdsi_lite.cdm.schema import RECORDS
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import concepts
from ohdsi_lite.errors import InputError

__all__ = ["build_cohorts", "definition_faults", "fingerprint"]

_TABLE_NUMBERS = {table: number for number, table in enumerate(RECORDS)}
_STEP_TYPES = {
    "cohort_definition_id": "int64",
    "step": "int64",
    "description": "object",
    "entries": "int64",
    "persons": "int64",
}


def build_cohorts(
    cdm: Cdm,
    definitions: Mapping[int, CohortDefinition],
    *,
    of_people_in: Collection[int] | None,
    labels: Mapping[int, str] | None = None,
) -> dict[str, pd.DataFrame]:
    """The entries, observation and deaths of the people in `of_people_in`, and all cohorts' sizes.

    `steps` is what is left of an imported cohort after each of its own rules. `labels` say
    whose definition it is that the database stops at.
    """
    rules = _rules(cdm, definitions)
    used = set(rules["table_number"].unique().to_pylist())
    tables = {table: number for table, number in _TABLE_NUMBERS.items() if number in used}
    wanted = set(definitions if of_people_in is None else of_people_in)
    cohorts = pa.table(
        {
            "cohort_definition_id": pa.array(list(definitions), pa.int64()),
            "gap_days": pa.array([each.gap_days for each in definitions.values()], pa.int32()),
            "needs_visit": pa.array(
                [bool(d.named("visits")) for d in definitions.values()], "bool"
            ),
            "selects_people": pa.array([number in wanted for number in definitions], "bool"),
        }
    )
    imported = {n: f"imported_{n}" for n, each in definitions.items() if each.is_imported}
    steps = []
    with ExitStack() as stack:
        for number, table in imported.items():
            try:
                own = stack.enter_context(staged_entries(cdm, table, definitions[number]))
            except InputError as error:
                where = f"{labels[number]}: " if labels else ""
                raise InputError(where + fault for fault in error.faults) from None
            steps += [(number, order, *step) for order, step in enumerate(own, 1)]
        keep = stack.enter_context
        keep(cdm.uploaded("cohort_setting", cohorts))
        keep(cdm.uploaded("cohort_concept", rules))
        keep(cdm.staged("cohort_record", "cohorts/records", tables=tables))
        keep(cdm.staged("recorded_entry" if imported else "cohort_entry", "cohorts/entries"))
        if imported:
            keep(cdm.staged("cohort_entry", "imported/all_entries", imported=imported))
        keep(cdm.staged("cohort_person", "cohorts/people", everyone=of_people_in is None))
        built = {
            name: cdm.fetch(f"cohorts/{name}").to_pandas()
            for name in ("cohort", "observation", "death", "size")
        }
    return built | {"steps": pd.DataFrame(steps, columns=list(_STEP_TYPES)).astype(_STEP_TYPES)}


def _rules(cdm: Cdm, definitions: Mapping[int, CohortDefinition]) -> pa.Table:
    """A row for each concept that a cohort looks for in a table."""
    named = {concept for each in definitions.values() for concept in each.concept_ids()}
    found = Members(cdm, definitions.values())
    known = concepts(cdm, named)
    ingredients = set(known.concept_id[known.concept_class_id == "Ingredient"])
    rows = []
    for number, definition in definitions.items():
        for key in definition.entry_concepts():
            members = found.counted(definition, key)
            sought = dict.fromkeys(tables_for(key, definition, cdm.filled, ingredients), members)
            if "drug_era" in sought:
                lacking = cdm.without_eras
                sought["drug_exposure"] = set(lacking.drug_id[lacking.ingredient_id.isin(members)])
            for table, ids in sought.items():
                rows += [(number, _TABLE_NUMBERS[table], each, key == "drugs") for each in ids]
        visits = found.under(definition, "visits")
        rows += [(number, _TABLE_NUMBERS["visit_occurrence"], each, False) for each in visits]
    schema = pa.schema(
        {
            "cohort_definition_id": pa.int64(),
            "table_number": pa.int32(),
            "concept_id": pa.int64(),
            "makes_eras": pa.bool_(),
        }
    )
    return pa.table([[row[index] for row in rows] for index in range(len(schema))], schema=schema)

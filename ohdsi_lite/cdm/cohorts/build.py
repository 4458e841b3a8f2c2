"""Builds a study's cohorts. Those defined by concepts share one scan of each table.

An imported cohort's rows come from an ATLAS definition, a query or a table.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.cohorts.atlas import COHORT, cohort_steps, concept_set_select
from ohdsi_lite.cdm.cohorts.atlas_expression import Expression, Json
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import Members, in_atlas_form, tables_for
from ohdsi_lite.cdm.cohorts.query import END, NEEDED, parse_query
from ohdsi_lite.cdm.schema import RECORDS, cdm_columns
from ohdsi_lite.cdm.source import Cdm, render
from ohdsi_lite.cdm.vocabulary import concepts
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest

_TABLE_NUMBERS = {table: number for number, table in enumerate(RECORDS)}
_STEP_TYPES = {
    "cohort_definition_id": "int64",
    "step": "int64",
    "description": "object",
    "entries": "int64",
    "persons": "int64",
}

TABLE_COLUMNS = ("cohort_definition_id", *NEEDED, END)
# By the name of the count in sql/imported/counts.sql.
_CLEANING = {
    "given": "Rows as defined",
    "usable": "Of a known person, with a start date",
    "merged": "Overlapping rows merged",
}


class Step(NamedTuple):
    """What is left of a cohort after one of its own rules."""

    description: str
    entries: int
    persons: int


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


@contextmanager
def staged_entries(cdm: Cdm, name: str, definition: CohortDefinition) -> Iterator[list[Step]]:
    """Keeps the cohort's entries in the scratch table `name`, and gives its attrition."""
    with ExitStack() as kept:
        with ExitStack() as working:
            source, steps = _stage_rows(cdm, definition, working)
            has_end = definition.sql is None or definition.has_duration
            values = {"source": source, "has_end": has_end, "id": definition.id}
            working.enter_context(cdm.staged("imported_row", "imported/rows", **values))
            kept.enter_context(cdm.staged(name, "imported/entries"))
            counts = cdm.fetch("imported/counts", entries=name).to_pylist()
        by_stage = {row["stage"]: (row["entries"], row["persons"]) for row in counts}
        given, *cleaned = (Step(words, *by_stage[stage]) for stage, words in _CLEANING.items())
        changed = [
            s for s, before in zip(cleaned, [given, *cleaned], strict=False) if s[1:] != before[1:]
        ]
        if steps:
            given = given._replace(description="After the limit per person and the exit rules")
        yield [*steps, given, *changed] if steps or changed else []


def _stage_rows(cdm: Cdm, definition: CohortDefinition, stack: ExitStack) -> tuple[str, list[Step]]:
    if definition.atlas is not None:
        for table, select in cohort_steps(definition.atlas).items():
            stack.enter_context(cdm.staged_select(table, select))
        return COHORT, _inclusion_steps(cdm, definition.atlas)
    if definition.sql is not None:
        select = parse_query(definition.sql.text).select
        stack.enter_context(cdm.staged_select("queried_cohort", select))
        return "queried_cohort", []
    stack.enter_context(cdm.borrowed("site_cohort", str(definition.table), TABLE_COLUMNS))
    return "site_cohort", []


def _inclusion_steps(cdm: Cdm, atlas: Json) -> list[Step]:
    if not (rules := Expression(atlas).rule_names):
        return []
    [row] = cdm.fetch("imported/inclusion", rules=len(rules)).to_pylist()
    return [
        Step(description, row[f"entries_{met}"], row[f"persons_{met}"])
        for met, description in enumerate(["Entry events", *rules])
    ]


def fingerprint(cdm: Cdm, definitions: Iterable[CohortDefinition]) -> str:
    """The CDM's fingerprint, extended to all else that these cohorts read."""
    columns: dict[str, set[str]] = defaultdict(set)
    site_cohorts = set()
    for definition in definitions:
        if definition.table is not None:
            site_cohorts.add((definition.table, definition.id))
        for table, read in _columns_read(definition):
            columns[table].update(read)
    parts = [cdm.fingerprint()]
    faults = []
    for table, read in sorted(columns.items()):
        try:
            parts.append(cdm.fingerprint_of(f"SELECT {', '.join(sorted(read))} FROM {table}"))
        except InputError as error:
            faults += error.faults
    if faults:
        raise InputError(faults)
    parts += [_table_fingerprint(cdm, table, number) for table, number in sorted(site_cohorts)]
    return digest(parts) if len(parts) > 1 else parts[0]


def _table_fingerprint(cdm: Cdm, table: str, number: int | None) -> str:
    if not set(TABLE_COLUMNS) <= set(cdm.columns(table) or ()):
        return "unusable"  # The checks that follow name the fault, along with the study's others.
    with cdm.borrowed("site_cohort", table, TABLE_COLUMNS):
        rows = render("imported/rows", source="site_cohort", has_end=True, id=number)
        return cdm.fingerprint_of(rows)


def _columns_read(definition: CohortDefinition) -> Iterator[tuple[str, Iterable[str]]]:
    if definition.sql is not None:
        for table in parse_query(definition.sql.text).tables:
            yield table, cdm_columns()[table]
    selects = [concept_set_select(in_atlas_form(items)) for items in definition.sets.values()]
    if definition.atlas is not None:
        selects += cohort_steps(definition.atlas).values()
    words = set(re.findall(r"\w+", " ".join(selects)))
    for table in words & cdm_columns().keys():
        yield table, words.intersection(cdm_columns()[table])

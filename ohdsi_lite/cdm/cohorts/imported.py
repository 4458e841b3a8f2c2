"""Cohorts whose rows come from an ATLAS definition, a query or a table."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ohdsi_lite.cdm.cohorts.atlas.compiler import COHORT, cohort_steps, concept_set_select
from ohdsi_lite.cdm.cohorts.atlas.expression import Expression, Json
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import in_atlas_form
from ohdsi_lite.cdm.cohorts.query import END, NEEDED, parse_query
from ohdsi_lite.cdm.engines.definition import cdm_columns
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.templates import render
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest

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

"""Finds the tables and columns whose absence would bend an imported cohort without saying so."""

from collections.abc import Iterable, Iterator

import sqlglot
from sqlglot import exp

from ohdsi_lite.cdm.cohorts.atlas.compiler import PREFIX, cohort_steps
from ohdsi_lite.cdm.cohorts.atlas.expression import Json, objects, table_of
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.imported import TABLE_COLUMNS
from ohdsi_lite.cdm.cohorts.query import CohortQuery, parse_query
from ohdsi_lite.cdm.engines.definition import cdm_columns
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.errors import InputError

# An empty table of events says that there were none. If one of these is empty, it was left out.
_NEVER_RIGHTLY_EMPTY = {
    *("concept_ancestor", "concept_relationship", "condition_era", "dose_era", "drug_era"),
    *("care_site", "provider", "visit_occurrence"),
}
# Without it, every concept counts as valid.
_DISPENSABLE = {"invalid_reason"}


def imported_faults(cdm: Cdm, definition: CohortDefinition) -> list[str]:
    try:
        if definition.atlas is not None:
            return list(_atlas_faults(cdm, definition.atlas))
        if definition.sql is not None:
            return list(_query_faults(cdm, parse_query(definition.sql.text)))
        with cdm.borrowed("site_cohort", str(definition.table), TABLE_COLUMNS):
            return []
    except InputError as error:
        return error.faults


def _query_faults(cdm: Cdm, query: CohortQuery) -> Iterator[str]:
    present = {column for table in query.tables for column in cdm.columns(table) or ()}
    yield from _empty_tables(cdm, query.tables)
    for table in sorted(query.tables):
        yield from _absent_columns(cdm, table, query.columns - present)
    # With no row asked for, this only shows whether the database understands the query.
    probe = f"SELECT * FROM ({query.select}) AS given WHERE FALSE"
    with cdm.staged_select("queried_cohort", probe):
        pass


def _atlas_faults(cdm: Cdm, atlas: Json) -> Iterator[str]:
    tested: dict[str, set[str]] = {}
    for step, select in cohort_steps(atlas).items():
        for table in sqlglot.parse_one(select, read="duckdb").find_all(exp.Table):
            if table.name in cdm_columns():
                # This step looks at source concepts too, but does not need them.
                columns = () if step == f"{PREFIX}drugtarget" else _tested_columns(table)
                tested.setdefault(table.name, set()).update(columns)
    for kind, each in objects(atlas):
        if "CorrelatedCriteria" in each:
            tested[table_of(kind)].add(f"{table_of(kind)}_id")
        if each.get("RestrictVisit"):
            tested[table_of(next(iter(each["Criteria"])))].add("visit_occurrence_id")
    yield from _empty_tables(cdm, tested.keys() & _NEVER_RIGHTLY_EMPTY)
    for name, needed in sorted(tested.items()):
        yield from _absent_columns(cdm, name, needed - _DISPENSABLE)


def _tested_columns(table: exp.Table) -> set[str]:
    """Circe selects a table's columns, and tests them there or in the SELECT around it."""
    inner = table.parent_select
    selects = [inner, inner.parent_select if inner and inner.args["from_"].this is table else None]
    conditions = [
        condition
        for select in filter(None, selects)
        for condition in (select.args.get("where"), *(j.args.get("on") for j in _joins(select)))
        if condition
    ]
    return {column.name for condition in conditions for column in condition.find_all(exp.Column)}


def _joins(select: exp.Select) -> list[exp.Join]:
    return list(select.args.get("joins") or ())


def _empty_tables(cdm: Cdm, tables: Iterable[str]) -> Iterator[str]:
    for table in sorted(tables):
        if not has_rows(cdm, table):
            yield (
                f"the definition reads {table}, which is empty or absent. "
                "Add the table to the CDM, or define the cohort in another way."
            )


def has_rows(cdm: Cdm, table: str) -> bool:
    with cdm.staged_select("counted", f"SELECT 1 AS one FROM {table} LIMIT 1"):
        return bool(cdm.fetch("imported/any_row").num_rows)


def _absent_columns(cdm: Cdm, table: str, needed: Iterable[str]) -> Iterator[str]:
    present = cdm.columns(table)
    absent = sorted(set(needed).intersection(cdm_columns()[table]).difference(present or ()))
    if present is not None and absent:
        yield f"the definition tests {', '.join(absent)}, which {table} lacks. Export it too."

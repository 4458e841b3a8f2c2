"""Finds the definitions that would give an empty or partial cohort without saying so."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

import pandas as pd
import sqlglot
from sqlglot import exp

from ohdsi_lite.cdm.cohorts.atlas import PREFIX, cohort_steps
from ohdsi_lite.cdm.cohorts.atlas_expression import Expression, Json, objects, table_of
from ohdsi_lite.cdm.cohorts.build import TABLE_COLUMNS
from ohdsi_lite.cdm.cohorts.definitions import EVENT_KEYS, CohortDefinition, SetItem
from ohdsi_lite.cdm.cohorts.members import Members, tables_for
from ohdsi_lite.cdm.cohorts.query import CohortQuery, parse_query
from ohdsi_lite.cdm.schema import EVENTS, RECORDS, cdm_columns
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import LACKING, concepts, with_descendants
from ohdsi_lite.errors import InputError

_DOMAINS = {key: domain for key, (domain, _) in EVENT_KEYS.items()} | {"visits": "Visit"}
_KEYS = {domain: key for key, domain in _DOMAINS.items()}
_LOAD_ANCESTORS = "concept_ancestor is empty or absent. Load that table from the OMOP vocabulary"

# An empty table of events says that there were none. If one of these is empty, it was left out.
_NEVER_RIGHTLY_EMPTY = {
    *("concept_ancestor", "concept_relationship", "condition_era", "dose_era", "drug_era"),
    *("care_site", "provider", "visit_occurrence"),
}
# Without it, every concept counts as valid.
_DISPENSABLE = {"invalid_reason"}

INPATIENT, EMERGENCY, EMERGENCY_AND_INPATIENT = 9201, 9203, 262


class Gap(str):
    """A fault that shows only what this CDM lacks. At another site the definition may be sound."""


class Unbuildable(str):
    """A fault with which the cohort cannot be built, not even as an empty one."""


class LeftOut(str):
    """A table that is read has no rows. That does no harm if it leaves the cohort empty."""


def definition_faults(cdm: Cdm, definitions: Mapping[str, CohortDefinition]) -> list[str]:
    """Every fault, each starting with its definition's label."""
    checker = _Checker(cdm, list(definitions.values()))
    return [
        type(fault)(f"{label}: {fault}")
        for label, definition in definitions.items()
        for fault in dict.fromkeys(checker.faults(definition))
    ]


class _Checker:
    def __init__(self, cdm: Cdm, definitions: Sequence[CohortDefinition]) -> None:
        self._cdm = cdm
        known = concepts(cdm, {each for one in definitions for each in one.concept_ids()})
        self._known = {row.concept_id: row for row in known.itertuples()}
        self._ingredients = set(known.concept_id[known.concept_class_id == "Ingredient"])
        self._members = Members(cdm, definitions)
        self._families = self._members.families
        self._retired = set(known.concept_id[~known.standard_concept.isin(["S", "C"])])
        if in_sets := self._retired.difference(*(each.listed_ids() for each in definitions)):
            self._families.add(cdm, in_sets)
        self._recorded: dict[str, pd.DataFrame] = {}

    def faults(self, definition: CohortDefinition) -> Iterator[str]:
        if definition.death and "death" not in self._cdm.filled:
            yield Gap("the table death is empty or absent. Add it to the CDM.")
        if definition.is_imported:
            for found in imported_faults(self._cdm, definition):
                yield found if isinstance(found, LeftOut) else Unbuildable(found)
            filled = sorted(self._cdm.filled.intersection(EVENTS))
            for concept in definition.defined_by or ():
                if fault := self._concept_fault("defined_by", concept, filled):
                    yield fault
        else:
            yield from self._list_faults(definition)

    def _list_faults(self, definition: CohortDefinition) -> Iterator[str]:
        read: list[str] = []
        for key in definition.entry_concepts():
            tables = tables_for(key, definition, self._cdm.filled, self._ingredients)
            read += tables
            yield from self._key_faults(definition, key, tables)
            for concept in getattr(definition, key):
                family = self._families.of([concept]) if definition.descendants else {concept}
                if family <= self._members.under(definition, "exclude"):
                    yield f"exclude removes all of {self._name(concept)}. Remove one of the two."
        if definition.named("visits"):
            yield from self._key_faults(definition, "visits", ["visit_occurrence"])
        for concept in definition.exclude:
            if fault := self._concept_fault("exclude", concept, read):
                yield fault
        for key, items in definition.sets.items():
            yield from self._set_faults(key, items)
            tables = ["visit_occurrence"] if key == "visits" else read
            if not self._cdm.filled.isdisjoint(tables):
                yield from filter(None, (self._unused(i.concept_id, tables) for i in items))

    def _key_faults(
        self, definition: CohortDefinition, key: str, tables: Sequence[str]
    ) -> Iterator[str]:
        has_records = not self._cdm.filled.isdisjoint(tables)
        for concept in getattr(definition, key):
            read = tables if has_records else []
            if fault := self._concept_fault(key, concept, read, alone=not definition.descendants):
                yield fault
        if not has_records:
            yield (
                f"{key} needs records in {' or '.join(tables)}, which is empty or absent. "
                "Add the table to the CDM, or define the cohort in another way."
            )

    def _set_faults(self, key: str, items: Sequence[SetItem]) -> Iterator[str]:
        """Sets span vocabularies and domains, so one fitting concept will do."""
        subject = f"the concept set under {key}"
        included = [item.concept_id for item in items if not item.excluded]
        domains = sorted({self._known[c].domain_id for c in included if c in self._known})
        advice = [_domain_advice(key, domain) for domain in domains]
        if not domains:
            events = sorted(self._cdm.filled.intersection(RECORDS))
            used = (self._cdm.recorded(table).concept_id.isin(included).any() for table in events)
            mend = "Records use some: load a fuller one" if any(used) else "Check the file"
            yield Gap(f"{subject} includes no concept of this CDM's vocabulary. {mend}.")
        elif all(advice):
            yield f"{subject} is of the {' and '.join(domains)} domain. {advice[0]}"
        if any(item.descendants for item in items) and "concept_ancestor" not in self._cdm.filled:
            yield f"{subject} asks for descendants, but {_LOAD_ANCESTORS}."
        if any(item.mapped for item in items) and "concept_relationship" not in self._cdm.filled:
            yield (
                f"{subject} asks for mapped concepts, but concept_relationship is empty or "
                "absent. Load that table from the OMOP vocabulary."
            )

    def _concept_fault(
        self, key: str, concept: int, tables: Sequence[str], *, alone: bool = False
    ) -> str | None:
        row = self._known.get(concept)
        if (key, concept) == ("visits", EMERGENCY_AND_INPATIENT):
            return None  # It belongs beside 9201 in every study, and many CDMs never use it.
        if row is None:
            # Trimmed vocabularies often leave out the few visit concepts.
            if key == "visits" and self._is_recorded(concept, tables):
                return None
            return self._unknown(key, concept)
        if advice := _domain_advice(key, row.domain_id):
            name = self._name(concept)
            return f"{name} under {key} belongs to the {row.domain_id} domain. {advice}"
        if not tables:
            return None
        if fault := self._unused(concept, tables):
            return fault
        if "concept_ancestor" not in self._cdm.filled and not alone:
            return self._hierarchy_fault(concept, tables)
        return None

    def _unknown(self, key: str, concept: int) -> Gap:
        subject = f"concept {concept} under {key}"
        for table in sorted(self._cdm.filled.intersection(RECORDS)):
            if concept in self._cdm.recorded(table).concept_id.to_numpy():
                return Gap(f"{subject} has records in {table}, but {LACKING}.")
        return Gap(
            f"{subject} is unknown to this CDM's vocabulary. "
            "Check the id, which must be an OMOP concept id and not a source code."
        )

    def _unused(self, concept: int, tables: Sequence[str]) -> Gap | None:
        if concept not in self._retired or self._is_recorded(concept, tables):
            return None
        return Gap(
            f"{self._name(concept)} is not a standard concept, and no record uses it. "
            "Use the standard concept that it maps to."
        )

    def _hierarchy_fault(self, concept: int, tables: Sequence[str]) -> str | None:
        name = self._name(concept)
        if concept in self._ingredients and "drug_exposure" in tables:
            exposures = self._records_in("drug_exposure")
            if not exposures.is_ingredient.all():
                eras = "" if "drug_era" in self._cdm.filled else ", or fill drug_era"
                return f"the products of {name} cannot be found, as {_LOAD_ANCESTORS}{eras}."
        if not self._is_recorded(concept, tables):
            return (
                f"no record has {name} itself, and its descendants cannot be found, as "
                f"{_LOAD_ANCESTORS}, or list the recorded concepts."
            )
        return None

    def _is_recorded(self, concept: int, tables: Sequence[str]) -> bool:
        family = self._families.of([concept])
        return any(self._records_in(table).concept_id.isin(family).any() for table in tables)

    def _records_in(self, table: str) -> pd.DataFrame:
        if table not in self._recorded:
            self._recorded[table] = self._cdm.fetch("checks/recorded", table=table).to_pandas()
        return self._recorded[table]

    def _name(self, concept: int) -> str:
        row = self._known.get(concept)
        return f"concept {concept} ({row.concept_name})" if row else f"concept {concept}"


def _domain_advice(key: str, domain: str) -> str | None:
    """What to do with a concept that the key cannot find. Old domains read "Condition/Obs"."""
    if key in ("exclude", "defined_by") or domain == _DOMAINS.get(key):
        return None
    if key == "concepts" and (domain != "Visit" and (domain in _KEYS or "/" in domain)):
        return None
    if domain in _KEYS:
        return f"List it under {_KEYS[domain]}."
    return "List it under concepts." if "/" in domain else "Choose a concept of a clinical event."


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
    yield from map(LeftOut, _empty_tables(cdm, tested.keys() & _NEVER_RIGHTLY_EMPTY))
    for name, needed in sorted(tested.items()):
        yield from _absent_columns(cdm, name, needed - _DISPENSABLE)


def _tested_columns(table: exp.Table) -> set[str]:
    """Circe selects a table's columns, and tests them there or in the SELECT around it."""
    inner = table.parent_select
    selects = [inner, inner.parent_select if inner and inner.args["from_"].this is table else None]
    conditions = []
    for select in filter(None, selects):
        conditions.append(select.args.get("where"))
        conditions += [join.args.get("on") for join in select.args.get("joins") or ()]
    return {column.name for each in conditions if each for column in each.find_all(exp.Column)}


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


def remarks(cdm: Cdm, definition: CohortDefinition) -> Iterator[str]:
    """Each goes on from "The cohort NAME"."""
    if definition.atlas is not None:
        yield from _on_atlas(cdm, definition.atlas)
    named = set(definition.named("visits"))
    if named & {INPATIENT, EMERGENCY, EMERGENCY_AND_INPATIENT}:
        counted = with_descendants(cdm, named)
        if EMERGENCY_AND_INPATIENT not in counted:
            yield (
                "misses admissions through the emergency room, which are visits of the kind "
                f"{EMERGENCY_AND_INPATIENT}. Add it under visits."
            )
        elif counted.isdisjoint({INPATIENT, EMERGENCY}):
            yield (
                "counts only admissions through the emergency room. For all stays in hospital, "
                f"add {INPATIENT} under visits."
            )


def _on_atlas(cdm: Cdm, atlas: Json) -> Iterator[str]:
    """ATLAS's logic is run as it is written, so that a cohort is the same as in ATLAS."""
    expression = Expression(atlas)

    def included(sets: set[int]) -> set[int]:
        items = (item for number in sets for item in expression.set_items(number))
        return {item["concept"]["CONCEPT_ID"] for item in items if not item.get("isExcluded")}

    eras = {each.get("CodesetId") for kind, each in objects(atlas) if kind == "DrugEra"} - {None}
    if named := included({int(each or 0) for each in eras}):
        lacking = with_descendants(cdm, named).intersection(cdm.without_eras.ingredient_id)
        if lacking:
            yield (
                f"reads drug_era, which lacks the ingredient {min(lacking)} though people took "
                "it. Use a criterion on drug exposures."
            )
    if "SourceConcept" not in json.dumps(atlas):
        known = concepts(cdm, included(expression.entry_sets()))
        if len(retired := known[~known.standard_concept.isin(["S", "C"])]):
            yield (
                f"has entry concepts that are not standard here, such as {retired.concept_id.min()}"
                ". Add the standard concepts that they map to."
            )

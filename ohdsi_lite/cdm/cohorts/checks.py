"""Finds the definitions that would give an empty or partial cohort without saying so."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from ohdsi_lite.cdm.cohorts.definitions import EVENT_KEYS, CohortDefinition, SetItem
from ohdsi_lite.cdm.cohorts.imported_checks import imported_faults
from ohdsi_lite.cdm.cohorts.members import Members
from ohdsi_lite.cdm.cohorts.remarks import EMERGENCY_AND_INPATIENT
from ohdsi_lite.cdm.cohorts.routes import tables_for
from ohdsi_lite.cdm.schema import EVENTS
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import concepts

_DOMAINS = {key: domain for key, (domain, _) in EVENT_KEYS.items()} | {"visits": "Visit"}
_KEYS = {domain: key for key, domain in _DOMAINS.items()}
_LOAD_ANCESTORS = "concept_ancestor is empty or absent. Load that table from the OMOP vocabulary"


class Gap(str):
    """A fault that shows only what this CDM lacks. At another site the definition may be sound."""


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
        if definition.is_imported:
            yield from imported_faults(self._cdm, definition)
            filled = sorted(self._cdm.filled.intersection(EVENTS))
            for concept in definition.defined_by or ():
                if fault := self._concept_fault("defined_by", concept, filled):
                    yield fault
            return
        read: list[str] = []
        for key in definition.entry_concepts():
            tables = tables_for(key, definition, self._cdm.filled, self._ingredients)
            read += tables
            yield from self._key_faults(definition, key, tables)
            for concept in getattr(definition, key):
                if self._families.of([concept]) <= self._members.under(definition, "exclude"):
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
            if fault := self._concept_fault(key, concept, tables if has_records else []):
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
            yield Gap(f"{subject} includes no concept of this CDM's vocabulary. Check the file.")
        elif all(advice):
            yield f"{subject} is of the {' and '.join(domains)} domain. {advice[0]}"
        if any(item.descendants for item in items) and "concept_ancestor" not in self._cdm.filled:
            yield f"{subject} asks for descendants, but {_LOAD_ANCESTORS}."
        if any(item.mapped for item in items) and "concept_relationship" not in self._cdm.filled:
            yield (
                f"{subject} asks for mapped concepts, but concept_relationship is empty or "
                "absent. Load that table from the OMOP vocabulary."
            )

    def _concept_fault(self, key: str, concept: int, tables: Sequence[str]) -> str | None:
        row = self._known.get(concept)
        if (key, concept) == ("visits", EMERGENCY_AND_INPATIENT):
            return None  # It belongs beside 9201 in every study, and many CDMs never use it.
        if row is None:
            # Trimmed vocabularies often leave out the few visit concepts.
            if key == "visits" and self._is_recorded(concept, tables):
                return None
            return Gap(
                f"concept {concept} under {key} is unknown to this CDM's vocabulary. "
                "Check the id, which must be an OMOP concept id and not a source code."
            )
        if advice := _domain_advice(key, row.domain_id):
            name = self._name(concept)
            return f"{name} under {key} belongs to the {row.domain_id} domain. {advice}"
        if not tables:
            return None
        if fault := self._unused(concept, tables):
            return fault
        if "concept_ancestor" not in self._cdm.filled:
            return self._hierarchy_fault(concept, tables)
        return None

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

"""The concepts and tables that the keys of cohort definitions stand for in one CDM."""

from collections.abc import Iterable, Sequence, Set
from typing import Any

from ohdsi_lite.cdm.cohorts.atlas import concept_set_select
from ohdsi_lite.cdm.cohorts.atlas_expression import Expression, Json
from ohdsi_lite.cdm.cohorts.definitions import EVENT_KEYS, CohortDefinition, SetItem
from ohdsi_lite.cdm.schema import ERA_GAP_DAYS, EVENTS
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import Families, about


class Members:
    def __init__(self, cdm: Cdm, definitions: Iterable[CohortDefinition]) -> None:
        self._cdm = cdm
        self.families = Families(cdm, {c for each in definitions for c in each.root.listed_ids()})
        self._sets: dict[str, set[int]] = {}

    def under(self, definition: CohortDefinition, key: str) -> set[int]:
        if key in definition.sets:
            return self._of_set(in_atlas_form(definition.sets[key]))
        listed = getattr(definition, key)
        return self.families.of(listed) if definition.descendants else set(listed)

    def counted(self, definition: CohortDefinition, key: str) -> set[int]:
        return self.under(definition, key) - self.under(definition, "exclude")

    def entering(self, definition: CohortDefinition) -> set[int]:
        """The concepts whose records make entries."""
        definition = definition.root
        if definition.is_opaque:
            return self.families.of(definition.defined_by or ())
        if definition.atlas is None:
            keys = definition.entry_concepts()
            return set().union(*(self.counted(definition, key) for key in keys))
        found = set().union(*map(self._of_set, _entry_sets(definition.atlas)))
        # A set may be of source concepts, whose records carry the standard ones that they map to.
        return found.union(about(self._cdm, "imported/mapped_to", found).concept_id)

    def _of_set(self, items: Sequence[Json]) -> set[int]:
        select = concept_set_select(items)
        if select not in self._sets:
            with self._cdm.staged_select("set_member", select):
                found = self._cdm.fetch("imported/set_members")["concept_id"]
            self._sets[select] = set(found.to_pylist())
        return self._sets[select]


def named_entering(definition: CohortDefinition) -> list[int]:
    """Those of the entering concepts that the definition names."""
    definition = definition.root
    if definition.is_opaque:
        return definition.defined_by or []
    if definition.atlas is None:
        return [concept for ids in definition.entry_concepts().values() for concept in ids]
    items = [item for items in _entry_sets(definition.atlas) for item in items]
    return [item["concept"]["CONCEPT_ID"] for item in items if not item.get("isExcluded")]


def in_atlas_form(items: Iterable[SetItem]) -> list[Json]:
    return [
        {
            "concept": {"CONCEPT_ID": item.concept_id},
            "isExcluded": item.excluded,
            "includeDescendants": item.descendants,
            "includeMapped": item.mapped,
        }
        for item in items
    ]


def _entry_sets(atlas: dict[str, Any]) -> list[list[Json]]:
    expression = Expression(atlas)
    return [expression.set_items(number) for number in sorted(expression.entry_sets())]


def tables_for(
    key: str, definition: CohortDefinition, filled: Set[str], ingredients: Set[int]
) -> list[str]:
    if key == "concepts":
        return [table for table in EVENTS if table in (definition.tables or EVENTS)]
    if key == "drugs" and "drug_era" in filled and _fits_drug_era(definition, ingredients):
        return ["drug_era"]
    return [EVENT_KEYS[key][1]]


def _fits_drug_era(definition: CohortDefinition, ingredients: Set[int]) -> bool:
    """The CDM's own eras know nothing of products or visits, and have one gap."""
    items = definition.sets.get("drugs", [])
    return (
        set(definition.named("drugs")) <= ingredients
        and all(item.descendants and not item.excluded for item in items)
        and definition.descendants
        and not definition.named("exclude")
        and not definition.named("visits")
        and definition.gap_days == ERA_GAP_DAYS
    )

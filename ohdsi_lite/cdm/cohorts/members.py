"""The concepts and tables that the keys of cohort definitions stand for in one CDM."""

from collections.abc import Collection, Iterable, Sequence, Set
from typing import Any

from ohdsi_lite.cdm.cohorts.atlas_expression import Expression, Json
from ohdsi_lite.cdm.cohorts.definitions import EVENT_KEYS, CohortDefinition, SetItem
from ohdsi_lite.cdm.schema import ERA_GAP_DAYS, EVENTS
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import Families, mapped_to


class Members:
    def __init__(self, cdm: Cdm, definitions: Iterable[CohortDefinition]) -> None:
        self._cdm = cdm
        self.families = Families(cdm, {c for each in definitions for c in each.root.listed_ids()})

    def under(self, definition: CohortDefinition, key: str) -> set[int]:
        if key in definition.sets:
            return set_members(self._cdm, in_atlas_form(definition.sets[key]))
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
        found = self.in_entry_sets(definition.atlas)
        # A set may be of source concepts, whose records carry the standard ones that they map to.
        return found | mapped_to(self._cdm, found)

    def in_entry_sets(self, atlas: Json) -> set[int]:
        return set().union(*(set_members(self._cdm, items) for items in _entry_sets(atlas)))


def set_members(cdm: Cdm, items: Sequence[Json]) -> set[int]:
    """A concept set's members by Circe's rules, under which a descendant must be valid."""
    included, excluded = (
        _reached(cdm, [item for item in items if bool(item.get("isExcluded")) is side])
        for side in (False, True)
    )
    return included - excluded


def _reached(cdm: Cdm, items: Sequence[Json]) -> set[int]:
    mapped = _with_valid_descendants(cdm, [item for item in items if item.get("includeMapped")])
    return _with_valid_descendants(cdm, items) | _looked_up(cdm, "mapped_from", mapped)


def _with_valid_descendants(cdm: Cdm, items: Sequence[Json]) -> set[int]:
    named = [item["concept"]["CONCEPT_ID"] for item in items]
    heads = [item["concept"]["CONCEPT_ID"] for item in items if item.get("includeDescendants")]
    return _looked_up(cdm, "concepts", named) | _looked_up(cdm, "valid_descendants", heads)


def _looked_up(cdm: Cdm, name: str, concept_ids: Collection[int]) -> set[int]:
    return set(cdm.look_up(name, concept_ids).concept_id.tolist()) if concept_ids else set()


def read_sets_ahead(cdm: Cdm, definitions: Iterable[CohortDefinition]) -> None:
    """All their sets as one, so that no set costs a scan of its own."""
    items: list[Json] = []
    for definition in definitions:
        items += in_atlas_form(item for each in definition.sets.values() for item in each)
        for each in (definition.atlas or {}).get("ConceptSets", []):
            items += each["expression"]["items"]
    _reached(cdm, items)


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

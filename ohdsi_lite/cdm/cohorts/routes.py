"""Which tables answer each key of a cohort definition."""

from collections.abc import Set

from ohdsi_lite.cdm.cohorts.definitions import EVENT_KEYS, CohortDefinition
from ohdsi_lite.cdm.schema import ERA_GAP_DAYS, EVENTS


def tables_for(
    key: str, definition: CohortDefinition, filled: Set[str], ingredients: Set[int]
) -> list[str]:
    if key == "concepts":
        return list(EVENTS)
    if key == "drugs" and "drug_era" in filled and _fits_drug_era(definition, ingredients):
        return ["drug_era"]
    return [EVENT_KEYS[key][1]]


def _fits_drug_era(definition: CohortDefinition, ingredients: Set[int]) -> bool:
    """The CDM's own eras know nothing of products or visits, and have one gap."""
    items = definition.sets.get("drugs", [])
    return (
        set(definition.named("drugs")) <= ingredients
        and all(item.descendants and not item.excluded for item in items)
        and not definition.named("exclude")
        and not definition.named("visits")
        and definition.gap_days == ERA_GAP_DAYS
    )

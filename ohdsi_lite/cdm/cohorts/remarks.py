"""Definitions that can be built, but probably find fewer people than their author meant."""

import json
from collections.abc import Iterator

from ohdsi_lite.cdm.cohorts.atlas.expression import Expression, Json, objects
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import Families, concepts

INPATIENT, EMERGENCY, EMERGENCY_AND_INPATIENT = 9201, 9203, 262


def remarks(cdm: Cdm, definition: CohortDefinition) -> Iterator[str]:
    """Each goes on from "The cohort NAME"."""
    if definition.atlas is not None:
        yield from _on_atlas(cdm, definition.atlas)
    named = set(definition.named("visits"))
    if named & {INPATIENT, EMERGENCY, EMERGENCY_AND_INPATIENT}:
        counted = Families(cdm, named).of(named)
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
        lacking = Families(cdm, named).of(named).intersection(cdm.without_eras.ingredient_id)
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

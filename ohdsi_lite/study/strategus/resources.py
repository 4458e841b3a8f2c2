"""The shared resources: cohorts, their subsets, and negative controls, in one space of ids."""

from collections import Counter
from typing import Any

from ohdsi_lite.io.documents import parse_json
from ohdsi_lite.study.strategus.block import Block, listed
from ohdsi_lite.study.strategus.subsets import translate_subsets
from ohdsi_lite.study.strategus.translation import Translation

_CONTROL_TABLES = ["condition_occurrence", "observation"]


def translate_resources(resources: list[Block], translation: Translation) -> None:
    """In the order in which HADES builds them, since the last of one id replaces the others."""
    for resource in resources:
        for row in resource.rows("cohortDefinitions"):
            _cohort(row, translation)
    for resource in resources:
        translate_subsets(resource, translation)
    for resource in resources:
        if controls := resource.block("negativeControlOutcomes"):
            _controls(controls, translation)


def _cohort(row: Block, translation: Translation) -> None:
    complete = row.require("cohortId", "cohortDefinition")
    cohort_id, expression = row.integer("cohortId", None), _expression(row)
    label = row.text("cohortName", "").strip() or f"Cohort {cohort_id}"
    if cohort_id in translation.names:
        row.fault("cohortId", f"another cohort has the id {cohort_id}. Give each its own.")
    elif complete and cohort_id is not None:
        translation.counts["cohorts"] += 1
        # A stand-in for a faulty definition keeps its uses from being faults too.
        translation.define(
            cohort_id, label, {"atlas": expression} if expression else {"death": True}
        )


def _expression(row: Block) -> dict[str, Any] | None:
    found = row.value("cohortDefinition")
    if isinstance(found, list) and len(found) == 1:
        [found] = found
    try:
        found = parse_json(found) if isinstance(found, str) else found
    except ValueError as error:
        row.fault("cohortDefinition", f"its text is not valid JSON: {error}.")
        return None
    if found is not None and not (found and isinstance(found, dict)):
        row.fault("cohortDefinition", "write the JSON of an ATLAS cohort definition.")
        return None
    return found


def _controls(resource: Block, translation: Translation) -> None:
    rule = {
        "descendants": resource.flag("detectOnDescendants", False),
        "tables": _CONTROL_TABLES,
        "occurrence": resource.choice("occurrenceType", ("first", "all"), "all"),
    }
    key, replaced = "negativeControlOutcomeCohortSet", []
    for row in resource.rows(key):
        row.require("cohortId", "outcomeConceptId")
        cohort_id, concept = row.integer("cohortId", None), row.integer("outcomeConceptId", None)
        label = row.text("cohortName", "").strip() or f"Concept {concept}"
        row.skip()  # The other columns of an ATLAS export only describe the concept.
        if cohort_id is None or concept is None:
            continue
        if cohort_id in translation.controls:
            if translation.controls[cohort_id] != concept:
                row.fault("cohortId", f"another control has the id {cohort_id}. Give each its own.")
            continue
        if cohort_id in translation.names:
            replaced.append(cohort_id)
            _set_aside(cohort_id, translation)
        translation.controls[cohort_id] = concept
        translation.define(cohort_id, label, {"concepts": [concept]} | rule)
    translation.counts["negative_controls"] = len(translation.controls)
    if replaced:
        resource.warn(
            key,
            f"one id stands for two cohorts: a negative control, and a cohort or subset "
            f"({listed(replaced)}). HADES builds the control last, so every module gets the "
            "control in the other's place, and so it is here. Tell the study's coordinator.",
        )
    times = Counter(row.integer("outcomeConceptId", 0) for row in resource.rows(key))
    if twice := [concept for concept, count in times.items() if concept and count > 1]:
        resource.warn(
            key,
            f"a concept is listed twice as a negative control ({listed(twice)}), "
            "so it may count twice in calibration.",
        )


def _set_aside(cohort_id: int, translation: Translation) -> None:
    """A cohort that loses its id has already served the subsets that were built on it."""
    cohorts, old = translation.study["cohorts"], translation.names[cohort_id]
    new = f"{old}_replaced"
    cohorts[new] = {key: value for key, value in cohorts.pop(old).items() if key != "cohort_id"}
    for table in cohorts.values():
        if table.get("subset_of") == old:
            table["subset_of"] = new
        for step in table.get("keep", ()):
            for key in step.keys() & {"in_any", "in_all"}:
                step[key] = [new if name == old else name for name in step[key]]

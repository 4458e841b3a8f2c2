"""CohortGenerator's subset definitions, as the steps of a study file's subsets."""

import re
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ohdsi_lite.study.strategus.block import Block, listed
from ohdsi_lite.study.strategus.translation import Translation, as_label

Step = dict[str, Any]

_OPERATORS = ("DemographicSubsetOperator", "LimitSubsetOperator", "CohortSubsetOperator")
# Which entry is picked, and whether that comes before the test of observation.
_LIMITS = {
    "all": (None, False),
    "firstEver": ("first", True),
    "lastEver": ("last", True),
    "earliestRemaining": ("first", False),
    "latestRemaining": ("last", False),
}
_NO_AGE_LIMIT = 99_999
_NAME_TEMPLATE = "@baseCohortName - @subsetDefinitionName @operatorNames"
# The expression is R code. It is only compared with this form, and never evaluated.
_ID_EXPRESSION = re.compile(r"targetId\*(\d{1,15})\+definitionId")
_USUAL_FACTOR = 1_000


@dataclass(frozen=True)
class _Subset:
    row: Block
    base: int
    definition_id: int


def translate_subsets(resource: Block, translation: Translation) -> None:
    definitions = _definitions(resource)
    subsets = _subsets(resource, definitions, translation)
    order = {cohort_id: [subset.base] for cohort_id, subset in subsets.items()}
    for cohort_id, subset in subsets.items():
        for operator in definitions[subset.definition_id].blocks("subsetOperators"):
            order[cohort_id] += operator.integers("cohortIds")
    try:
        ordered = [each for each in TopologicalSorter(order).static_order() if each in subsets]
    except CycleError as error:
        circle = listed(error.args[1])
        resource.fault("cohortSubsets", f"subsets depend on each other in a cycle ({circle}).")
        ordered = []
    cohorts, stems = translation.study["cohorts"], dict[int, str]()
    for cohort_id in ordered:
        subset = subsets[cohort_id]
        definition, base = definitions[subset.definition_id], translation.names[subset.base]
        stems[cohort_id] = stems.get(subset.base, cohorts[base]["label"])
        table = {"subset_of": base, "keep": _steps(definition, translation)}
        label = _label(definition, cohorts[base]["label"])
        translation.define(cohort_id, label, table, stems[cohort_id])
    for cohort_id in subsets.keys() - translation.names.keys():  # Stand-ins, after a fault.
        translation.define(cohort_id, "Subset", {"death": True})
    used = {subsets[cohort_id].definition_id for cohort_id in ordered}
    for definition_id in definitions.keys() - used:
        _skip_whole(definitions[definition_id])
    translation.counts["subsets"] += len(subsets)
    _warn_of_ids(resource, subsets, definitions)
    _warn_of_versions(resource, {each: definitions[each] for each in sorted(used)})


def _definitions(resource: Block) -> dict[int, Block]:
    found: dict[int, Block] = {}
    for definition in resource.blocks("subsetDefs"):
        definition.require("definitionId")
        definition.skip("packageVersion")
        number = definition.integer("definitionId", None)
        if number is None:
            definition.skip()
        elif found.setdefault(number, definition).raw != definition.raw:
            definition.skip()
            definition.fault("definitionId", f"another has the id {number}. Give each its own.")
        elif found[number] is not definition:
            definition.skip()
    return found


def _subsets(
    resource: Block, definitions: dict[int, Block], translation: Translation
) -> dict[int, _Subset]:
    found: dict[int, _Subset] = {}
    keys = ("cohortId", "targetCohortId", "subsetId")
    for row in resource.rows("cohortSubsets"):
        row.require(*keys)
        cohort_id, base, number = (row.integer(key, None) for key in keys)
        if cohort_id is None or base is None or number is None:
            continue
        earlier = found.get(cohort_id)
        if cohort_id in translation.names or (
            earlier and (earlier.base, earlier.definition_id) != (base, number)
        ):
            row.fault("cohortId", f"another cohort has the id {cohort_id}. Give each its own.")
        elif number not in definitions:
            row.fault(
                "subsetId", f"no subset definition has the id {number}. Add it to subsetDefs."
            )
            translation.define(cohort_id, "Subset", {"death": True})
        else:
            found[cohort_id] = _Subset(row, base, number)
    for subset in found.values():
        if subset.base not in found and subset.base not in translation.names:
            subset.row.fault("targetCohortId", f"no cohort has the id {subset.base}. Add it.")
            translation.define(subset.base, "Cohort", {"death": True})
    return found


def _skip_whole(definition: Block) -> None:
    """One that is applied to no cohort changes nothing."""
    for operator in definition.blocks("subsetOperators"):
        operator.skip()
    definition.skip()


def _label(definition: Block, base: str) -> str:
    names = [operator.text("name", "") for operator in definition.blocks("subsetOperators")]
    parts = {
        "baseCohortName": base,
        "subsetDefinitionName": definition.text("name", ""),
        "operatorNames": definition.text("operatorNameConcatString", ", ").join(names),
    }
    template = as_label(definition.text("subsetCohortNameTemplate", _NAME_TEMPLATE))
    label = re.sub(f"@({'|'.join(parts)})", lambda found: as_label(parts[found[1]]), template)
    return label.strip() or base


def _steps(definition: Block, translation: Translation) -> list[Step]:
    steps: list[Step] = []
    for operator in definition.blocks("subsetOperators"):
        operator.require("subsetType")
        match operator.choice("subsetType", _OPERATORS, None):
            case "DemographicSubsetOperator":
                steps.append(_demographics(operator))
            case "LimitSubsetOperator":
                steps += _limit(operator)
            case "CohortSubsetOperator":
                steps.append(_other_cohorts(operator, translation))
            case _:
                operator.skip()
    return [step for step in steps if step]


def _given(**values: Any) -> Step:
    return {key: value for key, value in values.items() if value is not None and value != []}


def _demographics(operator: Block) -> Step:
    oldest = operator.integer("ageMax", _NO_AGE_LIMIT)
    return _given(
        min_age=operator.integer("ageMin", 0),
        max_age=oldest if oldest < _NO_AGE_LIMIT else None,
        sex=operator.integers("gender"),
        race=operator.integers("race"),
        ethnicity=operator.integers("ethnicity"),
    )


def _limit(operator: Block) -> list[Step]:
    entry, picks_first = _LIMITS[operator.choice("limitTo", _LIMITS, "all")]
    pick = _given(entry=entry)
    observed = _given(
        observed_days_before=operator.integer("priorTime", 0) or None,
        observed_days_after=operator.integer("followUpTime", 0) or None,
    )
    dated = _given(
        start_from=operator.day("calendarStartDate"),
        start_to=operator.day("calendarEndDate"),
        min_duration_days=operator.integer("minimumCohortDuration", 0) or None,
    )
    return [pick, observed, dated] if picks_first else [observed, pick, dated]


def _other_cohorts(operator: Block, translation: Translation) -> Step:
    operator.require("cohortIds", "cohortCombinationOperator")
    windows = [_window(window, "start") for window in operator.blocks("windows")]
    for side in ("start", "end"):
        if window := operator.block(f"{side}Window"):
            windows.append(_window(window, side))
    combination = operator.choice("cohortCombinationOperator", ("any", "all"), "all")
    names = list(dict.fromkeys(translation.cohorts(operator, "cohortIds")))
    rest = _given(negate=operator.flag("negate", False) or None, windows=windows)
    return {f"in_{combination}": names} | rest if names else {}


def _window(window: Block, side: str) -> Step:
    window.require("startDay", "endDay", "targetAnchor")
    return _given(
        other=window.anchor("subsetAnchor", side),
        since=window.anchor("targetAnchor", "start"),
        first_day=window.integer("startDay", None),
        last_day=window.integer("endDay", None),
        negate=window.flag("negate", False) or None,
    )


def _warn_of_ids(
    resource: Block, subsets: dict[int, _Subset], definitions: dict[int, Block]
) -> None:
    unread, disagree, unusual = [], [], []
    for cohort_id, subset in subsets.items():
        expression = definitions[subset.definition_id].text("identifierExpression", "")
        found = _ID_EXPRESSION.fullmatch("".join(expression.split()))
        factor = int(found[1]) if found else _USUAL_FACTOR
        if expression and not found:
            unread.append(subset.definition_id)
        elif cohort_id != subset.base * factor + subset.definition_id:
            disagree.append(cohort_id)
        elif factor != _USUAL_FACTOR:
            unusual.append(subset.definition_id)
    taken = "Here the ids are those of cohortSubsets."
    if unread:
        resource.warn(
            "subsetDefs",
            f"the identifierExpression of definition {listed(unread)} is R code, which is never "
            f"evaluated. {taken}",
        )
    if disagree:
        resource.warn(
            "cohortSubsets",
            f"the id {listed(disagree)} is not what its identifierExpression gives, so HADES "
            f"builds the subset under another id. {taken}",
        )
    if unusual:
        resource.warn(
            "subsetDefs",
            f"CohortGenerator before 0.12 ignores the identifierExpression of some definitions "
            f"({listed(unusual)}), and builds those subsets under other ids. {taken}",
        )


def _warn_of_versions(resource: Block, definitions: dict[int, Block]) -> None:
    operators = [
        (number, operator)
        for number, definition in definitions.items()
        for operator in definition.blocks("subsetOperators")
    ]
    if old := [n for n, each in operators if each.has("startWindow") or each.has("endWindow")]:
        resource.warn(
            "subsetDefs",
            f"some definitions ({listed(old)}) have the old startWindow and endWindow, which "
            "CohortGenerator 0.12.2 cannot read. Here they are applied as written.",
        )
    if negated := [n for n, each in operators if each.has("negate") and each.flag("negate", False)]:
        resource.warn(
            "subsetDefs",
            f"some definitions ({listed(negated)}) use negate, which is applied here. "
            "CohortGenerator 0.12.2 ignores it and keeps the opposite people, so do not pool "
            "those subsets with a site that ran that version.",
        )

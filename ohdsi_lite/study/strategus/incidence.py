"""CohortIncidenceModule, as a table `[incidence.*]` for each analysis of its design."""

from typing import Any

from ohdsi_lite.designs.settings import Moment
from ohdsi_lite.study.strategus.block import Block
from ohdsi_lite.study.strategus.translation import Translation

Table = dict[str, Any]
_FACTORS = {"byAge": "age", "byGender": "sex", "byYear": "year"}


def translate_incidence(settings: Block, t: Translation) -> None:
    if not settings.require("irDesign"):
        return
    design = settings.block("irDesign")
    # Definitions that ATLAS keeps with a design. Strategus builds those of sharedResources.
    design.skip("cohortDefs", "conceptSets")
    for target in design.blocks("targetDefs"):
        target.skip()  # an analysis names its targets by their cohort ids
    defined = {
        "outcomes": _by_id(design, "outcomeDefs"),
        "tars": _by_id(design, "timeAtRiskDefs"),
    }
    window = design.block("studyWindow")
    common = _strata(design.block("strataSettings")) | {
        "subgroups": [_subgroup(each, t) for each in design.blocks("subgroups")],
        "study_start": window.day("startDate"),
        "study_end": window.day("endDate"),
    }
    tables = t.study.setdefault("incidence", {})
    for analysis in design.blocks("analysisList"):
        table = {
            "targets": list(dict.fromkeys(t.cohorts(analysis, "targets"))),
            "outcomes": [_outcome(each, t) for each in _named(analysis, "outcomes", defined)],
            "times_at_risk": [_window(each) for each in _named(analysis, "tars", defined)],
        }
        if all(table.values()):
            tables[f"ci_{len(tables) + 1}"] = table | _given(common)
        else:
            analysis.warn("", "it lacks a target, an outcome or a time at risk, so gives no rate.")
    for blocks in defined.values():
        for unused in (each for each in blocks.values() if "id" in each.unread()):
            unused.skip()


def _by_id(design: Block, key: str) -> dict[int, Block]:
    """An id stays unread until an analysis uses its block."""
    found: dict[int, Block] = {}
    for block in design.blocks(key):
        own = Block({"id": block.raw.get("id")}, block.path, block.notes)
        if own.require("id") and (number := own.integer("id", None)) is not None:
            if number in found:
                block.fault("id", f"another has the id {number} too. Change one.")
            found[number] = block
    return found


def _named(analysis: Block, key: str, defined: dict[str, dict[int, Block]]) -> list[Block]:
    ids = list(dict.fromkeys(analysis.integers(key)))
    for number in (number for number in ids if number not in defined[key]):
        analysis.fault(key, f"none is defined with the id {number}. Add it to the design.")
    return [defined[key][number] for number in ids if number in defined[key]]


def _outcome(block: Block, t: Translation) -> Table:
    block.require("cohortId")
    excluded = block.integer("excludeCohortId", 0)
    table = {
        "id": block.integer("id", None),
        "cohort": t.cohort(block, "cohortId"),
        "label": block.text("name", None),
        "clean_window_days": block.integer("cleanWindow", 0),
        "exclude": t.name(excluded, block, "excludeCohortId") if excluded else None,
    }
    return _given(table)


def _window(block: Block) -> Table:
    table: Table = {"id": block.integer("id", None)}
    for key in ("start", "end"):
        end = block.block(key)
        table[key] = str(Moment(end.anchor("dateField", key), end.integer("offset", 0)))
    return table


def _subgroup(block: Block, t: Translation) -> Table:
    group = block.block("CohortSubgroup")
    group.skip("description")
    cohort = group.block("cohort")
    cohort.skip("name", "description")
    cohort.require("id")
    table = {"id": group.integer("id", None), "label": group.text("name", None)}
    return _given(table | {"cohort": t.cohort(cohort, "id")})


def _strata(block: Block) -> Table:
    strata = [factor for key, factor in _FACTORS.items() if block.flag(key, False)]
    further = block.value("ageBreakList")
    lists = further if isinstance(further, list) else [further]
    each_list = Block({str(n): ages for n, ages in enumerate(lists, 1)}, "", block.notes)
    each_list.path = block.place("ageBreakList")
    sets = [block.integers("ageBreaks"), *map(each_list.integers, each_list.raw)]
    sets = [ages for ages in sets if ages and "age" in strata]
    if "age" in strata and not sets:
        block.fault("ageBreaks", "missing, though byAge is true. Add it.")
    return {"strata": strata, "age_breaks": sets[0] if len(sets) == 1 else sets}


def _given(table: Table) -> Table:
    return {key: value for key, value in table.items() if value not in (None, [])}

"""Reading lists of controls as a spreadsheet, ATLAS or OHDSI's sets have them.

Of a list of candidates, none is used until a clinician accepts it.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.parse import NO, YES, parse_concept_id
from ohdsi_lite.io.table import Columns, UserTable, header_key, read_table

Control = TypeVar("Control")

_ATLAS_VERDICT = "Suggested Negative Control"
# Only a sheet of candidates has this column.
_SIGN_OF_CANDIDATES = "literature_on_descendants"
_REVIEW_COLUMNS: dict[str, list[str]] = {
    "decision": [],
    _ATLAS_VERDICT: [],
    _SIGN_OF_CANDIDATES: [],
}

# An x is in neither, since it is a tick to some and a cross to others.
_ACCEPT = {"accept", "accepted", "include", "keep"} | YES - {"x"}
_REJECT = {"reject", "rejected", "exclude", "drop"} | NO
LINES_SHOWN = 10

_OUTCOME = {"concept_id": ["outcome_concept_id", "outcome_id", "id"]}
_SET_COLUMNS = {
    "excluded": ["exclude", "is_excluded"],
    "descendants": ["include_descendants"],
    "mapped": ["include_mapped"],
}
# Columns that say which comparison an outcome is a control for.
_WHOSE = {
    "target_id": ["exposure_id", "target", "target_name", "exposure_name", "exposure"],
    "comparator_id": ["comparator", "comparator_name"],
    "concept_set_id": [],
}
_TARGET = {"target_id": ["exposure_id", "concept_id", "drug_concept_id", "id"]}
_BESIDE_THE_TARGET: dict[str, list[str]] = {
    "comparator_id": ["proposed_comparator_id"],
    "nesting_id": ["indication_id", "proposed_indication_id"],
    "target_concept_ids": [],
    "comparator_concept_ids": [],
}
_NAMES = {
    "target_name": ["exposure_name"],
    "comparator_name": [],
    "nesting_name": ["indication_name"],
    "outcome_name": [],
}


def read_outcome_controls(path: Path) -> list[int]:
    """Names come from the CDM's vocabulary, so theirs are not read."""
    table = _control_list(path, _OUTCOME, _REVIEW_COLUMNS | _WHOSE)
    ids = _required_ids(table, "concept_id")
    controls = _without_excluded(table, ids, _accepted_rows(table, ids))
    _refuse_several_lists(table, ids, set(controls))
    return controls


def read_outcome_set(path: Path) -> list[dict[str, Any]] | None:
    """The lines of a concept set's CSV export that are not just a concept with its descendants."""
    table = _control_list(path, _OUTCOME, {})
    if not all(column in table for column in ("excluded", "descendants")):
        return None
    flags = {column: table.flags(column) for column in _SET_COLUMNS}
    lines = [
        {"concept_id": concept} | {column: bool(cells[row]) for column, cells in flags.items()}
        for row, concept in enumerate(_required_ids(table, "concept_id"))
    ]
    plain = {"excluded": False, "descendants": True, "mapped": False}
    varied = {line["concept_id"] for line in lines if line | plain != line}
    kept = [line for line in lines if line["concept_id"] in varied]
    return sorted(kept, key=lambda line: list(line.values())) or None


def read_concepts(path: Path) -> list[int]:
    refuse_concept_set(path)
    return list(dict.fromkeys(_required_ids(_control_list(path, _OUTCOME, {}), "concept_id")))


def refuse_concept_set(path: Path) -> None:
    """For a list that has no place for a concept set's flags."""
    if read_outcome_set(path) or any(_control_list(path, _OUTCOME, {}).flags("excluded")):
        raise InputError(
            f"{path} has lines that exclude a concept or leave out its descendants, which this "
            "list cannot hold. Keep only the column of concept ids."
        )


def _without_excluded(table: UserTable, rows: list[Any], accepted: list[Any]) -> list[Any]:
    """As in ATLAS, a line that excludes a concept outweighs one that includes it."""
    excluded = {repr(row) for row, flag in zip(rows, table.flags("excluded"), strict=True) if flag}
    if kept := [row for row in accepted if repr(row) not in excluded]:
        return kept
    raise InputError(f"{table.name} excludes every concept. Add the controls.")


def _refuse_several_lists(table: UserTable, ids: list[int], controls: set[int]) -> None:
    """A study has one list for all its questions, and what is negative for one need not be so."""
    columns = [column for column in _WHOSE if column in table]
    lists: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for concept, *whose in zip(ids, *map(table.text, columns), strict=True):
        if any(whose) and concept in controls:
            lists[tuple(whose)].add(concept)
    if any(each != controls for each in lists.values()) and len(lists) > 1:
        raise InputError(
            f"{table.name} holds {len(lists):,} different lists of controls, by "
            f"{' and '.join(map(table.spelt, columns))}, and every question of a study uses the "
            "whole file. Keep the rows of one comparison, and give each other a study of its own. "
            "If all the controls hold for all the questions, remove those columns."
        )


def read_exposure_controls(path: Path) -> list[dict[str, Any]]:
    table = _control_list(path, _TARGET, _BESIDE_THE_TARGET | {"outcome": []} | _REVIEW_COLUMNS)
    if "outcome" not in table and "outcomeid" in map(header_key, table.headers):
        raise InputError(
            f"{path} gives outcomes by id, which a study cannot match to its cohorts. "
            "Name the cohorts in a column headed outcome, or remove outcome_id."
        )
    controls = [
        exposure | ({"outcome": outcome} if outcome else {})
        for exposure, outcome in zip(_exposures(table), table.text("outcome"), strict=True)
    ]
    return _without_excluded(table, controls, _accepted_rows(table, controls))


def read_reference_set(path: Path) -> list[dict[str, Any]]:
    """A row for each pair of an exposure and an outcome whose truth is known."""
    more: dict[str, list[str]] = {"stratum": [], "type": [], "ground_truth": []}
    table = read_table(path, _TARGET | {"outcome_id": []}, _BESIDE_THE_TARGET | _NAMES | more)
    names = {column: table.text(column) for column in _NAMES}
    outcomes, targets = _required_ids(table, "outcome_id"), table.text("target_id")
    kinds, strata = list(map(header_key, table.text("type"))), table.text("stratum")
    unknown = [
        i for i, kind in enumerate(kinds) if kind not in ("", "exposurecontrol", "outcomecontrol")
    ]
    table.refuse(unknown, "type", "write Exposure control or Outcome control.")
    truths = table.flags("ground_truth")
    if "ground_truth" in table:
        unsaid = [i for i, truth in enumerate(truths) if truth is None]
        table.refuse(unsaid, "ground_truth", "write 1 for a believed effect, or 0 for none.")
    rows = []
    for i, exposure in enumerate(_exposures(table)):
        named = {column: cells[i] for column, cells in names.items() if cells[i]}
        # A stratum is what its controls have in common.
        by_target = kinds[i] == "outcomecontrol"
        common = named.get("target_name", targets[i]) if by_target else named.get("outcome_name")
        stratum = strata[i] or common or str(outcomes[i])
        truth = {"outcome_id": outcomes[i], "stratum": stratum, "believed_effect": bool(truths[i])}
        rows.append(exposure | named | truth)
    return rows


def _accepted_rows(table: UserTable, controls: Sequence[Control]) -> list[Control]:
    """`controls` has one for each row. A plain list, with no decisions, counts whole."""
    if "decision" not in table:
        _refuse_unreviewed(table)
        return list(controls)
    decisions = table.parsed("decision", _decision)
    if blank := [line for line, said in zip(table.lines, decisions, strict=True) if said is None]:
        lines = ", ".join(map(str, blank[:LINES_SHOWN])) + ", ..." * (len(blank) > LINES_SHOWN)
        where = f"{table.unit} {lines}"
        state = (
            "has not been reviewed: every decision is blank"
            if len(blank) == len(table)
            else f"has no decision in {len(blank):,} of its {len(table):,} rows ({where})"
        )
        raise InputError(
            f"{table.name} {state}. Write accept or reject under decision in every row."
        )
    accepted = [control for control, said in zip(controls, decisions, strict=True) if said]
    if not accepted:
        raise InputError(f"{table.name} rejects every candidate. Accept some, or suggest more.")
    taken = set(map(repr, accepted))
    twice = [row for row, said in enumerate(decisions) if not said and repr(controls[row]) in taken]
    table.refuse(twice, "decision", "another row accepts the same control. Remove one of them.")
    return accepted


def _decision(cell: str) -> bool:
    word = cell.lower().removesuffix(".0").removesuffix(",0").removesuffix(".")
    if word not in _ACCEPT | _REJECT:
        raise ValueError("write accept or reject, and put anything else under notes.")
    return word in _ACCEPT


def _refuse_unreviewed(table: UserTable) -> None:
    if _SIGN_OF_CANDIDATES in table:
        raise InputError(
            f"{table.name} lists candidates, and has no column headed decision. "
            "Put that header back, over the reviewers' accept or reject."
        )
    if False in table.flags(_ATLAS_VERDICT):
        raise InputError(
            f"{table.name} is an evidence export, with concepts that ATLAS does not suggest as "
            "controls. Give it to `controls suggest --evidence`, or add a column headed decision."
        )


def _control_list(path: Path, required: Columns, optional: Columns) -> UserTable:
    table = read_table(path, required, {**optional, **_SET_COLUMNS, "ground_truth": []})
    unread = [header_key(header) for header in table.other_headers]
    (column,) = required
    # ATLAS heads its concepts Id; elsewhere that may be the number of the row.
    by_id = "id" in map(header_key, table.headers) and "id" not in unread
    if by_id and any(key.endswith("conceptid") for key in unread):
        raise InputError(f"{path} has more than one kind of id. Head the controls' {column}.")
    believed = [row for row, truth in enumerate(table.flags("ground_truth")) if truth]
    table.refuse(believed, "ground_truth", "a believed effect is no negative control. Remove it.")
    return table


def _exposures(table: UserTable) -> list[dict[str, Any]]:
    ids = {"target": _required_ids(table, "target_id")}
    optional = {role: table.concept_ids(f"{role}_id") for role in ("comparator", "nesting")}
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for role, single in (ids | optional).items():
        several = _id_lists(table, f"{role}_concept_ids")
        for row, one, many in zip(rows, single, several, strict=True):
            row[role] = many or ([one] if one else [])
    return rows


def _id_lists(table: UserTable, column: str) -> list[list[int]]:
    lists = table.parsed(column, lambda cell: [parse_concept_id(c) for c in re.split("[;|]", cell)])
    return [ids or [] for ids in lists]


def _required_ids(table: UserTable, column: str) -> list[int]:
    ids = table.concept_ids(column)
    missing = [row for row, concept in enumerate(ids) if concept is None]
    table.refuse(missing, column, "write a concept id, or remove the row.")
    return [concept for concept in ids if concept is not None]

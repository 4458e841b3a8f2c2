"""Clinicians' decisions in a list of controls. No candidate is used until one accepts it."""

from collections.abc import Sequence
from typing import TypeVar

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.parse import NO, YES
from ohdsi_lite.io.table import UserTable

Control = TypeVar("Control")

_ATLAS_VERDICT = "Suggested Negative Control"
# Only a sheet of candidates has this column.
_SIGN_OF_CANDIDATES = "literature_on_descendants"
REVIEW_COLUMNS: dict[str, list[str]] = {"decision": [], _ATLAS_VERDICT: [], _SIGN_OF_CANDIDATES: []}

# An x is in neither, since it is a tick to some and a cross to others.
_ACCEPT = {"accept", "accepted", "include", "keep"} | YES - {"x"}
_REJECT = {"reject", "rejected", "exclude", "drop"} | NO
LINES_SHOWN = 10


def accepted_rows(table: UserTable, controls: Sequence[Control]) -> list[Control]:
    """`controls` has one for each row. A plain list, with no decisions, counts whole."""
    if "decision" not in table:
        _refuse_unreviewed(table)
        return list(controls)
    decisions = table.parsed("decision", _decision)
    if blank := [line for line, said in zip(table.lines, decisions, strict=True) if said is None]:
        lines = ", ".join(map(str, blank[:LINES_SHOWN])) + ", ..." * (len(blank) > LINES_SHOWN)
        state = (
            "has not been reviewed: every decision is blank"
            if len(blank) == len(table)
            else f"has no decision in {len(blank):,} of its {len(table):,} rows (line {lines})"
        )
        raise InputError(f"{table.path} {state}. Write accept or reject in each row, or remove it.")
    accepted = [control for control, said in zip(controls, decisions, strict=True) if said]
    if not accepted:
        raise InputError(f"{table.path} rejects every candidate. Accept some, or suggest more.")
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
            f"{table.path} lists candidates, and has no column headed decision. "
            "Put that header back, over the reviewers' accept or reject."
        )
    if False in table.flags(_ATLAS_VERDICT):
        raise InputError(
            f"{table.path} is an evidence export, with concepts that ATLAS does not suggest as "
            "controls. Give it to `controls suggest --evidence`, or add a column headed decision."
        )

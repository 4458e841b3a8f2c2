"""HADES's results data model: its tables, its ids, and our names for what they hold."""

import struct
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ohdsi_lite.core import POWER, Check
from ohdsi_lite.network.typed_csv import Types

FORMAT = "CohortMethod results"
STRATEGUS_FORMAT = "Strategus results"
FORMAT_VERSION = 1


class ModelColumn(NamedTuple):
    name: str
    kind: str  # in SQL
    key: bool
    required: bool


def _column(text: str) -> ModelColumn:
    name, _, kind = text.lstrip("*!").partition(":")
    return ModelColumn(name, kind or "float", text[0] == "*", text[0] in "*!")


_LISTED = tomllib.loads(Path(__file__).with_name("model.toml").read_text("utf-8"))
SUBFOLDERS = {table: folder for folder, tables in _LISTED.items() for table in tables}
MODEL = {
    name: [_column(text) for text in _LISTED[at][name].split()] for name, at in SUBFOLDERS.items()
}

COMPARISON = "target_comparator_id"
PAIR = ["target_id", "comparator_id"]  # version 5's key in its place
_NEW_IN_6 = ("gradient", "std_diff_var_", "balanced_", "sdm_family_", "shared_sdm_family_")


def columns_of(table: str, version: int = 6) -> list[ModelColumn]:
    """`version` is CohortMethod's."""
    if version == 6 or not table.startswith("cm_"):
        return MODEL[table]
    return [
        column._replace(name=name)
        for column in MODEL[table]
        for name in (PAIR if column.name == COMPARISON else [column.name])
        if not name.startswith(_NEW_IN_6)
    ]


def types_of(table: str, version: int = 6) -> Types:
    kinds = {"int": pa.int64(), "bigint": pa.int64(), "float": pa.float64()}
    return {c.name: kinds.get(c.kind, pa.string()) for c in columns_of(table, version)}


_EFFECTS = ("rr", "ci_95_lb", "ci_95_ub", "p", "log_rr", "se_log_rr")
# Our name for each of HADES's columns of an effect.
EFFECTS = {name: name for name in _EFFECTS} | {f"calibrated_{n}": f"cal_{n}" for n in _EFFECTS}
# HADES's name, after the arm's, for each of our columns of a table with a row for each arm.
FOLLOW_UP = {f"p{p}": f"p_{p}_days" for p in (10, 25, 75, 90)} | {"p50": "median_days"}
SURVIVAL = {"survival": "survival", "lb": "survival_lb", "ub": "survival_ub"}
FLAGS = ["unblind", "unblind_for_evidence_synthesis"]
STATUSES = {
    Check.PASS.value: "PASS",
    Check.FAIL.value: "FAIL",
    Check.INCONCLUSIVE.value: "NOT EVALUATED",  # HADES has no other word that is not a pass
    Check.NOT_EVALUATED.value: "NOT EVALUATED",
}


class CheckColumns(NamedTuple):
    stems: tuple[str, ...]  # its status is in <stem>_diagnostic; the newest comes first
    value: str | None = None  # where HADES measures what we do


@dataclass(frozen=True)
class Module:
    """One of HADES's two methods of estimation."""

    design: str
    method: str  # as an evidence synthesis names it
    prefix: str
    noun: str  # with its id, the name of an analysis
    key: list[str]
    checks: Mapping[str, CheckColumns]  # by our names


_COMMON_CHECKS = {POWER: CheckColumns(("mdrr",), "mdrr"), "ease": CheckColumns(("ease",), "ease")}
COMPARING = Module(
    "cohort_method",
    "CohortMethod",
    "cm",
    "analysis",
    ["analysis_id", COMPARISON, "outcome_id"],
    {
        "balance": CheckColumns(("balance",), "max_sdm"),
        "shared_balance": CheckColumns(("shared_balance",), "shared_max_sdm"),
        "equipoise": CheckColumns(("equipoise",), "equipoise"),
        "generalizability": CheckColumns(("generalizability",), "generalizability_max_sdm"),
        **_COMMON_CHECKS,
    },
)
CASE_SERIES = Module(
    "sccs",
    "SelfControlledCaseSeries",
    "sccs",
    "case series",
    ["analysis_id", "exposures_outcome_set_id", "covariate_id"],
    {
        "pre_exposure": CheckColumns(("event_exposure", "pre_exposure")),
        "end_of_observation": CheckColumns(("event_observation",)),
        "time_trend": CheckColumns(("time_stability", "time_trend")),
        "rare_outcome": CheckColumns(("rare_outcome",), "rare_outcome_prevalence"),
        **_COMMON_CHECKS,
    },
)
MODULES = (COMPARING, CASE_SERIES)


def comparison_id(target: int, comparator: int, nesting: int | None) -> int:
    """As CohortMethod derives it, so that sites with the same cohort ids agree on it."""
    return murmur32(f"{target} {comparator} {nesting or 'NA'}".encode()) - 2**31


def series_id(outcome: int, nesting: int | None, exposures: Iterable[int]) -> int:
    """The same for a case series' set of exposures and an outcome."""
    return murmur32(f"{outcome} {nesting or 'NA'} {' '.join(map(str, exposures))}".encode()) - 2**31


def murmur32(data: bytes) -> int:
    """MurmurHash3, 32 bits, with seed 0."""
    mask, state, whole = 2**32 - 1, 0, len(data) // 4

    def rotated(value: int, bits: int) -> int:
        return (value << bits | value >> 32 - bits) & mask

    for number, (word,) in enumerate(struct.iter_unpack("<I", data.ljust(4 * whole + 4, b"\0"))):
        state ^= rotated(word * 0xCC9E2D51 & mask, 15) * 0x1B873593 & mask
        if number < whole:
            state = rotated(state, 13) * 5 + 0xE6546B64 & mask
    state ^= len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & mask
    return state

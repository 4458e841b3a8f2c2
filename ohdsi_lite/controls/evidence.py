"""What the literature, product labels and spontaneous reports say of candidate controls."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pandas as pd

from ohdsi_lite.controls.hierarchy import ConceptHierarchy
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.parse import parse_concept_id
from ohdsi_lite.io.table import read_table

MAX_BYTES = 50_000_000
MAX_ROWS = 500_000
SOURCES = ("literature", "label", "report")
COUNTS = [f"{s}_{on}" for s, on in product(SOURCES, ("count", "on_descendants", "on_ancestors"))]

NONE_FOUND, PARTLY_SCREENED, NOT_SCREENED = "none found", "partly screened", "not screened"
ON_ANCESTOR, ON_DESCENDANT, FOUND = "found on an ancestor", "found on a descendant", "found"
BEST_FIRST = (NONE_FOUND, PARTLY_SCREENED, NOT_SCREENED, ON_ANCESTOR, ON_DESCENDANT, FOUND)

_IN_ATLAS = {
    "literature": ["Publication Count"],
    "label": ["Product Label Count", "Product Label"],
    "report": ["FAERS Count"],
}
_MATCHES = {
    "count": "Exact",
    "on_descendants": "Descendant",
    "on_parents": "Parent",
    "on_ancestors": "Ancestor",
}
_COUNT_COLUMNS = {
    f"{source}_{on}": [f"{title} ({match} Concept Match)" for title in _IN_ATLAS[source]]
    for source, (on, match) in product(SOURCES, _MATCHES.items())
}
_RULED_OUT_BY = (
    *("Indicated / Contraindicated", "Broad Concept", "Drug Induced Concept"),
    *("Pregnancy Concept", "User Excluded"),
)


@dataclass(frozen=True)
class EvidenceFile:
    # A row for each concept and a column for each count that the file has. Blank cells are NaN.
    counts: pd.DataFrame
    ruled_out: set[int]


def read_evidence(path: Path) -> EvidenceFile:
    optional = _COUNT_COLUMNS | {flag: list[str]() for flag in _RULED_OUT_BY}
    table = read_table(
        path, {"concept_id": ["id"]}, optional, max_bytes=MAX_BYTES, max_rows=MAX_ROWS
    )
    if not any(f"{source}_count" in table for source in SOURCES):
        raise InputError(
            f"{path} has no column headed literature_count, label_count or report_count, and is "
            "not an evidence export from ATLAS. Add or rename one."
        )
    ids = table.concept_ids("concept_id")
    nameless = [row for row, concept in enumerate(ids) if concept is None]
    table.refuse(nameless, "concept_id", "write a concept id, or remove the row.")
    cells = {column: table.parsed(column, _count) for column in _COUNT_COLUMNS if column in table}
    counts = pd.DataFrame(cells, index=ids, dtype=float).groupby(level=0).sum(min_count=1)
    flags = zip(ids, *map(table.flags, _RULED_OUT_BY), strict=True)
    return EvidenceFile(counts, {concept for concept, *said in flags if concept and any(said)})


def _count(cell: str) -> int:
    """Counts are whole, as ids are, so a mark before three digits can only group thousands."""
    try:
        return 0 if re.fullmatch(r"0+([.,]0+)?([eE]\+?0+)?", cell) else parse_concept_id(cell)
    except ValueError:
        raise ValueError("write a whole number, or nothing if it was not looked up.") from None


def screen(
    files: Sequence[EvidenceFile], wanted: Collection[int], hierarchy: ConceptHierarchy
) -> pd.DataFrame:
    """`evidence` and the COUNTS of each concept. `hierarchy` must know the listed concepts too."""
    index = pd.Index(sorted(wanted), dtype="int64")
    counts = pd.DataFrame(index=index, columns=COUNTS, dtype=float)
    in_some, in_all = pd.Series(False, index), pd.Series(bool(files), index)
    for file in files:
        counts = counts.add(_with_relatives(file.counts, index, hierarchy), fill_value=0)
        looked_up = file.counts.filter(regex="_count$").reindex(index).notna()
        in_some |= looked_up.any(axis=1)
        in_all &= looked_up.all(axis=1)
    evidence = pd.Series(NOT_SCREENED, index)
    evidence[in_some] = PARTLY_SCREENED
    evidence[in_all] = NONE_FOUND
    for on, found in (("ancestors", ON_ANCESTOR), ("descendants", ON_DESCENDANT), ("count", FOUND)):
        evidence[(counts.filter(regex=f"_{on}$") > 0).any(axis=1)] = found
    return pd.concat([evidence.rename("evidence"), counts[COUNTS].astype("Int64")], axis=1)


def _with_relatives(
    counts: pd.DataFrame, index: pd.Index, hierarchy: ConceptHierarchy
) -> pd.DataFrame:
    """A file may state its counts on relatives, or list the relatives; the larger count holds."""
    stated = counts.reindex(index=index, columns=list(_COUNT_COLUMNS))
    result = {}
    for source in SOURCES:
        exact = counts.reindex(columns=[f"{source}_count"]).squeeze(axis=1)
        positive = exact[exact > 0].to_dict()
        below: dict[int, float] = defaultdict(float)
        for concept, count in positive.items():
            for ancestor in hierarchy.ancestors[concept]:
                below[ancestor] += count
        above = {
            concept: sum(
                positive.get(each, 0) for each in hierarchy.ancestors[concept] - hierarchy.broad
            )
            for concept in index
        }
        own = result[f"{source}_count"] = stated[f"{source}_count"]
        for on, listed, columns in (
            ("on_descendants", below, ["on_descendants"]),
            ("on_ancestors", above, ["on_parents", "on_ancestors"]),
        ):
            summed = pd.Series(listed, dtype=float).reindex(index, fill_value=0)
            # A zero is shown only for a concept that was looked up itself.
            summed = summed.where((summed > 0) | own.notna())
            known = stated[[f"{source}_{column}" for column in columns]].assign(summed=summed)
            result[f"{source}_{on}"] = known.max(axis=1)
    return pd.DataFrame(result)

"""Covariates from the records in a window before the index day.

The engine gives each entry's distinct items once, for all windows. A sparse product then turns
items into covariates, which is far cheaper than rolling up records in SQL.
"""

import tomllib
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csc_array, csr_array

from ohdsi_lite.cdm.covariates.catalogue import History
from ohdsi_lite.cdm.covariates.matrix import Covariates, block, indicators, measured
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.cdm.schema import ERA_SOURCES
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import ancestors, concept_names, depths
from ohdsi_lite.core import Integers
from ohdsi_lite.io.settings import MAX_DAYS


@cache
def concept_lists(name: str) -> dict[str, Any]:
    file = resources.files(__package__) / f"{name}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))


def condition_groups(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """Pairs of concept_id and group_id."""
    rules = concept_lists("condition_groups")
    pairs = ancestors(cdm, concept_ids).rename(columns={"ancestor_id": "group_id"})
    pairs = pairs[pairs.domain_id == "Condition"]
    pairs = pairs.assign(levels=pairs.group_id.map(depths(cdm, rules["root"])))
    # A vocabulary without SNOMED's hierarchy would otherwise lose every condition.
    if pairs.levels.notna().any():
        is_listed = pairs.group_id.isin(rules["broad_groups"]) & pairs.levels.notna()
        is_specific = (pairs.levels >= rules["min_levels"]) | is_listed
        names = pairs.concept_name.drop_duplicates()
        generic = names[names.str.contains("|".join(rules["generic_names"]))]
        pairs = pairs[is_specific & ~pairs.concept_name.isin(generic)]
    return pairs[["concept_id", "group_id"]]


def drug_groups(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """Pairs of concept_id and group_id: ingredients, and ATC classes down to the fourth level."""
    if "concept_ancestor" not in cdm.filled:  # Without ingredients, products are all there is.
        ids = pd.Series(sorted(set(concept_ids)), dtype="int64")
        return pd.DataFrame({"concept_id": ids, "group_id": ids})
    pairs = ancestors(cdm, concept_ids).rename(columns={"ancestor_id": "group_id"})
    is_ingredient = (pairs.concept_class_id == "Ingredient") & (pairs.standard_concept == "S")
    is_group = pairs.atc_length.isin([1, 3, 4, 5]) | (is_ingredient & (pairs.domain_id == "Drug"))
    return pairs.loc[is_group, ["concept_id", "group_id"]]


_GROUPS = {"condition_era": condition_groups, "drug_era": drug_groups}
_RANGES = {1: "below normal range", 2: "within normal range", 3: "above normal range"}


@dataclass(frozen=True)
class AllowedConcepts:
    """The concepts that may be covariates, or contribute to one."""

    excluded: Set[int]
    only: Set[int] | None = None

    def among(self, concept_ids: pd.Series) -> pd.Series:
        kept = ~concept_ids.isin(self.excluded)
        return kept if self.only is None else kept & concept_ids.isin(self.only)


class PastRecords:
    """One kind of history of many entries, read once while they are uploaded."""

    def __init__(self, cdm: Cdm, kind: History, entries: int, settings: CovariateSettings) -> None:
        self._cdm, self._kind, gap = cdm, kind, settings.gap_days
        built, self._names = settings.built, dict[int, str]()
        windows = {each: settings.days(t) for each, t in kind.analyses.items() if each in built}
        if cdm.filled.isdisjoint({kind.table, ERA_SOURCES.get(kind.table)}):
            windows = {}
        self._labels = {each: f"{kind.label} {window_words(d, gap)}" for each, d in windows.items()}
        # By analysis: each entry's visits, or the items that it had.
        self._visits: dict[int, pd.DataFrame] = {}
        self._had: dict[int, csr_array] = {}
        if kind.table == "visit_occurrence":
            for each, days in windows.items():
                self._visits[each] = cdm.fetch("covariates/visits", days=days, gap=gap).to_pandas()
        elif windows:
            self._items, rows, item, days_ago = _read(cdm, kind, max(windows.values()), gap)
            shape = entries, len(self._items)
            had = csr_array((days_ago + 1, (rows.astype(np.int32), item.astype(np.int32))), shape)
            for each, days in windows.items():
                recent = (had.data <= days + 1, had.indices, had.indptr)
                self._had[each] = csr_array(recent, shape, copy=True)
                self._had[each].eliminate_zeros()

    def covariates(self, rows: Integers, allowed: AllowedConcepts) -> Iterator[Covariates]:
        """Of those entries, just as if no others had been read."""
        cdm, kind = self._cdm, self._kind
        for each, visits in self._visits.items():
            found = of_rows(visits[allowed.among(visits.concept_id)], rows)
            yield _visits(cdm, kind, found, rows.size, each, self._labels[each])
        if not self._had:
            return
        items_had = {each: had[rows] for each, had in self._had.items()}
        present = np.zeros(len(self._items), bool)
        present[max(items_had.values(), key=lambda had: had.nnz).indices] = True
        if not present.any():
            return
        links = _links(cdm, kind, self._items[present], allowed)
        covariates = links.sort_values(["number", "concept_id", "detail"]).drop_duplicates("number")
        numbers, names = covariates.number.to_numpy(), self._named(covariates)
        columns = np.searchsorted(numbers, links.number)
        linked = indicators(links.item.to_numpy(), columns, (present.size, len(numbers))).tocsr()
        for each, own in items_had.items():
            had, label = own @ linked, self._labels[each]
            if kind.form == "distinct":
                yield measured(np.diff(had.indptr).astype(np.int32), each, label)
            else:
                labels = [f"{label}: {name}" for name in names]
                yield block(had.tocsc(), each, numbers, labels, covariates.concept_id.to_numpy())

    def _named(self, covariates: pd.DataFrame) -> list[str]:
        concepts, details = covariates.concept_id.tolist(), covariates.detail.tolist()
        names = self._names
        values = details if self._kind.form == "value" else ()
        if unknown := {*concepts, *values}.difference(names):
            unknown.update(() if names else self._items.concept_id.tolist())
            names |= {each: f"concept {each}" for each in unknown}
            names |= concept_names(self._cdm, unknown)
        pairs = zip(concepts, details, strict=True)
        if self._kind.form == "range":
            return [f"{names[concept]}, {_RANGES[detail]}" for concept, detail in pairs]
        if self._kind.form == "value":
            return [f"{names[concept]} = {names[detail]}" for concept, detail in pairs]
        return [names[concept] for concept in concepts]


def of_rows(found: pd.DataFrame, rows: Integers) -> pd.DataFrame:
    """What was found for the entries `rows`, whose places there become their row_id."""
    wanted = pd.DataFrame({"read_as": rows, "row_id": np.arange(rows.size, dtype=np.int32)})
    return wanted.merge(found.rename(columns={"row_id": "read_as"}), on="read_as")


def window_words(days: int, gap: int) -> str:
    if not gap and days < MAX_DAYS:
        return f"in the past {days} days" if days else "on the index day"
    last = f"day -{gap}" if gap else "the index day"
    if days == MAX_DAYS:
        return f"at any time up to {last}"
    return f"on {last}" if days == gap else f"from day -{days} to {last}"


def _visits(
    cdm: Cdm, kind: History, found: pd.DataFrame, entries: int, analysis_id: int, label: str
) -> Covariates:
    rows, visits = found.row_id.to_numpy(np.int32), found.visits.to_numpy(np.int32)
    if kind.form == "count":
        return measured(np.bincount(rows, visits, entries).astype(np.int32), analysis_id, label)
    numbers, columns = np.unique(found.concept_id.to_numpy(np.int64), return_inverse=True)
    names = concept_names(cdm, numbers.tolist())
    labels = [f"{label}: {names.get(each, f'concept {each}')}" for each in numbers.tolist()]
    matrix = csc_array((visits, (rows, columns.astype(np.int32))), shape=(entries, len(numbers)))
    return block(matrix, analysis_id, numbers, labels, numbers, is_binary=False)


def _read(
    cdm: Cdm, kind: History, days: int, gap: int
) -> tuple[pd.DataFrame, Integers, Integers, Integers]:
    """The distinct items (concept_id, detail); and which row had which item how many days ago."""
    seen: dict[tuple[int, int], int] = {}
    parts = [np.empty((3, 0), np.int32)]
    lacking = cdm.ingredients_without_eras() if kind.table == "drug_era" else []
    values = {"table": kind.table, "detail": kind.form, "days": days, "without_eras": lacking}
    values |= {"gap": gap, "starts": kind.starts}
    for batch in cdm.stream("covariates/history", **values):
        concept_codes, concepts = pd.factorize(batch["concept_id"].to_numpy())
        detail_codes, details = pd.factorize(batch["detail"].to_numpy())
        codes, pairs = pd.factorize(concept_codes * len(details) + detail_codes)
        keys = zip(
            concepts[pairs // len(details)].tolist(),
            details[pairs % len(details)].tolist(),
            strict=True,
        )
        item = np.array([seen.setdefault(key, len(seen)) for key in keys], np.int32)[codes]
        parts.append(np.stack([batch["row_id"].to_numpy(), item, batch["days_ago"].to_numpy()]))
    rows, item_of_row, days_ago = np.concatenate(parts, axis=1)
    items = pd.DataFrame(list(seen), columns=["concept_id", "detail"], dtype="int64")
    return items, rows, item_of_row, days_ago


def _links(cdm: Cdm, kind: History, items: pd.DataFrame, allowed: AllowedConcepts) -> pd.DataFrame:
    """A row for each item and a covariate that it sets: item, number, concept_id and detail."""
    links = items.reset_index(names="item")
    links = links[allowed.among(links.concept_id)]
    if kind.form == "group":
        links = links.merge(_GROUPS[kind.table](cdm, links.concept_id), on="concept_id")
        links = links[allowed.among(links.group_id) & (links.group_id != 0)]
        return links.assign(concept_id=links.group_id, number=links.group_id)
    if kind.form == "range":
        return links.assign(number=links.concept_id * 10 + links.detail)
    if kind.form == "value":
        links = links[~links.detail.isin(allowed.excluded)]
        return links.assign(number=_pair_hash(links.concept_id.to_numpy(), links.detail.to_numpy()))
    return links.assign(number=links.concept_id)


def _pair_hash(concept_ids: Integers, value_ids: Integers) -> Integers:
    """HADES's number for a pair: 20 and 22 bits of the two concepts' Fibonacci hashes."""
    golden = 2654435769
    return (concept_ids * golden % 2**32 // 2**12) * 2**22 + value_ids * golden % 2**32 // 2**10

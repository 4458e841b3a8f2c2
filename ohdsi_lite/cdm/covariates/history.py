"""Covariates from the records in a window before the index day.

The engine gives each entry's distinct items once, for all windows. A sparse product then turns
items into covariates, which is far cheaper than rolling up records in SQL.
"""

import tomllib
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csc_array

from ohdsi_lite.cdm.covariates.catalogue import History
from ohdsi_lite.cdm.covariates.matrix import Covariates, block, indicators, measured
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.cdm.schema import ERA_SOURCES
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import ancestors, concept_names, depths
from ohdsi_lite.core import Integers
from ohdsi_lite.io.settings import MAX_DAYS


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


def history(
    cdm: Cdm, kind: History, entries: int, settings: CovariateSettings, allowed: AllowedConcepts
) -> Iterator[Covariates]:
    built, gap = settings.built, settings.gap_days
    windows = {each: settings.days(term) for each, term in kind.analyses.items() if each in built}
    if not windows or cdm.filled.isdisjoint({kind.table, ERA_SOURCES.get(kind.table)}):
        return
    if kind.table == "visit_occurrence":
        for analysis_id, days in windows.items():
            found = cdm.fetch("covariates/visits", days=days, gap=gap).to_pandas()
            label = f"{kind.label} {window_words(days, gap)}"
            yield _visits(
                cdm, kind, found[allowed.among(found.concept_id)], entries, analysis_id, label
            )
        return
    items, rows, item_of_row, days_ago = _read(cdm, kind, max(windows.values()), gap)
    if items.empty:
        return
    links = _links(cdm, kind, items, allowed)
    covariates = links.sort_values(["number", "concept_id", "detail"]).drop_duplicates("number")
    numbers = covariates.number.to_numpy()
    names = _names(cdm, kind, covariates)
    columns = np.searchsorted(numbers, links.number)
    to_covariates = indicators(links.item.to_numpy(), columns, (len(items), len(numbers)))

    for analysis_id, days in windows.items():
        recent, label = days_ago <= days, f"{kind.label} {window_words(days, gap)}"
        had = indicators(rows[recent], item_of_row[recent], (entries, len(items))) @ to_covariates
        if kind.form == "distinct":
            yield measured(had.sum(axis=1, dtype=np.int32), analysis_id, label)
        else:
            labels = [f"{label}: {name}" for name in names]
            yield block(had, analysis_id, numbers, labels, covariates.concept_id.to_numpy())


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


def _names(cdm: Cdm, kind: History, covariates: pd.DataFrame) -> list[str]:
    values = covariates.detail if kind.form == "value" else ()
    names = concept_names(cdm, [*covariates.concept_id, *values])

    def name(concept_id: int) -> str:
        return names.get(concept_id, f"concept {concept_id}")

    pairs = zip(covariates.concept_id, covariates.detail, strict=True)
    if kind.form == "range":
        return [f"{name(concept)}, {_RANGES[detail]}" for concept, detail in pairs]
    if kind.form == "value":
        return [f"{name(concept)} = {name(detail)}" for concept, detail in pairs]
    return [name(concept) for concept, _ in pairs]

"""Covariates from the records in a window before the index day.

The engine gives each entry's distinct items once, for all windows. A sparse product then turns
items into covariates, which is far cheaper than rolling up records in SQL.
"""

import tomllib
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.cohorts.definitions import CovariateGroup, CovariateSettings
from ohdsi_lite.cdm.covariates.matrix import Covariates, block, indicators
from ohdsi_lite.cdm.schema import ERA_SOURCES
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import about, concept_names
from ohdsi_lite.core import Integers


def concept_lists(name: str) -> dict[str, Any]:
    file = resources.files(__package__) / f"{name}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))


def condition_groups(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """Pairs of concept_id and group_id."""
    rules = concept_lists("condition_groups")
    pairs = about(cdm, "covariates/ancestors", concept_ids, domain="Condition", root=rules["root"])
    # A vocabulary without SNOMED's hierarchy would otherwise lose every condition.
    if pairs.levels.notna().any():
        is_listed = pairs.group_id.isin(rules["broad_groups"]) & pairs.levels.notna()
        is_specific = (pairs.levels >= rules["min_levels"]) | is_listed
        is_generic = pairs.group_name.str.contains("|".join(rules["generic_names"]))
        pairs = pairs[is_specific & ~is_generic]
    return pairs[["concept_id", "group_id"]]


def drug_groups(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """Pairs of concept_id and group_id: ingredients, and ATC classes down to the fourth level."""
    if "concept_ancestor" not in cdm.filled:  # Without ingredients, products are all there is.
        ids = pd.Series(sorted(set(concept_ids)), dtype="int64")
        return pd.DataFrame({"concept_id": ids, "group_id": ids})
    return about(cdm, "covariates/ancestors", concept_ids, domain="Drug")


@dataclass(frozen=True)
class History:
    group: CovariateGroup
    label: str
    table: str
    analysis_ids: tuple[int, ...]  # Long term, short term and, for drugs, the index day.
    detail: Literal["range", "value"] | None = None
    roll_up: Callable[[Cdm, Iterable[int]], pd.DataFrame] | None = None


HISTORIES = (
    History("conditions", "Condition", "condition_era", (210, 212), roll_up=condition_groups),
    History("drugs", "Drug", "drug_era", (410, 412, 413), roll_up=drug_groups),
    History("procedures", "Procedure", "procedure_occurrence", (502, 504)),
    History("devices", "Device", "device_exposure", (602, 604)),
    History("measurements", "Measurement", "measurement", (702, 704)),
    History("measurements", "Measurement", "measurement", (710, 712), "range"),
    History("measurements", "Measurement", "measurement", (714, 716), "value"),
    History("observations", "Observation", "observation", (802, 804)),
    History("observations", "Observation", "observation", (806, 808), "value"),
)
_RANGES = {1: "below normal range", 2: "within normal range", 3: "above normal range"}


def history(
    cdm: Cdm, kind: History, entries: int, settings: CovariateSettings, excluded: Set[int]
) -> Iterator[Covariates]:
    if cdm.filled.isdisjoint({kind.table, ERA_SOURCES.get(kind.table)}):
        return
    items, rows, item_of_row, days_ago = _read(cdm, kind, settings.long_term_days)
    if items.empty:
        return
    links = _links(cdm, kind, items, excluded)
    covariates = links.sort_values(["number", "concept_id", "detail"]).drop_duplicates("number")
    numbers = covariates.number.to_numpy()
    names = _names(cdm, kind, covariates)
    columns = np.searchsorted(numbers, links.number)
    to_covariates = indicators(links.item.to_numpy(), columns, (len(items), len(numbers)))

    windows = (settings.long_term_days, settings.short_term_days, 0)
    for analysis_id, days in zip(kind.analysis_ids, windows, strict=False):
        recent = days_ago <= days
        had = indicators(rows[recent], item_of_row[recent], (entries, len(items)))
        when = f"in the past {days} days" if days else "on the index day"
        labels = [f"{kind.label} {when}: {name}" for name in names]
        concept_ids = covariates.concept_id.to_numpy()
        yield block(had @ to_covariates, analysis_id, numbers, labels, concept_ids)


def _read(cdm: Cdm, kind: History, days: int) -> tuple[pd.DataFrame, Integers, Integers, Integers]:
    """The distinct items (concept_id, detail); and which row had which item how many days ago."""
    seen: dict[tuple[int, int], int] = {}
    parts = [np.empty((3, 0), np.int32)]
    lacking = cdm.ingredients_without_eras() if kind.table == "drug_era" else []
    values = {"table": kind.table, "detail": kind.detail, "days": days, "without_eras": lacking}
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


def _links(cdm: Cdm, kind: History, items: pd.DataFrame, excluded: Set[int]) -> pd.DataFrame:
    """A row for each item and a covariate that it sets: item, number, concept_id and detail."""
    links = items.reset_index(names="item")
    links = links[~links.concept_id.isin(excluded)]
    if kind.roll_up:
        links = links.merge(kind.roll_up(cdm, links.concept_id), on="concept_id")
        links = links[~links.group_id.isin(excluded) & (links.group_id != 0)]
        return links.assign(concept_id=links.group_id, number=links.group_id)
    if kind.detail == "range":
        return links.assign(number=links.concept_id * 10 + links.detail)
    if kind.detail == "value":
        links = links[~links.detail.isin(excluded)]
        return links.assign(number=_pair_hash(links.concept_id.to_numpy(), links.detail.to_numpy()))
    return links.assign(number=links.concept_id)


def _pair_hash(concept_ids: Integers, value_ids: Integers) -> Integers:
    """HADES's number for a pair: 20 and 22 bits of the two concepts' Fibonacci hashes."""
    golden = 2654435769
    return (concept_ids * golden % 2**32 // 2**12) * 2**22 + value_ids * golden % 2**32 // 2**10


def _names(cdm: Cdm, kind: History, covariates: pd.DataFrame) -> list[str]:
    names = concept_names(cdm, [*covariates.concept_id, *covariates.detail])

    def name(concept_id: int) -> str:
        return names.get(concept_id, f"concept {concept_id}")

    pairs = zip(covariates.concept_id, covariates.detail, strict=True)
    if kind.detail == "range":
        return [f"{name(concept)}, {_RANGES[detail]}" for concept, detail in pairs]
    if kind.detail == "value":
        return [f"{name(concept)} = {name(detail)}" for concept, detail in pairs]
    return [name(concept) for concept, _ in pairs]

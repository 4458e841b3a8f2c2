"""The groups that conditions and drugs are rolled up into."""

import tomllib
from collections.abc import Iterable
from importlib import resources
from typing import Any

import pandas as pd

from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import about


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

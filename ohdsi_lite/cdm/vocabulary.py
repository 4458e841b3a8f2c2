"""Concepts and their hierarchy."""

from collections import defaultdict
from collections.abc import Iterable

import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.source import Cdm


def look_up(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """concept_id, concept_name, domain_id and standard_concept of the concepts that are known."""
    return concepts(cdm, concept_ids).drop(columns="concept_class_id")


def concepts(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """As `look_up`, with concept_class_id too."""
    return about(cdm, "vocabulary/concepts", concept_ids)


def descendants(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """Pairs of ancestor_concept_id and descendant_concept_id. A concept is its own descendant."""
    return about(cdm, "vocabulary/descendants", concept_ids)


def ingredients(cdm: Cdm, concept_ids: Iterable[int]) -> pd.DataFrame:
    """Pairs of concept_id and ingredient_concept_id. An ingredient is its own."""
    return about(cdm, "vocabulary/ingredients", concept_ids)


def about(cdm: Cdm, template: str, concept_ids: Iterable[int], **values: object) -> pd.DataFrame:
    """Runs a template that reads the concepts from the table `wanted`."""
    ids = pa.array(sorted({int(each) for each in concept_ids}), pa.int64())
    with cdm.uploaded("wanted", pa.table({"concept_id": ids})):
        return cdm.fetch(template, **values).to_pandas()


class Families:
    """The descendants of many concepts, fetched at once."""

    def __init__(self, cdm: Cdm, concept_ids: Iterable[int]) -> None:
        self._members: dict[int, set[int]] = defaultdict(set)
        self.add(cdm, concept_ids)

    def add(self, cdm: Cdm, concept_ids: Iterable[int]) -> None:
        for ancestor, descendant in descendants(cdm, concept_ids).to_numpy().tolist():
            self._members[ancestor].add(descendant)

    def of(self, concept_ids: Iterable[int], *, without: Iterable[int] = ()) -> set[int]:
        members = set().union(*(self._members[each] for each in concept_ids))
        return members.difference(*(self._members[each] for each in without))

"""How much of a CDM a study needs, and how much of it a copy holds.

A copy says so in a table of its own, since to a study a column or a person that was left out would
look like one that never was.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from ohdsi_lite.cdm.cohorts.build import columns_read
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.schema import EXTENT_TABLE, TABLES
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.errors import InputError

_WITH_VALIDITY = ("concept", "concept_relationship")


@dataclass(frozen=True)
class Demand:
    columns: dict[str, set[str]]
    # By the site's table of cohorts, their ids.
    cohorts: dict[str, set[int]]

    @classmethod
    def of(cls, definitions: Iterable[CohortDefinition]) -> "Demand":
        """What any study may read, and what these cohorts read besides."""
        needs = cls({table: set(columns.all) for table, columns in TABLES.items()}, {})
        for table in _WITH_VALIDITY:
            needs.columns[table].add("invalid_reason")
        for definition in definitions:
            for table, read in columns_read(definition):
                needs.columns.setdefault(table, set()).update(read)
            if definition.table is not None and definition.id is not None:
                needs.cohorts.setdefault(definition.table.lower(), set()).add(definition.id)
        return needs


@dataclass(frozen=True)
class Extent:
    # By table, the CDM's columns that the warehouse has and the copy lacks.
    left_out: dict[str, list[str]]
    cohorts: dict[str, list[int]]
    # Where only some people were copied: the drugs of which each has one, or a descendant.
    drugs: list[int] | None

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    def lacks(self, needs: Demand) -> Iterator[str]:
        for table, columns in sorted(needs.columns.items()):
            if lacking := sorted(columns.intersection(self.left_out.get(table, ()))):
                yield f"{', '.join(lacking)} of {table}"
        for table, ids in sorted(needs.cohorts.items()):
            for number in sorted(ids.difference(self.cohorts.get(table, ()))):
                yield f"cohort {number} of {table}"


def extent_of(cdm: Cdm) -> Extent | None:
    """None unless the CDM is a copy."""
    if cdm.columns(EXTENT_TABLE) is None:
        return None
    try:
        [row] = cdm.select(f"SELECT extent FROM {EXTENT_TABLE}").to_pylist()
        return Extent(**json.loads(row["extent"]))
    except (ValueError, TypeError):
        raise InputError(
            f"The table {EXTENT_TABLE} of {cdm.name} was changed, or written by a later release, "
            "so what the copy lacks is unknown. Copy the CDM again with `ohdsi-lite load`."
        ) from None


def cut_remarks(cdm: Cdm) -> list[str]:
    extent = extent_of(cdm)
    return [
        "This copy of the CDM holds only the people with certain drugs. Counts of its people, "
        "records and cohorts are of those people, and not of the whole database."
    ] * bool(extent and extent.drugs)

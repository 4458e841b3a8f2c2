"""The statements that a copy sends. Each is a plain SELECT, which SQLAlchemy words for the server.

Whole numbers are written into the text, since servers limit the parameters of a statement.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from ohdsi_lite.cdm.schema import column_type
from ohdsi_lite.cdm.warehouse.reaching import Listed

PART_ROWS = 1_000_000
# Without an index on the key, each part costs the server a scan of the table.
MAX_PARTS = 32
_KEYS = ("person_id", "subject_id", "concept_id", "ancestor_concept_id", "concept_id_1")
_MOST_IN_A_LIST = 1_000  # Oracle's limit
_PRIME = 9_973

Condition = sa.ColumnElement[bool]


@dataclass(frozen=True)
class Wanted:
    """The columns and rows to copy of one table."""

    table: Listed
    names: Sequence[str]
    conditions: Sequence[Condition] = ()

    def census(self) -> sa.Select[Any]:
        """The number of rows, the key's range, and figures that move when ids or dates do."""
        columns, key = self.table.columns, self._key
        ranged = [key] * bool(key) + [n for n in self.names if column_type(n) == "DATE"]
        return self._select(
            _total(_number(1)),
            *(end(columns[name]) for name in ranged for end in (sa.func.min, sa.func.max)),
            *(_total(columns[n] % _number(_PRIME)) for n in self.names if self._is_whole(n)),
        )

    def parts(self, census: Sequence[Any]) -> list[sa.Select[Any]]:
        """Equal ranges of the key. The outer ones are open, so that every row is in just one."""
        whole = self._select(*(self.table.columns[name] for name in self.names))
        count = min(-(-int(census[0] or 0) // PART_ROWS), MAX_PARTS)
        if count < 2 or not self._key or not all(isinstance(e, int | Decimal) for e in census[1:3]):
            return [whole]
        key, (low, high) = self.table.columns[self._key], map(int, census[1:3])
        edges = sorted({low + (high - low) * step // count for step in range(1, count)})
        return [
            whole.where(key.is_(None) | (key < _number(edges[0]))),
            *(whole.where(key >= _number(a), key < _number(b)) for a, b in pairwise(edges)),
            whole.where(key >= _number(edges[-1])),
        ]

    @property
    def _key(self) -> str:
        return next((name for name in _KEYS if name in self.names and self._is_whole(name)), "")

    def _is_whole(self, name: str) -> bool:
        kind = self.table.types[name]
        is_exact = isinstance(kind, sa.Integer | sa.Numeric) and not isinstance(kind, sa.Float)
        return is_exact and column_type(name) == "BIGINT"

    def _select(self, *values: sa.ColumnElement[Any]) -> sa.Select[Any]:
        return sa.select(*values).select_from(self.table.relation).where(*self.conditions)


def people_with(
    drugs: Iterable[int], records: Sequence[Listed], ancestry: Listed | None
) -> sa.Select[Any]:
    """Whoever has one of the drugs, or a descendant of one, in these tables."""
    selects = []
    for table in records:
        person, drug = table.columns["person_id"], table.columns["drug_concept_id"]
        # Apart, as an OR would keep the server from using an index or a hash join.
        selects.append(sa.select(person.label("taker")).where(among(drug, drugs)))
        if ancestry:
            below = sa.select(ancestry.columns["descendant_concept_id"]).where(
                among(ancestry.columns["ancestor_concept_id"], drugs)
            )
            selects.append(sa.select(person.label("taker")).where(drug.in_(below)))
    takers = sa.union(*(select.correlate(None) for select in selects)).subquery("takers")
    return sa.select(takers.c.taker)


def among(column: sa.ColumnElement[Any], ids: Iterable[int]) -> Condition:
    listed, most = [_number(each) for each in sorted(ids)], _MOST_IN_A_LIST
    return sa.or_(*(column.in_(listed[at : at + most]) for at in range(0, len(listed), most)))


def _number(value: int) -> sa.ColumnElement[int]:
    return sa.literal_column(f"{value:d}")


def _total(value: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """SQL Server's own count, and its sum of integers, overflow at two billion."""
    return sa.func.sum(sa.cast(value, sa.BigInteger))

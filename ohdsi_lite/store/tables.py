"""Gathering rows from many questions into named tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

_BATCH_BYTES = 64_000_000

Tables = dict[str, pd.DataFrame]
# For rows that are only passed on: pandas would cost more than all that is done with them.
ArrowTables = dict[str, pa.Table]
Record = dict[str, Any]


@dataclass(frozen=True)
class ArrayRows:
    """Rows as arrays of one length. `same` has the columns that hold one value throughout."""

    arrays: Mapping[str, NDArray[Any]]
    same: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values()), ()))


# Records and arrays are far cheaper than a frame for the rows that one question gives.
Rows: TypeAlias = pd.DataFrame | pa.Table | list[Record] | ArrayRows


def records(frame: pd.DataFrame) -> list[Record]:
    """With Python's own types, and None where a value is missing."""
    return pa.Table.from_pandas(frame, preserve_index=False).to_pylist()


class TableBuilder:
    def __init__(self) -> None:
        self._parts: dict[str, list[Rows]] = defaultdict(list)

    def add(self, tables: Mapping[str, Rows], **keys: Any) -> None:
        """Append rows, with `keys` as further columns."""
        for name, rows in tables.items():
            if len(rows) > 0:
                self._parts[name].append(_keyed(rows, keys) if keys else rows)

    def build(self) -> Tables:
        return {name: frame_of(_stack(parts)) for name, parts in self._parts.items()}

    def as_arrow(self) -> ArrowTables:
        return {name: _stack(parts) for name, parts in self._parts.items()}


def frame_of(table: pa.Table) -> pd.DataFrame:
    return table.to_pandas(ignore_metadata=True, use_threads=False)


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """Each is an Arrow array, or one value for all rows."""
    for name, values in columns.items():
        column = values if isinstance(values, pa.Array) else pa.repeat(values, len(table))
        place = table.schema.get_field_index(name)
        table = (
            table.append_column(name, column)
            if place < 0
            else table.set_column(place, name, column)
        )
    return table


def in_batches(parts: Iterable[ArrowTables]) -> Iterator[ArrowTables]:
    """The same rows in fewer parts. A store takes a large part far faster than many small ones."""
    waiting, size = TableBuilder(), 0
    for part in parts:
        waiting.add(part)
        if (size := size + sum(rows.nbytes for rows in part.values())) > _BATCH_BYTES:
            yield waiting.as_arrow()
            waiting, size = TableBuilder(), 0
    yield waiting.as_arrow()


def _keyed(rows: Rows, keys: Record) -> Rows:
    if isinstance(rows, ArrayRows):
        return ArrayRows(rows.arrays, {**rows.same, **keys})
    if isinstance(rows, pa.Table):
        return with_columns(rows, **keys)
    return [keys | record for record in rows] if isinstance(rows, list) else rows.assign(**keys)


def _stack(parts: list[Any]) -> pa.Table:
    tables: list[pa.Table] = []
    for kind, run in groupby(parts, type):
        if kind is ArrayRows:
            tables.append(_joined(list(run)))
        elif kind is list:
            tables.append(arrow_of(pd.DataFrame([record for rows in run for record in rows])))
        else:
            tables += map(arrow_of, run)
    # Arrow, unlike pandas, lets a column that is empty in one part take its type from another.
    return pa.concat_tables(tables, promote_options="permissive")


def arrow_of(frame: pd.DataFrame | pa.Table) -> pa.Table:
    """Only pandas's own types need the description that takes most of a small frame's time."""
    if isinstance(frame, pa.Table):
        return frame
    columns = dict(frame.items())
    if not all(type(name) is str and isinstance(c.dtype, np.dtype) for name, c in columns.items()):
        return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    return pa.table({name: pa.array(c.to_numpy(), from_pandas=True) for name, c in columns.items()})


def _joined(parts: list[ArrayRows]) -> pa.Table:
    """They all have the same columns."""
    first, owner = parts[0], np.arange(len(parts)).repeat([len(part) for part in parts])
    arrays = {name: np.concatenate([part.arrays[name] for part in parts]) for name in first.arrays}
    same = {name: pa.array([part.same[name] for part in parts]).take(owner) for name in first.same}
    return pa.table({name: pa.array(a, from_pandas=True) for name, a in arrays.items()} | same)

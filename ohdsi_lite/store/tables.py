"""Gathering rows from many questions into named tables."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

Tables = dict[str, pd.DataFrame]
Record = dict[str, Any]
# Records are far cheaper than a frame for the few rows that one question gives.
Rows: TypeAlias = pd.DataFrame | list[Record]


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
                keyed = [keys | r for r in rows] if isinstance(rows, list) else rows.assign(**keys)
                self._parts[name].append(keyed)

    def build(self) -> Tables:
        return {name: _stack(parts) for name, parts in self._parts.items()}


def _stack(parts: list[Rows]) -> pd.DataFrame:
    frames: list[pd.DataFrame] = []
    for are_records, run in groupby(parts, lambda rows: isinstance(rows, list)):
        if are_records:
            frames.append(pd.DataFrame([record for rows in run for record in rows]))
        else:
            frames.extend(run)
    # Arrow, unlike pandas, lets a column that is empty in one part take its type from another.
    tables = [pa.Table.from_pandas(f, preserve_index=False, nthreads=1) for f in frames]
    stacked = pa.concat_tables(tables, promote_options="permissive")
    return stacked.to_pandas(ignore_metadata=True, use_threads=False)

"""The rows of a results table that belong to one analysis, comparison or question."""

from typing import Protocol

import pandas as pd

from ohdsi_lite.core import Integers

SHARED = ""  # the question_id of a row that holds for all outcomes


class NamedTables(Protocol):
    def __getitem__(self, name: str, /) -> pd.DataFrame: ...


class Lookup:
    def __init__(self, results: NamedTables) -> None:
        self._results = results
        self._positions: dict[tuple[str, ...], dict[object, Integers]] = {}

    def __call__(self, name: str, /, **keys: str) -> pd.DataFrame:
        table = self._results[name]
        if not keys:
            return table
        if (name, *keys) not in self._positions:
            groups = table[list(keys)].fillna(SHARED).groupby(list(keys), sort=False)
            self._positions[name, *keys] = groups.indices
        values = tuple(keys.values())
        key = values if len(values) > 1 else values[0]
        return table.iloc[self._positions[name, *keys].get(key, [])]

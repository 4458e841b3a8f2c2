"""The rows of a results table that belong to one analysis, comparison or question."""

from typing import Any, Protocol

import numpy as np
import pandas as pd

from ohdsi_lite.core import Integers

SHARED = ""  # the question_id of a row that holds for all outcomes


class NamedTables(Protocol):
    def __getitem__(self, name: str, /) -> pd.DataFrame: ...


class Lookup:
    def __init__(self, results: NamedTables) -> None:
        self._results = results
        self._positions: dict[tuple[str, ...], dict[object, Integers]] = {}
        self._tuples: dict[str, list[Any]] = {}

    def __call__(self, name: str, /, **keys: str) -> pd.DataFrame:
        table = self._results[name]
        return table.iloc[self._places(name, keys)] if keys else table

    def tuples(self, name: str, /, **keys: str) -> list[Any]:
        """The same rows as named tuples. pandas would make a class for them at each call."""
        if name not in self._tuples:
            self._tuples[name] = list(self._results[name].itertuples())
        return [self._tuples[name][place] for place in self._places(name, keys)]

    def _places(self, name: str, keys: dict[str, str]) -> Integers:
        if (name, *keys) not in self._positions:
            groups = self._results[name][list(keys)].fillna(SHARED).groupby(list(keys), sort=False)
            self._positions[name, *keys] = groups.indices
        values = tuple(keys.values())
        key = values if len(values) > 1 else values[0]
        return self._positions[name, *keys].get(key, np.empty(0, np.int64))

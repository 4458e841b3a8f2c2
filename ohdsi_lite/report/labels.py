"""Cohorts' labels, which people are shown in place of names. Stored tables and JSON keep names."""

import json
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from ohdsi_lite.report.lookup import Lookup, NamedTables

_NAMING_COLUMNS = {
    "estimate": ("target", "comparator", "nesting", "outcome", "subgroup"),
    "interaction": ("subgroup", "reference"),
    "positive_control": ("outcome",),
    "benchmark_pair": ("target", "outcome"),
    "cohort": ("cohort",),
}


def cohort_labels(protocol: Mapping[str, Any], table: str = "cohorts") -> dict[str, str]:
    """By name, for those that have one. A label that two cohorts share gains the name."""
    shown = {name: each.get("label", name) for name, each in protocol.get(table, {}).items()}
    times = Counter(shown.values())
    return {
        name: label + f" ({name})" * (times[label] > 1)
        for name, label in shown.items()
        if label != name
    }


def labelled(results: NamedTables) -> Lookup:
    return Lookup(_Labelled(results))


class _Labelled:
    def __init__(self, results: NamedTables) -> None:
        self._results = results
        self._done: dict[str, pd.DataFrame] = {}

    @cached_property
    def _labels(self) -> dict[str, dict[str, str]]:
        protocols = self._results["study"].protocol
        protocol = json.loads(protocols.iloc[0]) if len(protocols) else {}
        return {table: cohort_labels(protocol, table) for table in ("cohorts", "subgroups")}

    def __getitem__(self, name: str, /) -> pd.DataFrame:
        if name not in _NAMING_COLUMNS or not any(self._labels.values()):
            return self._results[name]
        if name not in self._done:
            self._done[name] = table = self._results[name].copy()
            for column in _NAMING_COLUMNS[name]:
                kind = "subgroups" if column in ("subgroup", "reference") else "cohorts"
                labels = table[column].map(self._labels[kind])
                table[column] = table[column].mask(labels.notna(), labels)
        return self._done[name]

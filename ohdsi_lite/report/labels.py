"""Cohorts' labels, which people are shown in place of names. Stored tables and JSON keep names."""

import json
import re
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
    "incidence_definition": ("target_name", "outcome_name", "excluded_cohort"),
}
_SENTENCES = {
    "notice": ("message",),
    "prediction": ("description", "reason"),
    "prediction_attrition": ("description",),
    "prediction_predictor": ("description",),
}


def cohort_labels(protocol: Mapping[str, Any], table: str = "cohorts") -> dict[str, str]:
    """By name, where it differs. Without a label, underscores become spaces.

    A label that two cohorts share gains the name.
    """
    shown = {
        name: each.get("label") or re.sub(r"(?<=[^\W_])_(?=[^\W_])", " ", name)
        for name, each in protocol.get(table, {}).items()
    }
    times = Counter(shown.values())
    return {
        name: label + f" ({name})" * (times[label] > 1)
        for name, label in shown.items()
        if label != name
    }


def in_words(sentence: str, labels: Mapping[str, str]) -> str:
    """A key that is quoted, or part of a setting's path, is there to be typed, and stays."""
    key = r"""(?<![\w.`'"“/])[^\W_]+(?:_[^\W_]+)+(?!\w|[./]\w| =)"""
    return re.sub(key, lambda found: labels.get(found[0], found[0]), sentence)


def with_names(rows: pd.DataFrame, estimates: pd.DataFrame) -> pd.DataFrame:
    """A table of results, with the cohorts that its `exposure_id` and `question_id` stand for."""
    if "exposure_id" not in rows:
        return rows
    named, at = rows.copy(), rows.columns.get_loc("question_id") + 1
    # A positive control that could not be made has no estimate, but its arms have others.
    for id_, roles in (
        ("question_id", ["outcome", "subgroup"]),
        ("exposure_id", ["nesting", "comparator", "target"]),
    ):
        keys = ["analysis", id_]
        found = rows[keys].merge(estimates[keys + roles].drop_duplicates(keys), "left", keys)
        for role in (role for role in roles if role not in rows):
            named.insert(at, role, found[role].where(found[role].notna(), None).to_numpy())
    return named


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
        if name not in (*_NAMING_COLUMNS, *_SENTENCES) or not any(self._labels.values()):
            return self._results[name]
        if name not in self._done:
            self._done[name] = table = self._results[name].copy()
            for column in _NAMING_COLUMNS.get(name, ()):
                kind = "subgroups" if column in ("subgroup", "reference") else "cohorts"
                labels = table[column].map(self._labels[kind])
                table[column] = table[column].mask(labels.notna(), labels)
            for column in _SENTENCES.get(name, ()):
                table[column] = table[column].map(self._in_words, na_action="ignore")
        return self._done[name]

    def _in_words(self, sentence: str) -> str:
        return in_words(sentence, self._labels["cohorts"] | self._labels["subgroups"])

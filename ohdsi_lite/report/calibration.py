"""The report on a table of estimates that were calibrated without a study."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from ohdsi_lite.report.answers import Interval
from ohdsi_lite.report.bias import Bias
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.report.page import Page
from ohdsi_lite.store.results_schema import metadata
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.version import __version__

_ONLY = "only"


class Section(NamedTuple):
    name: str
    warnings: list[str]
    bias: Bias
    numbers: dict[str, int]
    questions: list[tuple[Any, Interval, Interval]]


def calibration_page(
    source: str, fingerprint: str, analyses: Sequence[tuple[str, Tables, list[str]]]
) -> Page:
    """Each analysis is a name, what it has of the results' tables, and its warnings."""
    sections = []
    for name, tables, warnings in analyses:
        rows = Lookup(_as_stored(tables))
        asked = rows("estimate")[rows("estimate").true_rr.isna()]
        numbers = {id_: number for number, id_ in enumerate(asked.question_id, 1)}
        questions = [
            (row, Interval.of(row), Interval.of(row, "cal_")) for row in asked.itertuples()
        ]
        sections.append(Section(name, warnings, Bias(rows, _ONLY, _ONLY), numbers, questions))
    return Page(
        "calibration.html",
        source=source,
        fingerprint=fingerprint,
        sections=sections,
        version=__version__,
    )


def _as_stored(tables: Tables) -> Tables:
    stored = {}
    for name in Bias.TABLES:
        columns = metadata.tables[name].columns
        frame = tables.get(name, pd.DataFrame()).reindex(columns=columns.keys())
        for column in columns:
            if column.type.python_type in (str, bool):
                cells = frame[column.name].astype(object)
                frame[column.name] = cells.where(cells.notna(), None)
        stored[name] = frame.assign(analysis=_ONLY, control_set=_ONLY)
    stored["estimate"]["overridden"] = False
    return stored

"""The results store. Only declared columns get into it, and no effect of a blinded question."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
import sqlalchemy as sa

from ohdsi_lite.core import EstimateKey
from ohdsi_lite.errors import InputError
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.store import database
from ohdsi_lite.store.columns import Discloses
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.tables import Tables

_KEYS = ["analysis", "question_id", "look"]


class Results:
    """The tables of `results_schema`, by name, with rows in the order of the study file."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._read: dict[str, pd.DataFrame] = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._read:
            self._read[name] = database.read(self._connection, metadata.tables[name])
        return self._read[name]

    def of_exposures(self, name: str, ids: Collection[str]) -> pd.DataFrame:
        """Those rows of a table, which is not read whole."""
        return database.read(self._connection, metadata.tables[name], exposure_id=ids)

    def select(self, sql: str) -> pa.Table:
        return database.select(self._connection, sql)


def new_results(path: Path) -> AbstractContextManager[sa.Connection]:
    """A results store to fill. The last one's reports go, so that none can pass for its own."""
    folder = OutputFolder(path.parent)
    reports = folder.report, folder.masked_report, *folder.comparison_reports
    return database.new_store(path, "results", metadata, *reports)


@contextmanager
def open_results(folder: Path) -> Iterator[Results]:
    path = OutputFolder(folder).results
    if not path.is_file():
        raise InputError(
            f"{folder} holds no results. Name the folder that `ohdsi-lite run` wrote with --out, "
            "and let the run finish."
        )
    with database.open_store(path, "results", read_only=True) as connection:
        yield Results(connection)


class LeakError(Exception):
    """A bug would have released something that must stay private."""


def write_results(
    path: Path,
    tables: Tables,
    *,
    site: str,
    protocol_hash: str,
    revealed: Collection[EstimateKey],
    more: Iterable[Tables] = (),
) -> None:
    """`revealed` lists each estimate whose effect may be shown. `more` has rows that come later."""
    with new_results(path) as connection:
        for name, frame in (each for part in chain([tables], more) for each in part.items()):
            _inspect(name, frame, revealed)
            labelled = frame.assign(site=site, protocol_hash=protocol_hash)
            database.insert(connection, metadata.tables[name], labelled)


def _inspect(name: str, frame: pd.DataFrame, revealed: Collection[EstimateKey]) -> None:
    if name not in metadata.tables:
        raise LeakError(f"the table {name} is not declared")
    declared = metadata.tables[name].columns
    if undeclared := [column for column in frame.columns if column not in declared]:
        raise LeakError(f"{name} has undeclared columns: {undeclared}")
    effects = [c for c in frame.columns if declared[c].info["discloses"] is Discloses.EFFECT]
    if effects:
        telling = frame.loc[frame[effects].notna().any(axis=1), frame.columns.isin(_KEYS)]
        if blinded := set(EstimateKey.of_rows(telling.drop_duplicates())).difference(revealed):
            raise LeakError(f"{name} holds effects of blinded questions: {blinded}")

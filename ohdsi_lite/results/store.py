"""The results store. Only declared columns get into it, and no effect of a blinded question."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from ohdsi_lite.core import EstimateKey
from ohdsi_lite.errors import InputError
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.store import database
from ohdsi_lite.store.columns import Discloses
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.tables import ArrowTables, Tables, arrow_of, frame_of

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


def new_results(path: Path, kept: Collection[str] = ()) -> AbstractContextManager[sa.Connection]:
    """A results store to fill. The last one's reports go, so that none can pass for its own."""
    folder = OutputFolder(path.parent)
    reports = folder.report, folder.masked_report, *folder.comparison_reports
    return database.new_store(path, "results", metadata, *reports, kept=kept)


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
    more: Iterable[ArrowTables] = (),
    kept: Collection[str] = (),
) -> None:
    """`revealed` lists each estimate whose effect may be shown. `more` has rows that come later.

    The `kept` tables stay as they are in the results at `path`, whatever is given for them.
    """
    if telling := [name for name in kept if can_tell_effects(name)]:
        raise LeakError(f"these tables would be kept without inspection: {telling}")
    with new_results(path, kept) as connection:
        for name, given in (each for part in chain([tables], more) for each in part.items()):
            if name in kept:
                continue
            _inspect(name, rows := arrow_of(given), revealed)
            table = metadata.tables[name]
            database.insert(connection, table, rows, site=site, protocol_hash=protocol_hash)


def can_tell_effects(table: str) -> bool:
    return bool(_effect_columns(table))


def _effect_columns(table: str) -> list[str]:
    columns = metadata.tables[table].columns
    return [column.name for column in columns if column.info["discloses"] is Discloses.EFFECT]


def _inspect(name: str, rows: pa.Table, revealed: Collection[EstimateKey]) -> None:
    if name not in metadata.tables:
        raise LeakError(f"the table {name} is not declared")
    declared, given = metadata.tables[name].columns, rows.column_names
    if undeclared := [column for column in given if column not in declared]:
        raise LeakError(f"{name} has undeclared columns: {undeclared}")
    filled = [rows[column].is_valid() for column in _effect_columns(name) if column in given]
    if filled and len(rows):
        keys = [key for key in _KEYS if key in given]
        telling = rows.select(keys).filter(reduce(pc.or_, filled))
        distinct = frame_of(telling.group_by(keys, use_threads=False).aggregate([]))
        if blinded := set(EstimateKey.of_rows(distinct)).difference(revealed):
            raise LeakError(f"{name} holds effects of blinded questions: {blinded}")

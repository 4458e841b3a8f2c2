"""Reading a study's results."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
import sqlalchemy as sa

from ohdsi_lite.errors import InputError
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.store import database
from ohdsi_lite.store.folder import OutputFolder


class Results:
    """The tables of `results_schema`, by name, with rows in the order of the study file."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._read: dict[str, pd.DataFrame] = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._read:
            self._read[name] = database.read(self._connection, metadata.tables[name])
        return self._read[name]

    def select(self, sql: str) -> pa.Table:
        return database.select(self._connection, sql)


def new_results(path: Path) -> AbstractContextManager[sa.Connection]:
    """A results store to fill. Should its report never be written, the last cannot pass for it."""
    return database.new_store(path, "results", OutputFolder(path.parent).report)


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

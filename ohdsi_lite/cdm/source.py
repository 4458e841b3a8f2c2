"""The one door to the CDM: templates go in, Arrow comes out, and nothing is written to it."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa

from ohdsi_lite.cdm.connection import Connection, connect, first_line
from ohdsi_lite.cdm.locate import Source, locate
from ohdsi_lite.cdm.schema import REQUIRED_TABLES, TABLES, column_type
from ohdsi_lite.cdm.templates import render
from ohdsi_lite.cdm.user_query import run_select
from ohdsi_lite.errors import InputError

BATCH_ROWS = 500_000


@contextmanager
def open_cdm(source: str, *, threads: int, scratch: Path) -> Iterator["Cdm"]:
    """Opens a CDM for reading. Whatever goes into `scratch` is removed on closing."""
    scratch.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".cdm-", dir=scratch) as name:
        folder = Path(name).resolve()
        with connect(threads, folder / "spill") as connection:
            located = locate(source, connection, folder)
            if faults := _structure_faults(located, connection):
                raise InputError(faults)
            yield Cdm(located, connection, threads, folder)


class Cdm:
    """Templates see every table and column of `schema.TABLES`; absent ones are empty.

    For use by one thread at a time.
    """

    def __init__(self, source: Source, connection: Connection, threads: int, scratch: Path) -> None:
        self.name = source.name
        self._source = source
        self._connection = connection
        self._threads = threads
        self._scratch = scratch

    @cached_property
    def filled(self) -> frozenset[str]:
        """The tables that have rows. Values are parsed on first use, which `select` is spared."""
        faults = []
        filled = set()
        for name in TABLES:
            try:
                with _reading(f"The table {name}"):
                    self._connection.execute(f"CREATE OR REPLACE VIEW {name} AS {self._view(name)}")
                    if self._connection.execute(f"SELECT 1 FROM {name} LIMIT 1").fetchall():
                        filled.add(name)
                    elif name in REQUIRED_TABLES:
                        faults.append(f"The table {name} has no rows. Export it again.")
            except InputError as error:
                faults += error.faults
        if faults:
            raise InputError(faults)
        return frozenset(filled)

    def fingerprint(self) -> str:
        """Follows the content that we read, and not its format or order."""
        digest = hashlib.sha256()
        for name in sorted(self.filled):
            # Hashing twice keeps the sum from being linear in the last column.
            row_hash = f"hash(hash({', '.join(TABLES[name].all)}))"
            with _reading(f"The table {name}"):
                found = self._connection.execute(f"SELECT count(*), sum({row_hash}) FROM {name}")
                digest.update(f"{name} {found.fetchall()}\n".encode())
        return digest.hexdigest()

    def select(self, sql: str) -> pa.Table:
        """Runs a user's single SELECT over all the tables and columns of the source."""
        return run_select(self._source, sql, self._threads, self._scratch)

    def fetch(self, template: str, **values: Any) -> pa.Table:
        with _reading("The CDM"):
            return self._connection.execute(self._sql(template, values)).to_arrow_table()

    def stream(self, template: str, **values: Any) -> Iterator[pa.RecordBatch]:
        """The result in batches. Read them all before the next query."""
        with _reading("The CDM"):
            result = self._connection.execute(self._sql(template, values))
            yield from result.to_arrow_reader(BATCH_ROWS)

    @contextmanager
    def uploaded(self, name: str, rows: pa.Table) -> Iterator[None]:
        """Gives templates a table of ours, so that no value has to be written into SQL."""
        self._connection.register("upload", rows)
        with self._temporary(name, "SELECT * FROM upload"):
            self._connection.unregister("upload")
            yield

    @contextmanager
    def staged(self, name: str, template: str, **values: Any) -> Iterator[None]:
        """Keeps a template's result as a table that other templates can read."""
        with self._temporary(name, self._sql(template, values)):
            yield

    @contextmanager
    def _temporary(self, name: str, query: str) -> Iterator[None]:
        with _reading("The CDM"):
            self._connection.execute(f"CREATE TEMPORARY TABLE {name} AS {query}")
        try:
            yield
        finally:
            self._connection.execute(f"DROP TABLE {name}")

    def _sql(self, template: str, values: Mapping[str, Any]) -> str:
        return render(template, filled=self.filled, **values)

    def _view(self, name: str) -> str:
        columns = TABLES[name].all
        if table := self._source.tables.get(name):
            return table.typed(self._connection, columns, self._scratch / f"{name}.typed")
        nulls = ", ".join(f"CAST(NULL AS {column_type(column)}) AS {column}" for column in columns)
        return f"SELECT {nulls} WHERE false"


@contextmanager
def _reading(subject: str) -> Iterator[None]:
    """Damage inside a file shows only when a query reaches it."""
    try:
        yield
    except (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException):
        raise  # Faults in our own SQL.
    except RuntimeError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):  # DuckDB's way of reporting Ctrl-C.
            raise KeyboardInterrupt from error
        raise
    except (duckdb.Error, OSError) as error:
        raise InputError(
            f"{subject} could not be read ({first_line(error)}). Check that its files are whole, "
            "and that there is free memory and disk."
        ) from error


def _structure_faults(source: Source, connection: Connection) -> list[str]:
    faults = [
        f"The CDM {source.name} has no {name} table. Add it, or check the path of the CDM."
        for name in REQUIRED_TABLES
        if name not in source.tables
    ]
    for name, expected in TABLES.items():
        if table := source.tables.get(name):
            try:
                columns = table.columns(connection)
            except InputError as error:
                faults += error.faults
                continue
            if missing := [column for column in expected.required if column not in columns]:
                faults.append(
                    f"{table.label} lacks {', '.join(missing)}. "
                    "Export it with the columns of CDM 5.3 or 5.4."
                )
    return faults

"""DuckDB, over a DuckDB file or over Parquet and CSV files."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from ohdsi_lite.cdm.connection import Connection, first_line
from ohdsi_lite.cdm.engines.contract import BATCH_ROWS, Engine
from ohdsi_lite.cdm.files.locate import Source
from ohdsi_lite.cdm.files.tables import SOURCE_CATALOG, DatabaseTable, Table, no_rows
from ohdsi_lite.cdm.user_query import run_select
from ohdsi_lite.errors import InputError


class DuckDb(Engine):
    dialect = "duckdb"

    def __init__(self, source: Source, connection: Connection, threads: int, scratch: Path) -> None:
        self.name = source.name
        self.watch = source.watch
        self._source = source
        self._connection = connection
        self._threads = threads
        self._scratch = scratch
        self._typed: dict[tuple[str, ...], str] = {}

    def columns(self, table: str) -> Collection[str] | None:
        found = self._find(table)
        return found.columns(self._connection) if found else None

    def label(self, table: str) -> str:
        found = self._find(table)
        return found.label if found else table

    def define(self, name: str, table: str, columns: Sequence[str]) -> None:
        key = (table, *columns)
        with _reading(f"The table {table}"):
            if key not in self._typed:
                found, copy = self._find(table), self._scratch / f"{len(self._typed)}.typed"
                query = found.typed(self._connection, columns, copy) if found else no_rows(columns)
                self._typed[key] = query
            self._connection.execute(f"CREATE OR REPLACE VIEW {name} AS {self._typed[key]}")

    def create(self, name: str, sql: str) -> None:
        with _reading("The CDM"):
            self._connection.execute(f"CREATE TEMPORARY TABLE {name} AS {sql}")

    def upload(self, name: str, rows: pa.Table) -> None:
        self._connection.register("upload", rows)
        self.create(name, "SELECT * FROM upload")
        self._connection.unregister("upload")

    def drop(self, name: str) -> None:
        self._connection.execute(f"DROP TABLE {name}")

    def fetch(self, sql: str) -> pa.Table:
        with _reading("The CDM"):
            return self._connection.execute(sql).to_arrow_table()

    def stream(self, sql: str) -> Iterator[pa.RecordBatch]:
        with _reading("The CDM"):
            yield from self._connection.execute(sql).to_arrow_reader(BATCH_ROWS)

    def digest(self, sql: str) -> str:
        # Hashing twice keeps the sum from being linear in the last column.
        summary = f"SELECT count(*), sum(hash(hash(*COLUMNS(*)))) FROM ({sql}\n)"
        with _reading("The CDM"):
            return str(self._connection.execute(summary).fetchall())

    def select(self, sql: str) -> pa.Table:
        return run_select(self._source, sql, self._threads, self._scratch)

    def _find(self, table: str) -> Table | None:
        """Files have no schemas, so there a table's own name decides."""
        schema, _, name = table.lower().rpartition(".")
        if not schema or not self._source.database:
            listed = self._source.tables.get(name)
            self.watch.add(listed.files if listed else ())
            return listed
        found = self._connection.execute(
            "SELECT 1 FROM information_schema.tables "
            "WHERE table_catalog = ? AND lower(table_schema) = ? AND lower(table_name) = ?",
            [SOURCE_CATALOG, schema, name],
        ).fetchall()
        label = f"{self._source.database.name}, table {table}"
        return DatabaseTable(label, schema, name) if found else None


@contextmanager
def _reading(subject: str) -> Iterator[None]:
    """Damage inside a file shows only when a query reaches it."""
    try:
        yield
    except (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException):
        raise  # Faults in the SQL.
    except RuntimeError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):  # DuckDB's way of reporting Ctrl-C.
            raise KeyboardInterrupt from error
        raise
    except (duckdb.Error, OSError) as error:
        raise InputError(
            f"{subject} could not be read ({first_line(error)}). Check that its files are whole, "
            "and that there is free memory and disk."
        ) from error

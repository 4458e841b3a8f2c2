"""DuckDB, over a DuckDB file or over Parquet and CSV files."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa

from ohdsi_lite.cdm.connection import Connection, connect, file_pattern, first_line, identifier
from ohdsi_lite.cdm.engines.contract import BATCH_ROWS, Engine
from ohdsi_lite.cdm.files.csv_table import CsvTable
from ohdsi_lite.cdm.files.locate import Source, attach
from ohdsi_lite.cdm.files.tables import SOURCE_CATALOG, DatabaseTable, ParquetTable, Table, no_rows
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import short_digest

GENERATORS = ("generate_series", "range", "unnest")


class DuckDb(Engine):
    def __init__(self, source: Source, connection: Connection, threads: int, scratch: Path) -> None:
        self.name = source.name
        self.watch = source.watch
        self._source = source
        self._connection = connection
        self._threads = threads
        self._scratch = scratch
        self._typed: dict[tuple[str, ...], str] = {}
        self._kept: dict[str, Path] = {}

    def stamp(self, table: str) -> str | None:
        return self._source.stamp(table)

    def keep_parsed(self, tables: Collection[str], folder: Path) -> None:
        self._kept = dict.fromkeys(tables, folder)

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
                self._typed[key] = self._typed_query(table, columns)
            self._connection.execute(f"CREATE OR REPLACE VIEW {name} AS {self._typed[key]}")

    def _typed_query(self, table: str, columns: Sequence[str]) -> str:
        found, copy = self._find(table), self._scratch / f"{len(self._typed)}.typed"
        if found is None:
            return no_rows(columns)
        if table not in self._kept:
            return found.typed(self._connection, columns, copy)
        kept = self._kept[table] / f"{table}-{short_digest(columns)}.parquet"
        if not kept.exists():
            query = found.typed(self._connection, columns, copy)
            if not copy.exists() or self.watch.changed():
                return query
            copy.chmod(0o600)
            copy.replace(kept)
        return f"SELECT * FROM {ParquetTable(found.label, (kept,)).relation()}"

    def narrow(self, name: str, sql: str) -> None:
        self._connection.execute(f"CREATE OR REPLACE VIEW {name} AS {sql}")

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


def run_select(source: Source, sql: str, threads: int, scratch: Path) -> pa.Table:
    with TemporaryDirectory(dir=scratch) as folder, connect(threads, Path(folder)) as connection:
        try:
            _check_only_reads(connection, sql)
            _expose(connection, source, sql, Path(folder))
            return connection.execute(sql).to_arrow_table()
        except duckdb.CatalogException as error:
            problem, tables = first_line(error), ", ".join(sorted(source.tables))
            raise InputError(f"The query failed: {problem} The CDM has: {tables}.") from error
        except duckdb.PermissionException as error:
            raise InputError("The query may read only the CDM's tables, by name.") from error
        except duckdb.Error as error:
            raise InputError(f"The query failed: {error}") from error


def tables_read(sql: str) -> tuple[str, set[str]]:
    """A SELECT that reads only tables with bare names, without its semicolon, and those names."""
    with _parser(os.getpid()).cursor() as parser:
        tables = _check_only_reads(parser, sql)
    for parts in tables:
        if not re.fullmatch(r"\w+", name := ".".join(filter(None, parts))):
            raise InputError(f"The query may read only the CDM's tables, by bare name: not {name}.")
    encoded = sql.encode()  # DuckDB counts bytes.
    ends = [start for start, _ in duckdb.tokenize(sql) if encoded[start : start + 1] == b";"]
    for end in ends:
        encoded = encoded[:end] + b" " + encoded[end + 1 :]
    return encoded.decode(), {parts[-1].lower() for parts in tables}


@cache
def _parser(process: int) -> Connection:
    """It holds no data. To open one takes longer than most steps of an ATLAS definition."""
    return connect(1, Path())


def _check_only_reads(connection: Connection, sql: str) -> list[tuple[str, str, str]]:
    """Gives the catalog, schema and name of each table that the query reads."""
    statements = connection.extract_statements(sql)
    if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
        raise InputError("The CDM is only read. Give exactly one SELECT statement.")
    tables = []

    def visit(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("type") == "BASE_TABLE":
            tables.append((node["catalog_name"], node["schema_name"], node["table_name"]))
        # Some table functions change settings or write logs, even inside a SELECT.
        if node.get("type") == "TABLE_FUNCTION":
            name = node["function"]["function_name"]
            if name not in GENERATORS:
                raise InputError(f"The query may read only the CDM's tables, and not {name}().")
        return node

    [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()
    if json.loads(tree, object_hook=visit)["error"]:
        raise InputError("The CDM is only read. Give a plain SELECT statement.")
    return tables


def _expose(connection: Connection, source: Source, sql: str, scratch: Path) -> None:
    """Makes views of the tables that the query mentions, then shuts out every other file."""
    if source.database:
        attach(connection, source.database)
    words = set(re.findall(r"\w+", sql.lower()))
    lists_tables = not words.isdisjoint({"show", "information_schema"})
    files: list[Path] = []
    for number, (name, table) in enumerate(source.tables.items()):
        if name not in words and not lists_tables:
            continue
        columns = table.columns(connection)
        if isinstance(table, CsvTable):
            files.append(scratch / f"{number}.typed")
            query = table.typed(connection, list(columns), files[-1])
        else:
            files.extend(table.files if isinstance(table, ParquetTable) else ())
            listed = ", ".join(f"{each.sql} AS {identifier(key)}" for key, each in columns.items())
            query = f"SELECT {listed} FROM {table.relation()}"
        connection.execute(f"CREATE VIEW {identifier(name)} AS {query}")
    allowed = [spelling for file in files for spelling in (str(file), file_pattern(file))]
    connection.execute("SET allowed_paths = CAST(? AS VARCHAR[])", [allowed])
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")

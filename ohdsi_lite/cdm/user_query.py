"""A user's own SELECT, on a connection of its own that can reach nothing but the CDM."""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa

from ohdsi_lite.cdm.connection import Connection, connect, file_pattern, identifier
from ohdsi_lite.cdm.files.csv_table import CsvTable
from ohdsi_lite.cdm.files.locate import Source, attach
from ohdsi_lite.cdm.files.tables import ParquetTable
from ohdsi_lite.errors import InputError

GENERATORS = ("generate_series", "range", "unnest")


def run_select(source: Source, sql: str, threads: int, scratch: Path) -> pa.Table:
    with TemporaryDirectory(dir=scratch) as folder, connect(threads, Path(folder)) as connection:
        try:
            _check_only_reads(connection, sql)
            _expose(connection, source, sql, Path(folder))
            return connection.execute(sql).to_arrow_table()
        except duckdb.CatalogException as error:
            problem = str(error).split("\n")[0]
            tables = ", ".join(sorted(source.tables))
            raise InputError(f"The query failed: {problem} The CDM has: {tables}.") from error
        except duckdb.PermissionException as error:
            raise InputError("The query may read only the CDM's tables, by name.") from error
        except duckdb.Error as error:
            raise InputError(f"The query failed: {error}") from error


def tables_read(sql: str) -> tuple[str, set[str]]:
    """A SELECT that reads only tables with bare names, without its semicolon, and those names."""
    with connect(1, Path()) as parser:
        tables = _check_only_reads(parser, sql)
    for parts in tables:
        if not re.fullmatch(r"\w+", name := ".".join(filter(None, parts))):
            raise InputError(f"The query may read only the CDM's tables, by bare name: not {name}.")
    encoded = sql.encode()  # DuckDB counts bytes.
    ends = [start for start, _ in duckdb.tokenize(sql) if encoded[start : start + 1] == b";"]
    for end in ends:
        encoded = encoded[:end] + b" " + encoded[end + 1 :]
    return encoded.decode(), {parts[-1].lower() for parts in tables}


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

"""DuckDB connections that stay off the network, and quoting for the text that cannot be bound."""

import glob
from pathlib import Path

import duckdb

Connection = duckdb.DuckDBPyConnection


def connect(threads: int, scratch: Path, memory: int | None = None) -> Connection:
    connection = duckdb.connect(
        config={
            "threads": threads,
            "temp_directory": str(scratch),
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
    )
    # The date of a timestamp must not depend on where the study is run.
    connection.execute("SET TimeZone = 'UTC'")
    # Not by SET, which fails in a notebook that lacks ipywidgets.
    connection.execute("PRAGMA disable_progress_bar")
    if memory:
        connection.execute(f"SET memory_limit = '{memory:d} bytes'")
    return connection


def literal(text: str | Path) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def file_pattern(path: Path) -> str:
    """DuckDB's readers take patterns, so a folder named `cdm[2]` needs escaping."""
    return glob.escape(str(path))


def first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0]

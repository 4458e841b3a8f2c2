"""Turns a CDM's files into one DuckDB file, so that they are parsed once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import duckdb

from ohdsi_lite.cdm.cohorts.build import TABLE_COLUMNS
from ohdsi_lite.cdm.connection import Connection, connect, first_line, identifier, literal
from ohdsi_lite.cdm.files.locate import locate
from ohdsi_lite.cdm.files.tables import Table
from ohdsi_lite.cdm.files.watch import CdmChangedError
from ohdsi_lite.cdm.schema import EXTENT_TABLE, cdm_columns
from ohdsi_lite.cdm.source import open_cdm
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.io.writing import make_private, name_beside


@dataclass(frozen=True)
class Loaded:
    """The `rows` by table, the tables `left_out`, and those `absent` from a warehouse."""

    rows: dict[str, int]
    left_out: list[str]
    absent: list[str] = field(default_factory=list)


def load_files(
    source: str, vocabulary: str | None, out: Path, threads: int, progress: Progress
) -> Loaded:
    """`out` appears whole or not at all, and only its owner may read it."""
    with name_beside(out.resolve()) as folder, writing_to(out):
        make_private(folder)
        aside = folder / "loaded.duckdb"
        with open_cdm(source, threads=threads, scratch=folder, vocabulary=vocabulary):
            pass  # Opening raises what would stop a study, before the long work.
        with connect(threads, folder / "spill") as connection:
            found = locate(source, connection, folder, vocabulary)
            tables = found.tables
            kept = {key: table for key, table in tables.items() if _belongs(key, table, connection)}
            found.watch.add(file for table in kept.values() for file in table.files)
            connection.execute(f"ATTACH {literal(aside)} AS loaded (STORAGE_VERSION 'v1.4.0')")
            try:
                rows = _copy_tables(connection, kept, folder / "typed", progress)
            finally:
                if changed := found.watch.changed():
                    raise CdmChangedError(changed)
        aside.chmod(0o600)
        move_in(aside, out)
    return Loaded(rows, sorted(table.label for key, table in tables.items() if key not in kept))


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except (duckdb.OperationalError, duckdb.FatalException) as error:
        raise InputError(
            f"{out} cannot be written ({first_line(error)}). Check that there is room on its disk."
        ) from None


def _belongs(name: str, table: Table, connection: Connection) -> bool:
    """The CDM's own tables belong, and so do tables of cohorts, and a copy's own account."""
    if name in cdm_columns() or name == EXTENT_TABLE:
        return True
    try:
        return set(TABLE_COLUMNS) <= table.columns(connection).keys()
    except InputError:
        return False


def _copy_tables(
    connection: Connection, tables: dict[str, Table], copy: Path, progress: Progress
) -> dict[str, int]:
    rows, faults = {}, []
    with progress.stage("Loading tables", len(tables)) as advance:
        for name, table in sorted(tables.items()):
            try:
                query = table.typed(connection, list(table.columns(connection)), copy)
                created = connection.execute(f"CREATE TABLE loaded.{identifier(name)} AS {query}")
                [(rows[name],)] = created.fetchall()
            except InputError as error:
                faults += error.faults
            except (duckdb.TransactionException, duckdb.FatalException):
                raise  # The fault is the new file's, and not this table's.
            except duckdb.Error as error:
                faults.append(
                    f"{table.label} could not be loaded ({first_line(error)}). Check that it is "
                    "whole, and that there is free memory and disk."
                )
            copy.unlink(missing_ok=True)
            advance(1)
    if faults:
        raise InputError(faults)
    connection.execute("CHECKPOINT loaded")
    return rows


def move_in(aside: Path, out: Path) -> None:
    """Claims the name first, since renaming would replace a file that appeared meanwhile."""
    try:
        os.close(os.open(out, os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        raise InputError(exists_fault(out)) from None
    aside.replace(out)


def exists_fault(out: Path) -> str:
    return f"--out {out} exists, and is never replaced. Choose another name, or remove it."

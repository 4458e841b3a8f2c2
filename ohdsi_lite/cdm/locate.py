"""Finds the tables in a DuckDB file, a folder or a zip."""

import os
import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import duckdb

from ohdsi_lite.cdm.connection import Connection, first_line, literal
from ohdsi_lite.cdm.csv_table import CsvTable
from ohdsi_lite.cdm.schema import TABLES
from ohdsi_lite.cdm.tables import SOURCE_CATALOG, DatabaseTable, ParquetTable, Table
from ohdsi_lite.errors import InputError

SOURCE_ADVICE = "Give a DuckDB file, or a folder or zip of Parquet or CSV files."
TABLE_FILE = re.compile(r"(.+?)(\.parquet|\.(?:csv|tsv|txt)(?:\.gz)?)")


@dataclass(frozen=True)
class Source:
    name: str
    tables: Mapping[str, Table]
    database: Path | None = None


def locate(source: str, connection: Connection, scratch: Path) -> Source:
    if "://" in source:  # Not repeated in the message: it may hold a password.
        raise InputError(f"The CDM cannot be a URL. {SOURCE_ADVICE}")
    path = Path(source).expanduser().resolve()
    try:
        if not source or not path.exists():
            raise InputError(f"The CDM {source!r} does not exist. {SOURCE_ADVICE}")
        if path.is_dir():
            return Source(path.name, _file_tables(_files_in_folder(path)))
        if path.suffix.lower() == ".zip":
            return Source(path.stem, _file_tables(_files_in_zip(path, scratch)))
    except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise InputError(f"The CDM {source} cannot be read ({error}). {SOURCE_ADVICE}") from error
    attach(connection, path)
    return Source(path.stem, _database_tables(connection, path), path)


def attach(connection: Connection, database: Path) -> None:
    try:
        connection.execute(
            f"ATTACH {literal(database)} AS {SOURCE_CATALOG} (TYPE duckdb, READ_ONLY)"
        )
    except duckdb.Error as error:
        raise InputError(
            f"{database.name} cannot be opened as a DuckDB file ({first_line(error)}). "
            f"Close any program that is writing to it. {SOURCE_ADVICE}"
        ) from error


def _database_tables(connection: Connection, database: Path) -> dict[str, Table]:
    found = connection.execute(
        "SELECT table_schema, table_name FROM information_schema.tables WHERE table_catalog = ?",
        [SOURCE_CATALOG],
    ).fetchall()
    schemas = sorted(schema for schema, name in found if name.lower() == "person")
    if len(schemas) > 1 and "main" not in schemas:
        raise InputError(
            f"{database.name} has a person table in the schemas {', '.join(schemas)}. "
            "Keep one CDM in the file, or put the one to study in the schema main."
        )
    chosen = schemas[0] if len(schemas) == 1 else "main"
    return {
        name.lower(): DatabaseTable(f"{database.name}, table {name}", schema, name)
        for schema, name in found
        if schema == chosen
    }


def _files_in_folder(folder: Path) -> dict[PurePosixPath, Path]:
    def fail(error: OSError) -> None:
        raise error

    files = {}
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        for file in (Path(parent, name) for name in names):
            files[PurePosixPath(*file.relative_to(folder).parts)] = file
    return files


def _files_in_zip(archive: Path, scratch: Path) -> dict[PurePosixPath, Path]:
    files = {}
    with zipfile.ZipFile(archive) as zipped:
        for number, member in enumerate(zipped.infolist()):
            name = PurePosixPath(member.filename.replace("\\", "/"))
            if not member.is_dir() and _table_of(name):
                # Our own name for the copy, so that no member lands outside the scratch folder.
                files[name] = scratch / f"member-{number}{_ending(name)}"
                with zipped.open(member) as packed, files[name].open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
    return files


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))


def _ending(name: PurePosixPath) -> str:
    return ".gz" if name.suffix.lower() == ".gz" else ""


def _table_of(name: PurePosixPath) -> tuple[str, PurePosixPath] | None:
    """The table that a file belongs to, and the file or folder that is named after it."""
    file = TABLE_FILE.fullmatch(name.name.lower())
    if not file or any(map(_is_hidden, name.parts)):
        return None
    if file[1] not in TABLES:
        for folder in name.parents:
            if (table := folder.name.lower().removesuffix(".parquet")) in TABLES:
                return table, folder
    return file[1], name


def _file_tables(files: Mapping[PurePosixPath, Path]) -> dict[str, Table]:
    found: dict[str, dict[PurePosixPath, list[PurePosixPath]]] = defaultdict(dict)
    for name in sorted(files):
        if belongs := _table_of(name):
            found[belongs[0]].setdefault(belongs[1], []).append(name)

    tables: dict[str, Table] = {}
    faults = []
    for table, places in found.items():
        (place, parts), *others = places.items()
        if others:
            if table in TABLES:
                listed = " and ".join(map(str, places))
                faults.append(f"The table {table} is in both {listed}. Keep only one.")
        elif all(part.suffix.lower() == ".parquet" for part in parts):
            tables[table] = ParquetTable(str(place), tuple(files[part] for part in parts))
        elif len(parts) > 1:
            faults.append(f"{place} holds several files. Join them, or save them all as Parquet.")
        else:
            expected = TABLES[table].all if table in TABLES else ()
            tables[table] = CsvTable(str(parts[0]), files[parts[0]], expected)
    if faults:
        raise InputError(faults)
    return tables

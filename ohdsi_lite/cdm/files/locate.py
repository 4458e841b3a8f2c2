"""Finds the tables in a DuckDB file, a folder, or a zip that may have come from anyone."""

import glob
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import duckdb

from ohdsi_lite.cdm.connection import Connection, first_line, literal
from ohdsi_lite.cdm.files.csv_table import CsvFile, CsvTable
from ohdsi_lite.cdm.files.tables import SOURCE_CATALOG, DatabaseTable, ParquetTable, Table
from ohdsi_lite.cdm.files.watch import Watch
from ohdsi_lite.cdm.schema import TABLES, VOCABULARY_TABLES, cdm_columns
from ohdsi_lite.errors import InputError

SOURCE_ADVICE = "Give a DuckDB file, or a folder or zip of Parquet or CSV files."
TABLE_FILE = re.compile(r"(.+?)(?:(?:\.(?:snappy|zstd|gz))?\.parquet|\.(?:csv|tsv|txt)(?:\.gz)?)")
TABLE_FOLDER = re.compile(r"\.(?:parquet|csv|tsv)$")
NUMBERED = re.compile(r"(.+?)[-_.]?(?:part[-_.]?)?\d[-_.\d]*")
# Two files with dates in their names may be two exports of the whole table.
DATED = re.compile(r".*\D20\d\d[-_.]?\d\d[-_.]?\d\d.*")
DELTA_LOG = "_delta_log"

MAX_MEMBERS = 50_000
# Tables shrink 5 to 30 times. A zip that unpacks to little is harmless at any ratio.
MAX_RATIO = 200
HARMLESS_BYTES = 100_000_000

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
_UNPACK_IT = "If you trust it, unpack it yourself and give the folder."


@dataclass(frozen=True)
class Source:
    name: str
    tables: Mapping[str, Table]
    database: Path | None = None
    watch: Watch = field(default_factory=Watch)
    # The user's own files, and not our copies of a zip's members.
    given: frozenset[Path] = frozenset()

    def stamp(self, table: str) -> str | None:
        """A table inside a zip or a database may have changed whenever that file has."""
        if (found := self.tables.get(table)) is None:
            return "absent"
        files = self.given.intersection(found.files)
        if not files:
            return self.watch.state(self.given)
        return self.watch.state(files) if len(files) == len(found.files) else None


def locate(
    source: str, connection: Connection, scratch: Path, vocabulary: str | None = None
) -> Source:
    """The tables of `vocabulary`, a folder or zip, replace the source's own vocabulary."""
    if "://" in source + (vocabulary or ""):  # Not repeated in the message: it may hold a password.
        raise InputError(f"The CDM cannot be a URL. {SOURCE_ADVICE}")
    path, database = _existing("CDM", source, SOURCE_ADVICE), None
    watch = Watch()
    if path.is_dir() or path.suffix.lower() == ".zip":
        tables = _file_tables(_files_in(path, scratch, watch))
    else:
        watch.add([path, path.with_name(f"{path.name}.wal")])
        attach(connection, database := path)
        _watch_views(connection, watch)
        tables = _database_tables(connection, path)
    if vocabulary is not None:
        tables = {name: table for name, table in tables.items() if name not in VOCABULARY_TABLES}
        tables |= _vocabulary_tables(vocabulary, scratch, watch)
    return Source(path.name if path.is_dir() else path.stem, tables, database, watch, watch.files)


def _existing(role: str, name: str, advice: str) -> Path:
    path = Path(os.path.expanduser(name)).resolve()  # noqa: PTH111  # Path's own can raise.
    if not name or not os.path.exists(path):  # noqa: PTH110  # Path.exists can raise.
        raise InputError(f"The {role} {name!r} does not exist. {advice}")
    return path


def _vocabulary_tables(vocabulary: str, scratch: Path, watch: Watch) -> dict[str, Table]:
    advice = "Give the folder or zip that holds CONCEPT.csv, as Athena's download does."
    path = _existing("vocabulary", vocabulary, advice)
    tables = _file_tables(_files_in(path, scratch, watch))
    if "concept" not in tables:
        raise InputError(f"The vocabulary {path.name} has no concept table. {advice}")
    return {name: table for name, table in tables.items() if name in VOCABULARY_TABLES}


def _files_in(path: Path, scratch: Path, watch: Watch) -> dict[PurePosixPath, Path]:
    try:
        if path.is_dir():
            watch.add_listed(lambda: _watched_in(path))
            files = _files_in_folder(path)[0]
        else:
            watch.add([path])
            files = unpack(path, scratch, lambda name: _table_of(name) or _in_delta_log(name))
    except OSError as error:
        raise InputError(f"{path.name} cannot be read ({error}). {SOURCE_ADVICE}") from error
    if logs := sorted(filter(_in_delta_log, files)):
        raise InputError(
            f"{logs[0].parent} belongs to a Delta table, whose files include rows that were "
            "replaced or deleted. Export the table as plain Parquet."
        )
    return files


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


def _watch_views(connection: Connection, watch: Watch) -> None:
    """A view in a DuckDB file may read other files, which its text names."""
    views = "SELECT sql FROM duckdb_views() WHERE database_name = ?"
    text = " ".join(sql for (sql,) in connection.execute(views, [SOURCE_CATALOG]).fetchall())
    quoted = re.findall(r"""'((?:[^']|'')*)'|"([^"]*)\"""", text)
    names = {os.path.expanduser(a.replace("''", "'") or b) for a, b in quoted}  # noqa: PTH111

    def listing() -> tuple[set[Path], set[Path]]:
        found = (glob.glob(name, recursive=True) for name in names if re.search(r"\.\w|/\*", name))  # noqa: PTH207
        files = {file for paths in found for file in map(Path, paths) if file.is_file()}
        return files, {file.parent for file in files}

    watch.add_listed(listing)


def _watched_in(folder: Path) -> tuple[set[Path], set[Path]]:
    """The files of the CDM's own tables. Others are watched once they are read."""
    files, folders = _files_in_folder(folder)
    tables = {file: _table_of(name) for name, file in files.items()}
    return {file for file, table in tables.items() if table and table[0] in cdm_columns()}, folders


def _files_in_folder(folder: Path) -> tuple[dict[PurePosixPath, Path], set[Path]]:
    """With the folders that were searched."""

    def fail(error: OSError) -> None:
        raise error

    files, searched = {}, set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        searched.add(Path(parent))
        folders[:] = [name for name in folders if name == DELTA_LOG or not _is_hidden(name)]
        for file in (Path(parent, name) for name in names):
            files[PurePosixPath(*file.relative_to(folder).parts)] = file
    return files, searched


def _is_hidden(name: str) -> bool:
    # An archive's paths may start with "..", which hides nothing.
    return name.startswith((".", "_")) and name != ".."


def _in_delta_log(name: PurePosixPath) -> bool:
    return DELTA_LOG in name.parts


def _table_of(name: PurePosixPath) -> tuple[str, PurePosixPath] | None:
    """The table that a file belongs to, and the file, folder or series that is named after it."""
    file = TABLE_FILE.fullmatch(name.name.lower())
    if not file or any(map(_is_hidden, name.parts)):
        return None
    numbered = NUMBERED.fullmatch(file[1])
    stem = numbered[1] if numbered and numbered[1] in cdm_columns() else file[1]
    for folder in name.parents:
        table = TABLE_FOLDER.sub("", folder.name.lower())
        if table in cdm_columns() and file[1] not in cdm_columns() and _is_part(table, stem):
            return table, folder
    if stem != file[1] and not DATED.fullmatch(file[1]):
        return stem, name.with_name(f"{stem}_*")
    return stem, name


def _is_part(table: str, stem: str) -> bool:
    """Whether a file in a folder named after a table is a part of that table."""
    if stem in cdm_columns():
        return stem == table
    # Athena's download, with its readme, is often in a folder named vocabulary.
    return table in TABLES or bool(re.match(r"part|data|\d", stem))


def _file_tables(files: Mapping[PurePosixPath, Path]) -> dict[str, Table]:
    found: dict[str, dict[PurePosixPath, list[PurePosixPath]]] = defaultdict(dict)
    for name in sorted(files):
        if belongs := _table_of(name):
            found[belongs[0]].setdefault(belongs[1], []).append(name)

    tables: dict[str, Table] = {}
    faults = []
    for table, places in found.items():
        (place, parts), *others = places.items()
        is_parquet = {part.suffix.lower() == ".parquet" for part in parts}
        if others:
            if table in cdm_columns():
                faults.append(
                    f"The table {table} is in both {' and '.join(map(str, places))}. Keep only "
                    f"one, or if they are its parts, put them in a folder named {table}."
                )
        elif is_parquet == {True}:
            tables[table] = ParquetTable(str(place), tuple(files[part] for part in parts))
        elif is_parquet == {False}:
            expected = cdm_columns().get(table, ())
            texts = [CsvFile(str(part), files[part], expected) for part in parts]
            tables[table] = CsvTable(str(place), texts)
        else:
            faults.append(f"{place} holds both Parquet and CSV files. Keep one kind.")
    if faults:
        raise InputError(faults)
    return tables


def unpack(
    archive: Path, scratch: Path, is_wanted: Callable[[PurePosixPath], object]
) -> dict[PurePosixPath, Path]:
    """Copies of the wanted members, by their names in the zip."""
    try:
        with zipfile.ZipFile(archive) as zipped:
            members = _wanted_members(archive, zipped, is_wanted)
            _check_size(archive, sum(member.file_size for member in members.values()), scratch)
            folder = Path(tempfile.mkdtemp(dir=scratch))
            files = {}
            for number, (name, member) in enumerate(members.items()):
                # Our own name for the copy, so that no member lands outside the scratch folder.
                files[name] = folder / f"{number}{'.gz' * (name.suffix.lower() == '.gz')}"
                with zipped.open(member) as packed, files[name].open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)  # Stops at the member's stated size.
            return files
    except _DAMAGE as error:
        raise InputError(f"{archive.name} cannot be unpacked ({error}). {_UNPACK_IT}") from error


def _wanted_members(
    archive: Path, zipped: zipfile.ZipFile, is_wanted: Callable[[PurePosixPath], object]
) -> dict[PurePosixPath, zipfile.ZipInfo]:
    if len(zipped.infolist()) > MAX_MEMBERS:
        raise InputError(f"{archive.name} has over {MAX_MEMBERS:,} members. {_UNPACK_IT}")
    members = {}
    for member in zipped.infolist():
        name = PurePosixPath(member.filename.replace("\\", "/"))
        if member.filename.endswith("/") or not is_wanted(name):
            continue
        if name in members:
            raise InputError(f"{archive.name} holds {name} twice. Pack it again with one.")
        if member.flag_bits & 1:
            raise InputError(f"{archive.name} has a password. {_UNPACK_IT}")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # Python bounds the memory that one read takes only for these two.
            raise InputError(f"{archive.name} is not compressed with Deflate. {_UNPACK_IT}")
        members[name] = member
    return members


def _check_size(archive: Path, size: int, scratch: Path) -> None:
    if size > max(HARMLESS_BYTES, MAX_RATIO * archive.stat().st_size):
        raise InputError(
            f"{archive.name} unpacks to over {MAX_RATIO} times its size, which tables do not. "
            f"{_UNPACK_IT}"
        )
    if size > (free := shutil.disk_usage(scratch).free):
        raise InputError(
            f"{archive.name} unpacks to {size / 1e9:,.1f} GB, and the disk has {free / 1e9:,.1f} "
            "GB free. Unpack it on another disk and give the folder."
        )

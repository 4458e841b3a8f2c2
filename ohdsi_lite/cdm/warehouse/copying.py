"""Copies tables part by part into a private folder, and makes one DuckDB file of the parts.

A part appears whole or not at all, so a copy that was killed goes on with the parts that it lacks.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sa
from filelock import FileLock, Timeout

from ohdsi_lite.cdm.cohorts.build import TABLE_COLUMNS
from ohdsi_lite.cdm.connection import Connection, connect, identifier, literal
from ohdsi_lite.cdm.engines.address import Schemas
from ohdsi_lite.cdm.files.loading import Loaded, move_in, writing_to
from ohdsi_lite.cdm.files.tables import ParquetTable, Table, no_rows
from ohdsi_lite.cdm.schema import (
    EXTENT_TABLE,
    REQUIRED_TABLES,
    TABLES,
    VOCABULARY_TABLES,
    cdm_columns,
    column_type,
)
from ohdsi_lite.cdm.source import render
from ohdsi_lite.cdm.warehouse.extent import Demand, Extent
from ohdsi_lite.cdm.warehouse.reaching import Listed, Warehouse
from ohdsi_lite.cdm.warehouse.selects import Wanted, among, people_with
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.progress import Advance, Progress
from ohdsi_lite.io.writing import make_private, restrict, written_whole
from ohdsi_lite.version import __version__

DUCKDB_MEMORY = 200_000_000  # bytes
_PERIODS = "observation_period"

Censuses = dict[str, Sequence[Any]]


def copy_warehouse(
    url: str,
    schemas: Schemas,
    needs: Demand,
    drugs: list[int] | None,
    out: Path,
    progress: Progress,
) -> Loaded:
    """With `drugs`, only of the people who have one. `out` appears whole or not at all."""
    warehouse = Warehouse(url)
    with warehouse.connected():
        wanted, extent = _choose(warehouse, schemas, needs, drugs)
        with (
            _work_folder(out) as folder,
            writing_to(out),
            connect(1, folder / "spill", DUCKDB_MEMORY) as local,
        ):
            before = _censuses(warehouse, wanted, "Counting rows", progress)
            statements = {name: each.parts(before[name]) for name, each in wanted.items()}
            texts = {name: list(map(str, selects)) for name, selects in statements.items()}
            plan = digest(__version__, warehouse.identity, texts, repr(before))
            parts = _Parts(warehouse, local, _folder_for(plan, folder / "parts", progress))
            rows = {name: int(census[0] or 0) for name, census in before.items()}
            files = {}
            for name in sorted(wanted, key=lambda name: name != _PERIODS):
                with progress.stage(f"Copying {name}", rows[name]) as advance:
                    files[name] = [parts.copy(wanted[name], s, advance) for s in statements[name]]
                if drugs and name == _PERIODS:
                    _refuse_open_periods(local, files[name])
            after = _censuses(warehouse, wanted, "Counting rows again", progress)
            for name, copied in files.items():
                if before[name] != after[name] or sum(map(_rows_in, copied)) != rows[name]:
                    shutil.rmtree(parts.folder)
                    raise InputError(
                        f"The table {wanted[name].table.label} changed while it was copied, so "
                        "nothing was kept. Run the command again when the data are at rest."
                    )
            _assemble(local, files, extent, folder / "copy.duckdb", progress)
            move_in(folder / "copy.duckdb", out)
    shutil.rmtree(folder, ignore_errors=True)
    absent = sorted(needs.columns.keys() - wanted.keys())
    return Loaded(dict(sorted(rows.items())), sorted(extent.left_out.keys() - wanted), absent)


def _choose(
    warehouse: Warehouse, schemas: Schemas, needs: Demand, drugs: list[int] | None
) -> tuple[dict[str, Wanted], Extent]:
    if warehouse.find(schemas.cdm, EXTENT_TABLE):
        raise InputError("The database is itself a copy, which may lack things. Copy the original.")
    tables = _cdm_tables(warehouse, schemas)
    required = {name: TABLES[name].required for name in TABLES if name in tables}
    asked = dict(needs.columns)
    for name in needs.cohorts:
        schema, _, bare = name.rpartition(".")
        if found := warehouse.find(schema or schemas.cdm, bare):
            tables[name], required[name], asked[name] = found, TABLE_COLUMNS, set(TABLE_COLUMNS)
    names = {n: sorted(asked.get(n, set()) & table.columns.keys()) for n, table in tables.items()}
    faults = [
        f"The database shows this user no table {name}. Check "
        + ("its name." if name in needs.cohorts else "--cdm-schema and --vocabulary-schema.")
        for name in (*REQUIRED_TABLES, *needs.cohorts)
        if name not in tables
    ]
    for name, table in tables.items():
        faults += _column_faults(table, required.get(name, ()), names[name], warehouse.kind)
    records = [tables[name] for name in ("drug_exposure", "drug_era") if name in tables]
    if drugs and not records:
        faults.append("--exposed-only needs drug_exposure or drug_era, and the CDM has neither.")
    if faults:
        raise InputError(faults)

    takers = people_with(drugs, records, tables.get("concept_ancestor")) if drugs else None
    wanted = {}
    for name, table in tables.items():
        conditions = []
        if name in needs.cohorts:
            conditions.append(among(table.columns["cohort_definition_id"], needs.cohorts[name]))
        person = "subject_id" if name in needs.cohorts else "person_id"
        if takers is not None and person in table.columns:
            conditions.append(table.columns[person].in_(takers))
        if names[name]:
            wanted[name] = Wanted(table, names[name], conditions)
    left_out = {
        name: lacking
        for name, table in tables.items()
        if (lacking := sorted({*table.columns} - {*names[name]} & {*cdm_columns().get(name, ())}))
    }
    return wanted, Extent(left_out, {t: sorted(ids) for t, ids in needs.cohorts.items()}, drugs)


def _cdm_tables(warehouse: Warehouse, schemas: Schemas) -> dict[str, Listed]:
    homes = dict.fromkeys(VOCABULARY_TABLES, schemas.vocabulary)
    found = {name: warehouse.find(homes.get(name) or schemas.cdm, name) for name in cdm_columns()}
    return {name: table for name, table in found.items() if table}


def _column_faults(
    table: Listed, required: Sequence[str], names: Sequence[str], kind: str
) -> Iterator[str]:
    if missing := [name for name in required if name not in table.columns]:
        yield f"The table {table.label} lacks {', '.join(missing)}. Add them, or make a view."
    for name in names:
        found = table.types[name]
        is_short = isinstance(found, sa.Float) and not isinstance(found, sa.Double)
        # All of SQLite's floats are doubles.
        is_short = is_short and (getattr(found, "precision", 0) or 0) <= 24 and kind != "sqlite"
        if is_short and "_id" in name and column_type(name) == "BIGINT":
            yield (
                f"The table {table.label} holds {name} as a single-precision float, which loses "
                "the last digits of an id. Store it as an integer."
            )


@contextmanager
def _work_folder(out: Path) -> Iterator[Path]:
    """It outlasts a failure, unless no part is in it."""
    folder = out.resolve().with_name(f"{out.name}.unfinished")
    try:
        make_private(folder)
    except FileExistsError:
        if {each.name for each in folder.iterdir()} and not (folder / "parts").is_dir():
            raise InputError(f"{folder} is in the way. Move it, or change --out.") from None
        restrict(folder)
    (folder / "parts").mkdir(exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another load is writing {out}. Wait for it, or end it.") from None
    try:
        with lock:
            yield folder
    finally:
        if not any(folder.glob("parts/*/*.parquet")):
            shutil.rmtree(folder, ignore_errors=True)


def _folder_for(plan: str, parent: Path, progress: Progress) -> Path:
    """Parts of other data, or of another choice from them, are never mixed with these."""
    folder = parent / plan[:16]
    for other in set(parent.iterdir()) - {folder}:
        progress.warn("The data or the request changed since the unfinished copy. Starting over.")
        shutil.rmtree(other)
    folder.mkdir(exist_ok=True)
    return folder


def _censuses(
    warehouse: Warehouse, wanted: Mapping[str, Wanted], label: str, progress: Progress
) -> Censuses:
    found: Censuses = {}
    with progress.stage(label, len(wanted)) as advance:
        for name, each in wanted.items():
            found[name] = tuple(warehouse.row(each.census(), each.table.label))
            advance(1)
    return found


@dataclass
class _Batch(Table):
    label: str
    files: tuple[Path, ...] = ()

    def relation(self) -> str:
        return "batch"


@dataclass(frozen=True)
class _Parts:
    warehouse: Warehouse
    local: Connection
    folder: Path

    def copy(self, wanted: Wanted, select: sa.Select[Any], advance: Advance) -> Path:
        """A Parquet file with the rows, in the CDM's types."""
        file = self.folder / f"{digest(str(select))[:16]}.parquet"
        if file.exists():
            advance(_rows_in(file))
            return file
        label, names = wanted.table.label, wanted.names
        batch = _Batch(f"A batch of rows of the table {label}")
        schema = self.local.execute(no_rows(names)).to_arrow_table().schema
        with (
            written_whole(file) as aside,
            pq.ParquetWriter(aside, schema, compression="zstd") as writer,
        ):
            for rows in self.warehouse.batches(select, label):
                columns = [_array(values) for values in zip(*rows, strict=True)]
                self.local.register(batch.relation(), pa.table(columns, names=names))
                typed = batch.typed(self.local, names, aside.with_name("batch.typed"))
                writer.write_table(self.local.execute(typed).to_arrow_table().cast(schema))
                advance(len(rows))
        return file


def _array(values: Sequence[Any]) -> pa.Array:
    """Values of mixed or unusual types go as text, which is then read as that of a file is."""
    with suppress(pa.ArrowException, OverflowError, TypeError):
        array = pa.array(values)
        if pa.types.is_null(array.type):
            return array.cast(pa.int8())
        if not (pa.types.is_decimal256(array.type) or pa.types.is_binary(array.type)):
            return array
    return pa.array(map(_text, values), pa.string())


def _text(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if value is None else str(value)


def _rows_in(part: Path) -> int:
    return int(pq.read_metadata(part).num_rows)


def _from(parts: Sequence[Path]) -> str:
    return f"SELECT * FROM {ParquetTable('', tuple(parts)).relation()}"


def _refuse_open_periods(local: Connection, parts: Sequence[Path]) -> None:
    sql = f"WITH {_PERIODS} AS ({_from(parts)}) {render('checks/open_periods')}"
    if local.execute(sql).fetchall() != [(0,)]:
        raise InputError(
            "Some observation periods are still open, and end on the last day on which anyone in "
            "the CDM has data. That takes everyone's records, so leave out --exposed-only."
        )


def _assemble(
    local: Connection,
    files: Mapping[str, Sequence[Path]],
    extent: Extent,
    file: Path,
    progress: Progress,
) -> None:
    for stale in file.parent.glob("copy.duckdb*"):
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    local.execute(f"ATTACH {literal(file)} AS loaded (STORAGE_VERSION 'v1.4.0')")
    with progress.stage("Writing the file", len(files)) as advance:
        for name, parts in files.items():
            schema, _, bare = name.rpartition(".")
            place = f"loaded.{identifier(schema or 'main')}"
            local.execute(f"CREATE SCHEMA IF NOT EXISTS {place}")
            local.execute(f"CREATE TABLE {place}.{identifier(bare)} AS {_from(parts)}")
            advance(1)
    local.execute(f"CREATE TABLE loaded.{EXTENT_TABLE} AS SELECT ? AS extent", [extent.to_json()])
    local.execute("CHECKPOINT loaded; DETACH loaded")
    file.chmod(0o600)

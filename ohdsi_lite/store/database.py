"""Opening, migrating, filling and reading a store's DuckDB file."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import duckdb
import pandas as pd
import pyarrow as pa
import sqlalchemy as sa

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.io.writing import written_whole
from ohdsi_lite.store.tables import arrow_of

Kind = Literal["private", "results"]

_CONFIG = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_access": False,
    # Without it, a file made by DuckDB 2 could not be read by DuckDB 1.
    "storage_compatibility_version": "v1.4.0",
    "threads": 1,
}
_IN_USE = ("another process", "different configuration")  # On Windows, and by another thread.


class StoreBusyError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is in use by another program. Wait for it to end, or close it.")


class NewerStoreError(InputError):
    pass


@contextmanager
def open_store(
    path: Path, kind: Kind, *, read_only: bool = False, declared: sa.MetaData | None = None
) -> Iterator[sa.Connection]:
    """A connection to the store in today's format; an older file is migrated first.

    So is a new one, unless its tables are `declared`.
    """
    if read_only:
        with _connect(path, path, read_only=True) as connection:
            if _is_current(connection, path, kind):
                yield connection
                return
    with _only_writer(path):
        if path.exists():
            # Opening for writing folds DuckDB's log into the file, which a newer store is spared.
            refuse_newer(path, kind)
        else:
            with new_store(path, kind, declared):
                pass
        with _connect(path, path, read_only=False) as connection:
            if not _is_current(connection, path, kind):
                _migrate(connection, kind)
            yield connection


@contextmanager
def new_store(
    path: Path,
    kind: Kind,
    declared: sa.MetaData | None,
    *outdated: Path,
    kept: Collection[str] = (),
) -> Iterator[sa.Connection]:
    """An empty store to fill, which takes the place of `path` once it is whole.

    The files `outdated` go with the store before, whose `kept` tables keep their rows.
    """
    with written_whole(path) as aside:
        if kept:
            shutil.copyfile(path, aside)
        with _connect(aside, path, read_only=False) as connection:
            if declared is None:
                _migrate(connection, kind)
            elif kept:
                _empty(connection, [t for name, t in declared.tables.items() if name not in kept])
            else:
                _create(connection, kind, declared)
            with connection.begin():
                yield connection
            # Closing does this too, but keeps quiet if it fails and leaves the rows in the log.
            connection.exec_driver_sql("CHECKPOINT")
        # The log of the file before would be replayed on this one.
        for file in (path.with_name(f"{path.name}.wal"), *outdated):
            file.unlink(missing_ok=True)


def refuse_newer(path: Path, kind: Kind) -> None:
    """Only reads, and lets a store pass that is absent or damaged."""
    try:
        with _connect(path, path, read_only=True) as connection:
            _is_current(connection, path, kind)
    except NewerStoreError:
        raise
    except InputError:
        pass


def insert(
    connection: sa.Connection, table: sa.Table, rows: pd.DataFrame | pa.Table, **same: str
) -> None:
    """Append in bulk, with the `same` value in some columns.

    A frame's NaN becomes NULL, and so do columns that are not given.
    """
    if not len(rows):
        return
    given = arrow_of(rows)
    names = [name for name in given.column_names if name not in same]
    for name in names:
        is_count = isinstance(table.c[name].type, sa.Integer)
        if is_count and pa.types.is_floating(given[name].type):
            values = given[name].drop_null().to_numpy()
            if (values != values.round()).any():
                raise TypeError(f"DuckDB would round the fractions in {table.name}.{name}")
    driver = _driver(connection)
    # DuckDB holds what is registered until the commit, and a stream that has been read is empty.
    batches = iter(given.to_batches())
    driver.register("incoming", pa.RecordBatchReader.from_batches(given.schema, batches))
    try:
        incoming = sa.table("incoming", *map(sa.column, names))
        selected = sa.select(incoming, *map(sa.literal, same.values()))
        connection.execute(table.insert().from_select([*names, *same], selected))
    finally:
        with suppress(duckdb.Error):  # After a failure, this would hide its cause.
            driver.unregister("incoming")


def read(connection: sa.Connection, table: sa.Table, **among: Collection[str]) -> pd.DataFrame:
    """A table, or its rows with values `among` those. Integers stay so where some are missing."""
    name = connection.dialect.identifier_preparer.format_table(table)
    where = " AND ".join(f"list_contains(?::VARCHAR[], {column})" for column in among) or "true"
    try:
        values = [list(each) for each in among.values()]
        found = _driver(connection).execute(f"SELECT * FROM {name} WHERE {where}", values)
        rows = found.to_arrow_table()
    except duckdb.IOException as error:
        raise sa.exc.OperationalError(None, None, error) from None
    nullable = {pa.int32(): pd.Int64Dtype(), pa.int64(): pd.Int64Dtype()}
    # A migration adds its columns last.
    return rows.select(table.columns.keys()).to_pandas(types_mapper=nullable.get)


def select(connection: sa.Connection, sql: str) -> pa.Table:
    """A user's query."""
    driver = _driver(connection)
    try:
        kinds = [statement.type for statement in driver.extract_statements(sql)]
        if kinds != [duckdb.StatementType.SELECT]:
            raise InputError("The store can only be read: give exactly one SELECT statement.")
        return driver.execute(sql).to_arrow_table()
    except duckdb.Error as error:
        raise InputError(f"The query failed. {error}\nSHOW TABLES lists the tables.") from None


def _driver(connection: sa.Connection) -> Any:
    return connection.connection.driver_connection


@contextmanager
def _only_writer(path: Path) -> Iterator[None]:
    """DuckDB's own lock guards no file that is yet to be made, and lets in other threads."""
    from filelock import FileLock, Timeout

    try:
        held = FileLock(path.with_suffix(".lock"), mode=0o600).acquire(blocking=False)
    except Timeout:
        raise StoreBusyError(path) from None
    with held:
        yield


@contextmanager
def _connect(file: Path, path: Path, *, read_only: bool) -> Iterator[sa.Connection]:
    """`path` is the name by which the user knows the file."""
    engine = sa.create_engine(
        sa.URL.create("duckdb", database=str(file.resolve())),
        connect_args={"read_only": read_only, "config": dict(_CONFIG)},
        poolclass=sa.NullPool,
        pool_reset_on_return=None,  # After a failed write it fails too, and logs a traceback.
    )
    try:
        connection = engine.connect()
    except sa.exc.DBAPIError as error:
        cause = str(error.orig)
        if "lock" in cause.lower().split() or any(sign in cause for sign in _IN_USE):
            raise StoreBusyError(path) from None
        raise InputError(f"{path} cannot be opened as a store: {_advised(cause)}") from None
    try:
        with connection:
            yield connection
    except sa.exc.DBAPIError as error:
        if not isinstance(error.orig, duckdb.OperationalError | duckdb.FatalException):
            raise
        raise InputError(f"{path} cannot be read or written: {_advised(error.orig)}") from None


def _advised(error: object) -> str:
    cause = " ".join(str(error).rpartition("Original error:")[2].split()).strip('".!')
    return (
        f"{cause}. If the disk is full, make room and run again. "
        "If the file is damaged, run the study into a new folder."
    )


def revisions(kind: Kind) -> list[str]:
    """Read from the file names, so that a current store opens without loading Alembic."""
    files = (data_folder("migrations") / kind).glob("[0-9]*.py")
    return sorted(f"{kind}_{file.name.partition('_')[0]}" for file in files)


def _is_current(connection: sa.Connection, path: Path, kind: Kind) -> bool:
    with connection.begin():
        tables = set(connection.exec_driver_sql("SHOW TABLES").scalars())
        if not tables:
            return False
        if "alembic_version" not in tables:
            raise InputError(f"{path} is not a store of ohdsi-lite. Choose another folder.")
        revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    known = revisions(kind)
    if revision is not None and revision not in known:
        raise NewerStoreError(
            f"{path} has format {revision}, which this release does not know. "
            "Upgrade ohdsi-lite; the file was not changed."
        )
    return revision == known[-1]


def _create(connection: sa.Connection, kind: Kind, declared: sa.MetaData) -> None:
    """What the migrations would build, without the wait for Alembic."""
    revision = sa.Column("version_num", sa.String(32), primary_key=True)
    stamp = sa.Table("alembic_version", sa.MetaData(), revision)
    with connection.begin():
        declared.create_all(connection, checkfirst=False)
        stamp.create(connection)
        connection.execute(stamp.insert().values(version_num=revisions(kind)[-1]))


def _empty(connection: sa.Connection, tables: list[sa.Table]) -> None:
    with connection.begin():
        sql = "SELECT table_name FROM duckdb_tables() WHERE estimated_size > 0"
        filled = set(connection.exec_driver_sql(sql).scalars())
        for table in (each for each in tables if each.name in filled):
            table.drop(connection)
            table.create(connection)
    connection.exec_driver_sql("CHECKPOINT")  # so that the new rows can have their room
    connection.commit()


def _migrate(connection: sa.Connection, kind: Kind) -> None:
    from alembic import command
    from alembic.config import Config

    folder = data_folder("migrations")
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    config.set_main_option("path_separator", "newline")
    config.set_main_option("version_locations", str(folder / kind).replace("%", "%%"))
    command.upgrade(config, "head")
    connection.commit()

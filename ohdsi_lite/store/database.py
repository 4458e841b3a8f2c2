"""Opening, migrating, filling and reading a store's DuckDB file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import duckdb
import pandas as pd
import pyarrow as pa
import sqlalchemy as sa

from ohdsi_lite.errors import InputError
from ohdsi_lite.resources import data_folder

Kind = Literal["private", "results"]

_CONFIG = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_access": False,
    # Without it, a file made by DuckDB 2 could not be read by DuckDB 1.
    "storage_compatibility_version": "v1.4.0",
    "threads": 1,
}


class StoreBusyError(InputError):
    pass


@contextmanager
def open_store(path: Path, kind: Kind, *, read_only: bool = False) -> Iterator[sa.Connection]:
    """A connection to the store in today's format; a new or older file is migrated first."""
    if read_only:
        with _connect(path, read_only=True) as connection:
            if _is_current(connection, path, kind):
                yield connection
                return
    with _connect(path, read_only=False) as connection:
        if not _is_current(connection, path, kind):
            _migrate(connection, kind)
        yield connection


def insert(connection: sa.Connection, table: sa.Table, frame: pd.DataFrame) -> None:
    """Append in bulk, through Arrow. NaN becomes NULL, and so do columns that are not given."""
    if frame.empty:
        return
    driver = _driver(connection)
    driver.register("incoming", pa.Table.from_pandas(frame, preserve_index=False))
    try:
        incoming = sa.table("incoming", *map(sa.column, frame.columns))
        connection.execute(table.insert().from_select(list(frame.columns), sa.select(incoming)))
    finally:
        driver.unregister("incoming")


def read(connection: sa.Connection, table: sa.Table) -> pd.DataFrame:
    """A whole table. Integers stay integers where some are missing."""
    name = connection.dialect.identifier_preparer.format_table(table)
    try:
        rows = _driver(connection).execute(f"SELECT * FROM {name}").to_arrow_table()
    except duckdb.IOException as error:
        raise sa.exc.OperationalError(None, None, error) from None
    nullable = {pa.int32(): pd.Int64Dtype(), pa.int64(): pd.Int64Dtype()}
    return rows.to_pandas(types_mapper=nullable.get)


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
def _connect(path: Path, *, read_only: bool) -> Iterator[sa.Connection]:
    engine = sa.create_engine(
        sa.URL.create("duckdb", database=str(path.resolve())),
        connect_args={"read_only": read_only, "config": dict(_CONFIG)},
        poolclass=sa.NullPool,
    )
    try:
        connection = engine.connect()
    except sa.exc.DBAPIError as error:
        cause = str(error.orig)
        if "lock" in cause.lower().split() or "another process" in cause:
            raise StoreBusyError(
                f"{path} is in use by another program. Wait for it to end, or close it."
            ) from None
        raise InputError(f"{path} cannot be opened as a store. {cause}") from None
    try:
        with connection:
            yield connection
    except (sa.exc.OperationalError, sa.exc.InternalError) as error:
        raise InputError(
            f"{path} cannot be read or written: {error.orig} If the disk is full, make room and "
            "run again. If the file is damaged, run the study into a new folder."
        ) from None


def _revisions(kind: Kind) -> list[str]:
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
    known = _revisions(kind)
    if revision is not None and revision not in known:
        raise InputError(
            f"{path} has format {revision}, which this release does not know. "
            "Upgrade ohdsi-lite; the file was not changed."
        )
    return revision == known[-1]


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

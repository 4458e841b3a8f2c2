"""Databases that `load` copies from: SQLite, and PostgreSQL and MariaDB on loopback.

def test_on_each(warehouse):
    stored = store(warehouse, folder_of_parquet_files)
    load_cdm(stored.url, out, **stored.schemas)
"""

import os
import secrets
import shutil
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from testbed.servers import ON_POSTGRES, Host, Postgres, free_port, need

ON_MARIADB = pytest.mark.xdist_group("mariadb")
_PROGRAMS = f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin"


@dataclass(frozen=True)
class Stored:
    """`url` holds the password. In `execute`, {} stands before each table's name."""

    url: str
    schemas: dict
    execute: object

    def options(self):
        return [f"--{key.replace('_', '-')}={name}" for key, name in self.schemas.items()]


def store(warehouse, tables):
    loaded = warehouse.load(tables)
    if not isinstance(warehouse, Postgres):
        return loaded
    url = loaded.source.replace("://reader", f"+psycopg://reader:{warehouse.secret}")
    schemas = {"cdm_schema": loaded.schemas.cdm, "vocabulary_schema": loaded.schemas.vocabulary}
    return Stored(url, schemas, lambda sql: warehouse.execute(sql.format(f"{loaded.schemas.cdm}.")))


def _fill(cursor, folder, mark):
    """In upper case, as many sites have their names."""
    for file in folder.iterdir():
        table, name = pq.read_table(file), file.stem.upper()
        columns = ", ".join(f"`{each.name.upper()}` {_type(each.type)}" for each in table.schema)
        cursor.execute(f"CREATE TABLE {name} ({columns})")
        values = ([_plain(value) for value in column.to_pylist()] for column in table.columns)
        marks = ", ".join([mark] * table.num_columns)
        cursor.executemany(f"INSERT INTO {name} VALUES ({marks})", list(zip(*values, strict=True)))


def _type(kind):
    tests = {"BIGINT": "integer", "DOUBLE": "floating", "DATE": "date", "DATETIME": "timestamp"}
    return next((name for name, of in tests.items() if getattr(pa.types, f"is_{of}")(kind)), "TEXT")


def _plain(value):
    return str(value) if isinstance(value, date | Decimal) else value


class Sqlite(Host):
    def _serve(self, folder):
        file = folder.with_suffix(".sqlite")
        with closing(sqlite3.connect(file)) as connection, connection:
            _fill(connection.cursor(), folder, "?")

        def execute(sql):
            with closing(sqlite3.connect(file)) as connection, connection:
                connection.execute(sql.format(""))

        return Stored(f"sqlite:///{file}", {}, execute)


class MariaDb(Host):
    """Its URLs are of a user who may only SELECT."""

    def __init__(self, folder, port, admin):
        super().__init__(folder)
        self._port, self._cursor, self.secret = port, admin.cursor(), secrets.token_hex(12)
        self._cursor.execute(f"CREATE USER reader IDENTIFIED BY '{self.secret}'")

    def _serve(self, folder):
        name, cursor = folder.name, self._cursor
        for sql in ("CREATE DATABASE {}", "GRANT SELECT ON {}.* TO reader", "USE {}"):
            cursor.execute(sql.format(name))
        _fill(cursor, folder, "%s")
        url = f"mariadb+pymysql://reader:{self.secret}@127.0.0.1:{self._port}/{name}"
        return Stored(url, {}, lambda sql: cursor.execute(sql.format(f"{name}.")))


@contextmanager
def running_mariadb():
    import pymysql

    port, password = free_port(), secrets.token_hex(12)
    with tempfile.TemporaryDirectory(prefix="ohdsi-lite-mariadb-") as name:
        folder = Path(name)
        options = ["--no-defaults", f"--datadir={folder / 'data'}", "--skip-name-resolve"]
        options += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0"]
        options += ["--user=root"] * (os.geteuid() == 0)
        install = ["mariadb-install-db", *options, "--skip-test-db"]
        subprocess.run(install, check=True, capture_output=True)
        (folder / "first.sql").write_text(
            f"GRANT ALL ON *.* TO admin IDENTIFIED BY '{password}' WITH GRANT OPTION;\n"
        )
        options += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder / 'socket'}"]
        options += [f"--init-file={folder / 'first.sql'}", "--character-set-server=utf8mb4"]
        program = shutil.which("mariadbd", path=_PROGRAMS)
        with subprocess.Popen([program, *options], stderr=subprocess.DEVNULL) as process:
            try:
                admin = None
                while admin is None:
                    assert process.poll() is None, "MariaDB did not start"
                    time.sleep(0.1)
                    with suppress(pymysql.OperationalError):
                        login = {"user": "admin", "password": password, "autocommit": True}
                        admin = pymysql.connect(host="127.0.0.1", port=port, **login)
                with admin:
                    yield MariaDb(folder, port, admin)
            finally:
                process.kill()


@pytest.fixture(scope="session")
def sqlite(tmp_path_factory):
    return Sqlite(tmp_path_factory.mktemp("sqlite"))


@pytest.fixture(scope="session")
def mariadb():
    need(shutil.which("mariadbd", path=_PROGRAMS) and find_spec("pymysql"), "MariaDB and PyMySQL")
    with running_mariadb() as server:
        yield server


_SERVED = [pytest.mark.server, pytest.mark.slow]


@pytest.fixture(
    scope="session",
    params=[
        "sqlite",
        pytest.param("postgres", marks=[ON_POSTGRES, *_SERVED]),
        pytest.param("mariadb", marks=[ON_MARIADB, *_SERVED]),
    ],
)
def warehouse(request):
    return request.getfixturevalue(request.param)

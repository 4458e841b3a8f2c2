"""Real database servers for the tests, started on loopback and stopped afterwards.

    def test_on_each_engine(engine):  # Runs on DuckDB, PostgreSQL and Spark.
        with engine.open(timelines.arrow()) as cdm: ...
        run_study(study, site=engine.load(folder_of_parquet_files).site_file(tmp_path), out=...)

The fixtures `postgres` and `spark` give one of them, and `server` each of those two. A test skips
where its server is not installed, and fails instead if OHDSI_LITE_SKIP_NOTHING=1.
"""

import itertools
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ohdsi_lite.cdm.engines.address import Schemas
from ohdsi_lite.cdm.schema import VOCABULARY_TABLES
from ohdsi_lite.run.sites import Site

ON_SPARK = pytest.mark.xdist_group("spark")  # One worker, so one JVM.
ON_POSTGRES = pytest.mark.xdist_group("postgres")


class Loaded(Site):
    def site_file(self, folder):
        keys = {f"{role}_schema": name for role, name in asdict(self.schemas).items() if name}
        lines = (
            f"{key} = {json.dumps(text)}\n" for key, text in {"cdm": self.source, **keys}.items()
        )
        (folder / "site.toml").write_text("".join(lines))
        return folder / "site.toml"

    def with_schemas(self, **changed):
        return replace(self, schemas=replace(self.schemas, **changed))


class Host:
    """Holds CDMs in files, for DuckDB."""

    def __init__(self, folder):
        self.folder = folder
        self._numbers = itertools.count()

    def load(self, tables):
        """Takes Arrow tables by name, or a folder with a Parquet file for each."""
        folder = self.folder / f"cdm{next(self._numbers)}"
        folder.mkdir()
        if isinstance(tables, Path):
            for file in tables.glob("*.parquet"):
                shutil.copy(file, folder)
        else:
            for name, table in tables.items():
                pq.write_table(table, folder / f"{name}.parquet")
        return self._serve(folder)

    def open(self, tables):
        return self.load(tables).open_briefly()

    def _serve(self, folder):
        return Loaded("local", str(folder), 1)


class Server(Host):
    """Holds each CDM in a schema, and its vocabulary in another."""

    def _serve(self, folder):
        schemas = Schemas(folder.name, f"{folder.name}_vocabulary")
        self.execute(f"CREATE SCHEMA {schemas.cdm}", f"CREATE SCHEMA {schemas.vocabulary}")
        for file in folder.iterdir():
            is_vocabulary = file.stem.lower() in VOCABULARY_TABLES
            self._add(schemas.vocabulary if is_vocabulary else schemas.cdm, file)
        return Loaded("local", self.url, 1, None, schemas)


class Postgres(Server):
    """`url` is of a role that may read CDMs, and make tables that are temporary or in `scratch`."""

    def __init__(self, folder, port, password, run):
        super().__init__(folder)
        self._port, self._password, self._run = port, password, run
        self.url = f"postgresql://reader@127.0.0.1:{port}/postgres"
        self.secret = secrets.token_hex(12)

    def add_reader(self):
        self.execute(
            f"CREATE ROLE reader LOGIN PASSWORD '{self.secret}'",
            "REVOKE ALL ON SCHEMA public FROM PUBLIC",
            "ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO reader",
            "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader",
            "CREATE SCHEMA scratch",
            "GRANT CREATE ON SCHEMA scratch TO reader",
        )

    def start(self):
        from adbc_driver_postgresql import dbapi

        options = f"-F -h 127.0.0.1 -p {self._port} -k '' -c TimeZone=Pacific/Auckland"
        self._run("pg_ctl", "start", "-l", self.folder / "log", "-o", options)
        url = f"postgresql://admin:{self._password}@127.0.0.1:{self._port}/postgres"
        self._admin = dbapi.connect(url, autocommit=True)

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "stop", "-m", mode)
        self._admin.close()

    def is_busy(self):
        active = "SELECT 1 FROM pg_stat_activity WHERE usename = 'reader' AND state = 'active'"
        return bool(self.rows(active))

    def execute(self, *statements):
        with self._admin.cursor() as cursor:
            for statement in statements:
                cursor.executescript(statement)

    def rows(self, query):
        with self._admin.cursor() as cursor:
            cursor.execute(query)
            return cursor.fetchall()

    def scratch_tables(self, cdm):
        """They are never committed, so only the connection that made them sees them."""
        found = cdm._engine._table("SELECT relname FROM pg_class WHERE relname ~ '^ohdsi_lite'")
        return found["relname"].to_pylist()

    def _add(self, schema, file):
        table = pq.read_table(file)
        narrowed = pa.table(list(map(_as_in_the_ddl, table.columns)), table.column_names)
        with self._admin.cursor() as cursor:
            cursor.adbc_ingest(file.stem, narrowed, db_schema_name=schema)
        self.execute(f'ANALYZE {schema}."{file.stem}"')


def _as_in_the_ddl(column):
    """The CDM's own DDL for PostgreSQL has 32-bit integers."""
    try:
        return column.cast("int32") if column.type == "int64" else column
    except pa.ArrowInvalid:
        return column


class Spark(Server):
    """`url` reaches it in this process, and `connect_url` through Spark Connect."""

    url = "spark+local://"

    def __init__(self, folder, port, session, secret):
        super().__init__(folder)
        self.connect_url = f"sc://localhost:{port}"
        self.secret = secret
        self.session = session
        self.execute("CREATE SCHEMA scratch")

    def execute(self, *statements):
        for statement in statements:
            self.session.sql(statement)

    def scratch_tables(self, cdm):
        stored = self.session.sql("SHOW TABLES IN scratch").collect()
        views = cdm._engine._session.sql("SHOW VIEWS").collect()
        return [*(row.tableName for row in stored), *(row.viewName for row in views)]

    def _add(self, schema, file):
        self.execute(f"CREATE TABLE {schema}.{file.stem} USING PARQUET LOCATION '{file}'")


@contextmanager
def closed_port():
    """A port of our own on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


def free_port():
    with closed_port() as port:
        return port


def _postgres_programs():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    return next((Path(file).resolve().parent for file in found if file), None)


@contextmanager
def running_postgres():
    programs, port = _postgres_programs(), free_port()
    owner = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="ohdsi-lite-postgres-") as name:
        folder, password = Path(name), secrets.token_hex(12)

        def run(program, *arguments):
            command = [programs / program, "-D", folder / "data", *arguments]
            subprocess.run(command, user=owner, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        (folder / "password").write_text(password)
        for path in (folder, folder / "password") if owner else ():
            shutil.chown(path, owner)
        run("initdb", "-NU", "admin", "-A", "scram-sha-256", "--pwfile=password", *_LOCALE)
        server = Postgres(folder, port, password, run)
        try:
            server.start()
            server.add_reader()
            with patch.dict(os.environ, PGPASSWORD=server.secret):
                yield server
        finally:
            server.stop()


# As at most sites, text does not sort by its bytes.
_LOCALE = ("-E", "UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en-US")


# On a few rows, compiling each query takes longer than running it.
_FOR_TINY_DATA = {
    "spark.driver.memory": "1g",
    # With only the quick compiler, Java's default room for machine code is too small for Spark.
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m "
    "-XX:+UseSerialGC -Xms1g",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.autoBroadcastJoinThreshold": "-1",
}


@contextmanager
def running_spark(tuning):
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    port, token = free_port(), secrets.token_hex(12)
    variables = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_CONNECT_AUTHENTICATE_TOKEN": token}
    with (
        tempfile.TemporaryDirectory(prefix="ohdsi-lite-spark-") as folder,
        patch.dict(os.environ, variables),
    ):
        settings = {
            "spark.master": "local[2]",
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.log.level": "OFF",
            "spark.local.dir": f"{folder}/local",
            "spark.sql.warehouse.dir": f"{folder}/warehouse",
            "spark.sql.session.timeZone": "Pacific/Auckland",
            "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
            "spark.connect.grpc.binding.address": "127.0.0.1",
            "spark.connect.grpc.binding.port": str(port),
        }
        session = SparkSession.builder.config(map=settings | tuning).getOrCreate()
        try:
            yield Spark(Path(folder), port, session, token)
        finally:
            session.stop()
            gateway, SparkContext._gateway, SparkContext._jvm = SparkContext._gateway, None, None
            gateway.shutdown()
            gateway.proc.communicate()  # The JVM ends when its input closes.


def need(found, what):
    """Skips the test where something outside the project is missing, but fails it in CI."""
    if not found:
        required = os.environ.get("OHDSI_LITE_SKIP_NOTHING") == "1"
        (pytest.fail if required else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return Host(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="session")
def postgres():
    need(find_spec("adbc_driver_postgresql"), "the extra postgres")
    need(_postgres_programs(), "PostgreSQL's server programs")
    with running_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def spark():
    need(find_spec("pyspark"), "the extra spark")
    need(shutil.which("java"), "Java, for Spark")
    with running_spark(_FOR_TINY_DATA) as server:
        yield server


SERVERS = [pytest.param("postgres", marks=ON_POSTGRES), pytest.param("spark", marks=ON_SPARK)]


@pytest.fixture(scope="session", params=SERVERS)
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session", params=[pytest.param("files", id="duckdb"), *SERVERS])
def engine(request):
    return request.getfixturevalue(request.param)

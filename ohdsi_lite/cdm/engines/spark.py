"""Spark, over the tables of its catalog or over a folder of Parquet files."""

import os
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import grpc
import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark import SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.connect.client.retries import DefaultPolicy
from pyspark.sql.connect.session import SparkSession as RemoteSession
from pyspark.sql.pandas.types import from_arrow_schema
from sqlglot import exp

from ohdsi_lite.cdm.connection import Connection
from ohdsi_lite.cdm.engines.address import LOCAL_SPARK, Schemas, files_of
from ohdsi_lite.cdm.engines.advice import advice_on
from ohdsi_lite.cdm.engines.contract import BATCH_ROWS, Engine
from ohdsi_lite.cdm.engines.server import Dialect, Server, ServerTable
from ohdsi_lite.cdm.files.locate import Source, locate
from ohdsi_lite.cdm.files.tables import ParquetTable
from ohdsi_lite.cdm.schema import cdm_columns
from ohdsi_lite.errors import InputError

_FAILURES = (PySparkException, Py4JError, grpc.RpcError, OSError)
# Spark's own default keeps trying an address for ten minutes; this takes seconds.
_RETRIES = {"max_retries": 6, "initial_backoff": 100, "backoff_multiplier": 2.0}
_SETTINGS = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "true",  # A bad cast or an overflow is an error, and never NULL.
    "spark.sql.caseSensitive": "false",
    "spark.sql.variable.substitute": "false",
    "spark.sql.files.ignoreCorruptFiles": "false",
    "spark.sql.files.ignoreMissingFiles": "false",
    # Its planner fails on a UNION that reads one checkpoint twice, as ATLAS's steps do.
    "spark.sql.constraintPropagation.enabled": "false",
}


def _mend(node: exp.Expr) -> exp.Expr:
    if isinstance(node, exp.DateDiff):  # With a unit, Spark counts whole spans of 24 hours.
        days = [exp.cast(day, "date") for day in (node.this, node.expression)]
        return exp.Anonymous(this="datediff", expressions=days)
    return node


DIALECT = Dialect(
    "spark",
    _mend,
    kinds={
        **dict.fromkeys(("tinyint", "smallint", "int", "bigint"), "integer"),
        **dict.fromkeys(("date", "timestamp", "timestamp_ntz"), "time"),
        "decimal": "decimal",
        "float": "float",
        "double": "double",
    },
    type_names={"TIMESTAMP": "TIMESTAMP_NTZ", "VARCHAR": "STRING"},
    mismatch="NOT RLIKE",
    backslash="\\\\",
    text="{}",
    integer="CAST({} AS BIGINT)",
)


@contextmanager
def open_spark(
    url: str,
    vocabulary: str | None,
    schemas: Schemas,
    shapes: Connection,
    threads: int,
    folder: Path,
) -> Iterator[Engine]:
    path = files_of(url)
    files = locate(path, shapes, folder, vocabulary) if path else None
    if files and (others := _not_parquet(files)):
        raise InputError(
            f"Spark reads only Parquet files here, and not {', '.join(others)}. "
            "Give the path alone, and DuckDB reads them."
        )
    with _session(url, threads, folder) as session:
        yield Spark(session, url, files, schemas, shapes)


def _not_parquet(files: Source) -> list[str]:
    return [
        table.label
        for name, table in files.tables.items()
        if name in cdm_columns() and not isinstance(table, ParquetTable)
    ]


def _plain(path: str) -> str:
    """Spark's readers take patterns."""
    return re.sub(r"[][{}*?\\]", r"\\\g<0>", path)


class Spark(Server):
    dialect = DIALECT

    def __init__(
        self,
        session: SparkSession,
        url: str,
        files: Source | None,
        schemas: Schemas,
        shapes: Connection,
    ) -> None:
        super().__init__(shapes, schemas)
        self.name = files.name if files else schemas.cdm or "default"
        self._session = session
        self._url = url
        self._files = files
        self._unread: dict[str, ParquetTable] = {}
        self._prefix = f"ohdsi_lite_{secrets.token_hex(6)}"
        self._stored: set[str] = set()
        self._checkpoints: dict[str, DataFrame] = {}
        self.watch = files.watch if files else self.watch
        # By table: how to ask for its state, and the first answers.
        self._states: dict[ServerTable, list[tuple[Callable[[], object], object]]] = {}
        self._stamped: set[ServerTable] = set()
        self._read: set[ServerTable] = set()

    def changed(self, *, thorough: bool) -> object | None:
        """Spark has no snapshot, so the tables that were read since the last time are asked."""
        if (file := self.watch.changed()) or not thorough:
            return file
        read = [table for table in self._states if table in self._read]
        try:
            with self._running():
                moved = (t for t in read if any(ask() != was for ask, was in self._states[t]))
                return next((table.label for table in moved), None)
        finally:
            self._read.clear()

    def _note(self, table: ServerTable, columns: Sequence[str]) -> None:
        """The cheapest sign of change that the table has. Its content is the last resort."""
        if self._files or table in self._stamped:
            return
        states = self._states.setdefault(table, [])
        with suppress(*_FAILURES):  # The catalog may keep a table's files and history to itself.
            about = self._session.sql(f"DESCRIBE TABLE EXTENDED {table.relation}").collect()
            provider = str({row[0]: row[1] for row in about}.get("Provider")).lower()
            if provider in ("parquet", "orc", "delta"):
                ask = partial(self._version if provider == "delta" else self._listing, table)
                states.append((ask, ask()))
                self._stamped.add(table)
                return
        content = partial(self._table, self._summary(table.relation, columns))
        states.append((content, content()))

    def _version(self, table: ServerTable) -> object:
        return self._session.sql(f"DESCRIBE HISTORY {table.relation} LIMIT 1").collect()[0].version

    def _listing(self, table: ServerTable) -> object:
        urls = sorted(self._session.table(table.relation).inputFiles())
        paths = [Path(unquote(urlsplit(url).path)) for url in urls if url.startswith("file:")]
        is_here = not self._url.startswith("sc://") and len(paths) == len(urls)
        self.watch.add(filter(Path.exists, paths))
        if not urls or (is_here and all(map(Path.exists, paths))):
            return urls
        files = self._session.read.format("binaryFile").load([_plain(unquote(u)) for u in urls])
        return sorted(files.select("path", "modificationTime", "length").collect())

    def _list_tables(self, schema: str | None) -> Mapping[str, ServerTable]:
        if self._files:  # Files have no schemas.
            return {
                name: self._file_table(table)
                for name, table in self._files.tables.items()
                if isinstance(table, ParquetTable)
            }
        parts = schema.split(".") if schema else []
        found = self._table(f"SHOW TABLES IN {self._quoted(*parts)}" if parts else "SHOW TABLES")
        return {
            name.lower(): ServerTable(
                f"The table {'.'.join([*parts, name])}", self._quoted(*parts, name)
            )
            for row in found.to_pylist()
            if (name := row["tableName"]) and not row["isTemporary"]
        }

    def _file_table(self, table: ParquetTable) -> ServerTable:
        """Opening a file costs a job, so its view is made when a query first names it."""
        view = self._new_name()
        self._unread[view] = table
        return ServerTable(table.label, view)

    def _describe(self, table: ServerTable) -> Mapping[str, str]:
        with self._running():
            return dict(self._frame(f"SELECT * FROM {table.relation}").dtypes)

    def _table(self, native: str) -> pa.Table:
        with self._running():
            return self._frame(native).toArrow()

    def _batches(self, native: str) -> Iterator[pa.RecordBatch]:
        """Spark hands over only whole results, so the result is kept and fetched in parts."""
        with self._running():
            # Unlike a cache, a checkpoint that is lost fails, and is never divided up anew.
            kept = self._frame(native).selectExpr("*", "spark_partition_id() AS `part number`")
            kept = kept.localCheckpoint()
            sizes = sorted(tuple(row) for row in kept.groupBy("part number").count().collect())
            first, rows = 0, 0
            for part, size in sizes:
                rows += size
                if rows >= BATCH_ROWS or part == sizes[-1][0]:
                    chosen = kept.where(f"`part number` BETWEEN {first} AND {part}")
                    yield from chosen.drop("part number").toArrow().to_batches(BATCH_ROWS)
                    first, rows = part + 1, 0

    def _keep(self, rows: str | pa.Table) -> str:
        name = self._new_name()
        if isinstance(rows, str) and self._schemas.scratch:
            name = self._quoted(*self._schemas.scratch.split("."), name)
            self._stored.add(name)
        try:
            with self._running():
                if name in self._stored:
                    self._frame(f"CREATE TABLE {name} AS {rows}")
                elif isinstance(rows, str):
                    # A cached view keeps its whole plan, and in a chain of steps that each read
                    # several earlier ones, the plans outgrow the driver's memory.
                    self._checkpoints[name] = self._frame(rows).localCheckpoint()
                    self._checkpoints[name].createTempView(name)
                else:
                    # Without a schema, Spark Connect refuses a table that has no rows.
                    schema = from_arrow_schema(rows.schema)
                    self._session.createDataFrame(rows, schema).createTempView(name)
        except BaseException:
            self._discard(name)
            raise
        return name

    def _discard(self, relation: str) -> None:
        self._checkpoints.pop(relation, None)  # Spark frees it once nothing refers to it.
        with suppress(*_FAILURES):
            if relation in self._stored:
                self._session.sql(f"DROP TABLE IF EXISTS {relation} PURGE")
            else:
                self._session.sql(f"DROP VIEW IF EXISTS {relation}")

    def _hash_sum(self, columns: Sequence[str]) -> str:
        # The hash passes over NULL, so alone it would miss a value that moves to the next column.
        values = ", ".join(f"{column} IS NULL, {column}" for column in columns)
        return f"sum(CAST(xxhash64({values}) AS DECIMAL(28, 0)))"

    def _frame(self, native: str) -> DataFrame:
        self._read.update(table for table in self._states if table.relation in native)
        for view in self._unread.keys() & re.findall(r"\w+", native):
            self.watch.add(files := self._unread[view].files)
            paths = [_plain(str(file)) for file in files]
            self._session.read.parquet(*paths, mergeSchema=True).createTempView(view)
            del self._unread[view]
        return self._session.sql(native)

    def _new_name(self) -> str:
        return f"{self._prefix}_{next(self._numbers)}"

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise InputError(
                f"Spark at {self._url} stopped a query, or the connection was lost: "
                f"{_cause(error)}."
            ) from None


@contextmanager
def _session(url: str, threads: int, folder: Path) -> Iterator[SparkSession]:
    with _remote(url) if url.startswith("sc://") else _classic(url, threads, folder) as session:
        try:
            for key, value in _SETTINGS.items():
                session.conf.set(key, value)
        except _FAILURES as error:
            raise _unreachable(url, error) from None
        yield session


@contextmanager
def _remote(url: str) -> Iterator[SparkSession]:
    # The error that follows says the same.
    warnings.filterwarnings("ignore", r"\[RETRIES_EXCEEDED\]")
    session = RemoteSession.builder.remote(url).create()
    session.client.set_retry_policies([DefaultPolicy(**_RETRIES)])
    try:
        yield session
    finally:
        session.client.set_retry_policies([DefaultPolicy(max_retries=0)])
        with suppress(*_FAILURES):
            session.stop()


@contextmanager
def _classic(url: str, threads: int, folder: Path) -> Iterator[SparkSession]:
    """A process has room for one Spark, so one that is running is shared, and left running."""
    is_local = url.startswith(LOCAL_SPARK)
    if running := SparkContext._active_spark_context:
        if not (running.master.startswith("local") if is_local else running.master == url):
            raise InputError(f"This process already runs Spark on {running.master}. Stop it first.")
        yield SparkSession.builder.getOrCreate().newSession()
        return
    if not (shutil.which("java") or "JAVA_HOME" in os.environ):
        raise InputError("Spark needs Java 17 or later. Install it, or set JAVA_HOME.")
    settings = {
        "spark.master": url,
        "spark.app.name": "ohdsi-lite",
        "spark.ui.enabled": "false",  # Its pages need no password.
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
        "spark.driver.maxResultSize": "0",
    }
    if is_local:
        settings |= {
            "spark.master": f"local[{threads}]",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.sql.shuffle.partitions": str(2 * threads),
            "spark.local.dir": str(folder / "spark"),
            "spark.sql.warehouse.dir": str(folder / "warehouse"),
        }
    try:
        session = SparkSession.builder.config(map=settings).getOrCreate()
    except _FAILURES as error:
        raise _unreachable(url, error) from None
    try:
        yield session
    finally:
        with suppress(*_FAILURES):
            session.stop()


def _cause(error: Exception) -> str:
    """The line that says what went wrong, without the stack trace or the call's record."""
    with suppress(*_FAILURES):  # A Java error's text comes from the JVM, which may be gone.
        text = str(getattr(error, "java_exception", None) or error).strip()
        details = re.search(r'^\tdetails = "(.+)"$', text, re.MULTILINE)
        line = details[1] if details else text.split("\n")[0]
        return line.partition(" SQLSTATE")[0].rstrip(".")
    return type(error).__name__


def _unreachable(url: str, error: Exception) -> InputError:
    advice = (
        "that the server is running, and the token in SPARK_CONNECT_AUTHENTICATE_TOKEN"
        if url.startswith("sc://")
        else "that any master is running this version of Spark, and that Java is 17 or later"
    )
    fitting = advice_on(_cause(error), "SPARK_CONNECT_AUTHENTICATE_TOKEN")
    advice = fitting or f"Check the address, {advice}."
    return InputError(f"Cannot start Spark at {url} ({_cause(error)}). {advice}")

"""A Spark session of our own: local, on a cluster's master, or through Spark Connect."""

import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
from py4j.protocol import Py4JError
from pyspark import SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession
from pyspark.sql.connect.client.retries import DefaultPolicy
from pyspark.sql.connect.session import SparkSession as RemoteSession

from ohdsi_lite.cdm.engines.address import LOCAL_SPARK
from ohdsi_lite.errors import InputError

FAILURES = (PySparkException, Py4JError, grpc.RpcError, OSError)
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


@contextmanager
def spark_session(url: str, threads: int, folder: Path) -> Iterator[SparkSession]:
    with _remote(url) if url.startswith("sc://") else _classic(url, threads, folder) as session:
        try:
            for key, value in _SETTINGS.items():
                session.conf.set(key, value)
        except FAILURES as error:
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
        with suppress(*FAILURES):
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
    except FAILURES as error:
        raise _unreachable(url, error) from None
    try:
        yield session
    finally:
        with suppress(*FAILURES):
            session.stop()


def cause(error: Exception) -> str:
    """The line that says what went wrong, without the stack trace or the call's record."""
    with suppress(*FAILURES):  # A Java error's text comes from the JVM, which may be gone.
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
    return InputError(f"Cannot start Spark at {url} ({cause(error)}). Check the address, {advice}.")

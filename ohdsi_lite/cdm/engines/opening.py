"""Chooses the engine by the CDM's address."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ohdsi_lite.cdm.connection import connect
from ohdsi_lite.cdm.engines.address import Schemas, check_settings, dialect_of
from ohdsi_lite.cdm.engines.contract import Engine
from ohdsi_lite.cdm.engines.duckdb import DuckDb
from ohdsi_lite.cdm.files.locate import locate
from ohdsi_lite.errors import InputError


@contextmanager
def open_engine(
    source: str,
    vocabulary: str | None,
    schemas: Schemas,
    threads: int,
    folder: Path,
    memory: int | None,
) -> Iterator[Engine]:
    dialect = dialect_of(source)
    check_settings(source, vocabulary, schemas)
    with connect(threads, folder / "spill") as local:
        if memory:
            local.execute(f"SET memory_limit = '{memory:d} bytes'")
        if dialect == "duckdb":
            yield DuckDb(locate(source, local, folder, vocabulary), local, threads, folder)
        elif dialect == "postgres":
            with _needing_extra("PostgreSQL", "postgres"):
                from ohdsi_lite.cdm.engines.postgres import open_postgres
            with open_postgres(source, schemas, local) as engine:
                yield engine
        else:
            with _needing_extra("Spark", "spark"):
                from ohdsi_lite.cdm.engines.spark import open_spark
            with open_spark(source, vocabulary, schemas, local, threads, folder) as engine:
                yield engine


@contextmanager
def _needing_extra(engine: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if (error.name or "").startswith("ohdsi_lite"):
            raise
        raise InputError(
            f"{engine} needs a package that is not installed ({error.name or error}). "
            f"Install ohdsi-lite with its extra: pip install 'ohdsi-lite[{extra}]'"
        ) from None

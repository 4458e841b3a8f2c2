"""Costly steps, cached by the content of all that they depend on."""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import sqlalchemy as sa

from ohdsi_lite.io.digest import digest, files_digest
from ohdsi_lite.io.resources import PACKAGE, data_folder
from ohdsi_lite.store import database, private
from ohdsi_lite.store.tables import Tables, arrow_of

ROWS_PER_PART = 2_000_000
# Within the package: what shows results, or comes after them, and so is read by no cached step.
_PRESENTATION = re.compile(
    r"(cli|demo|network|report|simulation)\b"
    r"|designs/\w+/__init__"
    r"|(.*[/_])?(view|words|plots|text|page|pages|report|review|study_results)(/|\.py)"
)
_LIBRARIES = (
    "duckcdm",
    "duckdb",
    "lifelines",
    "numba",
    "numpy",
    "pandas",
    "pyarrow",
    "scipy",
    "sqlglot",
)


@cache
def code_digest() -> str:
    """Follows the code, SQL and libraries that could change a number."""
    return _digest_of([*_code(presentation=False), data_folder("sql")], _LIBRARIES)


@cache
def presentation_digest() -> str:
    """Follows what could change the results' file or the report, though no number."""
    paths = [*_code(presentation=True), data_folder("templates"), data_folder("migrations")]
    return _digest_of(paths, ["matplotlib"])


def _code(*, presentation: bool) -> list[Path]:
    files = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*")}
    return [
        file
        for name, file in files.items()
        if _is_ours(file)
        and not name.startswith("_data/")
        and bool(_PRESENTATION.match(name)) == presentation
    ]


def _digest_of(paths: list[Path], libraries: Sequence[str]) -> str:
    files = [file for path in paths for file in (path, *path.rglob("*")) if _is_ours(file)]
    return digest(files_digest(files), [version(library) for library in libraries])


def _is_ours(file: Path) -> bool:
    """Python, editors and file managers leave files of their own in a checkout."""
    return file.is_file() and not file.name.startswith(".") and "__pycache__" not in file.parts


Wanted = Callable[[str], bool]


def _every(_: str) -> bool:
    return True


class StepCache:
    """Any thread may run a step; one at a time touches the store.

    `confirm` raises if what the calling thread has read may not be the data of `fingerprint`.
    """

    def __init__(
        self,
        connection: sa.Connection,
        fingerprint: str,
        confirm: Callable[[], None] = lambda: None,
    ) -> None:
        self._confirm = confirm
        self._connection = connection
        self._lock = threading.Lock()
        self._turns: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._root = digest(fingerprint, code_digest())
        with connection.begin():
            # Steps of other data or other code can never be used again.
            stale = private.step.c.root != self._root
            keys = sa.select(private.step.c.key).where(stale)
            output = private.step_output
            connection.execute(output.delete().where(output.c.key.in_(keys)))
            connection.execute(private.step.delete().where(stale))
            self._done = set(connection.execute(sa.select(private.step.c.key)).scalars())

    def step(
        self, name: str, inputs: Any, compute: Callable[[], Tables], wanted: Wanted = _every
    ) -> Tables:
        """The tables of `compute`, which may depend on nothing but `inputs` and the CDM.

        All are kept, and those whose names are `wanted` are given.
        """
        key = digest(self._root, name, inputs)
        with self._lock:
            turn = self._turns[key]
        with turn:  # a thread that wants a step under way waits for it
            if key in self._done:
                return self._load(key, wanted)
            started = time.perf_counter()
            tables = compute()
            self._confirm()
            self._save(key, name, tables, time.perf_counter() - started)
            return {table: rows for table, rows in tables.items() if wanted(table)}

    def recall(self, name: str, inputs: Any) -> Tables | None:
        """The tables of a step, if it has been done."""
        key = digest(self._root, name, inputs)
        return self._load(key) if key in self._done else None

    def _save(self, key: str, name: str, tables: Tables, seconds: float) -> None:
        parts = [
            {"key": key, "name": table, "part": number, "arrow": part}
            for table, frame in tables.items()
            for number, part in enumerate(_to_arrow(frame))
        ]
        with self._lock:
            with self._connection.begin():
                row = {"key": key, "root": self._root, "name": name, "seconds": seconds}
                self._connection.execute(
                    private.step.insert(), row | {"finished_at": private.now()}
                )
                if parts:
                    database.insert(self._connection, private.step_output, pd.DataFrame(parts))
            self._done.add(key)

    def _load(self, key: str, wanted: Wanted = _every) -> Tables:
        output = private.step_output
        query = sa.select(output.c.name, output.c.part, output.c.arrow).where(output.c.key == key)
        with self._lock, self._connection.begin():
            rows = sorted(self._connection.execute(query))
        return {
            name: pa.concat_tables(pa.ipc.open_stream(p.arrow).read_all() for p in parts).to_pandas(
                use_threads=False
            )
            for name, parts in groupby(rows, lambda row: row.name)
            if wanted(name)
        }


def _to_arrow(frame: pd.DataFrame) -> Iterator[bytes]:
    table = arrow_of(frame)
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    for start in range(0, max(table.num_rows, 1), ROWS_PER_PART):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table.slice(start, ROWS_PER_PART))
        yield sink.getvalue().to_pybytes()

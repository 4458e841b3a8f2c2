"""Costly steps, cached by the content of all that they depend on."""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import pyarrow as pa
import sqlalchemy as sa

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest, files_digest
from ohdsi_lite.io.resources import PACKAGE, data_folder
from ohdsi_lite.store import private
from ohdsi_lite.store.tables import ArrowTables, Tables, arrow_of

ROWS_PER_PART = 2_000_000
_FEW_ROWS = 200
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
    return _digest_of([*_code(presentation=False), *_files(data_folder("sql"))], _LIBRARIES)


@cache
def presentation_digest() -> str:
    """Follows what could change the results' file or the report, though no number."""
    data = [file for name in ("templates", "migrations") for file in _files(data_folder(name))]
    return _digest_of([*_code(presentation=True), *data], ["matplotlib"])


def _code(*, presentation: bool) -> list[Path]:
    files = {file.relative_to(PACKAGE).as_posix(): file for file in _files(PACKAGE)}
    return [
        file
        for name, file in files.items()
        if not name.startswith("_data/") and bool(_PRESENTATION.match(name)) == presentation
    ]


def _digest_of(files: list[Path], libraries: Sequence[str]) -> str:
    return digest(files_digest(files), [version(library) for library in libraries])


def _files(folder: Path) -> Iterator[Path]:
    """Python, editors and file managers leave files of their own in a checkout."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


Wanted = Callable[[str], bool]


def _every(_: str) -> bool:
    return True


class StepCache:
    """Any thread may run a step; one at a time touches the store.

    `confirm` raises if what the calling thread has read may not be the data of `fingerprint`.

    A step's tables are in a file of its own beside the store, whose row says that it is whole. In
    the store itself, reading one step would cost as much as reading all.
    """

    def __init__(
        self,
        connection: sa.Connection,
        fingerprint: str,
        confirm: Callable[[], None] = lambda: None,
    ) -> None:
        self._confirm = confirm
        self._scope: tuple[Any, ...] = ()
        self._connection = connection
        self._lock = threading.Lock()
        self._turns: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._root = digest(fingerprint, code_digest())
        with connection.begin():
            # Steps of other data or other code can never be used again.
            stale = private.step.c.root != self._root
            connection.execute(private.step_output.delete())  # where earlier releases kept them
            connection.execute(private.step.delete().where(stale))
            self._done = set(connection.execute(sa.select(private.step.c.key)).scalars())
        self._folder = Path(str(connection.engine.url.database)).with_name("steps")
        with self._writing():
            self._folder.mkdir(0o700, exist_ok=True)
            for file in self._folder.glob("*.zip"):
                if file.stem not in self._done:
                    file.unlink()

    def within(self, part: Any) -> "StepCache":
        """The same cache, for steps that read only a part of the CDM."""
        narrower = copy(self)
        narrower._scope = (*self._scope, part)
        return narrower

    def step(self, name: str, inputs: Any, compute: Callable[[], Tables]) -> Tables:
        """The tables of `compute`, which may depend on nothing but `inputs` and the CDM."""
        computed: Tables = {}

        def keep() -> Tables:
            computed.update(compute())
            return computed

        found = self.arrow_step(name, inputs, keep)
        return computed or _frames(found)

    def arrow_step(
        self,
        name: str,
        inputs: Any,
        compute: Callable[[], Tables | ArrowTables],
        wanted: Wanted = _every,
    ) -> ArrowTables:
        """The same. All tables are kept, and those whose names are `wanted` are given."""
        key = digest(self._root, name, inputs, *self._scope)
        with self._lock:
            turn = self._turns[key]
        with turn:  # a thread that wants a step under way waits for it
            if (tables := self._load(key, wanted)) is not None:
                return tables
            started = time.perf_counter()
            tables = {table: arrow_of(rows) for table, rows in compute().items()}
            self._confirm()
            self._save(key, name, tables, time.perf_counter() - started)
            return {table: rows for table, rows in tables.items() if wanted(table)}

    def recall(self, name: str, inputs: Any) -> Tables | None:
        """The tables of a step, if it has been done."""
        found = self._load(digest(self._root, name, inputs, *self._scope))
        return None if found is None else _frames(found)

    def _save(self, key: str, name: str, tables: ArrowTables, seconds: float) -> None:
        # A zip whose writing is interrupted is sound but lacks tables, so no row may vouch for it.
        with self._lock:
            if key in self._done:
                with self._connection.begin():
                    self._connection.execute(private.step.delete().where(private.step.c.key == key))
                self._done.remove(key)
        with (
            self._writing(),
            open(self._folder / f"{key}.zip", "wb", opener=partial(os.open, mode=0o600)) as file,
            ZipFile(file, "w") as archive,
        ):
            for table, rows in tables.items():
                archive.writestr(table, _packed(rows))
        row = {"key": key, "root": self._root, "name": name, "seconds": seconds}
        with self._lock:
            with self._connection.begin():
                self._connection.execute(
                    private.step.insert(), row | {"finished_at": private.now()}
                )
            self._done.add(key)

    def _load(self, key: str, wanted: Wanted = _every) -> ArrowTables | None:
        """None if the step is not done, or its file is lost or fails its checksums."""
        if key not in self._done:
            return None
        try:
            with ZipFile(self._folder / f"{key}.zip") as archive:
                names = sorted(filter(wanted, archive.namelist()))
                return {name: _unpacked(archive.read(name)) for name in names}
        except (OSError, EOFError, BadZipFile):
            return None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"{self._folder} cannot be written: {error.strerror or error}. "
                "If the disk is full, make room and run again."
            ) from None


def _packed(table: pa.Table) -> memoryview:
    sink = pa.BufferOutputStream()
    # Each column is compressed apart, which costs a small table more than it saves.
    codec = "zstd" if table.num_rows > _FEW_ROWS else None
    options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=ROWS_PER_PART)
    return memoryview(sink.getvalue())


def _unpacked(content: bytes) -> pa.Table:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(content, options=options).read_all()


def _frames(tables: ArrowTables) -> Tables:
    """To spare memory, `tables` is used up."""
    return {name: tables.pop(name).to_pandas(use_threads=False) for name in list(tables)}

"""Where a study runs: the site file, with the command line over it."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path

from ohdsi_lite.cdm.engines.address import OWN_SCHEMA, Schemas, dialect_of, files_of
from ohdsi_lite.cdm.source import Cdm, open_cdm
from ohdsi_lite.errors import InputError
from ohdsi_lite.study.site import MAX_THREADS, SiteFile, bytes_in, read_site, scheduler_address

DEFAULT_THREADS = 8
LEAST_MEMORY = 800_000_000  # bytes, for the libraries, the stores and the report


@dataclass(frozen=True)
class Site:
    """It holds no secret, so it may be shown and stored."""

    name: str
    source: str
    threads: int
    vocabulary: str | None = None
    schemas: Schemas = OWN_SCHEMA
    min_cell_count: int | None = None
    memory_limit: int | None = None
    secret_file: str | None = None
    exact_profiles: bool = False
    # No run stores it: a scheduler's address seldom lasts.
    cluster: str | None = None

    def overridden(self, memory_limit: str | None, cluster: str | None) -> "Site":
        """By what the command line gives."""
        limit = usable_memory(memory_limit) or self.memory_limit
        return replace(self, memory_limit=limit, cluster=usable_cluster(cluster) or self.cluster)

    def open(self, scratch: Path) -> AbstractContextManager[Cdm]:
        return open_cdm(
            self.source,
            threads=self.threads,
            scratch=scratch,
            vocabulary=self.vocabulary,
            schemas=self.schemas,
            # DuckDB spills to disk beyond this. Its results and our arrays need the rest.
            memory=self.memory_limit and self.memory_limit // 4,
        )

    @contextmanager
    def open_briefly(self) -> Iterator[Cdm]:
        """The CDM, for commands that have no output folder."""
        with (
            tempfile.TemporaryDirectory(prefix="ohdsi-lite-") as scratch,
            self.open(Path(scratch)) as cdm,
        ):
            yield cdm

    def holds(self, path: Path) -> bool:
        """Whether the path is among the files that are only read."""
        read = filter(None, (self.source and files_of(self.source), self.vocabulary))
        return any(map(path.resolve().is_relative_to, read))

    def connection(self) -> str:
        """What it takes, beside `source`, to open the same CDM again, and to export from it."""
        kept = ("vocabulary", "schemas", "memory_limit", "secret_file", "exact_profiles")
        return json.dumps({name: asdict(self)[name] for name in kept})

    @classmethod
    def from_connection(cls, name: str, source: str, threads: int, reach: str) -> "Site":
        stored = json.loads(reach)
        return cls(name, source, threads, **stored | {"schemas": Schemas(**stored["schemas"])})


def locate(
    cdm: str | PathLike[str] | None,
    site_file: str | PathLike[str] | None,
    threads: int | None,
    *,
    plain: bool = False,
) -> Site:
    """A run on `plain` tables has no source, whatever CDM the site has."""
    site = SiteFile() if site_file is None else read_site(Path(site_file))
    beside_site = Path(site_file or "").parent
    if not isinstance(cdm, str | PathLike | None):
        raise InputError(
            f"cdm is a {type(cdm).__name__}. Give the path of a DuckDB file, of a folder or zip of "
            "CSV or Parquet files, or a database URL."
        )
    if plain:
        source = ""
    elif cdm is not None:
        source = _absolute(os.fspath(cdm), Path())
    elif site.cdm is not None:
        source = _absolute(site.cdm, beside_site)
    else:
        raise InputError("No CDM is named. Give --cdm, or a site file that sets cdm.")
    return Site(
        site.name,
        source,
        usable_threads(site.threads if threads is None else threads),
        site.vocabulary and _absolute(site.vocabulary, beside_site),
        Schemas(site.cdm_schema, site.vocabulary_schema, site.scratch_schema),
        site.min_cell_count,
        usable_memory(site.memory_limit),
        site.secret_file and _absolute(site.secret_file, beside_site),
        site.exact_profiles,
        site.cluster,
    )


def _absolute(source: str, base: Path) -> str:
    is_path = dialect_of(source) == "duckdb"
    return str((base / os.path.expanduser(source)).resolve()) if is_path else source  # noqa: PTH111


def usable_threads(asked: int | None) -> int:
    if asked is None:
        return min(os.cpu_count() or 1, DEFAULT_THREADS)
    if not 1 <= asked <= MAX_THREADS:
        raise InputError(f"--threads must be from 1 to {MAX_THREADS}, not {asked}.")
    return asked


def usable_memory(asked: str | None) -> int | None:
    try:
        limit = None if asked is None else bytes_in(asked)
    except ValueError as advice:
        raise InputError(f"--memory-limit: {advice}.") from None
    if limit is not None and limit < LEAST_MEMORY:
        raise InputError(
            f"The memory limit is {gigabytes(limit)}, and even a small study needs "
            f"{gigabytes(LEAST_MEMORY)}. Raise it."
        )
    return limit


def usable_cluster(asked: str | None) -> str | None:
    try:
        return None if asked is None else scheduler_address(str(asked))
    except ValueError as advice:
        raise InputError(f"--cluster: {advice}.") from None


def gigabytes(size: int) -> str:
    """Rounded up, so that a limit copied from a message is enough."""
    return f"{-(-size // 10**8) / 10:g} GB"

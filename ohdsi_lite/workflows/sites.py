"""Where a study runs: the site file, with the command line over it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ohdsi_lite.cdm.source import Cdm, open_cdm
from ohdsi_lite.errors import InputError
from ohdsi_lite.study.site import MAX_THREADS, Site, read_site

DEFAULT_THREADS = 8


@dataclass(frozen=True)
class Place:
    name: str
    source: str
    threads: int


def locate(
    cdm: str | PathLike[str] | None, site_file: str | PathLike[str] | None, threads: int | None
) -> Place:
    site = Site() if site_file is None else read_site(Path(site_file))
    if cdm is not None:
        source = Path(cdm)
    elif site_file is not None and site.cdm is not None:
        source = Path(site_file).parent / Path(site.cdm).expanduser()
    else:
        raise InputError("No CDM is named. Give --cdm, or a site file that sets cdm.")
    if "://" in str(cdm or site.cdm):  # not repeated, since it may hold a password
        raise InputError("The CDM must be a DuckDB file, or a folder or zip of tables; not a URL.")
    workers = usable_threads(site.threads if threads is None else threads)
    return Place(site.name, str(source.resolve()), workers)


def usable_threads(asked: int | None) -> int:
    if asked is None:
        return min(os.cpu_count() or 1, DEFAULT_THREADS)
    if not 1 <= asked <= MAX_THREADS:
        raise InputError(f"--threads must be from 1 to {MAX_THREADS}, not {asked}.")
    return asked


@contextmanager
def briefly_open(source: str, threads: int) -> Iterator[Cdm]:
    """The CDM, for commands that have no output folder."""
    with (
        tempfile.TemporaryDirectory(prefix="ohdsi-lite-") as scratch,
        open_cdm(source, threads=threads, scratch=Path(scratch)) as cdm,
    ):
        yield cdm

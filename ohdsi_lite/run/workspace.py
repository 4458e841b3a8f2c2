"""A study's output folder: making it, holding it for one run, and seeing that it is up to date."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import pandas as pd
from threadpoolctl import threadpool_limits

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import file_digest
from ohdsi_lite.io.writing import clear_unfinished
from ohdsi_lite.run.sites import Site
from ohdsi_lite.store.cache import StepCache, presentation_digest
from ohdsi_lite.store.database import open_store, refuse_newer
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.private import PrivateStore, metadata


def make_folder(folder: OutputFolder, place: Site) -> None:
    if place.holds(folder.path):
        raise InputError(f"--out {folder.path} is inside the CDM, which is only read. Move it.")
    taken = [path for path in (folder.results, folder.report, folder.scratch) if path.exists()]
    if taken and not folder.private.exists():
        raise InputError(f"{taken[0]} is not of a run in this folder. Move it, or change --out.")
    folder.make(folder.private.parent)


@contextmanager
def workspace(folder: OutputFolder) -> Iterator[tuple[PrivateStore, ExitStack]]:
    """The private store, whose lock also keeps a second run out of the folder."""
    refuse_newer(folder.results, "results")
    with (
        open_store(folder.private, "private", declared=metadata) as connection,
        ExitStack() as opened,
    ):
        folder.protect()
        clear_unfinished(folder.private.parent)
        folder.scratch.mkdir(0o700, exist_ok=True)
        opened.callback(shutil.rmtree, folder.scratch, ignore_errors=True)
        # Our own threads share the work; threads inside a sum would also change its last digits.
        opened.enter_context(threadpool_limits(1))
        yield PrivateStore(connection), opened


_STEP = "results and report"


def record_outputs(
    folder: OutputFolder, store: PrivateStore, steps: StepCache, notices: Sequence[str]
) -> None:
    said = {"notice": pd.DataFrame({"message": notices}, dtype=object)}
    steps.step(_STEP, _state(folder, store), lambda: said)


def notices_if_unchanged(
    folder: OutputFolder, store: PrivateStore, steps: StepCache
) -> list[str] | None:
    """What the latest run said, if its files are as it left them and this code would write them."""
    said = steps.recall(_STEP, _state(folder, store))
    return None if said is None else list(said["notice"].message)


def _state(folder: OutputFolder, store: PrivateStore) -> object:
    files = [path.is_file() and file_digest(path) for path in (folder.results, folder.report)]
    return store.latest_run(), store.unblindings(), files, presentation_digest()

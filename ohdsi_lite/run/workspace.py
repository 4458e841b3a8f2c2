"""Making a study's output folder, and holding it for one run."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

from ohdsi_lite.errors import InputError
from ohdsi_lite.run.sites import Place
from ohdsi_lite.store.database import open_store, refuse_newer
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.private import PrivateStore


def make_folder(folder: OutputFolder, place: Place) -> None:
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
    with open_store(folder.private, "private") as connection, ExitStack() as opened:
        folder.protect()
        folder.scratch.mkdir(0o700, exist_ok=True)
        opened.callback(shutil.rmtree, folder.scratch, ignore_errors=True)
        # Our own threads share the work; threads inside a sum would also change its last digits.
        opened.enter_context(threadpool_limits(1))
        yield PrivateStore(connection), opened

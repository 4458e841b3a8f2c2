"""Recognising a run that would only write again what its folder already holds."""

from collections.abc import Sequence

import pandas as pd

from ohdsi_lite.io.digest import file_digest
from ohdsi_lite.store.cache import StepCache, presentation_digest
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.private import PrivateStore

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

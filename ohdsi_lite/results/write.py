"""Writing the results store. Only declared columns pass, and no effect of a blinded question."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from ohdsi_lite.results.reading import new_results
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.store import database
from ohdsi_lite.store.columns import Discloses
from ohdsi_lite.store.tables import Tables


class LeakError(Exception):
    """A bug would have released something that must stay private."""


def write_results(
    path: Path,
    tables: Tables,
    *,
    site: str,
    protocol_hash: str,
    revealed: Collection[tuple[str, str]],
) -> None:
    """`revealed` lists each analysis and question whose effect may be shown."""
    for name, frame in tables.items():
        _inspect(name, frame, revealed)
    with new_results(path) as connection:
        for name, frame in tables.items():
            labelled = frame.assign(site=site, protocol_hash=protocol_hash)
            database.insert(connection, metadata.tables[name], labelled)


def _inspect(name: str, frame: pd.DataFrame, revealed: Collection[tuple[str, str]]) -> None:
    if name not in metadata.tables:
        raise LeakError(f"the table {name} is not declared")
    declared = metadata.tables[name].columns
    if undeclared := [column for column in frame.columns if column not in declared]:
        raise LeakError(f"{name} has undeclared columns: {undeclared}")
    effects = [c for c in frame.columns if declared[c].info["discloses"] is Discloses.EFFECT]
    if effects:
        telling = frame.loc[frame[effects].notna().any(axis=1), ["analysis", "question_id"]]
        if blinded := set(telling.itertuples(index=False, name=None)).difference(revealed):
            raise LeakError(f"{name} holds effects of blinded questions: {sorted(blinded)}")

"""Random draws that are the same in every export of a site, and that nobody else can repeat."""

import hmac
import json
import os
import secrets
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import typer
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from ohdsi_lite.errors import InputError

SECRET = "secret"  # the name of its file
SECRET_VARIABLE = "OHDSI_LITE_SECRET_FILE"
_SHORTEST_SECRET = 32


def site_secret(kept: Path, named: str | None) -> bytes:
    """The site's, made on first use. A copy is `kept` with the run, for whoever exports it next."""
    own = named or os.environ.get(SECRET_VARIABLE) or Path(typer.get_app_dir("ohdsi-lite"), SECRET)
    if kept.exists():
        return _read_or_write(kept, b"")
    return _read_or_write(kept, _read_or_write(Path(own), secrets.token_hex(32).encode()))


def _read_or_write(path: Path, new: bytes) -> bytes:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                file.write(new)
        secret = path.read_bytes().strip()
    except OSError as error:
        raise InputError(
            f"The site's secret cannot be kept in {path}: {error.strerror}. Name a file that "
            f"lasts, with secret_file in the site file or with {SECRET_VARIABLE}."
        ) from None
    if len(secret) < _SHORTEST_SECRET:
        raise InputError(
            f"The site's secret in {path} has under {_SHORTEST_SECRET} characters. Restore it "
            "from a backup. If nothing was exported with it, delete it to have a new one made."
        )
    return secret


class Cell(NamedTuple):
    """The events of one outcome in one cohort or, if not `exposed`, outside its exposure."""

    cohort: str
    outcome: str
    exposed: bool = True


class Noise:
    def __init__(self, secret: bytes, entries: pd.DataFrame) -> None:
        """`entries` has the cohort, subject_id and day of each entry of the study's cohorts."""
        self._secret = secret
        entries = entries.sort_values(["subject_id", "day"])
        self._entries = {
            name: rows[["subject_id", "day"]].to_numpy() for name, rows in entries.groupby("cohort")
        }
        self._people = _overlapping(entries, ["subject_id"])
        self._events = _overlapping(entries, ["subject_id", "day"])
        self._rows, self._events_in = entries, dict[str, dict[str, set[str]]]()

    def draw(self, cell: Cell, *parts: object) -> float:
        """Uniform. It follows the people in the cell, so a reworded study draws the same."""
        message = json.dumps([self._first_case(cell), cell.exposed, *parts]).encode()
        bits = int.from_bytes(hmac.digest(self._secret, message, "sha256")[:6])
        return (bits + 0.5) / 2**48

    def sharing_events(self, cell: Cell) -> set[str]:
        """The outcomes that hold much the same events as its own, which is one of them.

        They may do so only in the cell's cohort, where the entries of other people would hide it.
        """
        if cell.cohort not in self._events_in:
            members = self._rows.subject_id[self._rows.cohort == cell.cohort]
            own = self._rows[self._rows.subject_id.isin(members)]
            self._events_in[cell.cohort] = _overlapping(own, ["subject_id", "day"])
        within = self._events_in[cell.cohort][cell.outcome]
        return self._events[cell.outcome] | within | {cell.outcome}

    def families(self, cohorts: Collection[str]) -> dict[str, int]:
        """One number for those that hold much the same people, or are linked by one that does."""
        names = sorted(cohorts)
        linked = [[other in self._people[name] for other in names] for name in names]
        graph = np.array(linked, bool).reshape(len(names), len(names))
        return dict(zip(names, connected_components(graph)[1].tolist(), strict=True))

    def _first_case(self, cell: Cell) -> list[object]:
        if {cell.cohort, cell.outcome} <= self._entries.keys():
            members, events = self._entries[cell.cohort], self._entries[cell.outcome]
            place = np.searchsorted(members[:, 0], events[:, 0]).clip(max=len(members) - 1)
            for case in np.flatnonzero(members[place, 0] == events[:, 0])[:1]:
                return [*members[place[case]].tolist(), int(events[case, 1])]
        return [cell.cohort, cell.outcome]


def _overlapping(entries: pd.DataFrame, by: list[str]) -> dict[str, set[str]]:
    """For each cohort, those that share at least half of the smaller one."""
    entries = entries.drop_duplicates(["cohort", *by])
    overlapping: dict[str, set[str]] = defaultdict(set)
    if len(entries):
        rows, names = pd.factorize(entries.cohort)
        held = csr_array((np.ones(rows.size), (rows, entries.groupby(by).ngroup().to_numpy())))
        shared, sizes = (held @ held.T).tocoo(), np.bincount(rows)
        most = 2 * shared.data >= np.minimum(sizes[shared.row], sizes[shared.col])
        for one, other in zip(names[shared.row[most]], names[shared.col[most]], strict=True):
            overlapping[one].add(other)
    return overlapping

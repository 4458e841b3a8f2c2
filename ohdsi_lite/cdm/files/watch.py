"""Notices that a CDM's files have changed, from what the file system says of them."""

import os
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from ohdsi_lite.errors import InputError

# The files in a place, and the folders whose changes could add others.
Listing = Callable[[], tuple[set[Path], set[Path]]]
Stamp = tuple[int, ...]

# Some disks keep times to two seconds, so a file that young can change and keep its stamp.
SETTLED_NS = 2_500_000_000


class CdmChangedError(InputError):
    def __init__(self, what: object) -> None:
        super().__init__(
            f"{what} changed while the CDM was being read, so nothing that was read since is "
            "kept. Run the command again when the data are at rest."
        )


class Watch:
    """Add a file before it is first read. A check reads no content, so every query can have one."""

    def __init__(self) -> None:
        self._started = time.time_ns()
        self._files: dict[Path, Stamp] = {}
        self._listings: list[tuple[Listing, set[Path], dict[Path, Stamp]]] = []

    def add(self, files: Iterable[Path]) -> None:
        self._files |= {file: _stamp(file) for file in files if file not in self._files}

    def add_listed(self, listing: Listing) -> None:
        files, folders = listing()
        self.add(files)
        self._listings.append((listing, files, {folder: _stamp(folder) for folder in folders}))

    def state(self, files: Collection[Path]) -> str | None:
        """Text that a later look at these files gives only if they have not changed."""
        stamps = sorted((str(file), self._files[file]) for file in files)
        newest = max((max(stamp[:2]) for _, stamp in stamps if stamp), default=0)
        return str(stamps) if newest < self._started - SETTLED_NS else None

    @property
    def files(self) -> frozenset[Path]:
        return frozenset(self._files)

    def changed(self) -> Path | None:
        for file, stamp in self._files.items():
            if _stamp(file) != stamp:
                return file
        for listing, files, folders in self._listings:
            touched = {f: now for f, stamp in folders.items() if (now := _stamp(f)) != stamp}
            for folder, now in touched.items():
                if now[:1] == folders[folder][:1]:  # No entry changed, so it was itself moved.
                    return folder
            try:
                if touched and (others := listing()[0] ^ files):
                    return min(others)
            except OSError:
                return min(touched)
            folders.update(touched)  # Only files that are no tables came or went.
        return None


def _stamp(path: Path) -> Stamp:
    """A file that is put back has its old time of writing, but not its old ctime."""
    try:
        found, link = os.stat(path), os.lstat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return ()
    # On Windows ctime is the time of making. Elsewhere, some network disks renumber their files.
    number = found.st_ino if os.name == "nt" else 0
    return found.st_mtime_ns, found.st_ctime_ns, found.st_size, number, link.st_ctime_ns

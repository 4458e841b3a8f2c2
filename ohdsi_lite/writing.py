"""Files that appear whole or not at all, whether the disk fills or the process is killed."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ohdsi_lite.errors import InputError


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Gives a path to write to, whose file takes the place of `path` if all goes well."""
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            yield path
            return
        target = path.resolve()
        with name_beside(target) as aside:
            yield aside
            with aside.open("r+b") as file:
                os.fsync(file.fileno())  # A network disk may only now say that it is full.
            if target.exists():
                shutil.copymode(target, aside)
            aside.replace(target)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. "
            "Check the folder, its permissions and the room on its disk."
        ) from None


def write_whole(path: Path, content: bytes) -> None:
    with written_whole(path) as aside:
        aside.write_bytes(content)


@contextmanager
def name_beside(path: Path) -> Iterator[Path]:
    """A hidden name for work on `path`. Clears up after it, and after writers that were killed."""
    stem = f".{path.name}.unfinished-"
    own = f"{stem}{secrets.token_hex(4)}"
    _remove(path.parent, stem)
    try:
        yield path.with_name(own)
    finally:
        _remove(path.parent, own)


def _remove(folder: Path, stem: str) -> None:
    for leftover in folder.glob(f"{glob.escape(stem)}*"):
        with suppress(OSError):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

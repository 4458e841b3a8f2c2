"""Files that appear whole or not at all, and that only their owner can read unless shared."""

import glob
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ohdsi_lite.errors import InputError

ON_WINDOWS = os.name == "nt"
# Since these releases, mkdir(0o700) sets the folder's access list on Windows.
MKDIR_RESTRICTS = sys.version_info >= (3, 12, 4) or (3, 11, 10) <= sys.version_info < (3, 12)
# Those whom that list admits: the owner, the system and the administrators.
_WINDOWS_OWNERS = ("S-1-3-4", "S-1-5-18", "S-1-5-32-544")


def make_private(folder: Path) -> None:
    """A new folder that nobody else can open, from before anything is in it."""
    folder.mkdir(0o700)
    if ON_WINDOWS and not MKDIR_RESTRICTS:
        restrict(folder)


def restrict(path: Path) -> None:
    """Takes a file or folder from all but its owner."""
    if not ON_WINDOWS:
        if (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & 0o7700)
        return
    rights = "(OI)(CI)F" if path.is_dir() else "F"
    program = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "icacls.exe")
    grants = [f"*{owner}:{rights}" for owner in _WINDOWS_OWNERS]
    command = [str(program), str(path.resolve()), "/inheritance:r", "/grant:r", *grants]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        raise PermissionError(0, "its access list cannot be set")


def keep_apart(inputs: Iterable[object], outputs: Iterable[str | os.PathLike[str] | None]) -> None:
    """Refuses, before any work, an output that cannot be written or would replace an input file."""
    taken = {Path(each).resolve() for each in inputs if isinstance(each, str | os.PathLike)}
    for path in map(Path, filter(None, outputs)):
        if path.resolve() in taken:
            raise InputError(f"{path} is named twice, and would be overwritten. Choose another.")
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"{path} cannot be written. Name a file in a folder that exists.")
        taken.add(path.resolve())


@contextmanager
def written_whole(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Gives a path to write to, whose file takes the place of `path` if all goes well.

    A `shared` file gets the permissions of any new file, or those of the one that it replaces.
    """
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            yield path
            return
        target = path.resolve()
        with name_beside(target) as aside:
            if not shared:
                # On Windows the file takes this folder's access list with it.
                make_private(aside)
                aside = aside / target.name
            yield aside
            with aside.open("r+b") as file:
                os.fsync(file.fileno())  # A network disk may only now say that it is full.
            if not shared:
                with suppress(PermissionError):  # Some disks have no permissions.
                    aside.chmod(0o600)
            elif target.exists():
                shutil.copymode(target, aside)
            aside.replace(target)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. "
            "Check the folder, its permissions and the room on its disk."
        ) from None


def write_whole(path: Path, content: bytes, *, shared: bool = False) -> None:
    with written_whole(path, shared=shared) as aside:
        aside.write_bytes(content)


@contextmanager
def name_beside(path: Path) -> Iterator[Path]:
    """A hidden name for work on `path`. Clears up after it, and after writers that were killed."""
    stem = f".{path.name}.unfinished-"
    own = f"{stem}{secrets.token_hex(4)}"
    _remove(path.parent, f"{glob.escape(stem)}*")
    try:
        yield path.with_name(own)
    finally:
        _remove(path.parent, f"{glob.escape(own)}*")


def clear_unfinished(folder: Path) -> None:
    """What killed writers left anywhere in a folder that nobody else is writing to."""
    _remove(folder, "**/.*.unfinished-*")


def _remove(folder: Path, pattern: str) -> None:
    for leftover in list(folder.glob(pattern)):
        with suppress(OSError):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

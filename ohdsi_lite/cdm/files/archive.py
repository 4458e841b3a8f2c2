"""Unpacks a zip that may have come from anyone."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from ohdsi_lite.errors import InputError

MAX_MEMBERS = 50_000
# Tables shrink 5 to 30 times. A zip that unpacks to little is harmless at any ratio.
MAX_RATIO = 200
HARMLESS_BYTES = 100_000_000

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
_UNPACK_IT = "If you trust it, unpack it yourself and give the folder."


def unpack(
    archive: Path, scratch: Path, is_wanted: Callable[[PurePosixPath], object]
) -> dict[PurePosixPath, Path]:
    """Copies of the wanted members, by their names in the zip."""
    try:
        with zipfile.ZipFile(archive) as zipped:
            members = _wanted_members(archive, zipped, is_wanted)
            _check_size(archive, sum(member.file_size for member in members.values()), scratch)
            folder = Path(tempfile.mkdtemp(dir=scratch))
            files = {}
            for number, (name, member) in enumerate(members.items()):
                # Our own name for the copy, so that no member lands outside the scratch folder.
                files[name] = folder / f"{number}{'.gz' * (name.suffix.lower() == '.gz')}"
                with zipped.open(member) as packed, files[name].open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)  # Stops at the member's stated size.
            return files
    except _DAMAGE as error:
        raise InputError(f"{archive.name} cannot be unpacked ({error}). {_UNPACK_IT}") from error


def _wanted_members(
    archive: Path, zipped: zipfile.ZipFile, is_wanted: Callable[[PurePosixPath], object]
) -> dict[PurePosixPath, zipfile.ZipInfo]:
    if len(zipped.infolist()) > MAX_MEMBERS:
        raise InputError(f"{archive.name} has over {MAX_MEMBERS:,} members. {_UNPACK_IT}")
    members = {}
    for member in zipped.infolist():
        name = PurePosixPath(member.filename.replace("\\", "/"))
        if member.filename.endswith("/") or not is_wanted(name):
            continue
        if name in members:
            raise InputError(f"{archive.name} holds {name} twice. Pack it again with one.")
        if member.flag_bits & 1:
            raise InputError(f"{archive.name} has a password. {_UNPACK_IT}")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # Python bounds the memory that one read takes only for these two.
            raise InputError(f"{archive.name} is not compressed with Deflate. {_UNPACK_IT}")
        members[name] = member
    return members


def _check_size(archive: Path, size: int, scratch: Path) -> None:
    if size > max(HARMLESS_BYTES, MAX_RATIO * archive.stat().st_size):
        raise InputError(
            f"{archive.name} unpacks to over {MAX_RATIO} times its size, which tables do not. "
            f"{_UNPACK_IT}"
        )
    if size > (free := shutil.disk_usage(scratch).free):
        raise InputError(
            f"{archive.name} unpacks to {size / 1e9:,.1f} GB, and the disk has {free / 1e9:,.1f} "
            "GB free. Unpack it on another disk and give the folder."
        )

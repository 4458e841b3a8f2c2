"""Zips that travel between sites: written byte for byte alike, and read as if from anyone."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import parse_json
from ohdsi_lite.io.writing import written_whole
from ohdsi_lite.version import __version__

MANIFEST = "manifest.json"
MAX_MEMBERS = 1_000

Members = dict[str, bytes]

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, IndexError, RuntimeError, ValueError)
_FILE_TYPE, _PLAIN_FILE, _UNIX = 0o170000, 0o100000, 3


def write_zip(path: Path, members: Mapping[str, bytes]) -> None:
    """Without times or owners; written aside and swapped in."""
    if path.suffix.lower() != ".zip":
        raise InputError(f"--out {path} must end in .zip.")
    with written_whole(path, shared=True) as aside:
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(aside, "w") as zipped:
            for name, content in sorted(members.items()):
                member = zipfile.ZipInfo(name)
                member.create_system, member.external_attr = _UNIX, (_PLAIN_FILE | 0o644) << 16
                zipped.writestr(member, content, zipfile.ZIP_DEFLATED)


def read_zip(
    path: Path | IO[bytes], max_bytes: int, is_wanted: Callable[[str], bool] = lambda _: True
) -> Members:
    """The wanted members, in memory: nothing is unpacked to disk. Faults do not name the zip."""
    with _opened(path) as zipped:
        wanted = [m for m in zipped.infolist() if not m.is_dir() and is_wanted(m.filename)]
        if sum(member.file_size for member in wanted) > max_bytes:
            raise InputError(f"It unpacks to more than the limit of {max_bytes / 1e6:,.0f} MB.")
        return {member.filename: _content(zipped, member) for member in wanted}


def member_sizes(path: Path | IO[bytes]) -> dict[str, int]:
    with _opened(path) as zipped:
        return {m.filename: m.file_size for m in zipped.infolist() if not m.is_dir()}


@contextmanager
def _opened(path: Path | IO[bytes]) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as zipped:
            _check_members(zipped.infolist())
            yield zipped
    except OSError as error:
        raise InputError(f"It cannot be read: {error.strerror}. Check the path.") from None
    except _DAMAGE as error:
        raise damaged(str(error)) from None


def with_manifest(members: Members, kind: str, version: int, **facts: Any) -> Members:
    manifest = {"format": kind, "format_version": version, "written_by": __version__, **facts}
    manifest["sha256"] = {name: _checksum(content) for name, content in sorted(members.items())}
    return members | {MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()}


def verified_manifest(members: Members, kind: str, version: int) -> dict[str, Any]:
    """The manifest, once the format is known and the members are just those that it lists."""
    if MANIFEST not in members:
        raise InputError(f"It has no {MANIFEST}, so it is no {kind}.")
    manifest = json_object(members, MANIFEST)
    if manifest.get("format") != kind:
        raise InputError(f"It is no {kind}: its format is {manifest.get('format')!r:.60}.")
    found, listed = manifest.get("format_version"), manifest.get("sha256")
    if type(found) is int and found > version:
        raise InputError(
            f"It has the newer format {found}, and this release reads up to {version}. "
            "Upgrade ohdsi-lite."
        )
    if type(found) is not int or found < 1 or not isinstance(listed, dict):
        raise damaged(f"{MANIFEST} lacks its format_version or checksums")
    for name in sorted((listed.keys() | members.keys()) - {MANIFEST}):
        if name not in members:
            raise damaged(f"{name!r:.80} is missing")
        if name not in listed:
            raise damaged(f"{name!r:.80} is not in the manifest")
        if listed[name] != _checksum(members[name]):
            raise damaged(f"{name!r:.80} does not match its checksum")
    return manifest


def json_object(members: Members, name: str) -> dict[str, Any]:
    try:
        found = parse_json(members[name].decode("utf-8-sig"))
    except (KeyError, ValueError):
        found = None
    if not isinstance(found, dict):
        raise damaged(f"{name} is missing, or holds no JSON object")
    return found


def damaged(how: str) -> InputError:
    return InputError(f"It is damaged: {how}. Ask its sender for a new one.")


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _check_members(members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MAX_MEMBERS:
        raise InputError(f"It has more than the limit of {MAX_MEMBERS:,} members.")
    seen = set()
    for member in members:
        name, path = f"{member.filename!r:.80}", PureWindowsPath(member.filename)
        if path.anchor or ".." in path.parts:
            raise damaged(f"the path {name} climbs out of the zip")
        if path in seen:
            raise damaged(f"it holds {name} twice")
        seen.add(path)
        if not member.is_dir() and (member.external_attr >> 16) & _FILE_TYPE not in (
            0,
            _PLAIN_FILE,
        ):
            raise damaged(f"{name} is not a plain file")
        # Python bounds the memory that one read takes only for these two.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise damaged(f"{name} is not compressed with Deflate")


def _content(zipped: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with zipped.open(member) as packed:
        # Without a size, all of a member that understates its own would be inflated at once.
        return packed.read(member.file_size + 1)

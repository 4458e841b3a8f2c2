"""Finding and reading the file of a specification."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.documents import check_size, decoded, parse_json, reading

MAX_BYTES = 100_000_000
_GZIP = b"\x1f\x8b"


def is_specification(path: Path) -> bool:
    return path.name.lower().endswith((".json", ".gz"))


def read_specification(path: Path) -> dict[str, Any]:
    try:
        found = parse_json(decoded(_content(path)))
    except ValueError as error:
        raise InputError(
            f"{path} is not valid JSON: {error}. Ask for the file again, as Strategus saved it."
        ) from None
    if not isinstance(found, dict) or "moduleSpecifications" not in found:
        raise InputError(
            f"{path} is not a Strategus analysis specification, as it has no moduleSpecifications. "
            "Name a specification, a study file (.toml) or a package (.zip)."
        )
    return found


def specification_hash(specification: dict[str, Any]) -> str:
    """The same for files that differ only in layout, encoding or the order of their keys."""
    return digest(specification)[:16]


def compact(specification: dict[str, Any]) -> str:
    return json.dumps(specification, ensure_ascii=False, separators=(",", ":"))


def _content(path: Path) -> bytes:
    with reading(path, MAX_BYTES), path.open("rb") as file:
        try:
            # A browser may unpack a download and keep its name, so the content decides.
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP else file
            content = source.read(MAX_BYTES + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(f"{path} is cut short or damaged. Download it again.") from None
    check_size(path, len(content), MAX_BYTES)
    return content

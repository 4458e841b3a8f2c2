"""Reading the small text files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from ohdsi_lite.errors import InputError

MAX_BYTES = 5_000_000


def read_text(path: Path, errors: str = "strict", max_bytes: int = MAX_BYTES) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes / 1e6:,.0f} MB.")
        with path.open(encoding="utf-8-sig", errors=errors) as file:
            return file.read(max_bytes)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, "
            "and a path needs / or single quotes."
        ) from None

"""Reading the small text files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from ohdsi_lite.errors import InputError

MAX_BYTES = 5_000_000


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of 5 MB. Is it the right file?")
        return content.decode("utf-8-sig", errors)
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

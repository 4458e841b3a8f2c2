"""Reading the text files that users write, and writing those that they open."""

import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ohdsi_lite.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 5_000_000
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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


def write_csv(frame: "pd.DataFrame", path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    safe = frame.reset_index(drop=True).rename(columns=_as_text)
    for column in safe.select_dtypes(["object", "string"]):
        safe[column] = safe[column].map(_as_text)
    safe.to_csv(path, index=False, lineterminator="\n")


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell

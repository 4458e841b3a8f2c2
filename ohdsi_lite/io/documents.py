"""Reading the text files that users write, and writing those that they open."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.parse import parse_float
from ohdsi_lite.io.syntax_hints import BACKSLASH_ADVICE, has_escape, json_advice, toml_advice
from ohdsi_lite.io.writing import write_whole

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 5_000_000
MAX_DEPTH = 100
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

_TOO_DEEP = f"nested over the limit of {MAX_DEPTH} levels"
# The parser's memory grows with the square of the number of parts in a dotted key.
_LONG_KEY = re.compile(rf"^[^=#.\n]*(?:\.[^=#.,\n]+){{{MAX_DEPTH}}}", re.MULTILINE)
# With any apostrophes before it, so that taking one away gives back just what was written.
_FORMULA = re.compile(f"'*[{re.escape(''.join(FORMULA_STARTS))}]")


@contextmanager
def open_text(path: Path, max_bytes: int, errors: str = "strict") -> Iterator[TextIO]:
    """A pipe has no size, so the caller must also count what it reads."""
    if has_escape(str(path)):
        raise InputError(f"{str(path)!r}: {BACKSLASH_ADVICE}.")
    try:
        check_size(path, path.stat().st_size, max_bytes)
        with path.open(encoding="utf-8-sig", errors=errors) as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None


def check_size(path: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes / 1e6:,.0f} MB.")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    with open_text(path, max_bytes) as file:
        text = file.read(max_bytes + 1)
    check_size(path, len(text), max_bytes)
    return text


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        found = None if _LONG_KEY.search(text) else tomllib.loads(text, parse_float=parse_float)
    except RecursionError:
        found = None
    except ValueError as error:
        advice = toml_advice(text, str(error))
        raise InputError(f"{path} is not valid TOML: {error}. {advice}") from None
    if found is None or depth_of(found) > MAX_DEPTH:
        raise InputError(f"{path} is {_TOO_DEEP}.")
    return found


def parse_json(text: str) -> Any:
    """A ValueError says what is wrong, and where."""
    try:
        found = json.loads(text, object_pairs_hook=_each_key_once, parse_float=parse_float)
        json.dumps(found, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("a text holds half of a character, such as \\ud83d. Remove it") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error}{json_advice(text, error.pos)}") from None
    except RecursionError:
        raise ValueError(f"it is {_TOO_DEEP}") from None
    if depth_of([found]) > MAX_DEPTH + 1:
        raise ValueError(f"it is {_TOO_DEEP}")
    return found


def depth_of(value: Any) -> int:
    level, depth = [value], 0
    while level:
        inner = [each.values() if isinstance(each, dict) else each for each in level]
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
        depth += 1
    return depth


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key[:80]} twice")
    return found


def write_csv(frame: "pd.DataFrame", path: Path, *, shared: bool = False) -> None:
    write_whole(path, csv_text(frame).encode(), shared=shared)


def csv_text(frame: "pd.DataFrame") -> str:
    """Every cell and header is `escaped`. Numbers are not text, and keep their sign."""
    safe = frame.reset_index(drop=True).rename(columns=escaped)
    for place, kind in enumerate(safe.dtypes):
        if kind.kind in "OU":
            cells = np.fromiter(map(escaped, safe.iloc[:, place]), dtype=object)
            safe.isetitem(place, cells)
    # Python quotes only the line ends that it writes itself, and a bare one would start a row.
    return safe.to_csv(index=False, lineterminator="\r\n").replace("\r\n", "\n")


def escaped(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell

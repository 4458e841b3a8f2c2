"""Reading the text files that users write, and writing those that they open."""

import codecs
import io
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.parse import parse_float
from ohdsi_lite.io.writing import write_whole

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 50_000_000
MAX_DEPTH = 100
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

_TOO_DEEP = f"nested over the limit of {MAX_DEPTH} levels"
# The parser's memory grows with the square of the number of parts in a dotted key.
_LONG_KEY = re.compile(rf"^[^=#.\n]*(?:\.[^=#.,\n]+){{{MAX_DEPTH}}}", re.MULTILINE)
# With any apostrophes before it, so that taking one away gives back just what was written.
_FORMULA = re.compile(f"'*[{re.escape(''.join(FORMULA_STARTS))}]")

BACKSLASH_ADVICE = "in double quotes, a backslash changes the next letter. Write / in its place"

_CURLY_QUOTES = "[\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb]"
_ODD_SPACES = "[\u00a0\u2000-\u200b\u202f\u3000\ufeff]"

# What stands where the parser stopped, and what to do about it.
_IN_BOTH = {
    _CURLY_QUOTES: 'Write straight quotes, ", in place of curly ones',
    _ODD_SPACES: "Retype the space there, which is not a plain one",
    "[\u2212\u2013]": "Retype the minus sign as -",
    "`": "Remove the lines of backticks",
    r"(?i:true|false|yes|no|on|off|t|f)\b": "Write true or false, in small letters",
    " ?%": "Write a share in place of a percentage: 0.05 for 5%",
    r"[+-]?\.\d": "Write 0 before the decimal point",
    r",\d": "Write a number with a decimal point, and nothing between its thousands",
}
_IN_TOML = {
    r"/\d|\.\d{4}\s*$": "Write a date as year-month-day: 2015-12-31",
    **_IN_BOTH,
    r"(NA|NULL|None|null)\b": "Leave out a key that has no value",
    r"(c|list)\(": "Write a list in square brackets: [1, 2]",
    ":|<-": "Write = between a key and its value",
}
_IN_JSON = _IN_BOTH | {
    r",?\s*[]}]": "Remove the comma after the last item",
    "/[/*]|#": "Remove the comment",
    r"\\": "Write each backslash twice",
}
_IN_SQL = {
    _CURLY_QUOTES: "Write straight quotes, ', in place of curly ones",
    r"@\w+\.": "Take out SqlRender's parameters, such as @cdm_database_schema",
    r"(?im)^GO *$": "Take out GO",
    r"`|\[\w+\]": "Write names without backticks or square brackets",
}
_OTHERWISE_IN_TOML = (
    "Give each key and each table once, as key = value, with a { } table on one line, commas in "
    "lists, and straight quotes round text and round a name that holds a space or an accent"
)


@contextmanager
def reading(path: Path, max_bytes: int) -> Iterator[None]:
    """A pipe has no size, so the caller must also count what it reads."""
    if has_escape(str(path)):
        raise InputError(f"{str(path)!r}: {BACKSLASH_ADVICE}.")
    try:
        check_size(path, path.stat().st_size, max_bytes)
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None


def has_escape(path: str) -> bool:
    r"""Whether a Windows path such as "data\new" was read with a line end in it."""
    return bool(re.search(r"[\0\b\t\n\f\r]", path))


def check_size(name: Path | str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(f"{name} is over the limit of {max_bytes / 1e6:,.0f} MB.")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    with reading(path, max_bytes), path.open(encoding="utf-8-sig") as file:
        text = file.read(max_bytes + 1)
    check_size(path, len(text), max_bytes)
    return text


def read_json_text(path: Path) -> str:
    with reading(path, MAX_BYTES), path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
        check_size(path, len(content), MAX_BYTES)
        return decoded(content)


def decoded(content: bytes) -> str:
    """R on Windows saves in the system's code page, and PowerShell in UTF-16."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        found = None if _LONG_KEY.search(text) else tomllib.loads(text, parse_float=parse_float)
    except RecursionError:
        found = None
    except ValueError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. {_toml_advice(text, error)}."
        ) from None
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
        # The parser takes a decimal comma for the end of a value, and stops just after it.
        start = error.pos - text.endswith(",", 0, error.pos)
        advice = _advice_at(text[start : start + 100], _IN_JSON)
        raise ValueError(f"{error}. {advice}" if advice else str(error)) from None
    except RecursionError:
        raise ValueError(f"it is {_TOO_DEEP}") from None
    if depth_of([found]) > MAX_DEPTH + 1:
        raise ValueError(f"it is {_TOO_DEEP}")
    return found


def _toml_advice(text: str, error: ValueError) -> str:
    """Like all advice on syntax, it never quotes the file, which may hold a password."""
    if not (place := re.search(r"at line (\d+), column (\d+)\)$", str(error))):
        return _OTHERWISE_IN_TOML
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
    if "\\" in line[:column]:
        return "In a path, write / in place of \\"
    return _advice_at(line[column:], _IN_TOML) or _OTHERWISE_IN_TOML


def sql_advice(text: str) -> str:
    return next((f" {advice}." for sign, advice in _IN_SQL.items() if re.search(sign, text)), "")


def _advice_at(rest: str, hints: dict[str, str]) -> str | None:
    return next((advice for sign, advice in hints.items() if re.match(sign, rest)), None)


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


def write_workbook(frame: "pd.DataFrame", path: Path, *, shared: bool = False) -> None:
    import xlsxwriter

    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        fill_sheet(sheet, frame)
        sheet.autofit()
    write_whole(path, content.getvalue(), shared=shared)


def fill_sheet(
    sheet: Any, frame: "pd.DataFrame", top: int = 0, heading: Any = None, body: Any = None
) -> None:
    """Text stays text, whether it looks like a formula, a link or a number."""
    rows = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    for row, cells in enumerate([list(frame.columns), *rows], top):
        for column, value in enumerate(cells):
            cell = str(value) if value in (np.inf, -np.inf) else value
            write = sheet.write_string if cell and isinstance(cell, str) else sheet.write
            write(row, column, cell, heading if row == top else body)
    sheet.freeze_panes(top + 1, 0)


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

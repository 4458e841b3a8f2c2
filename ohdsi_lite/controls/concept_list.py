"""Reading a list of concepts from a CSV file, as a spreadsheet or ATLAS saves it."""

import csv
import io
import re
from pathlib import Path

from ohdsi_lite.errors import InputError
from ohdsi_lite.files import read_text

# In order of preference, without case, spaces or underscores.
ID_HEADERS = ("conceptid", "outcomeconceptid", "outcomeid", "id")
SEPARATORS = ",;\t|"

_PLAIN = re.compile(r"(\d+)(?:[.,]0{1,2})?")
_GROUPED = re.compile(r"(\d{1,3}([,.' \u00a0\u202f\u2019])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0{1,2})?")


def read_concept_ids(path: Path) -> list[int]:
    """The ids in the file's concept id column. Names come from the CDM's vocabulary."""
    # Only digits matter, so names in another encoding can do no harm.
    text = read_text(path, errors="replace")
    try:
        cells = _id_cells(text)
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file ({error}). Check its quotes.") from None
    if cells is None:
        raise InputError(
            f"{path} has no column headed concept_id. Add that header, and save as CSV UTF-8."
        )
    ids = {line: _concept_id(cell) for line, cell in cells.items()}
    faults = [
        f"{path}, line {line}: {cells[line][:40]!r} is not a concept id. "
        "Write the whole number in digits, or remove the row."
        for line, concept in ids.items()
        if concept is None
    ]
    if faults or not ids:
        raise InputError(faults or f"{path} lists no concept under its header. Add some.")
    return [concept for concept in ids.values() if concept is not None]


def _id_cells(text: str) -> dict[int, str] | None:
    """The id column's cells by line, without empty rows; None if there is no such column."""
    lines = io.StringIO(text, newline=None).readlines()
    for above, line in enumerate(lines):
        if header := _read_header(line):
            separator, column, width = header
            rows = csv.reader(
                lines[above + 1 :], delimiter=separator, skipinitialspace=True, strict=True
            )
            numbered = ((above + 1 + rows.line_num, row) for row in rows)
            return {
                number: _cell(row, column, width, separator)
                for number, row in numbered
                if "".join(row).strip() and not row[0].startswith("#")
            }
    return None


def _cell(row: list[str], column: int, width: int, separator: str) -> str:
    if width == 1:  # so that 4,329,847 without quotes is not read as 4
        return separator.join(row).strip().rstrip(separator)
    return "".join(row[column : column + 1]).strip()


def _read_header(line: str) -> tuple[str, int, int] | None:
    """The separator, the id column and the number of columns, if this line is the header."""
    separator = max(SEPARATORS, key=line.count)
    names = [
        re.sub(r"[\W_]", "", name).lower()
        for name in next(csv.reader([line], delimiter=separator), [])
    ]
    return next(((separator, names.index(h), len(names)) for h in ID_HEADERS if h in names), None)


def _concept_id(cell: str) -> int | None:
    found = _PLAIN.fullmatch(cell) or _GROUPED.fullmatch(cell)
    digits = re.sub(r"\D", "", found[1]) if found else ""
    return int(digits) if 0 < len(digits) < 20 and 0 < int(digits) < 2**31 else None

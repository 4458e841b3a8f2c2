"""The one reader of tables that users save from a spreadsheet or another tool."""

import csv
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.files import MAX_BYTES, read_text
from ohdsi_lite.spelling import MISSING, decimal_marks, parse_concept_id, parse_flag, parse_number

Value = TypeVar("Value")
# Our name for each column, with the other headers that it goes by, the preferred one first.
Columns = Mapping[str, Sequence[str]]

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100
MAX_FAULTS = 10


def header_key(header: str) -> str:
    """Headers match whatever their case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header).lower()


class UserTable:
    """Cells as text, without title lines and empty rows. Columns are asked for by our names."""

    def __init__(
        self,
        path: Path,
        required: Columns,
        optional: Columns | None = None,
        *,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self.path = path
        # Ids and numbers are ASCII, so a name in another encoding can spoil only itself.
        source = io.StringIO(read_text(path, "replace", max_bytes), newline=None)
        above, separator = _find_header(path, list(islice(source, MAX_TITLE_LINES)), required)
        source.seek(0)
        # The line number of each row, for messages.
        self.headers, self.lines, self._cells = _read_rows(path, source, above, separator)
        self._position = _positions(path, self.headers, {**required, **(optional or {})})

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self._position or column in self.headers

    @property
    def other_headers(self) -> list[str]:
        """Columns that were not asked for. They can be read under their own headers."""
        taken = set(self._position.values())
        return [header for i, header in enumerate(self.headers) if header and i not in taken]

    def text(self, column: str) -> list[str]:
        """Empty cells where an optional column is absent."""
        if column not in self:
            return [""] * len(self)
        position = (
            self._position[column] if column in self._position else self.headers.index(column)
        )
        return [cell.strip() for cell in self._cells[position]]

    def numbers(self, column: str) -> Floats:
        """NaN for a missing value."""
        cells, mark = self.text(column), self._decimal_mark
        if mark != "," and "_" not in "".join(cells):
            try:
                return np.array([cell or "nan" for cell in cells], dtype=np.float64)
            except ValueError:
                pass  # not all are plain, so each is read and judged on its own
        values = self.parsed(column, lambda cell: parse_number(cell, mark))
        return np.array([math.nan if value is None else value for value in values], np.float64)

    def concept_ids(self, column: str) -> list[int | None]:
        return self.parsed(column, parse_concept_id)

    def flags(self, column: str) -> list[bool | None]:
        return self.parsed(column, parse_flag)

    def refuse(self, rows: Sequence[int], column: str, advice: str) -> None:
        """Raise a fault for each of these rows, if there is any."""
        cells = self.text(column) if len(rows) else []
        self._raise(column, {row: f"{cells[row][:40]!r}: {advice}" for row in rows})

    def parsed(self, column: str, parse: Callable[[str], Value]) -> list[Value | None]:
        values: list[Value | None] = []
        faults = {}
        for row, cell in enumerate(self.text(column)):
            try:
                values.append(None if cell.lower() in MISSING else parse(cell))
            except ValueError as advice:
                faults[row] = f"{cell[:40]!r}: {advice}"
        self._raise(column, faults)
        return values

    def _raise(self, column: str, faults: Mapping[int, str]) -> None:
        shown = [
            f"{self.path}, line {self.lines[row]}, column {column}: {fault}"
            for row, fault in islice(faults.items(), MAX_FAULTS)
        ]
        if len(faults) > MAX_FAULTS:
            shown.append(f"{self.path}: {len(faults) - MAX_FAULTS:,} more such rows in {column}.")
        if shown:
            raise InputError(shown)

    @cached_property
    def _decimal_mark(self) -> str | None:
        """What the file's numbers show its decimal mark to be; None if they do not agree on one."""
        marks: set[str] = set()
        for cells in self._cells:
            marks |= decimal_marks("\n".join(cells))
        return marks.pop() if len(marks) == 1 else None


def _find_header(path: Path, lines: list[str], required: Columns) -> tuple[int, str]:
    """The number of lines above the header, and the separator."""
    fewest, best = list(required), list[str]()
    for above, line in enumerate(lines):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            headers = [cell.strip().strip('"') for cell in line.split(separator)]
            keys = set(map(header_key, headers))
            missing = [n for n, others in required.items() if keys.isdisjoint(_keys(n, others))]
            if not missing:
                return above, separator
            if len(missing) < len(fewest):
                fewest, best = missing, headers
    found = f" Its columns are: {', '.join(best)[:300]}." if best else ""
    raise InputError(
        f"{path} has no column headed {' or '.join(fewest)}.{found} "
        "Add or rename the header, and save as CSV UTF-8."
    )


def _keys(name: str, others: Sequence[str]) -> list[str]:
    return [header_key(header) for header in (name, *others)]


def _positions(path: Path, headers: list[str], columns: Columns) -> dict[str, int]:
    keys = [header_key(header) for header in headers]
    positions = {}
    for name, others in columns.items():
        if key := next((key for key in _keys(name, others) if key in keys), None):
            if keys.count(key) > 1:
                raise InputError(f"{path} has two columns for {name}. Remove or rename one.")
            positions[name] = keys.index(key)
    return positions


def _read_rows(
    path: Path, source: io.StringIO, above: int, separator: str
) -> tuple[list[str], list[int], list[list[str]]]:
    """The headers, each row's line number, and each column's cells."""
    rows = csv.reader(
        islice(source, above, None), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        headers = [header.strip() for header in next(rows)]
        width, lines, cells = len(headers), [], list[str]()
        for row in rows:
            if not "".join(row).strip():
                continue
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise InputError(
                        f"{path}, line {above + rows.line_num}: {len(row)} cells under {width} "
                        f"headers. Put quotes round a cell that holds {separator!r}."
                    )
                row = (row + [""] * width)[:width]
            lines.append(above + rows.line_num)
            cells += row
    except csv.Error as error:
        raise InputError(
            f"{path}, line {above + rows.line_num}: {error}. Check its quotes."
        ) from None
    if not lines:
        raise InputError(f"{path} has no row under its header. Add some.")
    return headers, lines, [cells[column::width] for column in range(width)]

"""The one reader of tables that users save from a spreadsheet or another tool."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar
from unicodedata import normalize

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import MAX_BYTES, unescaped
from ohdsi_lite.io.parse import (
    COMMA,
    MISSING,
    POINT,
    decimal_marks,
    parse_concept_id,
    parse_flag,
    parse_number,
)
from ohdsi_lite.io.sheet import Columns, Sheet, header_key, header_keys

__all__ = ["MAX_FAULTS", "Columns", "UserTable", "header_key"]

Value = TypeVar("Value")

MAX_ROWS = 100_000
MAX_FAULTS = 10
_UNREADABLE = "\N{REPLACEMENT CHARACTER}"


class UserTable:
    """Cells as text, without title lines and empty rows. Columns are asked for by our names."""

    def __init__(
        self,
        path: Path,
        required: Columns,
        optional: Columns | None = None,
        *,
        max_bytes: int = MAX_BYTES,
        max_rows: int = MAX_ROWS,
    ) -> None:
        self.path = path
        self._sheet = Sheet(path, required, max_bytes, max_rows)
        # The line number of each row, for messages.
        self.lines = self._sheet.lines
        self.headers = [unescaped(header) for header in self._sheet.headers]
        self._asked = _positions(path, self.headers, {**required, **(optional or {})})
        own = {header: place for place, header in reversed(list(enumerate(self.headers)))}
        self._position = own | self._asked

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self._position

    @property
    def other_headers(self) -> list[str]:
        """Columns that were not asked for. They can be read under their own headers."""
        taken = set(self._asked.values())
        return [header for i, header in enumerate(self.headers) if header and i not in taken]

    def spelt(self, column: str) -> str:
        """The column's header, as the file has it."""
        return self.headers[self._position[column]]

    def text(self, column: str) -> list[str]:
        """Empty cells where an optional column is absent."""
        if column not in self:
            return [""] * len(self)
        cells = self._sheet.cells(self._position[column])
        whole = self._sheet.as_lines(self._position[column])
        if _UNREADABLE in whole:  # Two words that differ only in such letters would become one.
            row = next(row for row, cell in enumerate(cells) if _UNREADABLE in cell)
            self._raise(column, {row: "the text is not UTF-8. Save the file as CSV UTF-8."})
        if not whole.isascii():  # What looks the same is the same, on whatever it was typed.
            cells = [normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ") for cell in cells]
        return list(map(unescaped, cells)) if "'" in whole else cells

    def numbers(self, column: str) -> Floats:
        """NaN for a missing value."""
        cells = self.text(column)
        whole = "\n".join(cells)
        is_marked = POINT in whole or COMMA in whole
        marks = (decimal_marks(whole) or self._decimal_marks) if is_marked else set()
        if "_" not in whole and not (COMMA in marks and POINT in whole):
            plain = (cell.replace(COMMA, POINT) for cell in cells) if marks == {COMMA} else cells
            # Unless all are plain, each is read and judged on its own.
            with suppress(ValueError):
                return np.fromiter((float(cell or "nan") for cell in plain), np.float64, len(cells))
        values = self.parsed(column, lambda cell: parse_number(cell, marks))
        return np.array(values, np.float64)

    def concept_ids(self, column: str) -> list[int | None]:
        return self.parsed(column, parse_concept_id)

    def flags(self, column: str) -> list[bool | None]:
        return self.parsed(column, parse_flag)

    def refuse(self, rows: Sequence[int], column: str, advice: str) -> None:
        """Raise a fault for each of these rows, if there is any."""
        cells = self.text(column) if len(rows) else []
        faults = {row: f"{cells[row][:40]!r}: {advice}" for row in rows[:MAX_FAULTS]}
        self._raise(column, faults, len(rows) - len(faults))

    def parsed(self, column: str, parse: Callable[[str], Value]) -> list[Value | None]:
        cells = self.text(column)
        values: dict[str, Value | None] = {}
        advice: dict[str, str] = {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = None if cell.lower() in MISSING else parse(cell)
            except ValueError as error:
                advice[cell] = str(error)
        if advice:
            rows = (row for row, cell in enumerate(cells) if cell in advice)
            faults = {r: f"{cells[r][:40]!r}: {advice[cells[r]]}" for r in islice(rows, MAX_FAULTS)}
            self._raise(column, faults, sum(1 for _ in rows))
        return [values[cell] for cell in cells]

    def _raise(self, column: str, faults: Mapping[int, str], more: int = 0) -> None:
        shown = [
            f"{self.path}, line {self.lines[row]}, column {column}: {fault}"
            for row, fault in faults.items()
        ]
        if more:
            shown.append(f"{self.path}: {more:,} more such rows in {column}.")
        if shown:
            raise InputError(shown)

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Of the whole file, for a column that does not show its own."""
        columns = map(self._sheet.as_lines, range(len(self.headers)))
        marks = {mark for column in columns for mark in decimal_marks(column)}
        # Where files have semicolons, 1.234 is often a thousand and more.
        return marks or ({POINT, COMMA} if self._sheet.separator == ";" else set())


def _positions(path: Path, headers: list[str], columns: Columns) -> dict[str, int]:
    keys = [header_key(header) for header in headers]
    positions = {}
    for name, others in columns.items():
        if key := next((key for key in header_keys(name, others) if key in keys), None):
            if keys.count(key) > 1:
                raise InputError(f"{path} has two columns for {name}. Remove or rename one.")
            positions[name] = keys.index(key)
    return positions

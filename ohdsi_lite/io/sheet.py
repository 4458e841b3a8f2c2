"""Finding the table in a CSV file that a user saved: its header, its separator and its rows."""

import csv
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import check_size, open_text
from ohdsi_lite.io.parse import is_number

# Our name for each column, with the other headers that it goes by, the preferred one first.
Columns = Mapping[str, Sequence[str]]

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100
MAX_LINE_CHARACTERS = 1_000_000
MAX_COLUMNS = 20_000

_CELLS_AT_ONCE = 200_000
_END_OF_CELL = "\0"  # No text holds it.
_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "summe", "gesamt", "totaal", "totale"}


def header_key(header: str) -> str:
    """Headers match whatever their case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", header)).lower()


def header_keys(name: str, others: Sequence[str]) -> list[str]:
    return [header_key(header) for header in (name, *others)]


def gives_units(cells: Sequence[str]) -> bool:
    """Whether a first row has dashes for values, and at most the word "units" beside them."""
    text = "".join(cells)
    return any(dash in text for dash in "-\u2013\u2014") and header_key(text) in (
        "",
        "unit",
        "units",
    )


class _Header(NamedTuple):
    above: int  # lines
    separator: str


class Sheet:
    """The cells under the first line that has the required headers, without empty rows.

    A column is kept as a few long strings, so that a table takes about its file's size in memory.
    """

    def __init__(self, path: Path, required: Columns, max_bytes: int, max_rows: int) -> None:
        self.path = path
        # The line number of each row, for messages.
        self.lines = array("q")
        # Ids and numbers are ASCII, so a column in another encoding matters only if it is read.
        with open_text(path, max_bytes, "replace") as file:
            lines = _lines(path, file, max_bytes)
            top = list(islice(lines, MAX_TITLE_LINES))
            self._above, self.separator = _find_header(path, top, required)
            self._rows = csv.reader(
                chain(top[self._above :], lines),
                delimiter=self.separator,
                skipinitialspace=True,
                strict=True,
            )
            try:
                self.headers = [header.strip() for header in next(self._rows)]
                self._check_header(top[: self._above], required)
                self._parts: list[list[str]] = [[] for _ in self.headers]
                last = self._keep(self._full_rows(max_rows, max_bytes))
            except csv.Error as error:
                raise InputError(f"{self._here}: {error}. Check its quotes.") from None
        self._check_end(last)

    def cells(self, position: int) -> list[str]:
        return _END_OF_CELL.join(self._parts[position]).split(_END_OF_CELL)

    def as_lines(self, position: int) -> str:
        """A column's cells as one text, to search."""
        return "\n".join(self._parts[position]).replace(_END_OF_CELL, "\n")

    @property
    def _here(self) -> str:
        return f"{self.path}, line {self._above + self._rows.line_num}"

    def _check_header(self, titles: list[str], required: Columns) -> None:
        if len(self.headers) > MAX_COLUMNS:
            raise InputError(f"{self.path} is over the limit of {MAX_COLUMNS:,} columns.")
        keys = [header_key(header) for header in self.headers]
        if missing := _missing(keys, required):
            raise _no_column(self.path, missing, self.headers)
        wanted = {key for name, others in required.items() for key in header_keys(name, others)}
        # Sorting a sheet can move its header down among the rows.
        for number, line in enumerate(titles, 1):
            cells = _split(line, self.separator)
            filled = sum(map(bool, cells)) > sum(map(bool, keys)) / 2
            if filled and any(
                is_number(c) for k, c in zip(keys, cells, strict=False) if k in wanted
            ):
                raise InputError(
                    f"{self.path}, line {number}: this looks like a row, but the header is on "
                    f"line {self._above + 1}. Move the header to the top, or remove the line."
                )

    def _full_rows(self, max_rows: int, max_added: int) -> Iterator[list[str]]:
        """Each as wide as the header."""
        width, first, added = len(self.headers), 0, 0
        for row in self._rows:
            if not "".join(row).strip() or (not first and gives_units(row)):
                continue
            first = first or len(row)
            if max(len(row), first) > width:
                # A separator may end every row. In only some, it shows that cells have shifted.
                if len(row) != first or "".join(row[width:]).strip():
                    raise self._too_wide(len(row), first)
                del row[width:]
            elif len(row) == 1 < width and not is_number(row[0]):
                raise InputError(f"{self._here}: this is a note, not a row. Remove the line.")
            elif len(row) < width:
                added += width - len(row)
                if added > max_added:
                    raise InputError(f"{self.path} has far more headers than cells. Remove some.")
                row += [""] * (width - len(row))
            if len(self.lines) == max_rows:
                raise InputError(f"{self.path} is over the limit of {max_rows:,} rows.")
            self.lines.append(self._above + self._rows.line_num)
            yield row

    def _too_wide(self, found: int, first: int) -> InputError:
        where = f"{self.path}, line {self.lines[0]}" if found < first else self._here
        advice = f"Put quotes round a cell that holds {self.separator!r}"
        if not self.lines and found == len(self.headers) + 1:
            advice += ", or if the first cells are R's row names, save without them"
        return InputError(
            f"{where}: {max(found, first)} cells under {len(self.headers)} headers. {advice}."
        )

    def _keep(self, rows: Iterator[list[str]]) -> list[str]:
        """Gives the last row."""
        width, last = len(self.headers), list[str]()
        while cells := list(chain.from_iterable(islice(rows, _CELLS_AT_ONCE // width))):
            for position, parts in enumerate(self._parts):
                parts.append(_END_OF_CELL.join(map(str.strip, cells[position::width])))
            last = cells[-width:]
        return last

    def _check_end(self, last: list[str]) -> None:
        if not last:
            raise InputError(f"{self.path} has no row under its header. Add some.")
        if header_key(last[0]) in _TOTALS and self.cells(0).count(last[0].strip()) == 1:
            raise InputError(
                f"{self.path}, line {self.lines[-1]}: {last[0].strip()!r} is a summary, and would "
                "count the other rows twice. Remove the row."
            )


def _lines(path: Path, file: TextIO, max_bytes: int) -> Iterator[str]:
    size = 0
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        size += len(line)
        if "\0" in line:
            raise InputError(
                f"{path} holds NUL bytes, so it is not UTF-8 text. If it is a workbook, UTF-16 "
                "text or another program's own format, save it as CSV UTF-8."
            )
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path} has a line over the limit of {MAX_LINE_CHARACTERS:,} characters."
            )
        check_size(path, size, max_bytes)
        yield line


def _find_header(path: Path, lines: list[str], required: Columns) -> _Header:
    fewest, best = list(required), list[str]()
    for above, line in enumerate(lines):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            headers = _split(line, separator)[: MAX_COLUMNS + 1]
            missing = _missing(map(header_key, headers), required)
            if not missing:
                return _Header(above, separator)
            if len(missing) < len(fewest) or not any(best):
                fewest, best = missing, headers
    raise _no_column(path, fewest, best)


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []  # A cell too long to be a header.
    return [cell.strip() for cell in cells]


def _missing(keys: Iterable[str], required: Columns) -> list[str]:
    found = set(keys)
    return [
        name for name, others in required.items() if found.isdisjoint(header_keys(name, others))
    ]


def _no_column(path: Path, missing: list[str], headers: list[str]) -> InputError:
    found = f" Its columns are: {', '.join(headers)[:300]}." if any(headers) else ""
    advice = "Add or rename the header"
    if len(headers) == 1 and not _missing(
        map(header_key, re.split(rf"[\s{SEPARATORS}]", headers[0])), {missing[0]: []}
    ):
        advice = "Its lines were saved as one column: put commas between the columns"
    return InputError(
        f"{path} has no column headed {' or '.join(missing)}.{found} {advice}, "
        "and save as CSV UTF-8."
    )

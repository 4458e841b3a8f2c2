"""A table in a CSV file. Only the header's place and delimiter are detected, never a type."""

import csv
import gzip
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal, TextIO

import duckdb

from ohdsi_lite.cdm.connection import Connection, file_pattern, literal
from ohdsi_lite.cdm.tables import Column, Table
from ohdsi_lite.errors import InputError

DELIMITERS = ",;\t"
HEADER_WITHIN_LINES = 20


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    quoted: bool
    names: list[str]


class CsvTable(Table):
    def __init__(self, label: str, file: Path, expected: tuple[str, ...]) -> None:
        """The header is the first line that has any `expected` name, or anything if none is."""
        self.label = label
        self._file = file
        self._expected = expected

    @property
    def decimal_comma(self) -> bool:  # type: ignore[override]
        return self._header.delimiter == ";"

    def columns(self, connection: Connection) -> dict[str, Column]:
        names = enumerate(self._header.names)
        return {name: Column(f"c{index}", "VARCHAR") for index, name in names if name}

    def relation(self) -> str:
        header = self._header
        names = [f"c{index}" for index in range(len(header.names))]
        columns = ", ".join(f"{name}: 'VARCHAR'" for name in names)
        quote = literal('"' if header.quoted else "")
        return f"""(
            SELECT * FROM read_csv(
                {literal(file_pattern(self._file))}, columns = {{{columns}}}, auto_detect = false,
                header = true, skip = {header.line - 1}, delim = {literal(header.delimiter)},
                quote = {quote}, escape = {quote}, strict_mode = true, hive_partitioning = false
            ) WHERE coalesce({", ".join(names)}) IS NOT NULL
        )"""

    def place(self, column: str, value: str) -> str:
        header = self._header
        index = header.names.index(column)
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if header.quoted else csv.QUOTE_NONE
        with self._open() as file:
            lines = islice(file, header.line, None)
            rows = csv.reader(lines, delimiter=header.delimiter, quoting=quoting)
            try:
                for row in rows:
                    if index < len(row) and row[index].strip(" ") == value:
                        return f"{self.label}, column {column}, line {header.line + rows.line_num}"
            except csv.Error:  # A field too long for this reader costs only the line number.
                pass
        return super().place(column, value)

    def unreadable(self, error: duckdb.Error) -> str:
        """Names the line without quoting it, since it is somebody's record."""
        message = str(error)
        line = re.search(r"Error on Line: (\d+)", message)
        where = f"{self.label}, line {line[1]}" if line else self.label
        if "Invalid unicode" in message:
            return f"{where}: the text is not UTF-8. Save the file as UTF-8."
        if "Expected Number of Columns" in message:
            return (
                f"{where}: the line does not have the header's {len(self._header.names)} fields. "
                "Mend or remove it, and put quotes around text that holds the delimiter."
            )
        if "unterminated quote" in message:
            return f'{where}: a quote is not closed. Write a quote inside text as "".'
        if "state machine" in message:
            return f"{where}: line endings are mixed or a quote is astray. Save the file again."
        return super().unreadable(error)

    def _open(self) -> TextIO:
        if self._file.suffix == ".gz":
            return gzip.open(self._file, "rt", encoding="utf-8-sig", errors="replace", newline="")
        return self._file.open(encoding="utf-8-sig", errors="replace", newline="")

    @cached_property
    def _header(self) -> Header:
        try:
            with self._open() as file:
                lines = list(islice(file, HEADER_WITHIN_LINES))
            header = self._find_header(lines)
        except (OSError, EOFError, csv.Error) as error:
            raise InputError(f"{self.label} cannot be read ({error}). Export it again.") from error
        if repeated := [
            name for name, times in Counter(header.names).items() if name and times > 1
        ]:
            raise InputError(f"{self.label} has the column {repeated[0]} twice. Remove one.")
        for number, line in enumerate(lines[: header.line - 1], start=1):
            filled = sum(map(bool, _cells(line, header.delimiter)))
            if filled > max(1, len(header.names) // 2):
                raise InputError(
                    f"{self.label}, line {number}: this looks like a record, but the header is on "
                    f"line {header.line}. Move the header to the top."
                )
        return header

    def _find_header(self, lines: list[str]) -> Header:
        for number, line in enumerate(lines, start=1):
            delimiter = max(DELIMITERS, key=line.count)
            names = _cells(line, delimiter)
            if any(name in self._expected if self._expected else name for name in names):
                # Athena's tab files quote nothing, and their names hold stray quotes.
                return Header(number, delimiter, delimiter != "\t" or '"' in line, names)
        raise InputError(
            f"{self.label} has no header. Save it as UTF-8, with the CDM's column names on the "
            "first line, separated by commas, semicolons or tabs."
        )


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().lower() for cell in cells]

"""A table in a CSV file. Only the header's place and delimiter are detected, never a type."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TextIO

import duckdb

from ohdsi_lite.cdm.connection import Connection, file_pattern, literal
from ohdsi_lite.cdm.files.tables import Column, ParquetTable, Table
from ohdsi_lite.cdm.schema import column_type
from ohdsi_lite.errors import InputError

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 20
MAX_LINE_CHARACTERS = 2_000_000  # DuckDB's own limit


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    quoted: bool
    names: list[str]


class CsvFile(Table):
    def __init__(self, label: str, file: Path, expected: tuple[str, ...]) -> None:
        """The header is the first line that has any `expected` name, or anything if none is."""
        self.label = label
        self._file = file
        self.files = (file,)
        self._expected = expected
        self._is_gzipped = file.suffix.lower() == ".gz"

    @property
    def decimal_comma(self) -> bool:
        return self._header.delimiter == ";"

    def columns(self, connection: Connection) -> dict[str, Column]:
        names = enumerate(self._header.names)
        return {name: Column(f"c{index}", "VARCHAR") for index, name in names if name}

    def relation(self) -> str:
        fields = len(self._header.names)
        is_filled = " OR ".join(f"trim(c{index}) <> ''" for index in range(fields))
        return f"(SELECT * FROM {self._reader(fields)} WHERE {is_filled})"

    def typed(self, connection: Connection, names: Sequence[str], copy: Path) -> str:
        """Always leaves the values in `copy`, so that the text is parsed once."""
        with TemporaryDirectory(dir=copy.parent) as folder:
            readable = self
            if self._needs_tidying(connection):
                readable = self._tidied(Path(folder))
                readable._needs_tidying(connection)  # for the faults that mixed line ends hid
            readable._check_decimal_marks(connection, names)
            query = Table.typed(readable, connection, names, copy)
            if not copy.exists():
                try:
                    _save(connection, query, copy)
                except duckdb.Error as error:
                    raise InputError(self.unreadable(error)) from error
        return _reading(copy)

    def _check_decimal_marks(self, connection: Connection, names: Sequence[str]) -> None:
        """In a file with semicolons, either mark could also group thousands."""
        columns = self.columns(connection)
        numbers = {n: columns[n].sql for n in names if n in columns and column_type(n) == "DOUBLE"}
        if not (self.decimal_comma and numbers):
            return
        cells = f"concat_ws(';', {', '.join(numbers.values())})"
        query = rf"""SELECT bool_or(contains({cells}, ',')) AND bool_or({cells} ~ '.*\.\d.*')
            FROM {self.relation()}"""
        try:
            [(has_both,)] = connection.execute(query).fetchall()
        except duckdb.Error as error:
            raise InputError(self.unreadable(error)) from error
        if has_both:
            raise InputError(
                f"{self.label} has both commas and points in {', '.join(numbers)}. Export it with "
                "one decimal mark, and nothing between thousands."
            )

    def _tidied(self, folder: Path) -> "CsvFile":
        """DuckDB skips only the lines that are quite empty, and takes one kind of line end."""
        with self._open("surrogateescape") as file, (folder / "cleaned").open("wb") as cleaned:
            for line in _lines(file):
                kept = line if line.strip() else line.lstrip(" \t")
                cleaned.write(kept.encode(errors="surrogateescape"))
        return CsvFile(self.label, folder / "cleaned", self._expected)

    def _reader(self, fields: int, *options: str) -> str:
        header = self._header
        columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(fields))
        quote = literal('"' if header.quoted else "")
        return f"""read_csv(
            {literal(file_pattern(self._file))}, columns = {{{columns}}}, auto_detect = false,
            header = true, skip = {header.line - 1}, delim = {literal(header.delimiter)},
            quote = {quote}, escape = {quote}, hive_partitioning = false,
            compression = {literal("gzip" if self._is_gzipped else "none")},
            {", ".join(["strict_mode = true", *options])}
        )"""

    def _needs_tidying(self, connection: Connection) -> bool:
        """Also refuses a surplus field: DuckDB forgives an empty one, and so a shifted line.

        Padding shows both. It also hides an unclosed quote, so it serves this check alone.
        """
        fields = len(self._header.names)
        padding = ("null_padding = true", "nullstr = chr(1)", "parallel = false")
        query = f"""SELECT count(c{fields}), count(*) FILTER (trim(c0) = '' AND c1 IS NULL)
            FROM {self._reader(fields + 1, *padding)}"""
        try:
            [(surplus, spaces)] = connection.execute(query).fetchall()
        except duckdb.Error as error:
            if "reached an invalid state" in str(error):  # DuckDB's words for mixed line ends
                return True
            raise InputError(self.unreadable(error)) from error
        if surplus:
            raise InputError(self._ragged())
        return bool(spaces)

    def _ragged(self) -> str:
        fields = len(self._header.names)
        line = self._line_where(lambda row: len(row) != fields and bool(",".join(row).strip()))
        return (
            f"{self.label}{line}: the line does not have the header's {fields} fields. Mend or "
            "remove it, and put quotes around text that holds the delimiter."
        )

    def place(self, column: str, value: str) -> str:
        index = self._header.names.index(column)
        line = self._line_where(lambda row: index < len(row) and row[index].strip() == value)
        return f"{self.label}, column {column}{line}"

    def unreadable(self, error: duckdb.Error) -> str:
        """Names the line without quoting it, since it is somebody's record."""
        message = str(error)
        if "Expected Number of Columns" in message:
            return self._ragged()
        found = re.search(r"Error on Line: (\d+)", message)
        where = f"{self.label}, line {found[1]}" if found else self.label
        if "Invalid unicode" in message:
            return f"{where}: the text is not UTF-8. Save the file as UTF-8."
        if "unterminated quote" in message:
            return f'{where}: a quote is not closed. Write a quote inside text as "".'
        return super().unreadable(error)

    def _line_where(self, is_wanted: Callable[[list[str]], bool]) -> str:
        """Words for the line on which the first such record starts. Used only after a fault."""
        header = self._header
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if header.quoted else csv.QUOTE_NONE
        # A field too long for this reader costs only the line number.
        with self._open() as file, suppress(csv.Error):
            lines = islice(_lines(file), header.line, None)
            rows = csv.reader(lines, delimiter=header.delimiter, quoting=quoting)
            before = 0
            for row in rows:
                if row and is_wanted(row):
                    return f", line {header.line + before + 1}"
                before = rows.line_num
        return ""

    def _open(self, errors: str = "replace") -> TextIO:
        if self._is_gzipped:
            return gzip.open(self._file, "rt", encoding="utf-8-sig", errors=errors)
        return self._file.open(encoding="utf-8-sig", errors=errors)

    @cached_property
    def _header(self) -> Header:
        try:
            with self._open() as file:
                lines = list(islice(_lines(file), HEADER_WITHIN_LINES))
            header = self._find_header(lines)
        except (OSError, EOFError, csv.Error, zlib.error) as error:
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
            f"{self.label} has no header. Export it as UTF-8, with the CDM's column names on "
            "the first line, separated by commas, semicolons, tabs or bars."
        )


class CsvTable(Table):
    """A table in one CSV file or several, each with a header."""

    def __init__(self, label: str, parts: Sequence[CsvFile]) -> None:
        self.label = label
        self._parts = parts
        self.files = tuple(file for part in parts for file in part.files)

    def columns(self, connection: Connection) -> dict[str, Column]:
        first, *others = self._parts
        columns = first.columns(connection)
        if faults := [
            f"{part.label} has other columns than {first.label}. Export all parts alike, each "
            "with the header."
            for part in others
            if part.columns(connection) != columns
        ]:
            raise InputError(faults)
        return columns

    def relation(self) -> str:
        return f"({' UNION ALL '.join(part.relation() for part in self._parts)})"

    def typed(self, connection: Connection, names: Sequence[str], copy: Path) -> str:
        if len(self._parts) == 1:
            return self._parts[0].typed(connection, names, copy)
        self.columns(connection)
        faults = []
        with TemporaryDirectory(dir=copy.parent) as folder:
            copies = [Path(folder, str(number)) for number in range(len(self._parts))]
            for part, part_copy in zip(self._parts, copies, strict=True):
                try:
                    part.typed(connection, names, part_copy)
                except InputError as error:
                    faults += error.faults
            if faults:
                raise InputError(faults)
            _save(connection, _reading(*copies), copy)
        return _reading(copy)


def _save(connection: Connection, query: str, copy: Path) -> None:
    connection.execute(f"COPY ({query}) TO {literal(copy)} (FORMAT parquet)")


def _reading(*copies: Path) -> str:
    return f"SELECT * FROM {ParquetTable('', copies).relation()}"


def _lines(file: TextIO) -> Iterator[str]:
    """In pieces where a line is very long, so that a file without line ends cannot fill memory."""
    return iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return ["_".join(cell.lower().split()) for cell in cells]

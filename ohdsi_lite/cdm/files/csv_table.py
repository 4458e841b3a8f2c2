"""A table in a CSV file. Only the header's place and delimiter are detected, never a type."""

import csv
import gzip
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from ohdsi_lite.cdm.connection import Connection, file_pattern, literal
from ohdsi_lite.cdm.files.tables import Column, ParquetTable, Table
from ohdsi_lite.cdm.schema import column_type
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.table_files import Header, find_header, split_line

HEADER_WITHIN_LINES = 20
MAX_LINE_CHARACTERS = 2_000_000  # DuckDB's own limit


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
        return self._header.separator == ";"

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
            if not self._is_regular(connection):
                readable = self._tidied(Path(folder, "tidied"))
                if not readable._is_regular(connection):
                    vague = f"{self.label} cannot be read. Export it again."
                    raise InputError(self._first_fault() or vague)
            try:
                readable._check_decimal_marks(connection, names)
                query = Table.typed(readable, connection, names, copy)
                if not copy.exists():
                    _save(connection, query, copy)
            except duckdb.Error as error:
                raise InputError(self.unreadable(error)) from error
        return _reading(copy)

    def _tidied(self, path: Path) -> "CsvFile":
        """Strict, DuckDB takes no mixed line ends or lines of spaces. Lenient, it shifts cells."""
        with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.writelines(line if line.strip() else line.lstrip(" \t") for line in self._lines())
        return CsvFile(self.label, path, self._expected)

    def _check_decimal_marks(self, connection: Connection, names: Sequence[str]) -> None:
        """In a file with semicolons, either mark could also group thousands."""
        columns = self.columns(connection)
        numbers = {n: columns[n].sql for n in names if n in columns and column_type(n) == "DOUBLE"}
        if not (self.decimal_comma and numbers):
            return
        cells = f"concat_ws(';', {', '.join(numbers.values())})"
        query = rf"""SELECT bool_or(contains({cells}, ',')) AND bool_or({cells} ~ '.*\.\d.*')
            FROM {self.relation()}"""
        if connection.execute(query).fetchall() == [(True,)]:
            raise InputError(
                f"{self.label} has both commas and points in {', '.join(numbers)}. Export it with "
                "one decimal mark, and nothing between thousands."
            )

    def _reader(self, fields: int, *options: str) -> str:
        header = self._header
        columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(fields))
        quote = literal('"' if self._is_quoted else "")
        return f"""read_csv(
            {literal(file_pattern(self._file))}, columns = {{{columns}}}, auto_detect = false,
            header = true, skip = {header.above}, delim = {literal(header.separator)},
            quote = {quote}, escape = {quote}, hive_partitioning = false,
            compression = {literal("gzip" if self._is_gzipped else "none")},
            {", ".join(["strict_mode = true", *options])}
        )"""

    def _is_regular(self, connection: Connection) -> bool:
        """DuckDB forgives an empty surplus field, and so a shifted line. Padding shows both.

        It also hides an unclosed quote, so it serves this check alone.
        """
        fields = len(self._header.names)
        reader = self._reader(
            fields + 1, "null_padding = true", "nullstr = chr(1)", "parallel = false"
        )
        query = (
            f"SELECT count(*) FILTER (c{fields} IS NOT NULL OR c{fields - 1} IS NULL) FROM {reader}"
        )
        with suppress(duckdb.Error):
            return connection.execute(query).fetchall() == [(0,)]
        return False

    def place(self, column: str, value: str) -> str:
        index = self._header.names.index(column)
        with suppress(InputError):  # It costs only the line number.
            for line, row in self._records():
                if index < len(row) and row[index].strip() == value:
                    return f"{self.label}, column {column}, line {line}"
        return super().place(column, value)

    def unreadable(self, error: duckdb.Error) -> str:
        return self._first_fault() or super().unreadable(error)

    def _first_fault(self) -> str | None:
        """Names the line without quoting it, since it is somebody's record."""
        fields = len(self._header.names)
        try:
            for line, row in self._records():
                text = "".join(row)
                if len(row) != fields and ",".join(row).strip():
                    return (
                        f"{self.label}, line {line}: the line does not have the header's {fields} "
                        "fields. Mend or remove it, and put quotes around text that holds the "
                        "delimiter."
                    )
                if not text.isascii() and text.encode(errors="ignore").decode() != text:
                    return f"{self.label}, line {line}: the text is not UTF-8. Save it as UTF-8."
        except InputError as error:
            return str(error)
        return None

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each with the line on which it starts. Slow, and so used only after a fault."""
        header, start = self._header, self._header.above + 2
        rows = csv.reader(
            islice(self._lines(), header.above + 1, None),
            delimiter=header.separator,
            quoting=csv.QUOTE_MINIMAL if self._is_quoted else csv.QUOTE_NONE,
            strict=True,
        )
        try:
            for row in rows:
                yield start, row
                start = header.above + 2 + rows.line_num
        except csv.Error as error:
            raise InputError(
                f"{self.label}, line {start}: a quote is not closed ({error}). "
                'Write a quote inside text as "".'
            ) from None

    def _lines(self) -> Iterator[str]:
        """In pieces where one is very long, so that a file without line ends cannot fill memory."""
        opened = gzip.open if self._is_gzipped else open
        try:
            with opened(self._file, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
                yield from iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{self.label} cannot be read ({error}). Export it again.") from error

    @cached_property
    def _top(self) -> list[str]:
        lines = islice(self._lines(), HEADER_WITHIN_LINES)
        return [line.encode(errors="replace").decode() for line in lines]

    @property
    def _is_quoted(self) -> bool:
        """Athena's tab files quote nothing, and their names hold stray quotes."""
        return self._header.separator != "\t" or '"' in self._top[self._header.above]

    @cached_property
    def _header(self) -> Header:
        header = find_header(self._top, dict.fromkeys(self._expected[:1], self._expected))
        names = ["_".join(name.lower().split()) for name in header.names]
        if not any(name in self._expected if self._expected else name for name in names):
            raise InputError(
                f"{self.label} has no header. Export it as UTF-8, with the CDM's column names on "
                "the first line, separated by commas, semicolons, tabs or bars."
            )
        if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
            raise InputError(f"{self.label} has the column {repeated[0]} twice. Remove one.")
        for number, line in enumerate(self._top[: header.above], start=1):
            if sum(map(bool, split_line(line, header.separator))) > max(1, len(names) // 2):
                raise InputError(
                    f"{self.label}, line {number}: this looks like a record, but the header is on "
                    f"line {header.above + 1}. Move the header to the top."
                )
        return header._replace(names=names)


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

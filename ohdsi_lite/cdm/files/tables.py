"""A table as the source holds it, and how it gets the CDM's types."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb

from ohdsi_lite.cdm.connection import Connection, file_pattern, first_line, identifier, literal
from ohdsi_lite.cdm.files.conversion import ADVICE, always_converts, as_text, converted, given_text
from ohdsi_lite.cdm.schema import column_type
from ohdsi_lite.errors import InputError

SOURCE_CATALOG = "cdm_file"


@dataclass(frozen=True)
class Column:
    sql: str
    type: str


class Table(ABC):
    label: str
    files: tuple[Path, ...]

    @property
    def decimal_comma(self) -> bool:
        return False

    @abstractmethod
    def relation(self) -> str:
        """What follows FROM."""

    def columns(self, connection: Connection) -> dict[str, Column]:
        """The columns, by their names in lower case."""
        try:
            found = connection.execute(f"DESCRIBE SELECT * FROM {self.relation()}").fetchall()
        except duckdb.Error as error:
            raise InputError(self.unreadable(error)) from error
        return {name.strip().lower(): Column(identifier(name), kind) for name, kind, *_ in found}

    def place(self, column: str, value: str) -> str:
        """Where a message says that a value is."""
        return f"{self.label}, column {column}"

    def unreadable(self, error: duckdb.Error) -> str:
        return f"{self.label} cannot be read ({first_line(error)}). Export it again."

    def typed(self, connection: Connection, names: Sequence[str], copy: Path) -> str:
        """A query for these columns in the CDM's types, with NULL for those that are absent.

        Values that need parsing are parsed once, into the Parquet file `copy`.
        """
        columns = self.columns(connection)
        values = {name: self._value(name, columns.get(name)) for name in names}
        doubtful = {
            name: f"({values[name]}) IS NULL AND {given_text(columns[name].sql, name)} IS NOT NULL"
            for name in names
            if name in columns and not always_converts(columns[name].type, column_type(name))
        }
        for name, is_bad in doubtful.items():
            values[name] = f"CASE WHEN {is_bad} THEN error('bad value') ELSE {values[name]} END"
        selected = ", ".join(f"{value} AS {identifier(name)}" for name, value in values.items())
        query = f"SELECT {selected} FROM {self.relation()}"
        if not doubtful:
            return query
        try:
            connection.execute(f"COPY ({query}) TO {literal(copy)} (FORMAT parquet)")
        except duckdb.Error as error:
            faults = self._bad_values(connection, columns, doubtful)
            raise InputError(faults or self.unreadable(error)) from error
        return f"SELECT * FROM {ParquetTable(self.label, (copy,)).relation()}"

    def _value(self, name: str, column: Column | None) -> str:
        if column is None:
            return f"CAST(NULL AS {column_type(name)})"
        wanted = column_type(name)
        if wanted == "VARCHAR":
            return given_text(column.sql, name)
        return converted(column.sql, column.type, wanted, decimal_comma=self.decimal_comma)

    def _bad_values(
        self, connection: Connection, columns: Mapping[str, Column], doubtful: Mapping[str, str]
    ) -> list[str]:
        summaries = ", ".join(
            f"count(*) FILTER ({is_bad}), min({as_text(columns[name].sql)}) FILTER ({is_bad})"
            for name, is_bad in doubtful.items()
        )
        try:
            [row] = connection.execute(f"SELECT {summaries} FROM {self.relation()}").fetchall()
        except duckdb.Error as error:
            return [self.unreadable(error)]
        return [
            f"{self.place(name, value)}: {value[:40]!r} {ADVICE[column_type(name)]}, and leave a "
            f"missing value empty. Such values in this column: {count:,}."
            for name, count, value in zip(doubtful, row[::2], row[1::2], strict=True)
            if count
        ]


@dataclass
class ParquetTable(Table):
    label: str
    files: tuple[Path, ...]

    def relation(self) -> str:
        files = ", ".join(literal(file_pattern(file)) for file in self.files)
        return f"read_parquet([{files}], union_by_name = true, hive_partitioning = false)"


@dataclass
class DatabaseTable(Table):
    label: str
    schema: str
    name: str
    files: tuple[Path, ...] = ()

    def relation(self) -> str:
        return f"{SOURCE_CATALOG}.{identifier(self.schema)}.{identifier(self.name)}"


def no_rows(columns: Sequence[str]) -> str:
    """A query for an absent table."""
    nulls = (f"CAST(NULL AS {column_type(name)}) AS {identifier(name)}" for name in columns)
    return f"SELECT {', '.join(nulls)} WHERE false"

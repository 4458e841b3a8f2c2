"""A table as the source holds it, and the SQL that gives its columns the CDM's types.

A value that could be read in two ways is refused.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb

from ohdsi_lite.cdm.connection import Connection, file_pattern, first_line, identifier, literal
from ohdsi_lite.cdm.schema import SqlType, column_type
from ohdsi_lite.errors import InputError

SOURCE_CATALOG = "cdm_file"

ADVICE: dict[SqlType, str] = {
    "BIGINT": "is not an exact whole number. Write every digit, with no separators",
    "DOUBLE": "is not a number. Write it as 1234.5",
    "DATE": "is not a date that can be read in only one way. Write it as YYYY-MM-DD",
    "TIMESTAMP": "is not a time that can be read in only one way. Write it as YYYY-MM-DD hh:mm:ss",
}

_INTEGERS = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER")
# As R, databases, SAS and Stata write it.
MISSING_WORDS = r"'NA', 'NULL', 'null', '\N', 'NaN', 'nan', '.'"
_ONE_LETTER_COLUMNS = ("standard_concept", "invalid_reason")
_LONG_COLUMNS = ("concept_name", "concept_code", "concept_synonym_name")
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}
_YEAR_FIRST = r"\d{4}[-/]\d\d?[-/]\d\d?([ T].*)?"
# No country that writes dates with points puts the month first.
_POINTED = r"\d\d?\.\d\d?\.\d{4}( .*)?"
_POINTED_FORMATS = "['%d.%m.%Y', '%d.%m.%Y %H:%M', '%d.%m.%Y %H:%M:%S']"
# SAS writes 01MAR2020:00:00:00 and Oracle 01-MAR-2020. A year of two digits could be any century.
_NAMED_MONTH = (
    r"(?:(\d\d?)[- ]?([A-Za-z]{3,9})[- ]?|([A-Za-z]{3,9}) +(\d\d?),? +)(\d{4})"
    r"(?:[ :](\d\d?:\d\d.*))?"
)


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
        if name in _LONG_COLUMNS:
            return _as_long_text(column.sql)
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


def always_converts(found: str, wanted: SqlType) -> bool:
    """Whether a plain cast is right for every value of the type that was found."""
    match wanted:
        case "BIGINT":
            return found in _INTEGERS
        case "DOUBLE":
            return found.startswith((*_INTEGERS, *_EXACT_BELOW, "DECIMAL"))
        case "DATE" | "TIMESTAMP":
            return found.startswith(("DATE", "TIMESTAMP"))
        case "VARCHAR":
            return True


def as_text(column: str) -> str:
    """A blank is missing, however the format spells it."""
    return f"nullif(trim(CAST({column} AS VARCHAR)), '')"


def _as_long_text(column: str) -> str:
    """As `as_text`. To trim is slow, as it looks up every letter, and few names need it."""
    text = f"CAST({column} AS VARCHAR)"
    is_plain = f"strlen({text}) = length({text}) AND {text} >= '!' AND NOT ends_with({text}, ' ')"
    return f"CASE WHEN {is_plain} THEN {text} ELSE {as_text(column)} END"


def given_text(column: str, name: str) -> str:
    """As `as_text`, and the words for a missing value are missing wherever they can be no value."""
    text = as_text(column)
    # Not NOT IN, of which DuckDB makes a join that reads the column even where nobody asks for it.
    given = f"CASE WHEN NOT list_contains([{MISSING_WORDS}], {text}) THEN {text} END"
    return given if has_missing_words(name) else text


def has_missing_words(name: str) -> bool:
    return column_type(name) != "VARCHAR" or name in _ONE_LETTER_COLUMNS


def converted(column: str, found: str, wanted: SqlType, *, decimal_comma: bool = False) -> str:
    """The value in the wanted type, or NULL where it cannot be read."""
    text = as_text(column)
    if wanted == "VARCHAR":
        return text
    if wanted == "DOUBLE" and found in _EXACT_BELOW:
        # NaN is how floats spell a missing value, and SQL ranks it above every number.
        return f"nullif(CAST({column} AS DOUBLE), CAST('NaN' AS DOUBLE))"
    if always_converts(found, wanted):
        return f"CAST({column} AS {wanted})"
    if wanted == "BIGINT":
        return _whole_number(column, found)
    if wanted == "DOUBLE":
        number = f"replace({text}, ',', '.')" if decimal_comma else text
        return f"nullif(TRY_CAST({number} AS DOUBLE), CAST('NaN' AS DOUBLE))"
    year_first = text if wanted == "TIMESTAMP" else f"split_part(replace({text}, 'T', ' '), ' ', 1)"
    return f"""CASE
        WHEN regexp_full_match({text}, '{_YEAR_FIRST}') THEN TRY_CAST({year_first} AS {wanted})
        WHEN regexp_full_match({text}, '{_POINTED}')
            THEN CAST(try_strptime({text}, {_POINTED_FORMATS}) AS {wanted})
        WHEN length({text}) = 8 THEN CAST(try_strptime({text}, '%Y%m%d') AS {wanted})
        WHEN regexp_full_match({text}, '{_NAMED_MONTH}') THEN {_named_month(text, wanted)} END"""


def _named_month(text: str, wanted: SqlType) -> str:
    def groups(pattern: str) -> str:
        return f"regexp_replace({text}, '^{_NAMED_MONTH}$', '{pattern}')"

    day_month_year, time = groups(r"\1\4 \2\3 \5"), groups(r"\6")
    day = f"CAST(try_strptime({day_month_year}, ['%d %b %Y', '%d %B %Y']) AS DATE)"
    if wanted == "DATE":
        return day
    clock = "['%H:%M:%S', '%H:%M:%S.%f', '%H:%M', '%I:%M:%S %p', '%I:%M %p', '%I:%M%p']"
    return f"{day} + CAST(try_strptime(coalesce(nullif({time}, ''), '0:00'), {clock}) AS TIME)"


def _whole_number(column: str, found: str) -> str:
    if found in _EXACT_BELOW:
        exact = f"{column} = floor({column}) AND abs({column}) < {_EXACT_BELOW[found]}"
        return f"CASE WHEN {exact} THEN CAST({column} AS BIGINT) END"
    if found.startswith("DECIMAL"):
        return f"CASE WHEN {column} = floor({column}) THEN TRY_CAST({column} AS BIGINT) END"
    text = as_text(column)
    # pandas writes 7.0, and R writes 1e+05 where that is exact and shorter. A spreadsheet's
    # 9.01E+15 and C's 4.32985e+06 have lost digits.
    from_float = _whole_number(f"TRY_CAST({text} AS DOUBLE)", "DOUBLE")
    unsigned, power = f"ltrim({text}, '-')", f"TRY_CAST(right({text}, 2) AS INTEGER)"
    is_from_r = f"contains({text}, 'e+0') AND length({unsigned}) <= {power}"
    has_every_digit = f"greatest(length({unsigned}) - length('1.e+00'), 0) >= {power}"
    return rf"""CASE
        WHEN regexp_full_match({text}, '[-+]?\d+(\.00?)?') THEN TRY_CAST({text} AS BIGINT)
        WHEN regexp_full_match({text}, '-?\d(\.\d+)?[eE]\+\d\d')
            AND ({is_from_r} OR {has_every_digit}) THEN {from_float} END"""

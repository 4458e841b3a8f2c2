"""What the database servers share: finding tables, and giving columns and results their types."""

import itertools
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
from sqlglot import exp

from ohdsi_lite.cdm.connection import Connection
from ohdsi_lite.cdm.engines.address import Schemas
from ohdsi_lite.cdm.engines.contract import Engine
from ohdsi_lite.cdm.engines.portable import checked_select, translate
from ohdsi_lite.cdm.files.tables import ADVICE, MISSING_WORDS, Column, has_missing_words, no_rows
from ohdsi_lite.cdm.files.watch import Watch
from ohdsi_lite.cdm.schema import VOCABULARY_TABLES, SqlType, column_type
from ohdsi_lite.errors import InputError

_Kind = Literal["integer", "decimal", "float", "double", "time", "text"]

_EXACT_BELOW = {"decimal": 2**63, "float": 2**24, "double": 2**53}
_PATTERNS: dict[SqlType, str] = {
    "BIGINT": "^-?[0-9]{1,19}$",
    "DOUBLE": "^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)?$",
    "DATE": "^([0-9]{4}-[0-9]{2}-[0-9]{2}([ T].*)?|[0-9]{8})$",
    "TIMESTAMP": "^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T].*)?$",
}


@dataclass(frozen=True)
class ServerTable:
    label: str
    relation: str


@dataclass(frozen=True)
class Conversion:
    value: str
    text: str = ""
    is_bad: str | None = None


@dataclass(frozen=True)
class Dialect:
    """All in which a server's SQL differs. Each server's module has its own."""

    name: str  # as sqlglot knows it
    # Rewrites a node of a portable query that sqlglot would translate wrongly.
    mend: Callable[[exp.Expr], exp.Expr]
    # By the server's name for a type. Any other is read as its text.
    kinds: Mapping[str, _Kind]
    # The server's names for the CDM's types, where they differ.
    type_names: Mapping[SqlType, str]
    mismatch: str  # the operator for "does not match this pattern"
    backslash: str  # as a literal holds one
    # Forms for text that sorts by its bytes, and for a column of integers as ids.
    text: str
    integer: str

    def cast(self, value: str, wanted: SqlType) -> str:
        return f"CAST({value} AS {self.type_names.get(wanted, wanted)})"

    def conversion(self, column: Column | None, name: str) -> Conversion:
        """Gives a column the type that it has under `name` in the CDM. An absent one is NULL."""
        wanted = column_type(name)
        if column is None:
            return Conversion(self.cast("NULL", wanted))
        kind = self.kinds.get(column.type.partition("(")[0], "text")
        text = f"nullif(trim({self.cast(column.sql, 'VARCHAR')}), '')"
        if kind == "text" and has_missing_words(name):
            words = MISSING_WORDS.replace("\\", self.backslash)
            text = f"CASE WHEN {text} NOT IN ({words}) THEN {text} END"
        plain = self.cast(column.sql, wanted)
        match wanted, kind:
            case "VARCHAR", _:
                return Conversion(self.text.format(text))
            case "BIGINT", "integer":
                return Conversion(self.integer.format(column.sql))
            case "BIGINT", "decimal" | "float" | "double":
                value = column.sql
                inexact = f"CASE WHEN abs({value}) < {_EXACT_BELOW[kind]}"
                inexact += f" THEN {value} <> floor({value}) ELSE {value} IS NOT NULL END"
                return Conversion(plain, text, inexact)
            case "DOUBLE", "integer" | "decimal" | "float" | "double":
                return Conversion(plain)
            case "DATE" | "TIMESTAMP", "time":
                return Conversion(plain)
        parsed = text
        if wanted == "DATE":
            digits = f"replace({text}, '-', '')"
            parts = (f"substr({digits}, {at}, {size})" for at, size in ((1, 4), (5, 2), (7, 2)))
            parsed = " || '-' || ".join(parts)
        is_bad = f"{text} {self.mismatch} '{_PATTERNS[wanted]}'"
        return Conversion(self.cast(parsed, wanted), text, is_bad)


class Server(Engine):
    """Each bare name is replaced by a subquery, so that no view has to be made.

    `shapes` is a local DuckDB with an empty table for each name. It finds the faults in a query
    before the server sees it, and says which types the result has.
    """

    dialect: Dialect

    def __init__(self, shapes: Connection, schemas: Schemas) -> None:
        self.watch = Watch()
        self._shapes = shapes
        self._schemas = schemas
        self._relations: dict[str, str] = {}
        self._listed: dict[str | None, Mapping[str, ServerTable]] = {}
        self._described: dict[ServerTable, Mapping[str, Column]] = {}
        self._typed: dict[tuple[str, ...], str] = {}
        self._numbers = itertools.count()

    @abstractmethod
    def _list_tables(self, schema: str | None) -> Mapping[str, ServerTable]:
        """By name in lower case, with those that the user may not read: they are not absent."""

    @abstractmethod
    def _describe(self, table: ServerTable) -> Mapping[str, str]:
        """The server's name for the type of each column."""

    @abstractmethod
    def _note(self, table: ServerTable, columns: Sequence[str]) -> None:
        """Remembers the state of a table whose columns are about to be read, for `changed`."""

    @abstractmethod
    def _table(self, native: str) -> pa.Table:
        """Runs a query in the server's own SQL."""

    @abstractmethod
    def _batches(self, native: str) -> Iterator[pa.RecordBatch]:
        """As `_table`, without holding the whole result."""

    @abstractmethod
    def _keep(self, rows: str | pa.Table) -> str:
        """Makes a scratch table from a query or from our rows, and gives its name."""

    @abstractmethod
    def _discard(self, relation: str) -> None:
        """Runs after failures too, so a lost connection must not raise again."""

    @abstractmethod
    def _hash_sum(self, columns: Sequence[str]) -> str:
        """An aggregate: the exact sum of a 64-bit hash of each row."""

    def columns(self, table: str) -> Collection[str] | None:
        found = self._find(table)
        return self._columns(found) if found else None

    def label(self, table: str) -> str:
        found = self._find(table)
        return found.label if found else table

    def define(self, name: str, table: str, columns: Sequence[str]) -> None:
        if (key := (table, *columns)) not in self._typed:
            self._typed[key] = self._typed_query(self._find(table), columns)
        self._relations[name] = f"({self._typed[key]})"
        self._shapes.execute(f"CREATE OR REPLACE TABLE {name} AS {no_rows(columns)}")

    def narrow(self, name: str, sql: str) -> None:
        self._relations[name] = f"({self._native(sql)})"

    def create(self, name: str, sql: str) -> None:
        described = self._shapes.execute(f"DESCRIBE {sql}").fetchall()
        selected = ", ".join(
            f"CAST(c{number} AS {self._type(kind)}) AS {self._quoted(column.lower())}"
            for number, (column, kind, *_) in enumerate(described)
        )
        self._relations[name] = self._keep(f"SELECT {selected} FROM {self._numbered(sql)[0]}")
        self._shapes.execute(f"CREATE TABLE {name} AS SELECT * FROM ({sql}\n) LIMIT 0")

    def upload(self, name: str, rows: pa.Table) -> None:
        self._relations[name] = self._keep(rows)
        self._shapes.from_arrow(rows.schema.empty_table()).create(name)

    def drop(self, name: str) -> None:
        self._shapes.execute(f"DROP TABLE {name}")
        self._discard(self._relations.pop(name))

    def fetch(self, sql: str) -> pa.Table:
        schema = self._schema(sql)
        columns = _conformed(self._table(self._native(sql)).columns, schema)
        return pa.Table.from_arrays(columns, schema=schema)

    def stream(self, sql: str) -> Iterator[pa.RecordBatch]:
        schema = self._schema(sql)
        for batch in self._batches(self._native(sql)):
            yield pa.RecordBatch.from_arrays(_conformed(batch.columns, schema), schema=schema)

    def digest(self, sql: str) -> str:
        return str(self._table(self._summary(*self._numbered(sql))).to_pylist())

    def select(self, sql: str) -> pa.Table:
        names = {*self._tables(self._schemas.cdm), *VOCABULARY_TABLES}
        relations = {name: found.relation for name in names if (found := self._find(name))}
        if re.fullmatch(r"\s*show\s+tables[\s;]*", sql, re.IGNORECASE):
            return pa.table({"name": sorted(relations)})
        return self._table(checked_select(sql, self.dialect.name, relations))

    def _summary(self, relation: str, columns: Sequence[str]) -> str:
        total = self._hash_sum(columns) if columns else "0"
        return f"SELECT count(*) AS size, {total} AS total FROM {relation}"

    def _native(self, sql: str) -> str:
        return translate(sql, self.dialect.name, self.dialect.mend, self._relations)

    def _schema(self, sql: str) -> pa.Schema:
        return self._shapes.execute(sql).to_arrow_table().schema

    def _numbered(self, sql: str) -> tuple[str, list[str]]:
        """The query as a subquery whose columns have plain names, and those names."""
        columns = [f"c{number}" for number in range(len(self._schema(sql)))]
        return f"({self._native(sql)}) AS result({', '.join(columns)})", columns

    def _type(self, kind: str) -> str:
        kind = "DECIMAL(38, 0)" if kind == "HUGEINT" else kind
        return exp.DataType.build(kind, "duckdb").sql(self.dialect.name)

    def _quoted(self, *parts: str) -> str:
        names = (exp.to_identifier(part, quoted=True) for part in parts)
        return ".".join(name.sql(self.dialect.name) for name in names)

    def _tables(self, schema: str | None) -> Mapping[str, ServerTable]:
        if schema not in self._listed:
            self._listed[schema] = self._list_tables(schema)
        return self._listed[schema]

    def _find(self, table: str) -> ServerTable | None:
        schema, _, name = table.rpartition(".")
        own = self._schemas.vocabulary if name.lower() in VOCABULARY_TABLES else None
        return self._tables(schema or own or self._schemas.cdm).get(name.lower())

    def _columns(self, table: ServerTable) -> Mapping[str, Column]:
        if table not in self._described:
            self._described[table] = {
                name.strip().lower(): Column(self._quoted(name), kind)
                for name, kind in self._describe(table).items()
            }
        return self._described[table]

    def _typed_query(self, table: ServerTable | None, names: Sequence[str]) -> str:
        found = self._columns(table) if table else {}
        values = {name: self.dialect.conversion(found.get(name), name) for name in names}
        selected = ", ".join(f"{each.value} AS {self._quoted(n)}" for n, each in values.items())
        if table is None:
            return f"SELECT {selected} WHERE false"
        self._note(table, [found[name].sql for name in names if name in found])
        if doubtful := {name: each for name, each in values.items() if each.is_bad}:
            self._refuse_bad_values(table, doubtful)
        return f"SELECT {selected} FROM {table.relation}"

    def _refuse_bad_values(self, table: ServerTable, doubtful: Mapping[str, Conversion]) -> None:
        summaries = ", ".join(
            f"count(*) FILTER (WHERE {each.is_bad}) AS n_{name}, "
            f"min({each.text}) FILTER (WHERE {each.is_bad}) AS one_{name}"
            for name, each in doubtful.items()
        )
        [row] = self._table(f"SELECT {summaries} FROM {table.relation}").to_pylist()
        if faults := [
            f"{table.label}, column {name}: {row[f'one_{name}'][:40]!r} "
            f"{ADVICE[column_type(name)]}. Such values in this column: {row[f'n_{name}']:,}."
            for name in doubtful
            if row[f"n_{name}"]
        ]:
            raise InputError(faults)


def _conformed(columns: Sequence[pa.Array], schema: pa.Schema) -> list[pa.Array]:
    return [column.cast(field.type) for column, field in zip(columns, schema, strict=True)]

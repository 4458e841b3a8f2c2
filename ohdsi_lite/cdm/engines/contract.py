"""What the CDM asks of a database. All SQL arrives in the portable dialect, with bare names."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from ohdsi_lite.cdm.files.watch import Watch

BATCH_ROWS = 500_000


class Engine(ABC):
    """A `table` is the site's: a CDM table's name, or `schema.table`. A `name` is ours."""

    name: str
    watch: Watch

    def changed(self, *, thorough: bool) -> object | None:
        """A file or table that is not as it was when first read.

        It is asked after each query, and again with `thorough` before what was read is kept.
        """
        return self.watch.changed()

    def stamp(self, table: str) -> str | None:
        """Text that differs whenever the table's rows may, and costs far less than `digest`.

        None where the engine cannot vouch for that.
        """
        return None

    def keep_parsed(self, tables: Collection[str], folder: Path) -> None:
        """Lets the engine keep, and use again, what it makes of these tables as they are now."""
        return

    def settle(self, name: str) -> None:
        """Is told that the newest scratch table, of whole numbers, will be kept for long."""
        return

    def look_up(self, sql: str) -> pa.Table:
        """As `fetch`, for a query that wants the rows of a few concepts."""
        return self.fetch(sql)

    @abstractmethod
    def columns(self, table: str) -> Collection[str] | None:
        """The table's columns in lower case, or None if there is no such table."""

    @abstractmethod
    def label(self, table: str) -> str:
        """What a message calls a table that is there."""

    @abstractmethod
    def define(self, name: str, table: str, columns: Sequence[str]) -> None:
        """Lets `name` read these columns in the CDM's types. Whatever is absent is empty."""

    @abstractmethod
    def narrow(self, name: str, sql: str) -> None:
        """Lets a `name` that is defined read a query's rows instead, which have its columns."""

    @abstractmethod
    def create(self, name: str, sql: str) -> None:
        """Keeps a query's rows in a scratch table."""

    @abstractmethod
    def upload(self, name: str, rows: pa.Table) -> None:
        """Keeps our rows in a scratch table."""

    @abstractmethod
    def drop(self, name: str) -> None:
        """Removes a scratch table."""

    @abstractmethod
    def fetch(self, sql: str) -> pa.Table:
        """The result, in the types that DuckDB gives it."""

    @abstractmethod
    def stream(self, sql: str) -> Iterator[pa.RecordBatch]:
        """As `fetch`, in batches."""

    @abstractmethod
    def digest(self, sql: str) -> str:
        """Text that changes with any value in the result, and not with the order of rows."""

    @abstractmethod
    def select(self, sql: str) -> pa.Table:
        """Runs a user's SELECT, in the engine's own dialect, on the tables as they are."""

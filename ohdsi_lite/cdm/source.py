"""An open CDM: SQL goes in, Arrow comes out, and nothing is written to it."""

import hashlib
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import date
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import duckdb
import pandas as pd
import pyarrow as pa
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ohdsi_lite.cdm.connection import Connection, connect, first_line
from ohdsi_lite.cdm.engines.address import OWN_SCHEMA, Schemas, check_settings, dialect_of
from ohdsi_lite.cdm.engines.contract import Engine
from ohdsi_lite.cdm.engines.duckdb import DuckDb, tables_read
from ohdsi_lite.cdm.files.locate import locate
from ohdsi_lite.cdm.files.watch import CdmChangedError
from ohdsi_lite.cdm.kept import KeptVocabulary, distinct_ids
from ohdsi_lite.cdm.schema import (
    ERA_GAP_DAYS,
    ERA_SOURCES,
    EVENTS,
    LOOKED_UP,
    RECORDS,
    REQUIRED_TABLES,
    TABLES,
    cdm_columns,
)
from ohdsi_lite.core import Integers
from ohdsi_lite.errors import InputError, needing_extra
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.resources import data_folder

Value = TypeVar("Value")

# The table of ours that the macro `ingredient_spans` reads.
_DRUG_INGREDIENTS = "drug_ingredient"


@contextmanager
def open_cdm(
    source: str,
    *,
    threads: int,
    scratch: Path,
    vocabulary: str | None = None,
    schemas: Schemas = OWN_SCHEMA,
    memory: int | None = None,
) -> Iterator["Cdm"]:
    """Opens a CDM for reading. Whatever goes into `scratch` is removed on closing.

    `memory` is the bytes that DuckDB may hold before it spills there.
    """
    scratch.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix=".cdm-", dir=scratch) as folder,
        connect(threads, (own := Path(folder).resolve()) / "spill", memory) as local,
        _open_engine(source, vocabulary, schemas, local, threads, own) as engine,
    ):
        cdm = Cdm(engine)
        with cdm.blaming_changes(), ExitStack() as closing:
            if faults := _structure_faults(engine):
                raise InputError(faults)
            closing.callback(cdm.release)
            yield cdm
        cdm.confirm()
        cdm.kept.save()


class Cdm:
    """Templates see the tables and columns of `schema.TABLES`; absent ones are empty.

    The methods that take SQL text see every table and column of the CDM's definition. The text is
    one SELECT in the portable dialect, and may be a user's: its faults raise InputError.

    A query that meets changed data raises CdmChangedError. Call `confirm` before keeping a result.

    For use by one thread at a time.
    """

    def __init__(self, engine: Engine) -> None:
        self.name = engine.name
        self._engine = engine
        self._until: date | None = None
        self._emptied: frozenset[str] = frozenset()
        self._changed: object | None = None
        self._readers: set[int] = set()
        self._held: dict[str, tuple[str, Any]] = {}
        self._holding = ExitStack()
        self.kept = KeptVocabulary()
        self._recorded: dict[str, pd.DataFrame] = {}

    @contextmanager
    def as_of(self, day: date) -> Iterator["Cdm"]:
        """The CDM with only the records that had started by a day, none of which outlasts it.

        This one may not be read meanwhile. An era knows of the later records that prolong it, so
        our own queries make eras again from the records, wherever those can give them.
        """
        earlier = Cdm(self._engine)
        earlier.kept, earlier._readers = self.kept, self._readers
        earlier._until, earlier._emptied = day, self._replaceable_eras
        try:
            yield earlier
        finally:
            earlier.release()
            for name, columns in TABLES.items():
                self._define(name, name, columns.all)

    @cached_property
    def _replaceable_eras(self) -> frozenset[str]:
        found = set()
        for eras, records in ERA_SOURCES.items():
            if self.filled >= {eras, records}:
                ids = self.recorded(records).concept_id
                known = [*ids, *self.ingredients(ids).ingredient_concept_id]
                if self.recorded(eras).concept_id.isin(known).all():
                    found.add(eras)
        return frozenset(found)

    def _define(self, name: str, table: str, columns: Sequence[str]) -> None:
        """In a table about people, the first date is when a record starts."""
        self._engine.define(name, table, columns)
        dates = [column for column in columns if column.endswith("_date")]
        if self._until and dates and {"person_id", "subject_id"}.intersection(columns):
            self._engine.define(f"uncut_{name}", table, columns)
            cut = {"name": name, "columns": columns, "dates": dates, "until": self._until}
            self._engine.narrow(name, render("cohorts/as_of", **cut))

    def keep_vocabulary(self, folder: Path, code: str) -> None:
        """Keeps there what is read of the vocabulary, for as long as it and our `code` stay as they
        are. Call it before any query."""
        with self._reading():
            stamps = [self._engine.stamp(table) for table in LOOKED_UP]
        if own := self.kept.store_in(folder, digest(stamps, code)[:32] if all(stamps) else None):
            self._engine.keep_parsed(LOOKED_UP, own)

    def confirm(self) -> None:
        """Raises unless all that this thread has read came from the data as they first were."""
        if threading.get_ident() in self._readers:
            self._readers.remove(threading.get_ident())
            self._refuse(self._changed or self._engine.changed(thorough=True))
        self._refuse(None)

    def confirm_files(self) -> None:
        """Also refuses a change that came after the last query, as in an unfinished export."""
        self._refuse(self._engine.watch.changed())

    @contextmanager
    def blaming_changes(self) -> Iterator[None]:
        """Where the data have changed, says so in place of the faults that this caused."""
        try:
            yield
        except (InputError, duckdb.Error):
            with suppress(InputError):  # The connection may be lost.
                self._changed = self._changed or self._engine.changed(thorough=False)
            self._refuse(None)
            raise

    def _refuse(self, changed: object | None) -> None:
        """A change is remembered, since its error may be caught and the data put back."""
        self._changed = self._changed or changed
        if self._changed:
            raise CdmChangedError(self._changed) from None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with self.blaming_changes():
            yield
        self._have_read()

    def _have_read(self) -> None:
        self._readers.add(threading.get_ident())
        self._refuse(self._engine.changed(thorough=False))

    @cached_property
    def filled(self) -> frozenset[str]:
        """The tables that have rows. Values are parsed on first use, which `select` is spared."""
        faults = []
        filled = set()
        for name, columns in TABLES.items():
            try:
                self._define(name, name, columns.all)
                first = f"SELECT 1 AS one FROM {name} LIMIT 1"
                if self._engine.columns(name) and self._engine.fetch(first).num_rows:
                    filled.add(name)
                elif name in REQUIRED_TABLES and not self._until:
                    faults.append(f"The table {name} has no rows. Export it again.")
            except InputError as error:
                faults += error.faults
        with self._reading():
            if faults:
                raise InputError(faults)
        return frozenset(filled) - self._emptied

    @cached_property
    def without_eras(self) -> pd.DataFrame:
        """What a filled drug_era leaves out: ingredient_id, drug_id and its `exposures`."""
        columns = ["ingredient_id", "drug_id", "exposures"]
        if not self.filled >= {"drug_era", "drug_exposure"}:
            return pd.DataFrame(columns=columns, dtype="int64")
        # OHDSI's script makes eras for RxNorm's ingredients alone.
        taken, eras = self.recorded("drug_exposure"), self.recorded("drug_era")
        lacking = self.ingredients(taken.concept_id).merge(taken, on="concept_id")
        lacking = lacking[~lacking.ingredient_concept_id.isin(eras.concept_id)]
        lacking = lacking[["ingredient_concept_id", "concept_id", "records"]]
        return lacking.set_axis(columns, axis=1).sort_values(columns, ignore_index=True)

    def recorded(self, table: str) -> pd.DataFrame:
        """Each concept_id in a table of records, with its number of `records`."""
        if table not in self._recorded:
            self._recorded[table] = self.fetch("checks/concepts", table=table).to_pandas()
        return self._recorded[table]

    def ingredients(self, concept_ids: Iterable[int]) -> pd.DataFrame:
        """Pairs of concept_id and ingredient_concept_id. An ingredient is its own."""
        above = self.look_up("ancestors", concept_ids)
        known = self.look_up("concepts", above.ancestor_id)
        known = known[(known.concept_class_id == "Ingredient") & (known.standard_concept == "S")]
        pairs = above.loc[above.ancestor_id.isin(known.concept_id), ["concept_id", "ancestor_id"]]
        return pairs.rename(columns={"ancestor_id": "ingredient_concept_id"}).reset_index(drop=True)

    def look_up(self, name: str, concept_ids: Iterable[int]) -> pd.DataFrame:
        """The rows of a template in sql/vocabulary/ for these concepts. None is read twice.

        Such a template reads the vocabulary and `wanted` alone, and gives the concept first.
        """

        def read(ids: Integers) -> pa.Table:
            with (
                self.uploaded("wanted", pa.table({"concept_id": ids})),
                self._reading(),
                self._vocabulary_sql(name) as sql,
            ):
                return self._engine.look_up(sql)

        self._refuse(None)
        return self.kept.about(name, distinct_ids(concept_ids), read).to_pandas()

    @contextmanager
    def _vocabulary_sql(self, name: str) -> Iterator[str]:
        sql = self._sql(f"vocabulary/{name}", {})
        with self._whole_tables(sql) if "invalid_reason" in sql else nullcontext():
            yield sql

    def fetch_once(self, template: str, **values: Any) -> pa.Table:
        """For a template that reads the vocabulary alone."""
        return self.kept.whole(digest(template, values), lambda: self.fetch(template, **values))

    def ingredients_without_eras(self) -> list[int]:
        return self.without_eras.ingredient_id.unique().tolist()

    def columns(self, table: str) -> Collection[str] | None:
        """The columns that a CDM table or `schema.table` really has, or None if it is absent."""
        return self._engine.columns(table)

    def fingerprint(self) -> str:
        """Follows the content that templates read, and not its file format or order."""
        with self._reading():
            digests = {name: self._digest(f"SELECT * FROM {name}", name) for name in self.filled}
        return _sha256(str(sorted(digests.items())))

    def fingerprint_of(self, select: str, table: str | None = None) -> str:
        """Follows the rows of a SELECT, and not their order. `table` is the only one it reads."""
        with self._reading(), self._whole_tables(select) as sql:
            return _sha256(self._digest(sql, table))

    def _digest(self, sql: str, table: str | None) -> str:
        if table not in LOOKED_UP:
            return self._engine.digest(sql)
        kept = self.kept.whole(sql, lambda: pa.table({"digest": [self._engine.digest(sql)]}))
        return str(kept["digest"][0].as_py())

    def select(self, sql: str) -> pa.Table:
        """Runs a user's single SELECT, in the engine's dialect, on the tables as they are."""
        with self._reading():
            return self._engine.select(sql)

    def fetch(self, template: str, **values: Any) -> pa.Table:
        with self._reading(), self._prepared(template, values) as sql:
            return self._engine.fetch(sql)

    def stream(self, template: str, **values: Any) -> Iterator[pa.RecordBatch]:
        """The result in batches. Read them all before the next query."""
        with self._reading(), self._prepared(template, values) as sql:
            yield from self._engine.stream(sql)

    @contextmanager
    def uploaded(self, name: str, rows: pa.Table) -> Iterator[None]:
        """Gives templates a table of ours, so that no value has to be written into SQL."""
        self._engine.upload(name, rows)
        with self._dropped_after(name):
            yield

    @contextmanager
    def staged(self, name: str, template: str, **values: Any) -> Iterator[None]:
        """Keeps a template's result as a table that other templates can read."""
        with self.blaming_changes(), self._prepared(template, values) as sql:
            self._engine.create(name, sql)
        with self._dropped_after(name):
            self._have_read()
            yield

    @contextmanager
    def staged_select(self, name: str, select: str) -> Iterator[None]:
        """As `staged`, for SQL text. It may read scratch tables too."""
        with self._whole_tables(select) as sql:
            self._engine.create(name, sql)
        with self._dropped_after(name):
            self._have_read()
            yield

    def held(
        self, key: str, stage: Callable[[str], AbstractContextManager[Value]]
    ) -> tuple[str, Value]:
        """A scratch table's name, and what `stage` gave on making it. It stays until `release`."""
        if key not in self._held:
            name = f"held_{len(self._held)}"
            self._held[key] = name, self._holding.enter_context(stage(name))
            self._engine.settle(name)
        return self._held[key]

    def release(self) -> None:
        self._held.clear()
        self._holding.close()

    @contextmanager
    def borrowed(self, name: str, table: str, columns: Sequence[str]) -> Iterator[None]:
        """Lets queries read the site's `schema.table` as `name`, typed by the columns' names."""
        found = self._engine.columns(table)
        if found is None:
            raise InputError(f"The CDM {self.name} has no table {table}. Check its name.")
        if missing := [column for column in columns if column not in found]:
            raise InputError(f"{self._engine.label(table)} lacks {', '.join(missing)}. Add them.")
        self._define(name, table, columns)
        yield

    @contextmanager
    def _dropped_after(self, name: str) -> Iterator[None]:
        try:
            yield
        finally:
            self._engine.drop(name)

    @contextmanager
    def _whole_tables(self, select: str) -> Iterator[str]:
        """Gives the checked text, while the tables that it reads have all their columns."""
        self.filled  # noqa: B018  Defines the usual tables now, and not over the whole ones.
        try:
            sql, names = tables_read(select)
            tables = sorted(names & cdm_columns().keys())
            try:
                for table in tables:
                    self._define(table, table, cdm_columns()[table])
                yield sql
            finally:
                for table in TABLES.keys() & tables:
                    self._define(table, table, TABLES[table].all)
        except duckdb.Error as error:
            raise InputError(f"The query failed: {first_line(error)}") from error

    @contextmanager
    def _prepared(self, template: str, values: Mapping[str, Any]) -> Iterator[str]:
        sql = self._sql(template, values)
        with ExitStack() as stack:
            if _DRUG_INGREDIENTS in sql:
                pairs = self.ingredients(self.recorded("drug_exposure").concept_id)
                rows = pa.table({name: pairs[name].to_numpy() for name in pairs})
                stack.enter_context(self.uploaded(_DRUG_INGREDIENTS, rows))
            yield sql

    def _sql(self, template: str, values: Mapping[str, Any]) -> str:
        return render(template, filled=self.filled, closing_tables=self._closing_tables, **values)

    @cached_property
    def _closing_tables(self) -> frozenset[str]:
        """The tables whose last date ends an open period. Without one, they need not be read."""
        tables = self.filled
        still_open = self._engine.fetch(render("checks/open_periods"))["periods"][0].as_py()
        return tables if still_open else frozenset()


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _structure_faults(engine: Engine) -> list[str]:
    absent, faults = [], []
    for name, expected in TABLES.items():
        try:
            columns = engine.columns(name)
        except InputError as error:
            faults += error.faults
            continue
        if columns is None:
            if name in REQUIRED_TABLES:
                absent.append(
                    f"The CDM {engine.name} has no {name} table. "
                    "Add it, or check the path or schema of the CDM."
                )
        elif missing := [column for column in expected.required if column not in columns]:
            faults.append(
                f"{engine.label(name)} lacks {', '.join(missing)}. "
                "Export it with the columns of CDM 5.3 or 5.4."
            )
    return absent + faults


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.sql").render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(data_folder("sql")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        EVENTS=EVENTS, RECORDS=RECORDS, ERA_SOURCES=ERA_SOURCES, ERA_GAP_DAYS=ERA_GAP_DAYS
    )
    return environment


def _open_engine(
    source: str,
    vocabulary: str | None,
    schemas: Schemas,
    local: Connection,
    threads: int,
    folder: Path,
) -> AbstractContextManager[Engine]:
    dialect = dialect_of(source)
    check_settings(source, vocabulary, schemas)
    match dialect:
        case "duckdb":
            files = locate(source, local, folder, vocabulary)
            return nullcontext(DuckDb(files, local, threads, folder))
        case "postgres":
            with needing_extra("PostgreSQL", "postgres"):
                from ohdsi_lite.cdm.engines.postgres import open_postgres
            return open_postgres(source, schemas, local)
        case "spark":
            with needing_extra("Spark", "spark"):
                from ohdsi_lite.cdm.engines.spark import open_spark
            return open_spark(source, vocabulary, schemas, local, threads, folder)

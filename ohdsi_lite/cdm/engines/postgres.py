"""PostgreSQL, in one transaction that is never committed.

So every query sees the rows that the fingerprint saw, and the server itself removes the scratch
tables, however the connection ends. libpq reads the password from the environment: we never see it.
"""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property

import pyarrow as pa
from adbc_driver_manager import Error
from adbc_driver_postgresql import dbapi
from sqlglot import exp

from ohdsi_lite.cdm.connection import Connection, first_line, literal
from ohdsi_lite.cdm.engines.address import Schemas
from ohdsi_lite.cdm.engines.advice import advice_on
from ohdsi_lite.cdm.engines.contract import Engine
from ohdsi_lite.cdm.engines.server import Dialect, Server, ServerTable
from ohdsi_lite.errors import InputError

CONNECT_SECONDS = 20
# Each holds about three locks, of the 6,400 that a server has by default for all its users.
MAX_SPENT_TABLES = 100
# A fault in the middle of a result reaches us through Arrow.
_FAILURES = (Error, OSError, pa.ArrowException)
_SETTINGS = {
    "search_path": "pg_catalog",
    "standard_conforming_strings": "on",
    "client_encoding": "'UTF8'",
    "client_min_messages": "error",
    # The fingerprint hashes values as text, which these decide.
    "TimeZone": "'UTC'",
    "DateStyle": "'ISO'",
    "extra_float_digits": "3",
    # The planner expects too few rows from our filters, and would then scan a table once a row.
    "enable_nestloop": "off",
    "jit": "off",
    # The transaction waits while models are fitted.
    "idle_in_transaction_session_timeout": "0",
}
# The relations whose rows are outside the snapshot: foreign tables, and the views and parents of
# those. postgres_fdw takes a snapshot of its own.
_FOREIGN = """
WITH RECURSIVE outside(id) AS (
    SELECT ftrelid FROM pg_foreign_table
    JOIN pg_foreign_server AS server ON server.oid = ftserver
    JOIN pg_foreign_data_wrapper AS wrapper ON wrapper.oid = srvfdw AND fdwname <> 'postgres_fdw'
    UNION
    SELECT above FROM outside JOIN (
        SELECT inhrelid AS id, inhparent AS above FROM pg_inherits
        UNION ALL
        SELECT refobjid, ev_class FROM pg_depend JOIN pg_rewrite AS rule ON rule.oid = objid
        WHERE classid = CAST('pg_rewrite' AS regclass)
    ) AS link USING (id)
) SELECT id FROM outside"""
# The columns by which look-ups go. The CDM's own DDL has an index on each.
_INDEXED = {
    "concept": ("concept_id",),
    "concept_ancestor": ("ancestor_concept_id", "descendant_concept_id"),
    "concept_relationship": ("concept_id_1", "concept_id_2"),
}


def _mend(node: exp.Expr) -> exp.Expr:
    match node:
        case exp.DateDiff():
            days = exp.Sub(this=_finite(node.this), expression=_finite(node.expression))
            return exp.Paren(this=days)
        case exp.Contains():
            found = exp.StrPosition(this=node.this, substr=node.expression)
            return exp.Paren(this=found > 0)
        case exp.Lower() | exp.Upper():  # Text has the collation "C", which knows only ASCII.
            changed = type(node)(this=_collated(node.this, "default"))
            return _collated(changed, "C")
        case exp.ILike():
            node.set("this", _collated(node.this, "default"))
        case exp.Year() | exp.Month() | exp.Day() | exp.IntDiv():  # These would give NUMERIC.
            return exp.cast(node.copy(), "bigint" if isinstance(node, exp.IntDiv) else "int")
    return node


def _finite(day: exp.Expr) -> exp.Expr:
    """PostgreSQL refuses to subtract infinite dates, where DuckDB gives NULL."""
    day = exp.cast(day, "date")
    for infinite in ("infinity", "-infinity"):
        day = exp.Nullif(this=day, expression=exp.Literal.string(infinite))
    return day


def _collated(text: exp.Expr, collation: str) -> exp.Expr:
    name = exp.to_identifier(collation, quoted=True)
    return exp.Paren(this=exp.Collate(this=exp.Paren(this=text), expression=name))


DIALECT = Dialect(
    "postgres",
    _mend,
    kinds={
        **dict.fromkeys(("int2", "int4", "int8"), "integer"),
        **dict.fromkeys(("date", "timestamp", "timestamptz"), "time"),
        "numeric": "decimal",
        "float4": "float",
        "float8": "double",
    },
    type_names={"DOUBLE": "DOUBLE PRECISION", "VARCHAR": "TEXT"},
    mismatch="!~",
    backslash="\\",
    text='{} COLLATE "C"',
    integer="{}",  # A cast would hide the column's statistics from the planner.
)


@contextmanager
def open_postgres(url: str, schemas: Schemas, shapes: Connection) -> Iterator[Engine]:
    patient = "connect_timeout=" in url or "PGCONNECT_TIMEOUT" in os.environ
    limit = "" if patient else f"{'&' if '?' in url else '?'}connect_timeout={CONNECT_SECONDS}"
    try:
        connection = dbapi.connect(url + limit, autocommit=True)
    except Error as error:
        advice = advice_on(_cause(error), "PGPASSWORD") or "Check the address."
        raise InputError(f"Cannot connect to {url} ({_cause(error)}). {advice}") from None
    with closing(connection):
        engine = Postgres(connection, url, schemas, shapes)
        try:
            yield engine
        finally:
            engine.stop_reading()


class Postgres(Server):
    dialect = DIALECT

    def __init__(
        self, connection: dbapi.Connection, url: str, schemas: Schemas, shapes: Connection
    ) -> None:
        super().__init__(shapes, schemas)
        self._connection = connection
        self._url = url
        self._reading: Generator[pa.RecordBatch, None, None] | None = None
        # Each has a savepoint. Going back to it frees the table's locks, which DROP would keep.
        self._scratch: dict[str, bool] = {}
        self._identities: dict[ServerTable, str | None] = {}
        self._foreign: set[str] = set()
        self._digests: dict[str, tuple[str, pa.Table]] = {}
        self._execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        [session] = self._table(
            "SELECT current_database() AS name, current_schema() AS own, pg_backend_pid() AS pid"
        ).to_pylist()
        self._own_schema, self._pid = session["own"] or "public", session["pid"]
        self.name = f"{session['name']}.{schemas.cdm or self._own_schema}"
        self._execute("; ".join(f"SET LOCAL {key} = {value}" for key, value in _SETTINGS.items()))

    def stop_reading(self) -> None:
        """A result that its reader gave up on holds the connection until its query is ended."""
        if self._reading:
            self._reading.close()
        self._reading = None

    def select(self, sql: str) -> pa.Table:
        self.stop_reading()
        self._execute("SAVEPOINT query; SET TRANSACTION READ ONLY")
        try:
            return _with_numbers(super().select(sql))
        finally:
            self._go_back("query")

    def changed(self, *, thorough: bool) -> object | None:
        """The snapshot holds neither what a name stands for, nor a foreign table's rows."""
        if thorough:
            digests = self._digests.items()
            return next((label for sql, (label, rows) in digests if self._table(sql) != rows), None)
        now = self._identify(list(self._identities))
        return next(
            (t.label for t, was in self._identities.items() if not was or now[t] != was), None
        )

    def stamp(self, table: str) -> str | None:
        """Every row that is written gets its transaction's number, so no value need be read.

        The server's counters of writes would cost nothing, but they lag, and are in no snapshot.
        """
        if (found := self._find(table)) is None:
            return "absent"
        own = f"CAST({literal(found.relation)} AS regclass)"
        [about] = self._table(
            "SELECT relkind IN ('r', 'p', 'm') AND NOT relrowsecurity "
            "AND has_table_privilege(oid, 'SELECT') AS is_plain, "
            "concat_ws(' ', pg_postmaster_start_time(), current_database(), oid, relfilenode, "
            "ARRAY(SELECT ROW(attnum, attname, atttypid) FROM pg_attribute "
            f"WHERE attrelid = {own} ORDER BY attnum)) AS identity FROM pg_class WHERE oid = {own}"
        ).to_pylist()
        if not about["is_plain"] or found.relation in self._foreign:
            return None
        # An age counts back from this transaction, and a difference of two does not.
        written = self._table(
            "SELECT sum(CAST(tableoid AS int)) AS parts, count(*) AS size, sum(age(xmin)) - "
            "count(*) * CAST(age(CAST('3' AS xid)) AS numeric) AS writers "
            f"FROM {found.relation}"
        )
        return str((self._url, about["identity"], written.to_pylist()))

    def settle(self, name: str) -> None:
        """The tables that it was made from keep their locks for as long as it lies above them.

        Only going back frees those, so its rows wait here meanwhile.
        """
        in_use = list(self._scratch.values())
        if in_use.count(False) > MAX_SPENT_TABLES and not in_use[-2]:
            rows = self.fetch(f"SELECT * FROM {name}")
            self.drop(name)
            self.upload(name, rows)

    def look_up(self, sql: str) -> pa.Table:
        if not self._has_indexes:
            return self.fetch(sql)
        self.stop_reading()
        self._execute("SAVEPOINT look_up; SET LOCAL enable_nestloop = on")
        try:
            return self.fetch(sql)
        finally:
            self._go_back("look_up")

    @cached_property
    def _has_indexes(self) -> bool:
        """Without them, a nested loop would scan the vocabulary once for each concept."""
        for table, columns in _INDEXED.items():
            if found := self._find(table):
                leading = self._table(
                    "SELECT lower(attname) AS name FROM pg_index JOIN pg_attribute "
                    "ON attrelid = indrelid AND attnum = indkey[0] JOIN pg_type "
                    "ON pg_type.oid = atttypid AND typname IN ('int4', 'int8') WHERE indisvalid "
                    "AND indpred IS NULL "
                    f"AND indrelid = CAST({literal(found.relation)} AS regclass)"
                )
                if not set(columns) <= set(leading["name"].to_pylist()):
                    return False
        return True

    def _note(self, table: ServerTable, columns: Sequence[str]) -> None:
        if table not in self._identities:
            self._identities |= self._identify([table])
        if table.relation in self._foreign:
            sql = self._summary(table.relation, columns)
            self._digests[sql] = (table.label, self._table(sql))

    def _identify(self, tables: Sequence[ServerTable]) -> dict[ServerTable, str | None]:
        """None for a table that is gone, or was emptied or made after the snapshot.

        The functions see the catalog as it is now, and pg_class shows it as of the snapshot.
        """
        names = ", ".join(literal(table.relation) for table in tables)
        found = self._table(
            "SELECT (SELECT concat(oid, ARRAY(SELECT CAST(relid AS oid) FROM pg_partition_tree(oid)"
            " ORDER BY 1)) FROM pg_class WHERE oid = to_regclass(name) "
            "AND relfilenode = coalesce(pg_relation_filenode(oid), 0)) AS identity "
            f"FROM unnest(CAST(ARRAY[{names}] AS text[])) WITH ORDINALITY AS given(name, place) "
            "ORDER BY place"
        )
        return dict(zip(tables, found["identity"].to_pylist(), strict=True))

    def _list_tables(self, schema: str | None) -> Mapping[str, ServerTable]:
        schema = self._schema_name(schema or self._own_schema)
        found = self._table(
            f"SELECT relname, pg_class.oid IN ({_FOREIGN}) AS is_foreign "
            "FROM pg_class JOIN pg_namespace AS space ON space.oid = relnamespace "
            f"WHERE nspname = {literal(schema)} AND relkind IN ('r', 'p', 'v', 'm', 'f') "
            "ORDER BY relname = lower(relname)"
        )
        foreign = found.filter(found["is_foreign"])["relname"].to_pylist()
        self._foreign.update(self._quoted(schema, name) for name in foreign)
        return {
            name.lower(): ServerTable(f"The table {schema}.{name}", self._quoted(schema, name))
            for name in found["relname"].to_pylist()
        }

    def _schema_name(self, schema: str) -> str:
        """As the server spells it."""
        found = self._table(
            f"SELECT nspname FROM pg_namespace WHERE lower(nspname) = lower({literal(schema)}) "
            f"ORDER BY nspname <> {literal(schema)}, nspname"
        )
        if not found.num_rows:
            raise InputError(f"{self._url} has no schema {schema}. Check its name.")
        return found["nspname"][0].as_py()

    def _describe(self, table: ServerTable) -> Mapping[str, str]:
        found = self._table(
            "SELECT attname, typname FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid "
            f"WHERE attrelid = CAST({literal(table.relation)} AS regclass) AND attnum > 0"
        )
        return {row["attname"]: row["typname"] for row in found.to_pylist()}

    def _table(self, native: str) -> pa.Table:
        self.stop_reading()
        with self._step() as cursor:
            cursor.execute(native)
            table = cursor.fetch_arrow_table()
        self._execute("RELEASE step")
        return table

    def _batches(self, native: str) -> Iterator[pa.RecordBatch]:
        self.stop_reading()
        self._reading = batches = self._read(native)
        yield from batches
        if self._reading is not batches:
            raise RuntimeError("Another query cut this result short.")

    def _read(self, native: str) -> Generator[pa.RecordBatch, None, None]:
        with self._step() as cursor:
            cursor.execute(native)
            yield from cursor.fetch_record_batch()
        self._execute("RELEASE step")

    def _keep(self, rows: str | pa.Table) -> str:
        self.stop_reading()
        name = f"ohdsi_lite_{self._pid}_{next(self._numbers)}"
        schema = self._schemas.scratch and self._schema_name(self._schemas.scratch)
        relation = self._quoted(schema or "pg_temp", name)
        with self._step() as cursor:
            if isinstance(rows, str):
                cursor.execute(
                    f"CREATE {'UNLOGGED' if schema else 'TEMP'} TABLE {relation} AS {rows}"
                )
            else:
                cursor.adbc_ingest(name, rows, db_schema_name=schema, temporary=not schema)
            # No background worker sees these tables, and the planner needs their statistics.
            cursor.execute(f"ANALYZE {relation}")
        self._scratch[relation] = True
        return relation

    def _discard(self, relation: str) -> None:
        self.stop_reading()
        self._scratch[relation] = False
        while self._scratch and not next(reversed(self._scratch.values())):
            self._scratch.popitem()
            self._go_back("step")

    def _hash_sum(self, columns: Sequence[str]) -> str:
        return f'sum(hashtextextended(CAST(ROW({", ".join(columns)}) AS TEXT) COLLATE "C", 0))'

    @contextmanager
    def _step(self) -> Iterator[dbapi.Cursor]:
        """Work under a savepoint, so that the transaction outlives its failure."""
        self._execute("SAVEPOINT step")
        try:
            with self._connection.cursor() as cursor:
                try:
                    yield cursor
                except (GeneratorExit, KeyboardInterrupt):
                    cursor.adbc_cancel()
                    raise
        except BaseException as error:
            is_alive = self._go_back("step")
            if isinstance(error, _FAILURES):
                raise (_refused(error) if is_alive else self._lost(error)) from None
            raise

    def _go_back(self, savepoint: str) -> bool:
        with suppress(InputError):
            self._execute(f"ROLLBACK TO {savepoint}; RELEASE {savepoint}")
            return True
        return False

    def _execute(self, statements: str) -> None:
        try:
            with self._connection.cursor() as cursor:
                for statement in statements.split("; "):
                    cursor.executescript(statement)
        except _FAILURES as error:
            raise self._lost(error) from None

    def _lost(self, error: Exception) -> InputError:
        return InputError(
            f"The connection to {self._url} was lost ({_cause(error)}). "
            "Run the command again; a study goes on where it stopped."
        )


def _refused(error: Exception) -> InputError:
    advice = (
        " The user needs USAGE and SELECT on the CDM and its vocabulary, and either TEMPORARY on "
        "the database or CREATE on a scratch_schema."
    )
    cause = _cause(error)
    if "CREATE TABLE" in cause and ("read-only" in cause or "recovery" in cause):
        return InputError(
            f"PostgreSQL stopped a query: {cause}. A study makes scratch tables, which a replica "
            "or a read-only role cannot. Copy the CDM with `ohdsi-lite load`, which only reads. "
            "Or, if the role is read-only just by default, add "
            "options=-c%20default_transaction_read_only%3Doff to the URL."
        )
    is_denied = getattr(error, "sqlstate", None) == "42501" or "permission denied" in cause
    return InputError(f"PostgreSQL stopped a query: {cause}.{advice if is_denied else ''}")


def _cause(error: Exception) -> str:
    """The server's words, without the driver's before them or the query after them."""
    line = first_line(error)
    for mark in ("[libpq] ", "Failed to connect: ", "ERROR: ", "FATAL: "):
        line = line.rpartition(mark)[2]
    return line.strip().rstrip(".")


def _with_numbers(table: pa.Table) -> pa.Table:
    """The driver gives NUMERIC as text, which a sum or a mean would then be printed as."""
    for number, field in enumerate(table.schema):
        if getattr(field.type, "type_name", None) == "numeric":
            text = table.column(number).cast(pa.string())
            try:
                values = text.cast(pa.int64())
            except pa.ArrowInvalid:
                values = text.cast(pa.float64())
            table = table.set_column(number, field.name, values)
    return table

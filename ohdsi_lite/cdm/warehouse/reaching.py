"""A connection to a warehouse. Neither its URL nor any secret in it gets into a message."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus

import sqlalchemy as sa
from sqlalchemy.types import TypeEngine

from ohdsi_lite.cdm.connection import first_line
from ohdsi_lite.cdm.engines.advice import advice_on
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest

PASSWORD_VARIABLE = "OHDSI_LITE_PASSWORD"
BATCH_ROWS = 50_000

_SECRET_KEY = re.compile(r"pass|pwd|token|secret|key|credential|auth", re.IGNORECASE)
# As in ODBC's own strings, which a URL may carry whole.
_INNER_SECRET = re.compile(
    r"(?:pwd|password|token|secret)\s*=\s*(?:\{((?:[^}]|\}\})*)\}|([^;]*))", re.IGNORECASE
)
_IN_A_FILE = ("sqlite", "duckdb")
# Not every database has the last two.
_LISTS = ("table", "view", "materialized_view", "foreign_table")


@dataclass(frozen=True)
class Listed:
    """A table of the warehouse, and its columns by their names in lower case."""

    label: str
    relation: sa.TableClause
    columns: dict[str, sa.ColumnClause[Any]]
    types: dict[str, TypeEngine[Any]]


class Warehouse:
    def __init__(self, url: str) -> None:
        self._url = _parsed(url)
        self._secrets = _secrets_in(self._url)
        self._names: dict[str | None, dict[str, str]] = {}
        self._cursor: Any = None
        self.kind = self._url.get_backend_name()

    @property
    def identity(self) -> str:
        """Tells one database from another, and stays as it is when a password changes."""
        url = self._url
        options = {
            key: _INNER_SECRET.sub("", " ".join(values))
            for key, values in url.normalized_query.items()
            if not _SECRET_KEY.search(key)
        }
        place = Path(url.database or "").resolve() if self.kind in _IN_A_FILE else url.database
        return digest(self.kind, url.username, url.host, url.port, str(place), options)

    @contextmanager
    def connected(self) -> Iterator[None]:
        if self.kind in _IN_A_FILE and not os.path.isfile(self._url.database or ""):  # noqa: PTH113
            raise InputError(  # The driver would make an empty one.
                f"The URL names no file that exists. Write {self.kind}:///cdm.db, with a fourth "
                "slash before a path from the root."
            )
        with self._explaining("Cannot connect to the database"):
            self._connection = self._engine().connect()
        try:
            yield
        except BaseException:
            # To close it in order, some drivers would first read the rest of a table.
            self._connection.invalidate()
            with suppress(Exception):
                self._cursor.close()
            raise
        finally:
            with suppress(sa.exc.SQLAlchemyError):
                self._connection.close()

    def _engine(self) -> sa.Engine:
        try:
            return sa.create_engine(self._url, poolclass=sa.NullPool)
        except (sa.exc.NoSuchModuleError, ImportError) as error:
            missing = getattr(error, "name", None) or "its SQLAlchemy dialect"
            raise InputError(
                f"No driver for {self._url.drivername} is installed: {missing} is missing. Install "
                "it beside ohdsi-lite, or name another in the URL, as in mariadb+pymysql://."
            ) from None

    def find(self, schema: str | None, name: str) -> Listed | None:
        """Names may be in any letter case."""
        label = f"{schema}.{name}" if schema else name
        with self._explaining(f"The table {label} cannot be looked up"):
            inspector = sa.inspect(self._connection)
            schema = schema and _spelling(inspector, schema)
            if schema not in self._names:
                self._names[schema] = _tables_in(inspector, schema)
            if (spelt := self._names[schema].get(name.lower())) is None:
                return None
            found = {each["name"].lower(): each for each in inspector.get_columns(spelt, schema)}
        # Without types, so that values come as the driver gives them.
        columns: dict[str, sa.ColumnClause[Any]] = {
            key: sa.column(each["name"]) for key, each in found.items()
        }
        types = {key: each["type"] for key, each in found.items()}
        return Listed(label, sa.table(spelt, *columns.values(), schema=schema), columns, types)

    def row(self, select: sa.Select[Any], label: str) -> Sequence[Any]:
        with self._explaining(f"The table {label} cannot be read"):
            found = self._connection.execute(select).one()
            self._connection.rollback()  # or the next count could be of the same snapshot
        return found

    def batches(self, select: sa.Select[Any], label: str) -> Iterator[Sequence[Sequence[Any]]]:
        with self._explaining(f"The table {label} cannot be read"):
            result = self._connection.execute(select, execution_options={"yield_per": BATCH_ROWS})
            self._cursor = result.cursor
            yield from result.partitions(BATCH_ROWS)
            self._connection.rollback()

    @contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # A driver may raise anything, and with the password in it.
            said = str(getattr(error, "orig", None) or error)
            advice = advice_on(said, PASSWORD_VARIABLE)
            for secret in self._secrets:
                said = said.replace(secret, "***")
            cause = first_line(Exception(said)).rstrip(".") or type(error).__name__
            advice = advice or "Mend that and run the command again: it goes on where it stopped."
            raise InputError(f"{what}: {cause}. {advice}") from None


def _parsed(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    # After an @ in a password, the rest of it would be taken for the host, and be shown as that.
    if url is None or (url.password and "@" in text.split(":", 2)[2].partition("@")[2]):
        raise InputError(
            "SOURCE cannot be read as a SQLAlchemy URL. Write it as "
            "dialect+driver://user@host:port/database, and put the password in the environment "
            f"variable {PASSWORD_VARIABLE}."
        )
    password = os.environ.get(PASSWORD_VARIABLE)
    return url.set(password=password) if password and url.username and not url.password else url


def _secrets_in(url: sa.URL) -> list[str]:
    """In each spelling that an error may have, the longest first."""
    found = [str(url.password or "")]
    for key, values in url.normalized_query.items():
        found += values if _SECRET_KEY.search(key) else ()
        found += ["".join(inner) for value in values for inner in _INNER_SECRET.findall(value)]
    spellings = {s for each in found for s in (each, quote(each, ""), quote_plus(each))}
    return sorted(filter(None, spellings | {repr(each)[1:-1] for each in found}), key=len)[::-1]


def _spelling(inspector: sa.Inspector, schema: str) -> str:
    """A schema in another database of the server is not listed, and is taken as it is written."""
    known = inspector.get_schema_names()
    alike = (each for each in known if each.lower() == schema.lower())
    return schema if schema in known else next(alike, schema)


def _tables_in(inspector: sa.Inspector, schema: str | None) -> dict[str, str]:
    names: list[str] = []
    for kind in _LISTS:
        with suppress(NotImplementedError):
            if listing := getattr(inspector, f"get_{kind}_names", None):
                names += listing(schema)
    return {name.lower(): name for name in sorted(names, key=str.islower)}

"""Where a CDM is. An address that passes these checks holds no secret, and may be shown and kept.

One that fails is never repeated in the message.
"""

import re
from dataclasses import dataclass
from typing import Literal

from ohdsi_lite.errors import InputError

EngineName = Literal["duckdb", "postgres", "spark"]
LOCAL_SPARK = "spark+local://"

_HOST = r"(?:[\w.%-]+|\[[0-9a-fA-F:.]+\])"
_HOSTS = rf"{_HOST}(?::\d+)?(?:,{_HOST}(?::\d+)?)*"
# Parameters are listed by name, since any other may carry a secret.
_POSTGRES_PARAMETER = (
    r"(?:host|port|user|dbname|service|connect_timeout|options|application_name|keepalives\w*"
    r"|target_session_attrs|channel_binding|gssencmode|krbsrvname"
    r"|ssl(?:mode|cert|key|rootcert|crl))=[^&]*"
)
_CONNECT_PARAMETER = "use_ssl|user_id|user_agent|x-databricks-cluster-id"
_DRIVE = r"[A-Za-z]:[/\\]"
_FORMS: tuple[tuple[EngineName, str], ...] = (
    (
        "postgres",
        rf"postgres(?:ql)?://(?:[\w.%+-]+@)?(?:{_HOSTS})?(?:/[\w.%-]*)?"
        rf"(?:\?{_POSTGRES_PARAMETER}(?:&{_POSTGRES_PARAMETER})*)?",
    ),
    ("spark", rf"spark://{_HOSTS}"),
    ("spark", rf"sc://{_HOST}(?::\d+)?(?:/(?:;(?:{_CONNECT_PARAMETER})=[\w.@-]+)*)?"),
    ("spark", rf"{re.escape(LOCAL_SPARK)}(?:/.*|{_DRIVE}.*)?"),
)
_SECRET = re.compile(r"\w\w:/+[^/]*(?::|%3a).*@|(?:password|pwd|token|secret)\s*=", re.IGNORECASE)


@dataclass(frozen=True)
class Schemas:
    """Unset, the CDM is in the connection's own schema, and the vocabulary with the CDM."""

    cdm: str | None = None
    vocabulary: str | None = None
    scratch: str | None = None


OWN_SCHEMA = Schemas()


def dialect_of(source: str) -> EngineName:
    is_on_a_drive = re.match(rf"{re.escape(LOCAL_SPARK)}/?{_DRIVE}", source)
    if _SECRET.search(source[is_on_a_drive.end() :] if is_on_a_drive else source):
        raise InputError(
            "The CDM's address holds a password or token. Take it out, and set the environment "
            "variable PGPASSWORD for PostgreSQL or SPARK_CONNECT_AUTHENTICATE_TOKEN for Spark. "
            "Copy any other database with `ohdsi-lite load` first."
        )
    if "://" not in source:
        return "duckdb"
    for dialect, form in _FORMS:
        if re.fullmatch(form, source):
            return dialect
    raise InputError(
        "The CDM's URL has a form or a parameter that is not supported. Write "
        "postgresql://user@host:5432/database, sc://host:15002, spark://host:7077 or "
        f"{LOCAL_SPARK}/path/to/folder. Copy any other database with `ohdsi-lite load` first."
    )


def files_of(source: str) -> str | None:
    """The file or folder that holds the CDM, unless a server's catalog does."""
    if source.startswith(LOCAL_SPARK):
        # A file's URL has a third slash before a drive.
        return re.sub(f"^/(?={_DRIVE})", "", source.removeprefix(LOCAL_SPARK)) or None
    return None if "://" in source else source


def check_settings(source: str, vocabulary: str | None, schemas: Schemas) -> None:
    """A setting that went unused would leave the study reading other tables than were meant."""
    if files_of(source) is None and vocabulary is not None:
        raise InputError("A database holds its own vocabulary. Set vocabulary_schema instead.")
    if files_of(source) is not None and schemas != OWN_SCHEMA:
        raise InputError(
            "cdm_schema, vocabulary_schema and scratch_schema are for a database server, and this "
            "CDM is in files. Take them out of the site file."
        )

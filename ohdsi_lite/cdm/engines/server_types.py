"""SQL that gives a server's column the CDM's type, and finds the values that it would change."""

from dataclasses import dataclass
from typing import Literal

from ohdsi_lite.cdm.engines.contract import Dialect
from ohdsi_lite.cdm.files.conversion import without_missing_words
from ohdsi_lite.cdm.schema import SqlType, column_type

Kind = Literal["integer", "decimal", "float", "double", "time", "text"]

# Anything else is read as its text.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("int2", "int4", "int8", "tinyint", "smallint", "int", "bigint"), "integer"),
    **dict.fromkeys(("numeric", "decimal"), "decimal"),
    **dict.fromkeys(("float4", "float"), "float"),
    **dict.fromkeys(("float8", "double"), "double"),
    **dict.fromkeys(("date", "timestamp", "timestamptz", "timestamp_ntz"), "time"),
}
_EXACT_BELOW = {"decimal": 2**63, "float": 2**24, "double": 2**53}
_PATTERNS: dict[SqlType, str] = {
    "BIGINT": "^-?[0-9]{1,19}$",
    "DOUBLE": "^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)?$",
    "DATE": "^([0-9]{4}-[0-9]{2}-[0-9]{2}([ T].*)?|[0-9]{8})$",
    "TIMESTAMP": "^[0-9]{4}-[0-9]{2}-[0-9]{2}([ T].*)?$",
}
_NAMES = {
    "postgres": {"DOUBLE": "DOUBLE PRECISION", "VARCHAR": "TEXT"},
    "spark": {"TIMESTAMP": "TIMESTAMP_NTZ", "VARCHAR": "STRING"},
}


@dataclass(frozen=True)
class Conversion:
    value: str
    text: str = ""
    is_bad: str | None = None


def missing(wanted: SqlType, dialect: Dialect) -> Conversion:
    return Conversion(_cast("NULL", wanted, dialect))


def conversion(column: str, found: str, name: str, dialect: Dialect) -> Conversion:
    """`found` is the server's name for the column's type, and `name` the CDM's for the column."""
    wanted = column_type(name)
    kind = _KINDS.get(found.partition("(")[0], "text")
    text = f"nullif(trim({_cast(column, 'VARCHAR', dialect)}), '')"
    if kind == "text":
        text = without_missing_words(text, name, "\\\\" if dialect == "spark" else "\\")
    plain = _cast(column, wanted, dialect)
    match wanted, kind:
        case "VARCHAR", _:  # Text sorts by its bytes, as on the other engines.
            return Conversion(f'{text} COLLATE "C"' if dialect == "postgres" else text)
        case "BIGINT", "integer":  # A cast would hide PostgreSQL's statistics from its planner.
            return Conversion(column if dialect == "postgres" else plain)
        case "BIGINT", "decimal" | "float" | "double":
            inexact = f"CASE WHEN abs({column}) < {_EXACT_BELOW[kind]}"
            inexact += f" THEN {column} <> floor({column}) ELSE {column} IS NOT NULL END"
            return Conversion(plain, text, inexact)
        case ("DOUBLE", "integer" | "decimal" | "float" | "double") | (
            "DATE" | "TIMESTAMP",
            "time",
        ):
            return Conversion(plain)
    parsed = text
    if wanted == "DATE":
        digits = f"replace({text}, '-', '')"
        parts = (f"substr({digits}, {start}, {size})" for start, size in ((1, 4), (5, 2), (7, 2)))
        parsed = " || '-' || ".join(parts)
    mismatch = "!~" if dialect == "postgres" else "NOT RLIKE"
    is_bad = f"{text} {mismatch} '{_PATTERNS[wanted]}'"
    return Conversion(_cast(parsed, wanted, dialect), text, is_bad)


def _cast(value: str, wanted: SqlType, dialect: Dialect) -> str:
    return f"CAST({value} AS {_NAMES[dialect].get(wanted, wanted)})"

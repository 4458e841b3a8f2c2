"""A cohort that a user wrote as SQL.

Study packages carry it to other sites, so only listed constructs pass, and what runs is written
anew from the tree that was checked. The list holds what all our databases compute alike.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from ohdsi_lite.cdm.engines.portable import traps
from ohdsi_lite.cdm.schema import cdm_columns
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import sql_advice
from ohdsi_lite.io.parse import ROUNDED_ID, has_lost_digits

MAX_CHARACTERS = 200_000
NEEDED, END = ("subject_id", "cohort_start_date"), "cohort_end_date"

_ALLOWED = {
    *(exp.Select, exp.With, exp.CTE, exp.Subquery, exp.Union, exp.Except, exp.Intersect),
    *(exp.From, exp.Join, exp.Where, exp.Group, exp.Having, exp.Qualify, exp.Order, exp.Ordered),
    *(exp.Table, exp.TableAlias, exp.Alias, exp.Column, exp.Identifier, exp.Star, exp.Distinct),
    *(exp.Literal, exp.Null, exp.Boolean, exp.Paren, exp.Tuple, exp.Var, exp.Interval),
    *(exp.And, exp.Or, exp.Not, exp.In, exp.Between, exp.Is, exp.Exists, exp.Like, exp.Case),
    *(exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ, exp.If),
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg, exp.Cast, exp.DataType),
    *(exp.Count, exp.Min, exp.Max, exp.Sum, exp.Avg, exp.Filter, exp.Window, exp.WindowSpec),
    *(exp.RowNumber, exp.Rank, exp.DenseRank, exp.Lag, exp.Lead, exp.FirstValue, exp.LastValue),
    *(exp.Coalesce, exp.Nullif, exp.Least, exp.Greatest, exp.Abs, exp.Floor, exp.Ceil, exp.Ln),
    *(exp.Year, exp.Month, exp.Day, exp.DateDiff, exp.DateFromParts, exp.LastDay, exp.Extract),
    *(exp.Lower, exp.Upper, exp.Length, exp.Substring, exp.Trim, exp.DPipe),
}
_TYPES = ("INT", "BIGINT", "DOUBLE", "DATE", "TEXT", "VARCHAR", "BOOLEAN")
_UNITS = ("DAY", "DAYS", "MONTH", "MONTHS", "YEAR", "YEARS")
_CTE_PREFIX = "query_"

# The parser logs a statement that it does not know, and our fault says more.
logging.getLogger("sqlglot").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class CohortQuery:
    select: str
    has_end: bool
    tables: frozenset[str]
    columns: frozenset[str]


@lru_cache(maxsize=256)
def parse_query(text: str) -> CohortQuery:
    try:
        return _checked(text)
    except SqlglotError:  # The parser lets some broken text pass, and then cannot read its own.
        raise InputError("The query cannot be parsed. Look for a missing word.") from None
    except RecursionError:
        raise InputError("The query is nested too deeply. Simplify it.") from None


def _checked(text: str) -> CohortQuery:
    tree = _one_select(text)
    written = tree.sql("duckdb", comments=False)
    ctes = {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
    faults = [fault for node in tree.walk() for fault in _faults(node, ctes)]
    faults += [f"The query would not run alike on every engine: {trap}." for trap in traps(written)]
    given = [name.lower() for name in tree.named_selects]
    if not set(NEEDED) <= set(given) or len(set(given)) < len(given) or "*" in given:
        faults.append(
            f"The query must give {' and '.join(NEEDED)}, and may give {END}. "
            "Name each of them once in the last SELECT, without *."
        )
    if faults:
        first, *others = dict.fromkeys(faults)
        raise InputError([first + sql_advice(text), *others])
    _set_apart(tree, ctes - cdm_columns().keys())
    return CohortQuery(
        select=tree.sql("duckdb", comments=False, normalize=True),
        has_end=END in given,
        tables=frozenset({each.name for each in tree.find_all(exp.Table)} & cdm_columns().keys()),
        columns=frozenset(each.name for each in tree.find_all(exp.Column)),
    )


def _one_select(text: str) -> exp.Query:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The query is over the limit of {MAX_CHARACTERS:,} characters.")
    advice = "Write one SELECT in DuckDB's dialect, with bare table names such as person."
    advice += sql_advice(text)
    try:
        trees = sqlglot.parse(text, read="duckdb")
    except (SqlglotError, RecursionError) as error:
        details = getattr(error, "errors", None)
        where = f" at line {details[0]['line']}" if details else ""
        raise InputError(f"The query cannot be parsed{where}. {advice}") from None
    statements = [tree for tree in trees if tree and not isinstance(tree, exp.Semicolon)]
    if not statements:
        raise InputError(f"The query is empty. {advice}")
    if len(statements) != 1 or not isinstance(statements[0], exp.Query):
        raise InputError(f"The CDM is only read. {advice}")
    return statements[0]


def _faults(node: exp.Expr, ctes: set[str]) -> Iterator[str]:
    if isinstance(node, exp.Table):
        name = ".".join(part.name for part in node.parts).lower()
        if name not in ctes and name not in cdm_columns():
            shown = node.sql("duckdb", comments=False)[:80]
            yield f"The query may read only the CDM's tables, by bare name, and not {shown}."
    elif isinstance(node, exp.Literal) and has_lost_digits(node.name) and _meets_an_id(node):
        yield f"The query's {node.name} {ROUNDED_ID}."
    elif problem := _problem(node):
        yield f"The query may not use {problem}. The manual's page on cohorts lists what it may."


def _meets_an_id(literal: exp.Literal) -> bool:
    around = literal.find_ancestor(exp.Predicate, exp.Alias)
    names = around.find_all(exp.Identifier) if around else ()
    return any(re.search(r"_id(_\d)?$", name.name.lower()) for name in names)


def _problem(node: exp.Expr) -> str | None:
    match node:
        case exp.Identifier() if not re.fullmatch(r"[A-Za-z_]\w*", node.name, re.ASCII):
            return f"the name {node.name[:80]!r}"
        case exp.With() if node.args.get("recursive"):
            return "WITH RECURSIVE"
        case exp.Join() if node.method:
            return f"{node.method} JOIN"
        case exp.Union() if node.args.get("by_name"):
            return "UNION BY NAME"
        case exp.Group() if node.args.get("all"):
            return "GROUP BY ALL"
        case exp.Distinct() if node.args.get("on"):
            return "DISTINCT ON"
        case exp.Star() if any(node.args.values()):
            return "* with EXCLUDE, REPLACE or RENAME"
        case exp.DataType() if node.this.name not in _TYPES:
            return f"the type {node.sql('duckdb')}"
        case exp.Var() if node.name.upper() not in _UNITS:
            return f"the unit {node.name[:80]}"
    return None if type(node) in _ALLOWED else node.sql("duckdb", comments=False)[:80].strip()


def _set_apart(tree: exp.Query, ctes: set[str]) -> None:
    """Renames WITH queries, so that out of its scope no name can mean a system or scratch table."""
    for identifier in tree.find_all(exp.Identifier):
        identifier.set("this", identifier.name.lower())
    for table in tree.find_all(exp.Table):
        if table.name in ctes:
            table.set("alias", table.args.get("alias") or exp.TableAlias(this=table.this.copy()))
            table.this.set("this", _CTE_PREFIX + table.name)
    for cte in tree.find_all(exp.CTE):
        if cte.alias in ctes:
            cte.args["alias"].this.set("this", _CTE_PREFIX + cte.alias)

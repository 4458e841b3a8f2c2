"""Writes a query anew for a server: one of ours, or a user's own.

Ours are in the portable dialect, which is DuckDB's without the parts that translate wrongly.
"""

from collections.abc import Callable, Iterator, Mapping

import sqlglot
from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlglot.optimizer.scope import traverse_scope

from ohdsi_lite.cdm.connection import first_line
from ohdsi_lite.cdm.schema import column_type
from ohdsi_lite.errors import InputError

_FRACTIONS = (exp.Div, exp.Avg, exp.Ln, exp.Sqrt, exp.Pow, exp.Median)
_ADVICE: dict[type[exp.Expr], str] = {
    exp.Round: "round() breaks ties differently. Use floor(x + 0.5)",
    exp.Log: "log() has different bases. Use ln()",
    exp.ArgMin: "arg_min() breaks ties differently. Use row_number()",
    exp.ArgMax: "arg_max() breaks ties differently. Use row_number()",
    exp.TableSample: "A sample differs from run to run. Order by md5() instead",
    exp.Rand: "random() differs from run to run. Use md5()",
    exp.Concat: "concat() treats missing values differently. Use ||",
}

_ACTS = (exp.DML, exp.DDL, exp.Command, exp.Into, exp.Lock, exp.QueryTransform, exp.NextValueFor)


def translate(
    sql: str, dialect: str, mend: Callable[[exp.Expr], exp.Expr], relations: Mapping[str, str]
) -> str:
    """`relations` gives, in the engine's own SQL, what each bare table name stands for."""
    try:
        tree = normalize_identifiers(sqlglot.parse_one(sql, "duckdb"), "duckdb")
        if faults := list(_traps(tree)):
            raise InputError(f"The query would not run alike on every engine: {f}." for f in faults)
        for node in reversed(list(tree.walk())):  # Children first, so that they are not skipped.
            if (mended := mend(node)) is not node:
                node.replace(mended)
        _point_tables(tree, lambda table: relations[table.name])
        return tree.sql(dialect, identify=True, comments=False, unsupported_level=ErrorLevel.RAISE)
    except SqlglotError as error:
        problem = first_line(error)
        raise InputError(f"The query cannot be translated for {dialect}: {problem}") from error


def checked_select(sql: str, dialect: str, relations: Mapping[str, str]) -> str:
    """The query is written out anew, so that the server runs nothing that was not checked."""

    def relation_of(table: exp.Table) -> str:
        if table.db or not isinstance(table.this, exp.Identifier) or table.name not in relations:
            raise InputError(
                f"The query may read only the CDM's tables, by bare name: not {table.sql(dialect)}."
                f" The CDM has: {', '.join(sorted(relations))}."
            )
        return relations[table.name]

    try:
        statements = sqlglot.parse(sql, dialect)
        trees = [tree for tree in statements if tree and not isinstance(tree, exp.Semicolon)]
        if len(trees) != 1 or not isinstance(trees[0], exp.Query) or trees[0].find(*_ACTS):
            raise InputError("The CDM is only read. Give exactly one SELECT statement.")
        tree = normalize_identifiers(trees[0], dialect)
        # A function can change settings, write files or run programs, even inside a SELECT.
        for call in tree.find_all(exp.Func):
            if isinstance(call, exp.Anonymous) or isinstance(call.parent, exp.Dot):
                name = call.sql(dialect).partition("(")[0].lower()
                raise InputError(f"The query may call only standard functions, and not {name}().")
        _point_tables(tree, relation_of)
        return tree.sql(dialect, comments=False)
    except SqlglotError as error:
        raise InputError(f"The query cannot be read: {first_line(error)}") from error


def traps(sql: str) -> list[str]:
    """What in a query can give other rows on another engine, each with what to write instead."""
    return list(dict.fromkeys(_traps(sqlglot.parse_one(sql, "duckdb"))))


def _point_tables(tree: exp.Expr, relation_of: Callable[[exp.Table], str]) -> None:
    """Replaces each table, but no name from a WITH clause, and keeps its name as its alias."""
    named_queries = {
        id(table)
        for scope in traverse_scope(tree)
        for table in scope.tables
        if not table.db and table.name in scope.cte_sources
    }
    for table in list(tree.find_all(exp.Table)):
        if id(table) in named_queries:
            continue
        relation = relation_of(table)
        if not table.alias:
            table.set("alias", exp.TableAlias(this=table.this.copy()))
        table.set("this", exp.Var(this=relation))


def _traps(tree: exp.Expr) -> Iterator[str]:
    for node in tree.walk():
        if advice := _ADVICE.get(type(node)) or _trap(node):
            yield advice


def _trap(node: exp.Expr) -> str | None:
    match node:
        case exp.Join() if node.kind in ("ANTI", "SEMI") or node.method in ("ASOF", "POSITIONAL"):
            return f"{node.method or node.kind} JOIN is DuckDB's own. Use EXISTS or NOT EXISTS"
        case exp.DateDiff() if node.text("unit").upper() != "DAY":
            return "date_diff counts months and years differently. Use days, or year(b) - year(a)"
        case exp.Sub() if _is_date(node.this) and _is_date(node.expression):
            return "One date minus another is an interval on Spark. Use date_diff('day', a, b)"
        case exp.Interval() if not isinstance(node.this, exp.Literal):
            return "INTERVAL (n) DAY loses its number. Use n * INTERVAL 1 DAY"
        case exp.Cast() if node.to.is_type(*exp.DataType.INTEGER_TYPES) and _is_fraction(node.this):
            return "A cast to a whole number rounds differently. Use floor() inside it"
        case exp.DataType() if node.is_type("float"):
            return "FLOAT has different widths. Use DOUBLE"
        case exp.Anonymous() if node.name.lower() == "hash":
            return "hash() differs by engine. Use md5()"
        case exp.Table() if not isinstance(node.this, exp.Identifier):
            return "Table functions differ by engine. Read a table"
    return None


def _is_date(node: exp.Expr) -> bool:
    node = node.unnest()
    if isinstance(node, exp.Min | exp.Max | exp.Coalesce | exp.Least | exp.Greatest):
        return _is_date(node.this)
    if isinstance(node, exp.Cast):
        return node.to.is_type("date")
    return isinstance(node, exp.Column) and node.name.endswith("_date")


def _is_fraction(node: exp.Expr) -> bool:
    node = node.unnest()
    if isinstance(node, exp.Add | exp.Sub | exp.Mul):
        return _is_fraction(node.this) or _is_fraction(node.expression)
    if isinstance(node, exp.Column):
        return column_type(node.name) == "DOUBLE"
    return isinstance(node, _FRACTIONS) or (node.is_number and not node.is_int)

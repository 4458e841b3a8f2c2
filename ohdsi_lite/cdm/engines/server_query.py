"""Checks a user's SELECT for a server, which runs it with the rights of the user's account."""

from collections.abc import Mapping

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from ohdsi_lite.cdm.engines.contract import Dialect
from ohdsi_lite.cdm.engines.portable import point_tables
from ohdsi_lite.errors import InputError

_ACTS = (exp.DML, exp.DDL, exp.Command, exp.Into, exp.Lock, exp.QueryTransform, exp.NextValueFor)


def checked_select(sql: str, dialect: Dialect, relations: Mapping[str, str]) -> str:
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
        point_tables(tree, relation_of)
        return tree.sql(dialect, comments=False)
    except SqlglotError as error:
        problem = str(error).split("\n")[0]
        raise InputError(f"The query cannot be read: {problem}") from error

"""The adapter around duckcdm: ATLAS JSON goes in, and SELECTs in the portable dialect come out.

Circe's script creates, fills and empties tables. Here each of its steps becomes one SELECT, so
that nothing is written but scratch tables. Vetted JSON puts no text into the SQL, only numbers.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sqlglot
from duckcdm import circe, sqlrender
from sqlglot import exp

from ohdsi_lite.cdm.cohorts.atlas.expression import Json
from ohdsi_lite.errors import InputError

PREFIX = "atlas_"
COHORT = f"{PREFIX}cohort"

_SPELLINGS = (
    (r"--.*", ""),
    (r"@(cdm|vocabulary)_database_schema\.", ""),
    (r"#", PREFIX),
    (r"DATEADD\((day|d),", "days_added("),
    (r"DATEDIFF\((day|d),", "date_diff('day',"),
    (r"DATEFROMPARTS\(", "make_date("),
)
_HOUSEKEEPING = re.compile(r"(UPDATE STATISTICS|TRUNCATE|DROP|DELETE)\b", re.IGNORECASE)
_INTO = re.compile(rf"\binto\s+({PREFIX}\w+)(\s*\([\w\s,]+\))?")


@dataclass(frozen=True)
class Node:
    """What the compiler makes of a JSON object: its kind, and each key that it reads."""

    kind: str
    values: Mapping[str, Any]


def understood(expression: Json) -> Node:
    """The definition as the compiler reads it, after its coercions and with its defaults."""
    try:
        parsed = circe.CohortExpression.from_json(expression)
    except circe.CirceError as error:
        if unknown := re.search(r"type id '(.*)' as a subtype of (\w+)", str(error)):
            raise InputError(f"{unknown[1]} is no known kind of {unknown[2]}. Remove it.") from None
        raise _failure(error) from None
    node: Node = _node(parsed)
    return node


def _node(value: Any) -> Any:
    if isinstance(value, list):
        return [_node(each) for each in value]
    if hasattr(value, "double_value"):
        return value.v
    if not hasattr(value, "_all_fields"):
        return value
    fields = {key: _node(getattr(value, name)) for key, name, *_ in value._all_fields()}
    node = Node(type(value).__name__, fields)
    # Criteria and exit strategies are written inside an object that names their kind.
    return Node("Wrapper", {value.TYPE: node}) if hasattr(value, "TYPE") else node


def cohort_steps(expression: Json) -> dict[str, str]:
    """The SELECT for each scratch table, in order. The last is COHORT."""
    return dict(_cohort_steps(json.dumps(expression)))


@lru_cache(maxsize=64)
def _cohort_steps(expression: str) -> dict[str, str]:
    return dict(_selects(_respelt(sqlrender.render(circe_script(json.loads(expression))))))


def circe_script(expression: Json) -> str:
    try:
        script: str = circe.build_cohort_query(expression, target_table="#cohort", cohort_id=0)
    except circe.CirceError as error:
        raise _failure(error) from None
    return script


def concept_set_select(items: Sequence[Json]) -> str:
    """The column concept_id, of a set's members."""
    return _portable(_respelt(circe.build_concept_set_query({"items": list(items)})))


def _failure(error: Exception) -> InputError:
    problem = re.sub(r"^\w+Exception: ", "", str(error))
    return InputError(f"The definition cannot be compiled ({problem}). Export it from ATLAS again.")


def _respelt(script: str) -> str:
    for pattern, replacement in _SPELLINGS:
        script = re.sub(pattern, replacement, script)
    return script


def _selects(script: str) -> Iterator[tuple[str, str]]:
    for statement in map(str.strip, script.split(";")):
        if not statement or _HOUSEKEEPING.match(statement):
            continue
        if declared := re.fullmatch(r"(?is)create table (\w+) \((.*)\)", statement):
            names = [column.split()[0] for column in declared[2].split(",")]
            nulls = ", ".join(f"CAST(NULL AS BIGINT) AS {name}" for name in names)
            yield declared[1].lower(), f"SELECT {nulls} WHERE FALSE"
            continue
        [(table, columns)] = _INTO.findall(statement.lower())
        select = re.sub(r"(?i)^insert\s", "", re.sub(_INTO.pattern, "", statement, flags=re.I))
        if columns:
            select = f"SELECT * FROM ({select}) AS inserted{columns}"
        yield table, _portable(select)


def _portable(select: str) -> str:
    tree = sqlglot.parse_one(select, read="duckdb")
    for call in reversed(list(tree.find_all(exp.Anonymous))):
        if call.name == "days_added":
            days, date = call.expressions
            whole = exp.Cast(this=days, to=exp.DataType.build("INTEGER"))
            call.replace(exp.Paren(this=exp.Add(this=date, expression=whole)))
    for window in tree.find_all(exp.Window):
        _break_ties(window)
    return tree.sql("duckdb", normalize=True)


def _break_ties(window: exp.Window) -> None:
    """Circe leaves it to chance which of a day's events is first. The row's other values decide."""
    select, order = window.parent_select, window.args["order"]
    assert select is not None
    used = [*window.args.get("partition_by", []), *(each.this for each in order.expressions)]
    descending = bool(order.expressions[0].args.get("desc")) or None
    for column in select.expressions:
        value = column.unalias()
        if value not in used and not value.is_star and not value.find(exp.Window):
            order.append("expressions", exp.Ordered(this=value.copy(), desc=descending))

"""The adapter around duckcdm: ATLAS JSON goes in, and SELECTs in the portable dialect come out.

Circe's script creates, fills and empties tables. Here each of its steps becomes one SELECT, so
that nothing is written but scratch tables. Vetting refuses whatever the compiler would skip, round
or misread without saying so. Vetted JSON puts no text into the SQL, only numbers.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Any

import sqlglot
from duckcdm import circe
from sqlglot import exp

from ohdsi_lite.cdm.cohorts.atlas_expression import Json, objects
from ohdsi_lite.cdm.cohorts.atlas_forms import in_plain_form
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import depth_of
from ohdsi_lite.io.parse import ROUNDED_ID, Rounded, has_lost_digits

PREFIX = "atlas_"
COHORT = f"{PREFIX}cohort"
CODESETS = f"{PREFIX}codesets"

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

MAX_RULES = 50  # The rules that an event meets are summed as bits of a double.
MAX_DAYS = 1_000_000
MAX_NESTING = 40

_NO_TABLE = "it needs location_history, which CDM 5.3 and 5.4 do not have"
_NO_COLUMN = "CDM 5.3 and 5.4 have no such column"
# By kind, or by kind and key.
UNSUPPORTED = {
    "CustomEra": "as a criterion, the compiler ignores its gap and its nested criteria",
    "LocationRegion": _NO_TABLE,
    "TextFilter": "text is not matched in the same way by every database",
    "DrugExposure.OccurrenceEndDate": "the compiler would test the start date in its place",
    "DrugExposure.EffectiveDrugDose": "the compiler ignores it",
    "DrugExposure.DoseUnit": _NO_COLUMN,
    "DrugExposure.DoseUnitCS": _NO_COLUMN,
    "Death.DateAdjustment": "the compiler ignores part of it",
    "Specimen.DateAdjustment": "the compiler ignores it",
    "VisitDetail.Age": "the compiler would take the age at the visit's end",
    "VisitDetail.PlaceOfServiceLocation": _NO_TABLE,
    "VisitOccurrence.PlaceOfServiceLocation": _NO_TABLE,
}
_REQUIRED = {
    "CohortExpression": ("PrimaryCriteria",),
    "PrimaryCriteria": ("CriteriaList", "ObservationWindow"),
    "ConceptSet": ("id", "expression"),
    "ConceptSetExpression": ("items",),
    "ConceptSetItem": ("concept",),
    "Concept": ("CONCEPT_ID",),
    "InclusionRule": ("expression",),
    "CriteriaGroup": ("Type",),
    "CorelatedCriteria": ("Criteria", "StartWindow", "Occurrence"),
    "Occurrence": ("Type", "Count"),
    "Window": ("Start", "End"),
    "Endpoint": ("Coeff",),
    "ResultLimit": ("Type",),
    "NumericRange": ("Value", "Op"),
    "DateRange": ("Value", "Op"),
    "CustomEraStrategy": ("DrugCodesetId",),
}
_OPERATORS = ("lt", "lte", "eq", "!eq", "gt", "gte", "bt", "!bt")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "CriteriaGroup.Type": ("ALL", "ANY", "AT_LEAST", "AT_MOST"),
    "ResultLimit.Type": ("All", "First", "Last"),
    "Occurrence.Type": (0, 1, 2),
    "Endpoint.Coeff": (-1, 1),
    "NumericRange.Op": _OPERATORS,
    "DateRange.Op": _OPERATORS,
}
_DAY_KEYS = ("Days", "Offset", "EraPad", "DaysSupplyOverride")
# The compiler keeps four decimals of these ranges, and none of the others.
_FRACTIONAL = re.compile(
    r".*\.(ValueAsNumber|DoseValue|Range\w+|(DrugExposure|Specimen)\.Quantity)\.\w+"
)
_NAMES_A_SET = re.compile(r"\w*(CodesetId|Concept)")


@dataclass(frozen=True)
class Node:
    """What the compiler makes of a JSON object: its kind, and each key that it reads."""

    kind: str
    values: Mapping[str, Any]


def understood(expression: Json) -> Node:
    """The definition as the compiler reads it, after its coercions and with its defaults."""
    node: Node = _node(circe.CohortExpression.from_json(expression))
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


@lru_cache(maxsize=2048)
def _cohort_steps(expression: str) -> dict[str, str]:
    from duckcdm import sqlrender  # slow to import

    return dict(_selects(_respelt(sqlrender.render(circe_script(json.loads(expression))))))


def circe_script(expression: Json) -> str:
    try:
        script: str = circe.build_cohort_query(expression, target_table="#cohort", cohort_id=0)
    except circe.CirceError as error:
        raise _failure(error) from None
    return script


def concept_set_select(items: Sequence[Json]) -> str:
    """The column concept_id, of a set's members."""
    return _concept_set_select(json.dumps({"items": list(items)}))


@lru_cache(maxsize=2048)
def _concept_set_select(concept_set: str) -> str:
    return _portable(_respelt(circe.build_concept_set_query(json.loads(concept_set))))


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


def vetted(expression: Json) -> Json:
    """The definition without its nulls and with plain types, or else all its faults."""
    if depth_of(expression) > MAX_NESTING:
        raise InputError(f"The definition is nested over {MAX_NESTING} deep. Simplify it.")
    given = in_plain_form(expression)
    vetter = _Vetter()
    plain: Json = vetter.plain(given, understood(given), "")
    if faults := vetter.faults or list(_whole_faults(plain)):
        raise InputError(faults)
    circe_script(plain)  # The compiler has faults of its own to raise.
    return plain


def vetted_items(concept_set: Json) -> list[Json]:
    """The items of a concept set's expression."""
    entry: Json = {"CriteriaList": [{"Death": {}}], "ObservationWindow": {}}
    holder = {"PrimaryCriteria": entry, "ConceptSets": [{"id": 0, "expression": concept_set}]}
    try:
        items: list[Json] = vetted(holder)["ConceptSets"][0]["expression"]["items"]
    except InputError as error:
        place = "ConceptSets[1].expression."
        raise InputError(fault.removeprefix(place) for fault in error.faults) from None
    return items


class _Vetter:
    """Walks the JSON beside the compiler's reading of it."""

    def __init__(self) -> None:
        self.faults: list[str] = []

    def plain(self, given: Any, read: Any, path: str) -> Any:
        if isinstance(read, Node):
            return self._object(given, read, path)
        if isinstance(read, list):
            pairs = enumerate(zip(given, read, strict=True), 1)
            return [self.plain(*pair, f"{path}[{number}]") for number, pair in pairs]
        if read is None:
            self._fault(path, "is empty. Fill it in, or remove it")
        elif isinstance(given, float) and given != read:
            self._fault(path, f"must be a whole number, not {given}")
        return read

    def _object(self, given: Json, node: Node, path: str) -> Json:
        if reason := UNSUPPORTED.get(node.kind):
            self._refuse(path, reason)
            return {}
        plain = {}
        for key, value in given.items():
            place = f"{path}.{key}"
            if key not in node.values:
                if node.kind != "Concept":  # A concept's other keys only describe it.
                    self._fault(place, "is an unknown key, which would be ignored. Remove it")
            elif (reason := UNSUPPORTED.get(f"{node.kind}.{key}")) and value != []:
                self._refuse(place, reason)
            elif key == "CONCEPT_ID" and _is_rounded(value):
                plain[key] = node.values[key]
                self._fault(place, ROUNDED_ID)
            elif value != "" or node.values[key] is not None:  # ATLAS saves a cleared box as "".
                plain[key] = _as_spelt(node.kind, key, self.plain(value, node.values[key], place))
                if problem := _value_problem(node.kind, key, plain[key], place):
                    self._fault(place, problem)
        for key in _required_keys(node.kind, plain):
            if key not in plain:
                self._fault(f"{path}.{key}", "is missing. Export the definition from ATLAS again")
        if node.kind == "CorelatedCriteria" and _counts_a_lost_column(plain):
            self._refuse(f"{path}.Occurrence", "nested criteria lose the column that it counts")
        return plain

    def _refuse(self, path: str, reason: str) -> None:
        self._fault(path, f"is not supported: {reason}. Remove it, or write the cohort as sql")

    def _fault(self, path: str, problem: str) -> None:
        self.faults.append(f"{path.lstrip('.')} {problem}.")


def _as_spelt(kind: str, key: str, value: Any) -> Any:
    """A choice, such as "ALL" for "All", in the letters that ATLAS uses."""
    choices = _CHOICES.get(f"{kind}.{key}", ())
    return next((each for each in choices if str(each).lower() == str(value).lower()), value)


def _is_rounded(value: Any) -> bool:
    return isinstance(value, Rounded) or (isinstance(value, str) and has_lost_digits(value.strip()))


def _required_keys(kind: str, given: Json) -> Iterator[str]:
    yield from _REQUIRED.get(kind, ())
    if given.get("Op") in ("bt", "!bt"):
        yield "Extent"
    if given.get("Type") in ("AT_LEAST", "AT_MOST"):
        yield "Count"


def _value_problem(kind: str, key: str, value: Any, path: str) -> str | None:
    if value is None:
        return None
    if (choices := _CHOICES.get(f"{kind}.{key}")) and value not in choices:
        return f"must be one of {', '.join(map(str, choices))}, not {value!r}"
    if kind in ("DateRange", "Period") and key != "Op" and not _is_date(value):
        return f"must be a date such as 2015-12-31, not {value!r}"
    if kind == "NumericRange" and key != "Op":
        digits, limit = (4, 1e15) if _FRACTIONAL.fullmatch(path) else (0, 2**31)
        if not math.isfinite(value) or abs(value) >= limit or round(value, digits) != value:
            return f"would be changed from {value}: it may have {digits} decimals. Round it"
    if key.endswith(_DAY_KEYS) and isinstance(value, int) and abs(value) > MAX_DAYS:
        return f"is over the limit of {MAX_DAYS:,} days"
    if key == "CONCEPT_ID" and not 0 <= value < 2**31:
        return f"must be a concept id, not {value}"
    return None


def _is_date(text: str) -> bool:
    parts = re.fullmatch(r"(\d{4})-(\d\d?)-(\d\d?)", text, re.ASCII)
    try:
        return bool(parts and date(*map(int, parts.groups())))
    except ValueError:
        return False


def _counts_a_lost_column(correlated: Json) -> bool:
    counted = correlated.get("Occurrence", {})
    kept = ("START_DATE", "END_DATE", "VISIT_ID")
    if not counted.get("IsDistinct") or counted.get("CountColumn") in kept:
        return False
    groups = [
        each.get("CorrelatedCriteria", {}) for each in correlated.get("Criteria", {}).values()
    ]
    return any(value for group in groups for value in group.values() if isinstance(value, list))


def _whole_faults(expression: Json) -> Iterator[str]:
    if not expression["PrimaryCriteria"]["CriteriaList"]:
        yield "PrimaryCriteria has no entry event. Add one."
    if len(expression.get("InclusionRules", [])) > MAX_RULES:
        yield f"InclusionRules has over {MAX_RULES} rules. Join some of them into one."
    sets = [each["id"] for each in expression.get("ConceptSets", [])]
    if len(set(sets)) < len(sets):
        yield "ConceptSets uses an id twice. Export the definition from ATLAS again."
    for kind, each in objects(expression):
        for key, value in each.items():
            if _NAMES_A_SET.fullmatch(key) and isinstance(value, int) and value not in sets:
                yield f"{kind}.{key} names concept set {value}, which is not there. Add it."

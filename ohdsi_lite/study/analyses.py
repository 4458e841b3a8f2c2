"""The `[analyses.*]` tables of a study file, with what each inherits through `same_as`."""

from typing import Any

from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.faults import suggest, validated
from ohdsi_lite.study.model import MAX_ANALYSES


def parse_analyses(tables: dict[str, Any], faults: list[str]) -> dict[str, AnalysisSettings]:
    """The sound analyses. The faults of the others are added to `faults`."""
    sound = {}
    for name in tables if len(tables) <= MAX_ANALYSES else ():
        try:
            table = _with_inherited(name, tables, ())
        except InputError as error:
            faults += error.faults
            continue
        found: list[str] = []
        if settings := validated(DESIGNS[table["design"]].settings, table, "", found):
            sound[name] = settings
        for fault in found:
            key = fault.partition(":")[0].partition(".")[0]
            inherited = key in table and key not in tables[name]
            if not (inherited and any(known.endswith(fault) for known in faults)):
                faults.append(f"analyses.{name}{'.' * bool(key)}{fault}")
    return sound


def keep_analyses(raw: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The study file with only these analyses, or designs, each standing alone."""
    tables = raw["analyses"] if isinstance(raw.get("analyses"), dict) else {}
    if len(tables) > MAX_ANALYSES:
        return raw
    whole = {name: _with_inherited(name, tables, ()) for name in tables}
    known = [*whole, *dict.fromkeys(table["design"] for table in whole.values())]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"--analysis: there is no {n!r}. {suggest(n, known)}" for n in unknown)
    kept = {name: t for name, t in whole.items() if name in names or t["design"] in names}
    return raw | {"analyses": kept}


def _with_inherited(name: str, analyses: dict[str, Any], heirs: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(analyses[name], dict):
        raise InputError(f"analyses.{name}: write a table, headed [analyses.NAME].")
    own = dict(analyses[name])
    parent, inherited = own.pop("same_as", None), {}
    if parent is not None:
        if not isinstance(parent, str) or parent not in analyses:
            advice = suggest(str(parent), [other for other in analyses if other != name])
            raise InputError(f"analyses.{name}.same_as: there is no analysis {parent!r}. {advice}")
        if parent in (*heirs, name):
            raise InputError(f"analyses.{name}.same_as: it goes round in a circle. Remove one.")
        inherited = _with_inherited(parent, analyses, (*heirs, name))
    design = own.get("design", inherited.get("design"))
    if not isinstance(design, str) or design not in DESIGNS:
        problem = "missing." if design is None else f"there is no design {design!r}."
        raise InputError(f"analyses.{name}.design: {problem} {suggest(str(design), DESIGNS)}")
    known = DESIGNS[design].settings.model_fields
    shared = {key: value for key, value in inherited.items() if key in known and key != "primary"}
    return _merged(shared, own) | {"design": design}


def _merged(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, unless they name different methods."""
    if "method" in own and own["method"] != inherited.get("method"):
        return own
    both_tables = {
        key: _merged(inherited[key], value)
        for key, value in own.items()
        if isinstance(value, dict) and isinstance(inherited.get(key), dict)
    }
    return inherited | own | both_tables

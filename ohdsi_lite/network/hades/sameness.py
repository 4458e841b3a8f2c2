"""Whether results folders are of one specification, going by the definitions that they hold."""

import json
import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ohdsi_lite.io.zips import damaged
from ohdsi_lite.network.hades.folder import ResultsFolder
from ohdsi_lite.network.hades.model import CASE_SERIES, COMPARING, COMPARISON, MODULES
from ohdsi_lite.store.tables import records

Parts = dict[str, Any]
# These change no result, and R may write them anew.
_IGNORED = {"description", "threads", "noiseLevel", "packageVersion"}
_SUBSET_DEFAULTS = {"ageMax": 99999, "subsetAnchor": "cohortStart"}


def definitions(folder: ResultsFolder) -> Parts:
    """Each thing that the folder defines, by its name in words. A site may leave out a module."""
    parts: Parts = {}
    for module in MODULES:
        if len(analyses := folder.rows(f"{module.prefix}_analysis")):
            parts[f"the list of {module.method} analyses"] = sorted(analyses.analysis_id.tolist())
            for row in analyses.itertuples():
                name = f"{module.noun} {row.analysis_id}"
                parts[name] = plain(parsed(row.definition, name))
    parts |= _questions(folder)
    for row in folder.rows("cg_cohort_definition").itertuples():
        name = f"cohort {row.cohort_definition_id}"
        if pd.notna(row.subset_definition_id):
            parts[name] = {"subset": int(row.subset_definition_id), "of": _whole(row.subset_parent)}
        elif isinstance(row.json, str):
            parts[name] = plain(parsed(row.json, name))
    for row in folder.rows("cg_cohort_subset_definition").itertuples():
        name = f"subset {row.subset_definition_id}"
        parts[name] = _without_defaults(plain(parsed(row.json, name).get("subsetOperators")))
    for row in folder.rows("cg_cohort_definition_neg_ctrl").itertuples():
        parts[f"negative control {row.cohort_id}"] = _whole(row.outcome_concept_id)
    for table, key in (("ci_outcome_def", "outcome_id"), ("ci_tar_def", "tar_id")):
        for each in records(folder.rows(table).drop(columns="outcome_name", errors="ignore")):
            parts[f"incidence's {key} {each[key]}"] = {k: v for k, v in each.items() if v}
    return parts


def _questions(folder: ResultsFolder) -> Iterator[tuple[str, dict[str, bool]]]:
    """Controls are left out: a site lacks the positive ones that it could not make."""
    pairs = folder.rows("cm_target_comparator_outcome").merge(
        folder.rows("cm_target_comparator"), on=COMPARISON
    )
    sets = folder.rows("sccs_exposure").merge(
        folder.rows("sccs_exposures_outcome_set"), on=CASE_SERIES.key[1]
    )
    for module, rows, roles in (
        (COMPARING, pairs, ["target_id", "comparator_id", "nesting_cohort_id", "outcome_id"]),
        (CASE_SERIES, sets, ["era_id", "nesting_cohort_id", "outcome_id"]),
    ):
        asked = rows.loc[~(rows.true_effect_size > 0), roles].to_dict("records")
        words = (", ".join(f"{k} {v}" for k, v in row.items() if pd.notna(v)) for row in asked)
        if len(rows):
            yield f"the list of {module.method} questions", dict.fromkeys(sorted(words), True)


def difference(one: Parts, other: Parts) -> str | None:
    """The first, in words, among the things that both define."""
    for name in one:
        if name in other and (found := _first_difference(one[name], other[name], ())):
            place, *values = found
            where = f" at {'.'.join(place)!r:.160}" if place else ""
            shown = ["nothing" if each is None else f"{json.dumps(each):.60}" for each in values]
            return f"{name} differs{where}: {shown[0]} against {shown[1]}"
    return None


def _first_difference(
    one: Any, other: Any, place: tuple[str, ...]
) -> tuple[tuple[str, ...], Any, Any] | None:
    if one == other:
        return None
    inner = []
    if isinstance(one, dict) and isinstance(other, dict):
        inner = [(key, one.get(key), other.get(key)) for key in one | other]
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        inner = [(str(n), *pair) for n, pair in enumerate(zip(one, other, strict=True), 1)]
    found = (_first_difference(first, second, (*place, key)) for key, first, second in inner)
    return next(filter(None, found), (place, one, other))


def parsed(text: object, name: str) -> dict[str, Any]:
    try:
        found = json.loads(str(text))
        plain(found)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise damaged(f"the definition of {name} is not a JSON object")
    return found


def plain(value: Any) -> Any:
    """JSON without what R changes when it reads a file and writes it again."""
    if isinstance(value, dict):
        kept = {
            key: plain(each)
            for key, each in sorted(value.items())
            if key not in _IGNORED and (key == "attr_fun" or not key.startswith("attr_"))
        }
        return {key: each for key, each in kept.items() if each is not None} or None
    if isinstance(value, list):
        items = [plain(each) for each in value]
        return items[0] if len(items) == 1 else items or None
    if isinstance(value, str):
        try:
            value = int(value) if value.strip().isdecimal() else float(value)
        except ValueError:
            return None if value in ("", "NA") else value
    if isinstance(value, float) and not value.is_integer():
        rounded = round(value, 4) if abs(value) > 0.1 else float(f"{value:.4g}")
        return rounded if math.isfinite(value) else str(value)
    return value


def _without_defaults(value: Any) -> Any:
    """CohortGenerator fills in a subset's settings, and each version has more of them."""
    if isinstance(value, list):
        return [_without_defaults(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_defaults(each)
        for key, each in value.items()
        if each and key != "name" and each != _SUBSET_DEFAULTS.get(key)
    }


def _whole(value: Any) -> int | None:
    return None if pd.isna(value) else int(value)

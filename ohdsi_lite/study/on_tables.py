"""A study without [cohorts] is for plain tables: its names are values of exposure and outcome."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.controls.lists import read_outcome_controls
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.settings import suggest
from ohdsi_lite.io.table import read_table
from ohdsi_lite.study.model import Study

_OF_TABLES = ("columns", "exclude_columns", "categories", "trusted")
_OF_BOTH = ("exclude_ids", "only_ids")
_NEEDS_CDM = "it needs a CDM, and this study is for plain tables. Remove it"


def is_for_tables(raw: Mapping[str, Any]) -> bool:
    """Its [cohorts] may still label or rename what the tables hold."""
    cohorts = raw.get("cohorts", {})
    if "benchmark" in raw or not isinstance(cohorts, dict):
        return False
    if "cohorts" not in raw:
        return bool(raw.get("questions") or raw.get("incidence"))
    tables = [each for each in cohorts.values() if isinstance(each, dict)]
    if any(each.keys() & {"exposure", "outcome"} for each in tables):
        return True
    return bool(tables and raw.get("questions")) and all(each.get("death") for each in tables)


def with_cohorts(raw: dict[str, Any], folder: Path, faults: list[str]) -> dict[str, Any]:
    """With a cohort for each name. A value that is a number may be written as one."""
    raw, kinds = deepcopy(raw), dict[str, str]()

    def note(table: Any, key: str, kind: str) -> None:
        if not isinstance(table, dict) or key not in table:
            return
        if key == "negative_outcomes" and isinstance(table[key], str):
            try:
                table[key] = _control_names(folder / table[key].replace("\\", "/"))
            except InputError as error:
                faults.extend(f"{key}: {fault}" for fault in error.faults)
                table[key] = []
        given = table[key]
        names = [str(x) if isinstance(x, int) else x for x in (_list(given) or [given])]
        table[key] = (names if given else []) if isinstance(given, list) else names[0]
        for name in (x.get("cohort") if isinstance(x, dict) else x for x in names):
            if isinstance(name, str) and name:
                kinds.setdefault(name, kind)

    rates = _values(raw.get("incidence"))
    for tables, keys, kind in (
        (_list(raw.get("questions")), ("target", "comparator", "exposures"), "exposure"),
        (rates, ("targets",), "exposure"),
        (_list(raw.get("questions")), ("outcomes", "negative_outcomes", "nesting"), "outcome"),
        ([raw.get("controls"), *rates], ("negative_outcomes", "outcomes"), "outcome"),
    ):
        for table in tables:
            for key in keys:
                note(table, key, kind)
    own = raw.get("cohorts", {})
    return raw | {"cohorts": own | {n: {kind: n} for n, kind in kinds.items() if n not in own}}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _values(table: Any) -> list[Any]:
    return list(table.values()) if isinstance(table, dict) else []


def _control_names(path: Path) -> list[str] | list[int]:
    """From a column outcome, or else from a list of concepts as for a CDM."""
    table = read_table(path, {}, {"outcome": [], "decision": []})
    if "outcome" not in table or "decision" in table:
        return read_outcome_controls(path)
    return [name for name in table.text("outcome") if name]


def for_tables(analyses: Mapping[str, AnalysisSettings]) -> dict[str, AnalysisSettings]:
    """Nobody's own score is a covariate, and an extract of new users has had its washout."""
    supplied = [column for each in analyses.values() for column in each.supplied_columns]
    changed = {}
    for name, settings in analyses.items():
        own = settings.covariates
        left_out = list(dict.fromkeys([*own.exclude_columns, *supplied]))
        lists = {"columns": own.columns or [], "exclude_columns": left_out}
        update: dict[str, Any] = {"covariates": own.model_copy(update=lists)}
        if DESIGNS[settings.design].needs_comparator:
            update |= {"washout_days": 0} if "washout_days" not in settings.model_fields_set else {}
        changed[name] = settings.model_copy(update=update)
    return changed


def source_faults(study: Study, analyses: Mapping[str, AnalysisSettings]) -> Iterator[str]:
    """Settings that the study's kind of data cannot honour. `analyses` are the sound ones."""
    plain = study.is_plain
    for name, settings in analyses.items():
        where = f"analyses.{name}"
        for key in _changed(settings.covariates):
            if plain and key not in (*_OF_TABLES, *_OF_BOTH):
                advice = ", and choose covariates with columns or exclude_columns"
                yield f"{where}.covariates.{key}: {_NEEDS_CDM}{advice}."
            elif not plain and key in _OF_TABLES:
                yield f"{where}.covariates.{key}: it is for plain tables, and not a CDM. Remove it."
        if plain:
            continue
        for column in settings.supplied_columns:
            yield f"{where}: a CDM has no column {column} of your own. Remove it, or use tables."
        own = settings.covariates.own_names
        for forced in (each for each in settings.forced_names if each not in own):
            yield (
                f"{where}.propensity.force: {forced!r} is none of the analysis's own covariates, "
                f"under values, age or cohorts. {suggest(forced, own)}"
            )
    if plain:
        yield from _cdm_parts(study)
        first, *others = [set(each.covariates.categories) for each in analyses.values()] or [set()]
        if any(each != first for each in others):
            yield "covariates.categories: a column is read once, so give every analysis one list."
    else:
        for name, subgroup in study.subgroups.items():
            if str in (type(subgroup.covariate), type(subgroup.without_covariate)):
                yield f"subgroups.{name}: on a CDM, give the covariate's id, without quotes."


def _changed(settings: CovariateSettings) -> list[str]:
    usual = CovariateSettings()
    return [key for key, value in settings if value != getattr(usual, key)]


def _cdm_parts(study: Study) -> Iterator[str]:
    for name, cohort in study.cohorts.items():
        if not (cohort.is_plain or cohort.death):
            yield f"cohorts.{name}: {_NEEDS_CDM}, or name an exposure or an outcome."
    for name in {arm for each in study.questions for arm in each.arms} & study.cohorts.keys():
        if not study.cohorts[name].exposure:
            yield f"cohorts.{name}: a target or comparator must be an exposure of people."
    usual = type(study.controls)()
    for key in ("negative_exposures", "descendants", "tables", "occurrence", "outcome_set"):
        if getattr(study.controls, key) != getattr(usual, key):
            yield f"controls.{key}: {_NEEDS_CDM}."
    for key in ("exclude_covariates", "include_covariates"):
        if any(getattr(question, key) for question in study.questions):
            yield f"questions.{key}: {_NEEDS_CDM}, and use covariates.exclude_columns."
    yield from (
        f"{key}: {_NEEDS_CDM}, and use `ohdsi-lite {command}`."
        for key, command in (("predictions", "validate"), ("surveillance", "sequential"))
        if getattr(study, key)
    )
    interest = {
        study.cohorts[n].outcome for q in study.questions for n in q.outcomes if n in study.cohorts
    }
    for name in study.named_controls():
        if name in study.cohorts and (study.cohorts[name].outcome or "") in interest:
            yield f"negative_outcomes: {name} is an outcome of interest too. Remove it here."

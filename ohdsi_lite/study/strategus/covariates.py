"""FeatureExtraction's settings, and lists of covariates to balance, as a study file has them."""

import re
from typing import Any

from ohdsi_lite.cdm.covariates.catalogue import ANALYSIS_NAMES, DEFAULTS
from ohdsi_lite.io.settings import MAX_DAYS
from ohdsi_lite.study.strategus.block import Block
from ohdsi_lite.study.strategus.translation import Translation

Table = dict[str, Any]

_USUAL_BUILDER = "getDbDefaultCovariateData"
_COHORT_BUILDER = "getDbCohortBasedCovariatesData"
_USUAL_ANALYSES = sorted(each for group in DEFAULTS.values() for each in group)
_WINDOWS = {
    "longTermStartDays": ("long_term_days", 365),
    "mediumTermStartDays": ("medium_term_days", 180),
    "shortTermStartDays": ("short_term_days", 30),
    "endDays": ("gap_days", 0),
}


def covariates_table(extraction: Block, translation: Translation) -> Table:
    """The covariates of several settings are pooled, which takes equal windows and lists."""
    if not extraction.require("covariateSettings"):
        return {}
    analyses: set[int] = set()
    tables, cohorts = [], []
    for settings in extraction.blocks("covariateSettings"):
        builder = settings.text("attr_fun", _USUAL_BUILDER).rpartition(":")[2]
        if builder == _USUAL_BUILDER:
            analyses |= _flagged(settings)
            tables.append(_windows(settings) | _lists(settings))
        elif builder == _COHORT_BUILDER:
            cohorts += _from_cohorts(settings, translation)
        else:
            settings.refuse("attr_fun", f"covariates from the R function {builder[:80]}")
            settings.skip()
    if any(table != tables[0] for table in tables):
        extraction.refuse("covariateSettings", "settings that differ in their windows or lists")
    if tables and not (analyses or cohorts):
        extraction.refuse("covariateSettings", "settings with no covariate that it can build")
    chosen: Table = {"cohorts": cohorts} if cohorts else {}
    if (analyses or cohorts) and sorted(analyses) != _USUAL_ANALYSES:
        chosen["analyses"] = sorted(analyses)
    if cohorts and tables and (ids := tables[0].get("only_ids")):  # that list does not bind these
        numbers = {name: number for number, name in translation.names.items()}
        own = [1000 * numbers[each["cohort"]] + each["analysis"] for each in cohorts]
        tables[0]["only_ids"] = ids + own
    # HADES leaves out only what the comparison lists.
    return chosen | (tables[0] if tables else {}) | {"exclude_exposures": False}


def _from_cohorts(settings: Block, translation: Translation) -> list[Table]:
    settings.require("analysisId", "covariateCohorts")
    settings.skip("warnOnAnalysisIdOverlap")
    for key in ("temporal", "temporalSequence"):
        settings.only(key, False)
    if (end := settings.integer("endDay", 0)) > 0:
        settings.refuse("endDay", "covariates from after the index day")
    analysis_id, only = (
        settings.integer("analysisId", 150),
        settings.integers("includedCovariateIds"),
    )
    table = {
        "analysis": analysis_id,
        "days": min(-settings.integer("startDay", -365), MAX_DAYS),
        "gap_days": max(-end, 0),
        "count": settings.choice("valueType", ("binary", "count"), "binary") == "count",
    }
    names = []
    for row in settings.rows("covariateCohorts"):
        row.skip("cohortName")
        number = row.integer("cohortId", None) if row.require("cohortId") else None
        if number is not None and (not only or 1000 * number + analysis_id in only):
            names.append(translation.name(number, row, "cohortId"))
    return [{"cohort": name} | table for name in dict.fromkeys(names)]


def _flagged(settings: Block) -> set[int]:
    """A flag that is on, and is none of these, stays unread and so is refused."""
    if off := [key for key in settings.keys() if settings.raw[key] is False]:  # noqa: SIM118
        settings.skip(*off)
    return {number for number, name in ANALYSIS_NAMES.items() if settings.flag(name, False)}


def _windows(settings: Block) -> Table:
    table = {}
    for key, (ours, usual) in _WINDOWS.items():
        days = -settings.integer(key, -usual)
        if days < 0:
            settings.refuse(key, "covariates from after the index day")
        elif days != usual:
            table[ours] = min(days, MAX_DAYS)
    return table


def _lists(settings: Block) -> Table:
    """The flags are kept even with no list, since a comparison's own concepts follow them."""
    table: Table = {}
    for ours, listed, flag in (
        ("exclude", "excludedCovariateConceptIds", "addDescendantsToExclude"),
        ("only", "includedCovariateConceptIds", "addDescendantsToInclude"),
    ):
        # Concept 0 is never a covariate.
        if concepts := sorted(set(settings.integers(listed)) - {0}):
            table[ours] = concepts
        if not settings.flag(flag, False):
            table[f"{ours}_descendants"] = False
    if ids := settings.integers("includedCovariateIds"):
        table["only_ids"] = sorted(set(ids))
    return table


def filter_table(balance: Block) -> Table:
    """A `covariateFilter`: a list of covariate ids, or a table with a row for each heading."""
    key = "covariateFilter"
    given = balance.value(key)
    if not isinstance(given[0] if isinstance(given, list) else given, dict):
        return {"ids": ids} if (ids := balance.integers(key)) else {}
    analyses, ids = [], []
    for row in balance.rows(key):
        row.skip("label")
        analysis_id = row.integer("analysisId", None)
        words = re.findall(r"[^,;\s]+", ",".join(row.texts("covariateIds")))
        if words in ([], ["NA"]):
            analyses += [analysis_id] if row.require("analysisId") and analysis_id else []
        else:
            ids += Block({"covariateIds": words}, row.path, row.notes).integers("covariateIds")
    listed = {"analyses": analyses, "ids": ids}
    return {name: list(dict.fromkeys(values)) for name, values in listed.items() if values}

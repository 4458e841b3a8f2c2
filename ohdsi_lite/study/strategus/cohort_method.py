"""One analysis of the CohortMethod module, in the shape of version 5 or 6, as a study file's table.

Where our default is not HADES's behaviour, the table spells HADES's out.
"""

import math
from typing import Any

from ohdsi_lite.designs.settings import SEX_CONCEPTS, Moment
from ohdsi_lite.io.settings import MAX_DAYS
from ohdsi_lite.study.strategus.adjustment import adjustment_tables
from ohdsi_lite.study.strategus.block import Block
from ohdsi_lite.study.strategus.covariates import covariates_table, filter_table
from ohdsi_lite.study.strategus.translation import Translation

Table = dict[str, Any]

_TRUNCATE = "keep first, truncate to second"
_IN_BOTH = {
    "keep all": "keep_all",
    "remove all": "remove",
    "keep first": "keep_first",
    _TRUNCATE: "truncate",
}
_OLDEST = 150
# Version 6's way to say that generalizability is not judged.
_NO_LIMIT = 999


def translate_analysis(analysis: Block, module: Block, v6: bool, t: Translation) -> Table:
    """`module` is the block that says when the propensity model is refitted."""
    analysis.require("getDbCohortMethodDataArgs")
    extraction, population = analysis.block("getDbCohortMethodDataArgs"), _population(analysis, v6)
    table: Table = {"design": "cohort_method"} | _extraction(extraction, v6)
    if not v6 and (second := _second_pass(population)):
        table["second_pass"] = second
    table |= _prior_outcomes(population) | _time_at_risk(population, v6)
    table["covariates"] = covariates_table(extraction, t) if extraction else {}
    table |= adjustment_tables(analysis, module, v6)
    table["balance"] = _balance(analysis)
    _warn_of_overlaps(population, table)
    return table


def limits_table(thresholds: Block, v6: bool) -> Table:
    """`cmDiagnosticThresholds`, with HADES's rules for balance and equipoise."""
    table: Table = {
        "max_mdrr": thresholds.number("mdrrThreshold", 10.0),
        "max_ease": thresholds.number("easeThreshold", 0.25),
        "max_sdm": thresholds.number("sdmThreshold", 0.1),
        "balance_rule": "plain",
        "min_equipoise": thresholds.number("equipoiseThreshold", 0.2),
        "equipoise_rule": "pooled",
    }
    if alpha := thresholds.number("sdmAlpha", None):
        table |= {"balance_rule": "beyond_limit", "balance_alpha": alpha}
    change = thresholds.number("generalizabilitySdmThreshold", _NO_LIMIT if v6 else 1.0)
    if change < _NO_LIMIT:
        table["max_generalizability_sdm"] = change
    thresholds.skip("attritionFractionThreshold")  # HADES no longer reads it
    if math.isinf(table["max_mdrr"]):
        thresholds.warn(
            "mdrrThreshold",
            "the limit of the minimum detectable ratio (MDRR) is infinite, so low power blinds "
            "only a question without events.",
        )
    return table


def outcome_overrides(outcome: Block, analysis: Block, v6: bool) -> Table:
    """Those of an outcome's own settings that would change this analysis's result."""
    population, table = _population(analysis, v6), dict[str, Any]()
    usual = _look_back(population, MAX_DAYS)
    own = _look_back(outcome, usual)
    if own != usual and population.flag("removeSubjectsWithPriorOutcome", True):
        table["prior_outcome_days"] = own
    window = _window(population)
    if (own_window := _window(outcome, *window)) != window:
        table["time_at_risk"] = {"start": str(own_window[0]), "end": str(own_window[1])}
    return table


def _population(analysis: Block, v6: bool) -> Block:
    return analysis.block("createStudyPopulationArgs" if v6 else "createStudyPopArgs")


def _duplicates(block: Block, default: str) -> str:
    key = "removeDuplicateSubjects"
    if isinstance(block.value(key), bool):  # as in old files
        return "remove" if block.flag(key, False) else "keep_all"
    return _IN_BOTH[block.choice(key, _IN_BOTH, default)]


def _extraction(block: Block, v6: bool) -> Table:
    rule = _duplicates(block, _TRUNCATE if v6 else "keep all")
    table: Table = {
        "in_both_cohorts": rule,
        # To keep the first, HADES keeps one entry of each person, even of one in a single cohort.
        "first_exposure_only": block.flag("firstExposureOnly", v6)
        or rule in ("keep_first", "truncate"),
        "washout_days": block.integer("washoutPeriod", 365 if v6 else 0),
        "common_period": block.flag("restrictToCommonPeriod", v6),
        "study_start": block.day("studyStartDate"),
        "study_end": block.day("studyEndDate"),
        "min_age": block.integer("minAge", None),
        "max_age": None if (age := block.integer("maxAge", _OLDEST)) >= _OLDEST else age,
        "max_entries": block.integer("maxCohortSize", 0) or None,
    }
    if sexes := set(block.integers("genderConceptIds")):
        table["sex"] = next((sex for sex, each in SEX_CONCEPTS.items() if {each} == sexes), None)
        if table["sex"] is None:
            block.refuse("genderConceptIds", "any list but of men alone, or of women alone")
    return {key: value for key, value in table.items() if value is not None}


def _second_pass(population: Block) -> Table:
    rule = _duplicates(population, "keep all")
    if rule == "truncate":
        population.refuse("removeDuplicateSubjects")
    table = {
        "first_exposure_only": population.flag("firstExposureOnly", False),
        "common_period": population.flag("restrictToCommonPeriod", False),
        "in_both_cohorts": {"keep_first": "earliest", "remove": "remove"}.get(rule),
        "washout_days": population.integer("washoutPeriod", 0),
    }
    return {key: value for key, value in table.items() if value}


def _look_back(block: Block, default: int) -> int:
    return min(block.integer("priorOutcomeLookback", default), MAX_DAYS)


def _prior_outcomes(population: Block) -> Table:
    days = _look_back(population, MAX_DAYS)
    if population.flag("removeSubjectsWithPriorOutcome", True):
        return {"prior_outcome_days": days} if days < MAX_DAYS else {}
    population.warn(
        "removeSubjectsWithPriorOutcome",
        "people with a prior outcome are not removed, so the look-back (priorOutcomeLookback) "
        "has no effect.",
    )
    return {"remove_prior_outcomes": False}


_ENTRY = Moment("start", 0), Moment("end", 0)


def _window(
    block: Block, start: Moment = _ENTRY[0], end: Moment = _ENTRY[1]
) -> tuple[Moment, Moment]:
    def moment(anchor: str, days: str, default: Moment) -> Moment:
        offset = max(-MAX_DAYS, min(block.integer(days, default.days), MAX_DAYS))
        return Moment(block.anchor(anchor, default.anchor), offset)

    return moment("startAnchor", "riskWindowStart", start), moment(
        "endAnchor", "riskWindowEnd", end
    )


def _time_at_risk(population: Block, v6: bool) -> Table:
    start, end = _window(population)
    least = population.integer("minDaysAtRisk", 1)
    # Version 5 takes a window's length for one day less than it is.
    least += least > 0 and not v6
    if start.days > end.days and (start.anchor, end.anchor) != ("start", "end"):
        population.warn(
            "riskWindowEnd",
            f"the time at risk ends ({end}) before it starts ({start}), so nobody is at risk and "
            "nothing is estimated.",
        )
        start, end, least = _ENTRY[0], _ENTRY[0], 2
    elif start.anchor == "start" and start.days < 0:
        population.warn(
            "riskWindowStart",
            "the time at risk starts before exposure, so earlier outcomes count as its effects. "
            "Days before observation are not counted here, though HADES counts them.",
        )
    window: Table = {"start": str(start), "end": str(end), "min_days": least}
    if (most := population.integer("maxDaysAtRisk", MAX_DAYS)) < MAX_DAYS:
        window["max_days"] = most
    if population.flag("censorAtNewRiskWindow", False):
        return {"time_at_risk": window, "next_window": "by_offset"}
    return {"time_at_risk": window, "cut_overlaps": False}


def _warn_of_overlaps(population: Block, table: Table) -> None:
    second, key = table.get("second_pass", {}), "censorAtNewRiskWindow"
    first_only = table["first_exposure_only"] or second.get("first_exposure_only")
    one_arm = table["in_both_cohorts"] != "keep_all" or second.get("in_both_cohorts")
    if second.get("in_both_cohorts") == "earliest" or (first_only and one_arm):
        return
    if not table.get("cut_overlaps", True):
        population.warn(
            key,
            "a person can enter more than once, and times at risk that overlap all count, as in "
            "HADES. An outcome can then count twice, and intervals can be too narrow.",
        )
    elif table["time_at_risk"]["start"].startswith("cohort_end"):
        population.warn(
            key,
            "as in HADES, a person's next time at risk is found by the length of entries, not by "
            "their dates, so the wrong one can be cut.",
        )
    elif table["outcome_model"] != "cox" and table.get("remove_prior_outcomes", True):
        population.warn(
            key,
            "here a time at risk is cut even by an entry that is removed for a prior outcome. In "
            "HADES it is not, so days and events can differ for people who enter twice.",
        )


def _balance(analysis: Block) -> Table:
    """HADES never judges a control's own balance."""
    shared = analysis.block("computeSharedCovariateBalanceArgs")
    own = analysis.block("computeCovariateBalanceArgs")
    table: Table = {"outcomes": "of_interest" if own else "none"}
    for name, block in (("overall", shared), ("per_outcome", own)):
        # The first only samples people, for speed. The others add columns, and decide nothing.
        block.skip("maxCohortSize", "threshold", "alpha")
        if listed := filter_table(block):
            table[name] = listed
    if not shared:
        analysis.warn(
            "computeSharedCovariateBalanceArgs",
            "HADES would not judge this analysis's overall balance. Here balance and equipoise "
            "are always judged, so its questions may stay blinded. No estimate changes.",
        )
    return table

"""SelfControlledCaseSeriesModule, in its old shape or its new, as analyses and questions."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ohdsi_lite.designs.settings import SEX_CONCEPTS, Moment
from ohdsi_lite.study.strategus.block import Block
from ohdsi_lite.study.strategus.translation import Translation, as_label

Table = dict[str, Any]

_SETS = "exposuresOutcomeList"
_EXCLUDED_BY = ("exposureId", "outcomeId", "nestingCohortId", "analysisId")
_SPLINES = {
    "ageCovariateSettings": ("age", "ageKnots"),
    "seasonalityCovariateSettings": ("season", "seasonKnots"),
    "calendarTimeCovariateSettings": ("calendar_time", "calendarTimeKnots"),
}
_OLD_LIMITS = {"timeTrendPThreshold": "time_trend", "preExposurePThreshold": "pre_exposure"}
_NULL_BOUNDS = {
    "eventExposureDependenceNullBounds": "max_pre_exposure_ratio",
    "eventObservationDependenceNullBounds": "max_end_of_observation_ratio",
}


@dataclass(frozen=True)
class _Analysis:
    id: int
    name: str
    nesting_id: int | None


@dataclass(frozen=True)
class _Set:
    block: Block
    exposure_id: int
    outcome_id: int
    nesting_id: int | None
    is_control: bool
    reference: str  # what the analyses call its exposure


def translate_sccs(settings: Block, translation: Translation) -> None:
    new = settings.has("sccsAnalysesSpecifications")
    module = settings.block("sccsAnalysesSpecifications") if new else settings
    module.require("sccsAnalysisList", _SETS)
    module.skip("combineDataFetchAcrossOutcomes")  # It changes only how fast HADES is.
    module.only("controlType", "outcome")
    sets = list(_sets(module))
    limits = _limits(module.block("sccsDiagnosticThresholds"))
    analyses: dict[int, _Analysis] = {}
    for block in module.blocks("sccsAnalysisList"):
        block.require("analysisId", "createIntervalDataArgs")
        number, label = block.integer("analysisId", None), block.text("description", "")
        table = _AnalysisReader(block, sets, new=new).table() | limits
        nesting = _nesting(block.block("getDbSccsDataArgs"))
        if number in analyses:
            block.fault("analysisId", f"another has the id {number}. Give each its own.")
        elif number is not None:
            analyses[number] = _Analysis(number, f"sccs_{number}", nesting)
            heading = {"label": as_label(label) or f"Analysis {number}", "id": number}
            translation.study["analyses"][analyses[number].name] = heading | table
    translation.study["questions"] += _questions(module, sets, [*analyses.values()], translation)


def _sets(module: Block) -> Iterator[_Set]:
    for block in module.blocks(_SETS):
        block.require("outcomeId", "exposures")
        outcome, nesting = (block.integer(key, None) for key in ("outcomeId", "nestingCohortId"))
        exposures = block.blocks("exposures")
        if exposures[1:]:
            block.refuse("exposures", "several exposures in one model")
        for exposure in exposures:
            exposure.require("exposureId")
            number = exposure.integer("exposureId", None)
            reference = exposure.text("exposureIdRef", "exposureId")
            truth = exposure.number("trueEffectSize", None)
            if truth not in (None, 1):
                exposure.refuse("trueEffectSize", f"a ready-made positive control (of {truth:g})")
            if number is not None and number == outcome:
                block.warn("outcomeId", "it is its own exposure, so the set is left out.")
            elif number is not None and outcome is not None:
                yield _Set(block, number, outcome, nesting, truth is not None, reference)


def _nesting(data: Block) -> int | None:
    nesting = data.integer("nestingCohortId", None)
    if not data.flag("useNestingCohort", True) and nesting is not None:
        data.fault(
            "useNestingCohort", "releases of HADES differ on this. Set it, or remove the id."
        )
    return nesting


def _questions(
    module: Block, sets: list[_Set], analyses: list[_Analysis], translation: Translation
) -> Iterator[Table]:
    """One for each exposure and nesting cohort, which is how HADES groups its controls."""
    excluded: dict[tuple[str, ...], set[tuple[int | None, ...]]] = defaultdict(set)
    for row in module.rows("analysesToExclude"):
        if keys := tuple(key for key in _EXCLUDED_BY if key in row.raw):
            excluded[keys].add(tuple(row.integer(key, None) for key in keys))
    groups: dict[tuple[int, int | None], dict[int, tuple[_Set, set[str]]]] = defaultdict(dict)
    for each in sets:
        for analysis in analyses:
            nesting = analysis.nesting_id if each.nesting_id is None else each.nesting_id
            numbers = each.exposure_id, each.outcome_id, nesting, analysis.id
            ids = dict(zip(_EXCLUDED_BY, numbers, strict=True))
            if any(tuple(ids[key] for key in keys) in rows for keys, rows in excluded.items()):
                continue
            group = groups[each.exposure_id, nesting]
            first, names = group.setdefault(each.outcome_id, (each, set()))
            if first.is_control != each.is_control:
                each.block.fault("outcomeId", "it is both a control and of interest. Keep one.")
            names.add(analysis.name)
    for (exposure, nesting), group in groups.items():
        block = next(iter(group.values()))[0].block
        used = [a.name for a in analyses if any(a.name in names for _, names in group.values())]
        question: Table = {"target": translation.name(exposure, block, "exposures")}
        if nesting is not None:
            question["nesting"] = translation.name(nesting, block, "nestingCohortId")
        question |= {"analyses": used, "outcomes": [], "negative_outcomes": []}
        for outcome, (each, names) in group.items():
            name = translation.name(outcome, each.block, "outcomeId")
            question["negative_outcomes" if each.is_control else "outcomes"].append(name)
            if len(names) < len(used):
                question.setdefault("outcome_settings", {})[name] = {"analyses": sorted(names)}
        yield question


def _limits(block: Block) -> Table:
    table: Table = {
        "diagnostics": {
            "max_mdrr": block.number("mdrrThreshold", 10.0),
            "max_ease": block.number("easeThreshold", 0.25),
        },
        "max_time_trend_ratio": block.number("timeTrendMaxRatio", 1.1),
        "max_outcome_prevalence": block.number("rareOutcomeMaxPrevalence", 0.1),
    }
    for key, ours in _NULL_BOUNDS.items():
        match block.numbers(key):
            case [lower, upper] if math.isclose(lower * upper, 1, abs_tol=1e-3):
                table[ours] = upper
            case [_, *_]:
                block.refuse(key, "bounds other than a ratio and its inverse")
    for key, ours in _OLD_LIMITS.items():
        if block.number(key, None) is not None:
            block.warn(
                key,
                f"this limit on a p-value gives way to the diagnostic {ours}, which judges the "
                "size of a ratio. So HADES sites may unblind other questions than this site does.",
            )
    if math.isinf(table["diagnostics"]["max_mdrr"]):
        block.warn(
            "mdrrThreshold", "it is infinite, so power blinds only estimates without events."
        )
    return table


class _AnalysisReader:
    """Spells out HADES's default wherever a key is absent."""

    def __init__(self, block: Block, sets: list[_Set], *, new: bool) -> None:
        self._block, self._new = block, new
        self._names = [{each.reference, str(each.exposure_id)} for each in sets]
        self._data = block.block("getDbSccsDataArgs")
        self._intervals = block.block("createIntervalDataArgs")

    def table(self) -> Table:
        intervals = self._intervals
        if intervals.has("controlIntervalSettings"):
            intervals.refuse("controlIntervalSettings", "a self-controlled risk interval design")
        last_days = intervals.integer("endOfObservationEraLength", 30 if self._new else 0)
        table = {
            "design": "sccs",
            **self._extraction(),
            **self._population(self._block.block("createStudyPopulationArgs")),
            **self._windows(),
            "end_of_observation_days": last_days,
            **self._splines(self._block.block("fitSccsModelArgs")),
            "event_dependent_observation": intervals.flag("eventDependentObservation", False),
        }
        return {key: value for key, value in table.items() if value is not None}

    def _ids(self, block: Block, key: str) -> set[str]:
        value = block.value(key)
        listed = [] if value is None else value if isinstance(value, list) else [value]
        return {str(each).strip() for each in listed}

    def _is_exposure(self, ids: set[str]) -> bool:
        """Whether they name each set's own exposure, and nothing else."""
        return bool(ids) and all(ids <= names for names in self._names)

    def _extraction(self) -> Table:
        data = self._data
        data.only("deleteCovariatesSmallCount", 0)
        data.only("useCustomCovariates", False)
        table: Table = {"max_cases": data.integer("maxCasesPerOutcome", 0) or None}
        for ours, key in (("study_start", "studyStartDate"), ("study_end", "studyEndDate")):
            days = data.days(key) + data.days(f"{key}s")
            if days[1:]:
                data.refuse(f"{key}s", "more than one study period")
            table[ours] = next(iter(days), None)
        return table

    def _population(self, block: Block) -> Table:
        table: Table = {
            "first_outcome_only": block.flag("firstOutcomeOnly", False),
            "washout_days": block.integer("naivePeriod", 0),
            "min_age": block.integer("minAge", None),
            "max_age": block.integer("maxAge", None),
        }
        if (table["min_age"], table["max_age"]) != (None, None):
            table["rounded_ages"] = True
        sexes = {concept: sex for sex, concept in SEX_CONCEPTS.items()}
        genders = set(block.integers("genderConceptIds"))
        if genders and genders == sexes.keys():
            table["known_sex"] = True
        elif len(genders) == 1 and genders <= sexes.keys():
            table["sex"] = sexes[genders.pop()]
        elif genders:
            block.refuse("genderConceptIds")
        if era := self._ids(block, "restrictTimeToEraId"):
            table["exposure_period"] = True
            if not self._is_exposure(era):
                block.refuse("restrictTimeToEraId", "the time span of another exposure")
        return table

    def _windows(self) -> Table:
        intervals, key = self._intervals, "eraCovariateSettings"
        extracted = self._ids(self._data, "exposureIds")
        at_risk: list[Table] = []
        further: Table = {}
        before: list[tuple[int, int]] = []
        for number, era in enumerate(intervals.blocks(key), 1):
            # With one exposure, a term for each is that term. Every estimate has its profile.
            era.skip("stratifyById", "profileLikelihood")
            for flag in ("firstOccurrenceOnly", "allowRegularization", "isControlInterval"):
                era.only(flag, False)
            if not self._is_exposure(self._ids(era, "includeEraIds") or extracted):
                era.refuse("includeEraIds", "a term for eras other than the set's exposure")
            start, end = (
                Moment(era.anchor(f"{side}Anchor", side), era.integer(side, 0))
                for side in ("start", "end")
            )
            window, label = {"start": str(start), "end": str(end)}, era.text("label", "")[:150]
            precedes = era.flag("preExposure", start.days < 0)
            if era.flag("exposureOfInterest", False):
                at_risk.append(window)
            elif not precedes:
                further[label if label and label not in further else f"{label} {number}"] = window
            elif start.anchor == end.anchor == "start":
                before.append((start.days, end.days))
            else:
                era.refuse("preExposure", "a window before exposure that follows the era's end")
        if len(at_risk) != 1:
            intervals.refuse(key, f"{len(at_risk)} terms that are exposureOfInterest, and not one")
        before.sort()
        if [last + 1 for _, last in before] != [first for first, _ in [*before, (0, 0)][1:]]:
            intervals.refuse(key, "windows before exposure that overlap or leave a gap to day 0")
        return {
            "time_at_risk": next(iter(at_risk), None),
            "further_windows": further or None,
            "pre_exposure_days": [-first for first, _ in before],
        }

    def _splines(self, fit: Block) -> Table:
        intervals = self._intervals
        # Sites pool on the same curve, whichever points of it they send.
        fit.skip("profileBounds", "profileGrid")
        names, knots, shrunk = [], set(), set()
        for key, (name, knots_key) in _SPLINES.items():
            if spline := intervals.block(key):
                spline.skip("computeConfidenceIntervals")  # of the spline itself
                if len(given := spline.numbers(knots_key) or [5]) > 1:
                    spline.refuse(knots_key, "knots at given places")
                names.append(name)
                knots.add(5 if given[1:] else spline.integer(knots_key, 5))
                shrunk.add(spline.flag("allowRegularization", False))
        if len(knots) > 1 or len(shrunk) > 1:
            intervals.refuse("", "splines that differ in their knots or in allowRegularization")
        cases = intervals.integer("minCasesForTimeCovariates", 10_000)
        table: Table = {"splines": names}
        if names:
            table |= {"spline_knots": knots.pop(), "spline_cases": cases or None}
        if True not in shrunk:
            fit.skip("prior", "control")  # They touch only terms that allow regularization.
            return table
        return table | _penalty(fit.block("prior"), fit.block("control"))


def _penalty(prior: Block, control: Block) -> Table:
    kind = prior.choice("priorType", ("laplace", "normal", "none"), "laplace")
    if kind == "normal":
        prior.refuse("priorType")
    prior.only("forceIntercept", False)
    prior.skip("exclude")  # HADES replaces it by the terms that allow no regularization.
    variance, searched = prior.number("variance", 1.0), prior.flag("useCrossValidation", not prior)
    if kind == "laplace" and searched:
        control.only("fold", 10)
        control.only("cvRepetitions", 1)
        control.only("autoSearch", True)
    control.skip()  # The rest tunes the solver, or draws folds that no other program can repeat.
    if kind != "laplace":
        return {}
    prior.warn(
        "priorType",
        "the splines are shrunk, as in HADES. Under a strong trend in time this leaves some of its "
        "bias, and intervals can be too narrow.",
    )
    return {"spline_penalty": "lasso", "spline_variance": None if searched else variance}

"""CohortMethodModule's comparisons, outcomes and exclusions, as a study file's questions."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ohdsi_lite.study.strategus.block import Block, listed
from ohdsi_lite.study.strategus.cohort_method import (
    limits_table,
    outcome_overrides,
    translate_analysis,
)
from ohdsi_lite.study.strategus.translation import Translation, as_label

_EXCLUDED_BY = ("targetId", "comparatorId", "outcomeId", "analysisId", "nestingCohortId")
_OVERRIDES = (
    "priorOutcomeLookback",
    "riskWindowStart",
    "startAnchor",
    "riskWindowEnd",
    "endAnchor",
)
_OF_A_COMPARISON = ("outcomes", "excludedCovariateConceptIds", "includedCovariateConceptIds")
_ROLES = ("target", "comparator", "nesting")
_COMPARISONS = "targetComparatorOutcomesList"


@dataclass(frozen=True)
class _Analysis:
    id: int
    name: str
    block: Block
    nesting_id: int | None
    # Whether it fits a propensity score without excluding any concept of its own accord.
    excludes_nothing: bool


@dataclass(frozen=True)
class _Outcome:
    id: int
    name: str
    block: Block
    is_control: bool


@dataclass
class _Remarks:
    """Gathered, so that each kind is said once however many comparisons there are."""

    overridden: list[int] = field(default_factory=list)
    overrides: dict[str, None] = field(default_factory=dict)
    nothing_excluded: list[str] = field(default_factory=list)
    own_comparator: list[int] = field(default_factory=list)
    own_outcome: list[int] = field(default_factory=list)


def translate_comparisons(settings: Block, translation: Translation) -> None:
    v6 = settings.has("cmAnalysesSpecifications")
    module = settings.block("cmAnalysesSpecifications") if v6 else settings
    module.require("cmAnalysisList", _COMPARISONS)
    _Comparisons(module, translation, v6).translate()


class _Comparisons:
    def __init__(self, module: Block, translation: Translation, v6: bool) -> None:
        self._module, self._translation, self._v6 = module, translation, v6
        self._remarks = _Remarks()
        # By the columns that a row fills, the values that it excludes.
        self._excluded: dict[tuple[str, ...], set[tuple[int | None, ...]]] = defaultdict(set)
        for row in module.rows("analysesToExclude"):
            ids = {
                key: each for key in _EXCLUDED_BY if (each := row.integer(key, None)) is not None
            }
            # As in a join, a row with an empty cell equals no estimate.
            if ids and all(key in ids for key in row.raw if key in _EXCLUDED_BY[:-1]):
                self._excluded[tuple(ids)].add(tuple(ids.values()))

    def translate(self) -> None:
        module, translation = self._module, self._translation
        analyses = self._analyses()
        thresholds = module.block("cmDiagnosticThresholds")
        limits = translation.study["diagnostics"] = limits_table(thresholds, self._v6)
        if limits["balance_rule"] == "plain":
            thresholds.warn(
                "sdmThreshold",
                "as in HADES, any covariate over this limit fails the balance diagnostic. In arms "
                "of fewer than a few thousand people chance alone does that, so a sound question "
                "may stay blinded.",
            )
        seen = set()
        for comparison in module.blocks(_COMPARISONS):
            comparison.require("targetId", "comparatorId", "outcomes")
            target, comparator, nesting = (
                comparison.integer(key, None)
                for key in ("targetId", "comparatorId", "nestingCohortId")
            )
            if (target, comparator, nesting) in seen:
                comparison.fault("", f"{target} is compared with {comparator} twice. Keep one.")
            elif target is not None and target == comparator:
                self._remarks.own_comparator.append(target)
            elif target is not None and comparator is not None:
                seen.add((target, comparator, nesting))
                self._comparison(comparison, target, comparator, nesting, analyses)
            comparison.skip(*_OF_A_COMPARISON)  # Of one that is left out, or is a fault.
        translation.counts["comparisons"] += len(module.blocks(_COMPARISONS))
        translation.counts["cm_analyses"] += len(module.blocks("cmAnalysisList"))
        self._warn()

    def _analyses(self) -> list[_Analysis]:
        found: dict[int, _Analysis] = {}
        equal: dict[str, list[int]] = defaultdict(list)
        for block in self._module.blocks("cmAnalysisList"):
            block.require("analysisId")
            number, label = block.integer("analysisId", None), block.text("description", "")
            table = translate_analysis(block, self._module, self._v6, self._translation)
            nesting = block.block("getDbCohortMethodDataArgs").integer("nestingCohortId", None)
            if number in found:
                block.fault("analysisId", f"another has the id {number}. Give each its own.")
            elif number is not None:
                name = f"cm_{number}"
                heading = {"label": as_label(label) or f"Analysis {number}", "id": number}
                self._translation.study["analyses"][name] = heading | table
                keeps_all = not table.get("covariates", {}).get("exclude")
                scored = block.has("createPsArgs")
                found[number] = _Analysis(number, name, block, nesting, scored and keeps_all)
                equal[json.dumps([table, nesting], sort_keys=True, default=str)].append(number)
        for numbers in equal.values():
            if numbers[1:]:
                self._module.warn(
                    "cmAnalysisList",
                    f"analyses {listed(numbers)} are equal but for their id and description, "
                    "so each estimate is a duplicate and no sensitivity analysis.",
                )
        return list(found.values())

    def _comparison(
        self, block: Block, target: int, comparator: int, own: int | None, all_: list[_Analysis]
    ) -> None:
        """A question for each group of analyses with the same nesting cohort and overrides."""
        lists = {
            "exclude_covariates": block.integers("excludedCovariateConceptIds"),
            "include_covariates": block.integers("includedCovariateConceptIds"),
        }
        lists = {key: list(dict.fromkeys(ids)) for key, ids in lists.items() if ids}
        pair = f"{target} against {comparator}"
        if not lists and any(analysis.excludes_nothing for analysis in all_):
            self._remarks.nothing_excluded.append(pair)
        outcomes = self._outcomes(block, (target, comparator))
        groups: dict[tuple[int | None, str], list[_Analysis]] = defaultdict(list)
        for analysis in all_:
            overrides = [self._overrides(outcome, analysis) for outcome in outcomes]
            groups[analysis.nesting_id if own is None else own, json.dumps(overrides)].append(
                analysis
            )
        for (nesting, _), analyses in groups.items():
            ids = {"targetId": target, "comparatorId": comparator, "nestingCohortId": nesting}
            roles = {
                role: self._translation.name(each, block, key)
                for role, (key, each) in zip(_ROLES, ids.items(), strict=True)
                if each is not None
            }
            asked = self._asked(outcomes, ids, analyses)
            if asked["outcomes"] or asked["negative_outcomes"]:
                self._translation.study["questions"].append(roles | asked | lists)

    def _outcomes(self, comparison: Block, arms: tuple[int, int]) -> list[_Outcome]:
        found: dict[int, _Outcome] = {}
        for block in comparison.blocks("outcomes"):
            block.require("outcomeId")
            # The first only spares HADES an outcome's balance and curves.
            block.skip("outcomeOfInterest", *_OVERRIDES)
            number, truth = block.integer("outcomeId", None), block.number("trueEffectSize", None)
            if truth not in (None, 1):
                block.refuse("trueEffectSize", f"a ready-made positive control (of {truth:g})")
            if number in arms:
                self._remarks.own_outcome.append(number)
            elif number is not None:
                name = self._translation.name(number, block, "outcomeId")
                first = found.setdefault(number, _Outcome(number, name, block, truth is not None))
                if first.block.raw != block.raw:
                    block.fault("outcomeId", f"the comparison has {number} twice. Keep one.")
        return list(found.values())

    def _overrides(self, outcome: _Outcome, analysis: _Analysis) -> dict[str, Any]:
        """Those that are to be applied."""
        given = list(filter(outcome.block.has, _OVERRIDES))
        own = outcome_overrides(outcome.block, analysis.block, self._v6) if given else {}
        if own:
            self._remarks.overridden.append(outcome.id)
            self._remarks.overrides |= dict.fromkeys(given)
        return own if self._translation.apply_overrides else {}

    def _asked(
        self, outcomes: list[_Outcome], ids: dict[str, int | None], analyses: list[_Analysis]
    ) -> dict[str, Any]:
        names = [analysis.name for analysis in analyses]
        asked: dict[str, Any] = {"analyses": names, "outcomes": [], "negative_outcomes": []}
        for outcome in outcomes:
            place = ids | {"outcomeId": outcome.id}
            kept = [a.name for a in analyses if not self._excludes(place | {"analysisId": a.id})]
            own = self._overrides(outcome, analyses[0])
            own |= {} if kept == names else {"analyses": kept}
            if kept:
                asked["negative_outcomes" if outcome.is_control else "outcomes"].append(
                    outcome.name
                )
            if kept and own:
                asked.setdefault("outcome_settings", {})[outcome.name] = own
        return asked

    def _excludes(self, estimate: dict[str, int | None]) -> bool:
        return any(
            tuple(estimate[key] for key in keys) in rows for keys, rows in self._excluded.items()
        )

    def _warn(self) -> None:
        remarks = self._remarks
        overrides = f"overrides of the analysis's {', '.join(remarks.overrides)}"
        if self._translation.apply_overrides:
            consequence = (
                "They are applied, though HADES ignores them, so do not pool these estimates "
                "with those of HADES sites."
            )
        else:
            consequence = (
                "HADES ignores them, so they are ignored here too, and the estimates can be "
                "pooled. To apply them, use `ohdsi-lite convert --apply-overrides`."
            )
        findings: list[tuple[list[Any], str]] = [
            (remarks.overridden, f"some outcomes ({{}}) have {overrides}. {consequence}"),
            (
                remarks.nothing_excluded,
                "a propensity score is fitted without excluded concepts ({}). If the treatments "
                "themselves are covariates, the score separates the arms.",
            ),
            (
                remarks.own_comparator,
                "the target {} is its own comparator, which estimates nothing. It is left out.",
            ),
            (
                remarks.own_outcome,
                "the outcome {} is an arm of its own comparison, which estimates nothing. "
                "It is left out there.",
            ),
        ]
        for found, message in findings:
            if found:
                self._module.warn(_COMPARISONS, message.format(listed(found)))

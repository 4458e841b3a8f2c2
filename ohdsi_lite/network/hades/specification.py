"""What a study asks, as the tables of definitions in a results folder.

A study that was read from a Strategus specification gives that file's own, as a HADES site does.
"""

import json
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ohdsi_lite.network.hades.model import (
    CASE_SERIES,
    COMPARING,
    COMPARISON,
    Module,
    comparison_id,
    series_id,
)
from ohdsi_lite.network.hades.sameness import parsed
from ohdsi_lite.store.tables import Record, Tables
from ohdsi_lite.study.strategus.block import Block, Notes

FIRST_TERM = 1000  # HADES numbers a case series' windows from here


class Specification:
    """Empty for a study of our own."""

    def __init__(self, protocol: Mapping[str, Any]) -> None:
        self._file = Block(parsed(protocol.get("specification", "{}"), "the study"), "", Notes())
        cohorts = protocol.get("cohorts", {}).values()
        self._labels = {each.get("cohort_id"): each.get("label") for each in cohorts}

    def __bool__(self) -> bool:
        return bool(self._file)

    @property
    def version(self) -> int:
        """Of CohortMethod, whose tables the coordinator expects."""
        settings = self._settings(COMPARING)
        return 5 if settings and not settings.has("cmAnalysesSpecifications") else 6

    def analyses(self, module: Module) -> dict[int, Block]:
        listed = self._unwrapped(module).blocks(f"{module.prefix}AnalysisList")
        return {each.integer("analysisId", 0): each for each in listed}

    def comparisons(self) -> list[Record]:
        """A row for each outcome of each."""
        rows = []
        for each in self._unwrapped(COMPARING).blocks("targetComparatorOutcomesList"):
            target, comparator = each.integer("targetId", 0), each.integer("comparatorId", 0)
            nesting = each.integer("nestingCohortId", None)
            rows += [
                {
                    COMPARISON: comparison_id(target, comparator, nesting),
                    "target_id": target,
                    "comparator_id": comparator,
                    "nesting_cohort_id": nesting,
                    "outcome_id": outcome.integer("outcomeId", 0),
                    "outcome_of_interest": int(outcome.flag("outcomeOfInterest", True)),
                    "true_effect_size": outcome.number("trueEffectSize", None),
                }
                for outcome in each.blocks("outcomes")
            ]
        return rows

    def series(self) -> list[Record]:
        """A row for each exposure of each set."""
        rows = []
        for each in self._unwrapped(CASE_SERIES).blocks("exposuresOutcomeList"):
            outcome, nesting = each.integer("outcomeId", 0), each.integer("nestingCohortId", None)
            exposures = each.blocks("exposures")
            eras = [exposure.integer("exposureId", 0) for exposure in exposures]
            rows += [
                {
                    CASE_SERIES.key[1]: series_id(outcome, nesting, eras),
                    "outcome_id": outcome,
                    "nesting_cohort_id": nesting,
                    "era_id": era,
                    "true_effect_size": exposure.number("trueEffectSize", None),
                }
                for era, exposure in zip(eras, exposures, strict=True)
            ]
        return rows

    def term_of_interest(self, analysis_id: int) -> tuple[int, str]:
        """Its place among the analysis's windows, from 0, and its label."""
        analysis = self.analyses(CASE_SERIES).get(analysis_id)
        terms = analysis and analysis.block("createIntervalDataArgs").blocks("eraCovariateSettings")
        for place, term in enumerate(terms or []):
            if term.flag("exposureOfInterest", False):
                return place, term.text("label", "Time at risk")
        return 0, "Time at risk"

    def cohort_tables(self) -> Tables:
        cohorts: list[Record] = []
        subsets: list[Record] = []
        controls: list[Record] = []
        for resource in self._file.blocks("sharedResources"):
            cohorts += map(_cohort, resource.blocks("cohortDefinitions"))
            cohorts += map(self._subset, resource.blocks("cohortSubsets"))
            subsets += [
                {"subset_definition_id": each.integer("definitionId", 0), "json": _json(each)}
                for each in resource.blocks("subsetDefs")
            ]
            how = resource.block("negativeControlOutcomes")
            controls += [
                {
                    "cohort_id": each.integer("cohortId", 0),
                    "outcome_concept_id": each.integer("outcomeConceptId", 0),
                    "cohort_name": each.text("cohortName", "Negative control"),
                    "occurrence_type": how.text("occurrenceType", "all"),
                    "detect_on_descendants": int(how.flag("detectOnDescendants", False)),
                }
                for each in how.rows("negativeControlOutcomeCohortSet")
            ]
        return {
            "cg_cohort_definition": pd.DataFrame(cohorts),
            "cg_cohort_subset_definition": pd.DataFrame(subsets),
            "cg_cohort_definition_neg_ctrl": pd.DataFrame(controls),
        }

    def _subset(self, row: Block) -> Record:
        own, parent, subset = (
            row.integer(f"{k}Id", 0) for k in ("cohort", "targetCohort", "subset")
        )
        return {
            "cohort_definition_id": own,
            "cohort_name": self._labels.get(own) or f"Subset {subset} of cohort {parent}",
            "json": _json(row),
            "subset_parent": parent,
            "is_subset": 1,
            "subset_definition_id": subset,
        }

    def _settings(self, module: Module) -> Block:
        for each in self._file.blocks("moduleSpecifications"):
            if each.text("module", "") == f"{module.method}Module":
                return each.block("settings")
        return Block({}, "", Notes())

    def _unwrapped(self, module: Module) -> Block:
        settings = self._settings(module)
        return settings.block(f"{module.prefix}AnalysesSpecifications") or settings


def _cohort(row: Block) -> Record:
    own = row.integer("cohortId", 0)
    return {
        "cohort_definition_id": own,
        "cohort_name": row.text("cohortName", f"Cohort {own}"),
        "json": _json(row.block("cohortDefinition")),
        "subset_parent": own,
        "is_subset": 0,
    }


def _json(block: Block) -> str:
    return json.dumps(block.raw)

"""A comparison within a subgroup: the rows, covariates and score of everyone, cut down to it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from ohdsi_lite.core import Check, Exposure, Flags, Subgroup
from ohdsi_lite.designs.cohort_method.comparison import Comparison, scored_rows
from ohdsi_lite.designs.cohort_method.population import Population
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings
from ohdsi_lite.designs.contract import DiagnosticResults
from ohdsi_lite.designs.inputs import Baseline, Needs, Shared, StudyData, extracted, span_covering
from ohdsi_lite.designs.settings import DAYS_A_YEAR, SEX_CONCEPTS
from ohdsi_lite.io.digest import digest
from ohdsi_lite.store.tables import Tables

_OWN_SCORE = "It has its own propensity model, since that of everyone did not balance it."


class SubgroupComparison(Comparison):
    """Trimming, matching, strata and weights are all worked out within the subgroup."""

    has_curves = False

    def __init__(self, data: StudyData, settings: CohortMethodSettings, exposure: Exposure) -> None:
        cut, fitted = _Cut(data, settings, exposure), _score(data, settings, exposure).value(data)
        self._remarks = [*cut.notices, *[_OWN_SCORE] * ("own" in fitted)]
        super().__init__(cut.scored_by(fitted), settings, exposure.for_everyone)

    @classmethod
    def needs(cls, data: StudyData, settings: CohortMethodSettings, exposure: Exposure) -> Needs:
        whole = Comparison.needs(data, settings, exposure.for_everyone)
        return replace(whole, refined=_score(data, settings, exposure), covariates_for_effects=True)

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        """Its tables of scores and covariates would be as long as those of everyone."""
        found = super().diagnose(detailed=False)
        notices = [{"message": remark} for remark in self._remarks]
        return replace(found, tables={**found.tables, "notice": notices or found.tables["notice"]})


def _score(data: StudyData, settings: CohortMethodSettings, exposure: Exposure) -> Shared[Tables]:
    key = digest(settings, exposure, settings.diagnostics or data.limits, data.seed)
    return Shared("subgroups' scores", key, partial(_chosen_score, settings, exposure))


def _chosen_score(settings: CohortMethodSettings, exposure: Exposure, data: StudyData) -> Tables:
    """That of everyone, unless it fails on balance here. No outcome has a say in it."""
    data = replace(data, limits=settings.diagnostics or data.limits)
    cut = _Cut(data, settings, exposure)
    if not (cut.whole.propensity and cut.own.propensity):
        return {"refused": pd.DataFrame({"reason": ["An arm is empty."]})}
    shared = cut.whole.propensity.value(data)
    if "rows" in shared:
        shared = shared | {"rows": shared["rows"][cut.scored].reset_index(drop=True)}
    if "rows" not in shared or not settings.uses_score or settings.supplied_columns:
        return shared
    tried = Comparison(cut.scored_by(shared), settings, exposure.for_everyone)
    checks = tried.diagnose(detailed=False).diagnostics
    if not any(each.name == "shared_balance" and each.status is Check.FAIL for each in checks):
        return shared
    own = cut.own.propensity.compute(cut.data)
    return shared if "refused" in own else own | {"own": pd.DataFrame({"own": [True]})}


class _Cut:
    """The inputs of a comparison, as if the subgroup were all the people that there are."""

    def __init__(self, data: StudyData, settings: CohortMethodSettings, exposure: Exposure) -> None:
        subgroup = extracted(exposure.subgroup)
        self.whole = Comparison.needs(data, settings, exposure.for_everyone)
        [(key, people)] = self.whole.known.items()
        self.notices: list[str] = []
        inside = _of_age_sex_and_date(data, people, subgroup) & self._of_traits(data, subgroup)
        self.scored = inside[scored_rows(people, settings)]
        step = people.head_count(f"In the subgroup {subgroup.label}", inside & people.studied)
        columns = {k: v[inside] for k, v in vars(people).items() if isinstance(v, np.ndarray)}
        members = replace(people, **columns, attrition=[*people.attrition, step])
        self.data = replace(data, known={key: members})
        self.own = Comparison.needs(self.data, settings, exposure.for_everyone)
        if data.baseline:
            covariates = data.baseline.covariates
            covariates = replace(covariates, matrix=covariates.matrix[np.flatnonzero(inside)])
            self.data = replace(self.data, baseline=Baseline(covariates, self.own.modelled))
        if values := data.unused_values:
            values = replace(values, matrix=values.matrix[np.flatnonzero(inside)])
            self.data = replace(self.data, unused_values=values)
        if data.supplied is not None:
            self.data = replace(self.data, supplied=data.supplied[inside])

    def scored_by(self, fitted: Tables) -> StudyData:
        if not (model := self.own.propensity):
            return self.data
        return replace(self.data, known={**self.data.known, model.key: fitted})

    def _of_traits(self, data: StudyData, subgroup: Subgroup) -> Flags:
        person, day = self.whole.person, self.whole.index_day
        inside = np.ones(person.size, bool)
        for cohort, wanted in subgroup.cohorts:
            inside &= (span_covering(data.nesting_spans(cohort), person, day) >= 0) == wanted
        for id_, wanted in subgroup.covariates if data.baseline else ():
            values = extracted(data.baseline).covariates.narrowed((), [id_]).matrix.toarray()
            if not values.size:  # everybody would seem to lack it
                self.notices.append(f"Nobody has the covariate {id_}, or it was not built.")
                return np.zeros_like(inside)
            inside &= (values[:, 0] != 0) == wanted
        return inside


def _of_age_sex_and_date(data: StudyData, people: Population, subgroup: Subgroup) -> Flags:
    day = people.index_day
    periods = data.periods_covering(people.person, day)
    age = (day - periods.birth_day) // DAYS_A_YEAR
    inside = age.between(*subgroup.ages) & pd.Series(day).between(*subgroup.days)
    if subgroup.sex:
        inside &= periods.gender_concept_id == SEX_CONCEPTS[subgroup.sex]
    return inside.to_numpy()

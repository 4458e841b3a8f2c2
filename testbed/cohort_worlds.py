"""New users of two drugs in memory, with their covariates and outcomes."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.sparse import csc_array
from scipy.special import expit
from scipy.stats import spearmanr

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.core import Cohort, Exposure
from ohdsi_lite.designs.cohort_method import DESIGN
from ohdsi_lite.designs.contract import while_blinded
from ohdsi_lite.designs.inputs import Baseline, StudyData
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.power import Power

EXPOSURE = Exposure("1", Cohort(1, "target", "target"), Cohort(2, "comparator", "comparator"))


class Population:
    """New users with 30 covariates. Six steer the treatment, and four of those the outcome."""

    def __init__(self, random, people=4000, steering=0.7, **limits):
        self.random, self.person = random, np.arange(people)
        self.covariates = random.random((people, 30)) < 0.3
        steer = steering * (self.covariates[:, :6].sum(axis=1) - 1.5)
        self.treated = random.random(people) < expit(steer - 0.6)
        self.log_risk = 0.4 * (self.covariates[:, 2:8].sum(axis=1) - 1.8)
        self.days = random.integers(100, 600, people)
        entries = pd.DataFrame({"subject_id": self.person, "start_day": 0})
        entries = entries.assign(cohort_definition_id=2 - self.treated, end_day=self.days - 1)
        periods = pd.DataFrame({"person_id": self.person, "start_day": -999, "end_day": 999})
        ids = np.arange(30)
        reference = pd.DataFrame({"covariate_id": ids, "covariate_name": ids.astype(str)})
        reference = reference.assign(analysis_id=210, concept_id=ids + 1, is_binary=True)
        self.data = StudyData.of(
            {"cohort": entries, "observation": periods.assign(birth_day=0, gender_concept_id=0)},
            {arm.id: CohortDefinition(drugs=[arm.id]) for arm in EXPOSURE.arms},
            limits=DiagnosticThresholds(**limits),
        )
        self._covariates = Covariates(csc_array(self.covariates, dtype=np.float32), reference)
        self._models = {}

    def analysis(self, **settings):
        """Analyses of the same people are given the same propensity model."""
        settings = DESIGN.settings.model_validate({"design": "cohort_method"} | settings)
        needs = DESIGN.prepare.needs(self.data, settings, EXPOSURE)
        baseline = Baseline(self._covariates, needs.modelled)
        data = replace(self.data, baseline=baseline, known=self._models)
        if model := needs.propensity:
            self._models[model.key] = model.value(data)
        return DESIGN.prepare(data, settings, EXPOSURE)

    def outcome(self, model, rr, early_rr=None, yearly=0.04):
        """Events whose odds, for a logistic model, or else whose rate the target multiplies.

        `early_rr` takes the place of `rr` for the first 90 days.
        """
        expected = yearly * np.exp(self.log_risk) * self.days / 365
        peak = max(rr, early_rr or rr)
        expected *= np.where(self.treated, peak, 1)
        if model == "logistic":
            counts = self.random.binomial(1, expected / (1 + expected))
        else:
            counts = self.random.poisson(expected)
        person = np.repeat(self.person, counts)
        day = self.random.integers(self.days[person])
        ratio = np.where(day < 90, early_rr or rr, rr)
        kept = ~self.treated[person] | (self.random.random(day.size) < ratio / peak)
        return Events.of(person[kept], day[kept])


def events_behind(mdrr, share):
    return brentq(lambda events: Power(events, share).at(math.log(mdrr)) - 0.8, 1, 1e5, xtol=0.01)


def hint(random, studies, *, blinded):
    """The rank correlation of the true ratio with a guess from the power of two analyses.

    Matching drops mostly comparators, so the more of all events it keeps, the higher the ratio.
    """
    population = Population(random)
    analyses = [population.analysis(adjustment={"method": each}) for each in ("none", "match")]
    share = population.treated.mean()
    ratios, guesses = np.exp(random.uniform(-math.log(4), math.log(4), studies)), []
    for rr in ratios:
        events = population.outcome("cox", rr, yearly=math.exp(random.uniform(-5.5, -2)))
        powers = [each.sample(events).diagnose(detailed=True).diagnostics[1] for each in analyses]
        whole, matched = (min((while_blinded(p) if blinded else p).value, 99) for p in powers)
        guesses.append(events_behind(matched, 0.5) / events_behind(whole, share))
    return float(spearmanr(ratios, guesses).statistic)

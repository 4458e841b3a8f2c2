"""Case series made straight from arrays, or from a CDM."""

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.core import Cohort, Exposure
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.designs.sccs import DESIGN
from ohdsi_lite.stats.events import Events

TARGET, NESTING = Cohort(1, "target", "target"), Cohort(2, "nesting", "nesting")
PLAIN = {
    "design": "sccs",
    "washout_days": 0,
    "first_outcome_only": False,
    "pre_exposure_days": [],
    "end_of_observation_days": 0,
    "splines": [],
}


def from_cdm(cdm, definitions):
    return StudyData.of(build_cohorts(cdm, definitions, of_people_in=None), definitions)


def from_spans(periods, eras, nesting=(), birth_day=-7000):
    """Each is a list of (person, first day, last day). People are numbered from 0."""

    def frame(rows, person):
        return pd.DataFrame(np.reshape(rows, (-1, 3)), None, [person, "start_day", "end_day"], int)

    entries = [
        frame(rows, "subject_id").assign(cohort_definition_id=cohort.id)
        for cohort, rows in ((TARGET, eras), (NESTING, nesting))
    ]
    observed = frame(periods, "person_id").assign(birth_day=birth_day, gender_concept_id=8532)
    definitions = dict.fromkeys([TARGET.id, NESTING.id], CohortDefinition(drugs=[1]))
    return StudyData.of({"cohort": pd.concat(entries), "observation": observed}, definitions)


def prepare(data, nested=False, **settings):
    exposure = Exposure("exposure", TARGET, nesting=NESTING if nested else None)
    return DESIGN.prepare(data, DESIGN.settings.model_validate(PLAIN | settings), exposure)


def events(*pairs):
    return Events.of(*np.array(pairs, np.int64).reshape(-1, 2).T)


def checks(sample):
    return {check.name: check for check in sample.diagnose(detailed=False).diagnostics}


def simulated(seed, people=400, latest_start=438, rr=2.0, daily=0.003, shape=lambda day, start: 1):
    """One era of 60 days in 500 each. Gives periods, eras, and each person's events by day."""
    rng, days = np.random.default_rng(seed), 500
    person, day = np.arange(people), np.arange(days)
    start = rng.integers(0, latest_start + 1, people)
    at_risk = (day > start[:, None]) & (day <= start[:, None] + 60)
    happened = rng.random(at_risk.shape) < daily * rr**at_risk * shape(day, start[:, None])
    periods = np.column_stack([person, 0 * person, 0 * person + days - 1])
    return periods, np.column_stack([person, start, start + 60]), happened

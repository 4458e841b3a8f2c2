"""Every design runs from arrays that have been through a pickle, with no CDM or store."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csc_array

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.core import Cohort, EstimateKey, Exposure, Question, Verdict
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.inputs import Baseline, StudyData
from ohdsi_lite.results.verdict import Ruling
from ohdsi_lite.run.blinding import Opening, permit
from ohdsi_lite.run.tasks import estimate_effects, run_task
from ohdsi_lite.study.plan import Task
from testbed.studies import LONG_ERAS

pytestmark = pytest.mark.slow

TARGET, COMPARATOR, HARM, CONTROL = (Cohort(n, f"cohort {n}", str(n)) for n in range(1, 5))
PEOPLE, DAYS, ERA = 12_000, 1500, 150
SUITED = LONG_ERAS | {"case_crossover": {"control_days_before": 200}}


@pytest.fixture(scope="module")
def data():
    """Everybody has one era of one of two drugs. The target triples the rate of the harm."""
    rng, person = np.random.default_rng(1), np.arange(PEOPLE)
    start, treated = rng.integers(0, DAYS - ERA, PEOPLE), rng.random(PEOPLE) < 0.5
    spans = [(np.where(treated, TARGET.id, COMPARATOR.id), person, start, start + ERA)]
    for outcome, rr in ((HARM, 3), (CONTROL, 1)):
        who, day = rng.integers(0, [[PEOPLE], [DAYS]], (2, 3000 * rr))
        exposed = treated[who] & (day >= start[who]) & (day <= start[who] + ERA)
        real = exposed | (rng.random(who.size) < 1 / rr)
        spans.append((outcome.id, who[real], day[real], day[real]))
    columns = ["cohort_definition_id", "subject_id", "start_day", "end_day"]
    entries = pd.concat(pd.DataFrame(dict(zip(columns, each, strict=True))) for each in spans)
    periods = pd.DataFrame({"person_id": person, "start_day": 0, "end_day": DAYS})
    periods = periods.assign(birth_day=-15_000, gender_concept_id=8532)
    return StudyData.of(
        {"cohort": entries.drop_duplicates(), "observation": periods},
        {n: CohortDefinition(drugs=[n]) for n in range(1, 5)},
        controls=ControlSettings(positive_effect_sizes=[2], min_events_to_model=30),
    )


def noise(rows):
    ids = np.arange(1, 4)
    reference = pd.DataFrame({"covariate_id": ids, "covariate_name": ids.astype(str)})
    matrix = csc_array(np.random.default_rng(2).random((rows, 3)) < 0.3, dtype=np.float32)
    return Covariates(matrix, reference.assign(analysis_id=210, concept_id=ids, is_binary=True))


@pytest.mark.parametrize("name", DESIGNS)
def test_a_task_runs_from_pickled_arrays(data, name):
    design = DESIGNS[name]
    recurrent = {} if design.needs_comparator else {"first_outcome_only": False}
    settings = design.settings(design=name, **recurrent, **SUITED.get(name, {}))
    exposure = Exposure("e", TARGET, COMPARATOR if design.needs_comparator else None)
    questions = [Question("harm", exposure, HARM, "e"), Question("none", exposure, CONTROL, "e", 1)]
    needs = design.prepare.needs(data, settings, exposure)
    inputs = replace(data, baseline=Baseline(noise(needs.person.size), needs.modelled))
    shared = {each.key: each.compute(inputs) for each in (needs.pool, needs.propensity) if each}
    given = Task("a", settings, exposure, questions), replace(inputs, known=shared | needs.known)
    task, copy = pickle.loads(pickle.dumps(given))

    tables = run_task(task, copy)
    harm, negative, positive = tables["estimate"].to_pandas().itertuples()
    assert (harm.status, math.isnan(harm.log_rr)) == ("blinded", True)
    effect = estimate_effects(replace(task, questions=task.of_interest), copy)["estimate"]
    effect = effect.to_pandas().iloc[0]
    for found, truth in ((effect, 3), (negative, 1), (positive, 2)):
        assert abs(found.log_rr - math.log(truth)) < 3 * found.se_log_rr < 0.7
    # Shared work that is not given is done, with the same result.
    for table, rows in run_task(task, inputs).items():
        assert rows.equals(tables[table])


@pytest.mark.parametrize(
    ("opening", "shown", "pooled"),
    [
        (Opening.NONE, {"seen"}, set()),
        (Opening.PASSING, {"seen", "open"}, {"weak"}),
        (Opening.ALL, {"seen", "open", "weak", "sealed"}, set()),
    ],
)
def test_what_each_opening_permits(opening, shown, pooled):
    rulings = {
        "open": Ruling(Verdict.OPEN, ""),
        "weak": Ruling(Verdict.POOL_ONLY, ""),
        "sealed": Ruling(Verdict.SEALED, ""),
        "seen": Ruling(Verdict.POOL_ONLY, ""),
        "empty": Ruling(Verdict.OPEN, "", estimable=False),
    }
    seen = {EstimateKey("a", "seen"), EstimateKey("another", "sealed")}
    found = permit({EstimateKey("a", q): each for q, each in rulings.items()}, opening, seen)
    assert {key.question_id for key in found.shown} == shown
    assert {key.question_id for key in found.pooled} == pooled

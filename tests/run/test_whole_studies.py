"""Faults that only show once the CDM, the designs and the controls are put together."""

import numpy as np
import pytest

from ohdsi_lite.run.folder import select
from testbed import changes
from testbed import timelines as t
from testbed.outputs import stored
from testbed.studies import CONTROLS

pytestmark = pytest.mark.slow


def test_a_procedure_100_days_before_that_triples_risk_triples_the_injected_rate(tmp_path):
    """The rate model looks back from the index day, and not ahead."""
    timelines, rng, people = t.Timelines(), np.random.default_rng(0), 12_000
    marked = rng.random(people) < 0.3
    for number in range(people):
        person = timelines.person(number).drug(
            t.THIAZIDE if number % 4 == 0 else t.LISINOPRIL, 0, 99
        )
        person.procedure(t.BIOPSY, -100 if marked[number] else 200)
        if rng.random() < 0.03 * (1 + 2 * marked[number]):
            person.condition(t.ASTHMA, rng.integers(100))
    person.condition(t.ANGIOEDEMA, 50)
    study = changes.study_of("cohort_method") | {"blind": True}
    study["analyses"]["cohort_method"]["adjustment"] = {"method": "none"}
    study["controls"] = {"negative_outcomes": [t.ASTHMA], "positive_effect_sizes": [4]}
    cdm, out = timelines.write(tmp_path / "cdm"), tmp_path / "out"
    changes.run_undrawn(changes.write_study(study, tmp_path), cdm, out)
    injected = select(out, "SELECT subject_id FROM injected_outcome", private=True)["subject_id"]
    share = marked[injected.to_numpy()].mean()
    assert share / (1 - share) / (0.3 / 0.7) == pytest.approx(3, rel=0.25)


def test_each_comparison_has_its_own_null_and_one_without_people_stops_no_other(tmp_path):
    timelines = changes.varied_cdm()
    timelines.person(9999).drug(t.METFORMIN, 0, 99)
    study = changes.study_of("cohort_method")
    study["cohorts"] = changes.COHORTS | {"one": {"drugs": [t.METFORMIN]}}
    arms = [("ace", "thiazide"), ("thiazide", "ace"), ("ace", "one")]
    study["questions"] = [changes.QUESTION | {"target": a, "comparator": b} for a, b in arms]
    study["controls"] = {"negative_outcomes": CONTROLS[:8], "positive_effect_sizes": []}
    study["analyses"]["empty"] = {"design": "cohort_method", "min_age": 140}
    cdm, out = timelines.write(tmp_path / "cdm"), tmp_path / "out"
    changes.run_undrawn(changes.write_study(study, tmp_path), cdm, out)
    tables = stored(out)
    asked = tables["estimate"].query("true_rr.isna()").set_index(["analysis", "comparator"])
    assert asked.loc["empty"].reason.str.startswith("Nobody is left").tolist() == [True] * 3
    assert "at least 10 people in each arm" in asked.reason["cohort_method", "one"]
    assert asked.loc["cohort_method"].cal_rr.notna().tolist() == [True, True, False]
    nulls = tables["calibration"].dropna(subset="null_mean")
    assert (nulls.null_mean.nunique(), len(nulls)) == (2, 2)
    assert nulls.n_negative.max() <= 8

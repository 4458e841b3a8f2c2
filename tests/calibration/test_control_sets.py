"""What a study's control sets add to plain calibration."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ohdsi_lite.calibration.control_sets import ControlSet
from ohdsi_lite.controls.hierarchy import ConceptHierarchy
from ohdsi_lite.results.store import open_results
from ohdsi_lite.simulation.demo_world import CONTROLS
from ohdsi_lite.stats.calibration import fit_calibration
from ohdsi_lite.study.model import CalibrationSettings
from testbed.timelines import ASTHMA, SEVERE_ASTHMA
from tests.controls import choosing
from tests.stats.calibration.examples import from_counts

COUNTS = [9, 14, 7, 20, 11, 6, 8, 0], [10, 11, 9, 15, 14, 8, 0, 0]
NO_DIAGNOSTICS = pd.DataFrame(columns=["exposure_id", "question_id", "name", "status"])


def control_set(unmade=None):
    controls, curves = from_counts(*COUNTS)
    ids = list("abcdefgh")
    estimates = controls[["log_rr", "se_log_rr"]].replace(np.inf, np.nan)
    estimates = estimates.assign(
        question_id=ids,
        exposure_id="x",
        parent_id=None,
        believed_effect=False,
        true_rr=1.0,
        reason=[None] * 6 + ["One bound.", "No event."],
        **dict.fromkeys(["rr", "ci_95_lb", "ci_95_ub", "p"], np.nan),
    )
    profiles = pd.DataFrame(
        {
            "question_id": np.repeat(ids, len(curves.log_rr)),
            "log_rr": np.tile(curves.log_rr, len(ids)),
            "log_likelihood": curves.log_likelihood.ravel(),
            "slope": curves.slope.ravel(),
        }
    ).dropna()
    shuffled = profiles.sample(frac=1, random_state=0)
    return ControlSet(estimates, NO_DIAGNOSTICS, CalibrationSettings(), None, shuffled, unmade)


def test_a_control_with_one_empty_arm_is_used_and_one_without_events_says_why_not():
    found = control_set()
    controls, profiles = from_counts(*COUNTS)
    assert found.calibration.null == fit_calibration(controls, profiles=profiles).null
    assert found.controls.used_for_calibration.tolist() == [True] * 7 + [False]
    assert found.controls.left_out.tolist() == [None] * 7 + ["No event."]


def test_imputed_controls_shift_their_parent_and_change_neither_the_fit_nor_the_metrics():
    unmade = pd.DataFrame(
        {"parent_id": [*"abcdefh", "elsewhere"], "true_rr": 2.0, "reason": "Rare."}
    )
    plain, found = control_set(), control_set(unmade)
    imputed, parents = found.tables()["imputed_control"], plain.controls[:6]
    assert imputed.question_id.tolist() == list("abcdef")
    assert_allclose(imputed.log_rr, parents.log_rr + np.log(2))
    assert_allclose(imputed.se_log_rr, parents.se_log_rr)
    assert_allclose(imputed.cal_rr, 2 * parents.cal_rr)
    assert found.calibration == plain.calibration
    assert not found.calibration.slopes_fitted
    assert found.tables()["metric"].equals(plain.tables()["metric"])


def test_a_study_calibrates_with_the_clusters_of_its_vocabulary(demo_run):
    with open_results(demo_run.unblinded) as results:
        rows = results["estimate"].query("analysis == 'matched'")
        [stored] = results["calibration"].query("analysis == 'matched'").itertuples()
        profiles = results["likelihood_profile"].query("analysis == 'matched'")
    negatives = rows[rows.used_for_calibration.eq(True) & (rows.true_rr == 1)]
    system = {name: group for group, names in CONTROLS.items() for name in names}
    pairs = set(zip(negatives.cluster, negatives.outcome.map(system), strict=True))
    assert len(pairs) == negatives.cluster.nunique() == len(CONTROLS)
    assert rows.cluster[rows.true_rr.isna()].isna().all()
    related, unrelated = (
        ControlSet(each, NO_DIAGNOSTICS, CalibrationSettings(), None, profiles).summary()
        for each in (negatives, negatives.drop(columns="cluster"))
    )
    assert stored.null_mean_lb == pytest.approx(related["null_mean_lb"])
    assert related["null_mean_lb"] < unrelated["null_mean_lb"]


def test_controls_are_linked_by_descent_and_by_parents_that_set_them_apart(tmp_path):
    lungs, lips = [ASTHMA, SEVERE_ASTHMA, choosing.COPD], [choosing.HIVES, choosing.OUTCOME]
    sugars, other = [choosing.GLIPIZIDE, choosing.GLYBURIDE], [choosing.INSULIN, choosing.WART]
    with choosing.choosing_cdm().open(tmp_path) as cdm:
        kinship = ConceptHierarchy(cdm, [*lungs, *lips, *sugars, *other, choosing.BUNION])
    expected = {each: min(group) for group in (lungs, lips, sugars) for each in group}
    assert kinship.clusters([*lungs, *lips, *sugars, *other]) == expected
    assert kinship.clusters([choosing.WART, choosing.BUNION]) == {}  # only a broad parent
    assert kinship.clusters(lips) == dict.fromkeys(lips, min(lips))


def test_a_study_stores_one_sided_and_credible_p_values_only_once_unblinded(demo_run):
    columns = ["cal_p_upper", "cal_p_lower", "cal_p_lb", "cal_p_ub"]
    with open_results(demo_run.blinded) as results:
        assert results["estimate"].query("true_rr.isna()")[columns].isna().all(axis=None)
    with open_results(demo_run.unblinded) as results:
        rows, fits = results["estimate"].dropna(subset="cal_p"), results["calibration"]
        unmade, imputed = (
            results["positive_control"].dropna(subset="reason"),
            results["imputed_control"],
        )
        levels, metrics = results["calibration_level"], results["metric"]
    assert_allclose(2 * np.minimum(rows.cal_p_upper, rows.cal_p_lower), rows.cal_p)
    asked = rows[rows.true_rr.isna()]
    assert (asked.cal_p_lb < asked.cal_p_ub).all()
    assert ((fits.ease_lb < fits.ease) & (fits.ease < fits.ease_ub)).all()
    assert fits.n_by_profile.sum() > 0
    assert 0 < len(imputed) <= len(unmade)
    usual = levels.query("alpha == 0.05 and true_rr == 1").merge(
        metrics.query("estimable_only"), on=["analysis", "control_set", "true_rr", "calibrated"]
    )
    assert usual.significant.tolist() == pytest.approx(usual.type_1_error.tolist())

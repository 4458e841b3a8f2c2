import numpy as np
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.calibration.control_sets import ControlSet
from ohdsi_lite.core import LikelihoodProfile
from ohdsi_lite.run.folder import select
from ohdsi_lite.stats.calibration import fit_calibration
from ohdsi_lite.stats.profile import GRID
from ohdsi_lite.study.model import CalibrationSettings
from testbed.outputs import undrawn
from testbed.studies import CONTROLS, OTHER_DRUGS, RARE_CONTROL, write_study


def query(out, sql, private=False):
    return select(out, sql, private=private).to_pandas()


def test_positive_controls_move_the_estimate_by_their_size(small_run):
    rows = ohdsi_lite.read_results(small_run)
    pairs = rows.merge(
        rows, left_on=["analysis", "parent_id"], right_on=["analysis", "question_id"]
    )
    assert set(pairs.true_rr_x) == {1.5, 2, 4}
    assert (pairs.comparator_outcomes_x == pairs.comparator_outcomes_y).all()
    assert (pairs.target_subjects_x == pairs.target_subjects_y).all()
    moved = pairs.log_rr_x - pairs.log_rr_y - np.log(pairs.true_rr_x)
    assert moved.groupby(pairs.true_rr_x).mean().abs().max() < 0.05


@pytest.mark.parametrize("adjustment", ['"stratify", strata = 5', '"match"'])
@undrawn()
def test_achieved_sizes_equal_the_rates_of_the_analysis(small_run, small_cdm, tmp_path, adjustment):
    study = write_study(tmp_path, ('"stratify", strata = 5', adjustment))
    ohdsi_lite.run_study(study, cdm=small_cdm, out=small_run)
    rows = query(
        small_run,
        """SELECT achieved_rr, made.true_rr,
               (own.target_outcomes / own.target_days)
               / (parent.target_outcomes / parent.target_days) AS measured
           FROM positive_control made JOIN estimate own USING (analysis, question_id)
           JOIN estimate parent ON parent.analysis = made.analysis
               AND parent.question_id = made.parent_id""",
    )
    assert len(rows) > 30
    np.testing.assert_allclose(rows.achieved_rr, rows.measured)
    np.testing.assert_allclose(rows.achieved_rr, rows.true_rr, rtol=0.02)


def test_events_are_injected_only_while_at_risk_on_the_target(small_run):
    rows = query(
        small_run,
        """SELECT cohort_definition_name AS arm, bool_and(
               event_date BETWEEN cohort_start_date + 1 AND cohort_end_date) AS at_risk
           FROM injected_outcome JOIN cohort USING (subject_id)
           JOIN cohort_definition USING (cohort_definition_id)
           WHERE cohort_definition_name IN ('ace', 'thiazide') GROUP BY 1""",
        private=True,
    )
    assert rows.to_numpy().tolist() == [["ace", True]]


def test_a_rare_control_is_listed_with_its_reason(small_run):
    rows = query(small_run, f"SELECT * FROM positive_control WHERE outcome LIKE '%{RARE_CONTROL}'")
    assert len(rows) == 6
    assert rows.reason.str.startswith("Too rare").all()


@undrawn()
def test_another_control_leaves_the_injected_events_of_the_rest(small_run, small_cdm, tmp_path):
    sql = "SELECT * FROM injected_outcome"
    ohdsi_lite.run_study(
        write_study(tmp_path, ("[1000, ", "[")), cdm=small_cdm, out=tmp_path / "less"
    )
    fewer, every = query(tmp_path / "less", sql, True), query(small_run, sql, True)
    assert 0 < len(fewer) < len(every)
    same_controls = every[every.question_id.isin(fewer.question_id)].reset_index(drop=True)
    pd.testing.assert_frame_equal(fewer, same_controls)


def test_a_control_is_calibrated_without_its_family_or_another_analysis(small_run):
    rows = ohdsi_lite.read_results(small_run).query("analysis == 'crude' and true_rr > 0")
    rows = rows.assign(family=rows.outcome_concept_id, true_log_rr=np.log(rows.true_rr))
    own, rest = rows[rows.family == CONTROLS[0]], rows[rows.family != CONTROLS[0]]
    points = query(small_run, "SELECT * FROM likelihood_profile WHERE analysis = 'crude'", False)
    curves = points.pivot(index="question_id", columns="log_rr").reindex(rest.question_id)
    profiles = LikelihoodProfile(GRID, curves.log_likelihood.to_numpy(), curves.slope.to_numpy())
    expected = fit_calibration(rest, profiles=profiles).apply(own.log_rr, own.se_log_rr)
    np.testing.assert_allclose(own.cal_p, expected.cal_p, rtol=1e-6)


def seven_controls():
    estimates = pd.DataFrame({"question_id": list("qabcdefg"), "exposure_id": "e"})
    return estimates.assign(
        true_rr=[np.nan] + [1.0] * 7,
        log_rr=[np.nan, 2, 0.1, -0.1, 0, 0.2, -0.2, 0],
        se_log_rr=0.1,
        parent_id=None,
        believed_effect=False,
        reason=None,
        **dict.fromkeys(["ci_95_lb", "ci_95_ub", "p"], np.nan),
    )


@pytest.mark.parametrize(("whole", "used"), [("pass", 6), ("fail", 7), ("not_evaluated", 7)])
def test_an_unbalanced_control_counts_only_where_the_whole_analysis_fails(whole, used):
    diagnostics = pd.DataFrame(
        [
            ("e", None, "shared_balance", whole),
            ("e", "a", "balance", "fail"),
            ("e", "b", "mdrr", "fail"),
        ],
        columns=["exposure_id", "question_id", "name", "status"],
    )
    controls = ControlSet(seven_controls(), diagnostics, CalibrationSettings(), None)
    assert controls.calibration.n_negative == used
    why = "It does not pass on covariate balance for this outcome."
    assert controls.controls.left_out.tolist() == [None if used == 7 else why] + [None] * 6
    assert controls.controls.used_for_calibration.tolist() == [used == 7] + [True] * 6


@pytest.mark.parametrize(("failing", "used"), [("qabcd", 7), ("qab", 5), ("abcd", 3)])
def test_a_design_without_shared_diagnostics_fails_as_a_whole_where_most_outcomes_do(failing, used):
    diagnostics = pd.DataFrame({"exposure_id": "e", "question_id": list(failing)})
    diagnostics = diagnostics.assign(name="rare_outcome", status="fail")
    controls = ControlSet(seven_controls(), diagnostics, CalibrationSettings(), None)
    assert controls.controls.used_for_calibration.sum() == used


def test_exposure_controls_calibrate_a_question_that_has_no_others(small_cdm, tmp_path):
    pairs = zip(OTHER_DRUGS[::2], OTHER_DRUGS[1::2], strict=True)
    lines = [f"{target};{comparator}" for target, comparator in [*pairs, (100, 2000), (2001, 200)]]
    (tmp_path / "drugs.csv").write_text("\n".join(["Target ID;Comparator ID", *lines]))
    outcomes = f"negative_outcomes = {[*CONTROLS, RARE_CONTROL]}"
    edits = (
        (outcomes, 'negative_exposures = "drugs.csv"'),
        ("[cohorts]", "blind = false\n[cohorts]"),
    )
    ohdsi_lite.run_study(write_study(tmp_path, *edits), cdm=small_cdm, out=tmp_path / "out")
    rows = ohdsi_lite.read_results(tmp_path / "out").query("analysis == 'crude'")
    assert set(rows.outcome) == {"angioedema"}
    assert rows.control_set.nunique() == 1
    # Controls that use the study's own target or comparator are left out.
    assert rows.target[rows.true_rr == 1].tolist() == [f"drug {d}" for d in OTHER_DRUGS[::2]]
    assert rows.cal_rr[rows.true_rr.isna()].item() > 1

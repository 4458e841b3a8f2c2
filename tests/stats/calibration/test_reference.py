"""Maximum likelihood against separate SciPy fits of EmpiricalCalibration's data sets."""

import json
from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ohdsi_lite.stats.calibration import cross_validate, fit_calibration, leave_family_out
from ohdsi_lite.stats.metrics import wald_p
from tests.stats.calibration.examples import log_likelihood

pytestmark = pytest.mark.slow

NEGATIVES_ONLY = ["sccs", "case_control", "cohort_method"]
WITH_POSITIVES = ["southworth", "graham"]
HARD = ["hard_benchmark", "hard_outlier"]
KEYS = {"sd": "error_model", "variance": "error_model_chapter", "log-sd": "error_model_legacy"}
PREFIXES = {"sd": "cal", "variance": "chapter", "log-sd": "legacy"}


@pytest.fixture
def folder(shared):
    return shared / "reference" / "calibration"


@pytest.fixture
def table(folder, name):
    frame = pd.read_csv(folder / f"{name}.csv")
    return frame.assign(family=frame.get("name", frame["id"]))


@pytest.fixture
def exact(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]["exact"]


@pytest.fixture
def rows(folder, name):
    return pd.read_csv(folder / f"{name}_rows_exact.csv")


def assert_same_intervals(found, expected, prefix, tolerance=1e-4):
    for part in ("log_rr", "log_lb", "log_ub"):
        assert_allclose(found[f"cal_{part}"], expected[f"{prefix}_{part}"], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", NEGATIVES_ONLY + WITH_POSITIVES + HARD)
def test_null(table, exact):
    null = fit_calibration(table, method="ml").null
    assert astuple(null) == pytest.approx((exact["null"]["mean"], exact["null"]["sd"]), abs=1e-5)
    found = log_likelihood(table.query("true_log_rr == 0"), (null.mean, 1, null.sd, 0), "sd")
    assert found > exact["null"]["log_likelihood"] - 1e-6


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, form) for name in WITH_POSITIVES for form in KEYS]
    + [(name, form) for name in HARD for form in ("sd", "variance")],
)
def test_error_model(table, exact, form):
    model = astuple(fit_calibration(table, method="ml", form=form).error_model)
    *parameters, best = exact[KEYS[form]].values()
    assert model == pytest.approx(parameters, abs=1e-4)
    assert log_likelihood(table, model, form) > best - 1e-6


@pytest.mark.parametrize("name", NEGATIVES_ONLY + WITH_POSITIVES)
def test_p_values_and_intervals_from_the_null_alone(table, exact, rows):
    calibration = fit_calibration(table.query("true_log_rr == 0"), method="ml")
    found = calibration.apply(table.log_rr, table.se_log_rr)
    assert calibration.ease == pytest.approx(exact["ease"], abs=1e-5)
    assert_allclose(found.cal_p, rows.cal_p, atol=1e-5)
    assert_same_intervals(found, rows, "null_only")


@pytest.mark.parametrize("form", KEYS)
@pytest.mark.parametrize("name", WITH_POSITIVES)
def test_intervals_from_the_error_model(table, rows, form):
    found = fit_calibration(table, method="ml", form=form).apply(table.log_rr, table.se_log_rr)
    assert_allclose(found.cal_p, rows.cal_p, atol=1e-5)
    assert_same_intervals(found, rows, PREFIXES[form])


@pytest.mark.parametrize("name", NEGATIVES_ONLY + WITH_POSITIVES)
def test_leave_one_out_p_values(table, exact, rows):
    negative = table.true_log_rr == 0
    found = leave_family_out(table, method="ml").cal_p[negative]
    assert_allclose(found, rows.loo_cal_p[negative], atol=1e-5)
    assert (found < 0.05).sum() == exact["leave_one_out"]["negatives_with_cal_p_below_0_05"]


@pytest.mark.parametrize("name", WITH_POSITIVES)
def test_leave_one_out_intervals(table, exact, rows):
    truth = table.true_log_rr.dropna()
    found = leave_family_out(table, method="ml").loc[truth.index]
    assert_same_intervals(found, rows.loc[truth.index], "loo")
    covered = truth.between(found.cal_log_lb, found.cal_log_ub).sum()
    assert covered == exact["leave_one_out"]["controls_covered_calibrated"]


@pytest.mark.parametrize("name", NEGATIVES_ONLY + WITH_POSITIVES + HARD)
def test_counts_of_controls(folder, table, name):
    entry = json.loads((folder / "expected.json").read_text())[name]
    found = fit_calibration(table, method="ml")
    assert (found.n_negative, found.n_positive) == (entry["n_negative"], entry["n_positive"])


@pytest.mark.parametrize("name", NEGATIVES_ONLY + WITH_POSITIVES)
def test_uncalibrated_and_one_sided_p_values(table, exact, rows):
    found = fit_calibration(table, method="ml").one_sided(table.log_rr, table.se_log_rr)
    assert_allclose(found, rows[["cal_p_upper", "cal_p_lower"]], atol=1e-5)
    assert_allclose(wald_p(table.log_rr, table.se_log_rr), rows.p, rtol=1e-6)
    counts, truth = exact["leave_one_out"], table.true_log_rr
    significant = wald_p(table.log_rr, table.se_log_rr)[truth == 0] < 0.05
    assert significant.sum() == counts["negatives_with_p_below_0_05"]
    if truth.max() > 0:
        covered = wald_p(table.log_rr - truth, table.se_log_rr) > 0.05
        assert covered.sum() == counts["controls_covered_uncalibrated"]


@pytest.mark.parametrize("name", NEGATIVES_ONLY + WITH_POSITIVES)
def test_the_estimate_of_interest_is_a_row_that_is_tested_above(exact, rows):
    expected = exact["estimate_of_interest"]
    row = rows[rows["id"] == expected["id"]].iloc[0]
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", NEGATIVES_ONLY + WITH_POSITIVES)
def test_posterior(table, exact):
    calibration = fit_calibration(table, method="ml")
    asked = table[table["id"] == exact["estimate_of_interest"]["id"]]
    p = calibration.credible_p(asked.log_rr, asked.se_log_rr).to_numpy()[0]
    found = calibration.credible_null() | {"cal_p": p[:3], "cal_p_upper": p[3:]}
    for key, expected in exact["posterior"].items():
        points = [expected[point] for point in ("lb", "median", "ub")]
        assert_allclose(found[key], points, atol=1e-3, rtol=0, err_msg=key)


@pytest.mark.parametrize("name", WITH_POSITIVES)
def test_coverage_at_every_level_is_within_one_control_of_r(folder, table, name):
    controls = table.dropna(subset="true_log_rr")
    at_truth = cross_validate(controls, method="ml").cal_p_at_truth.dropna()
    sizes = np.exp(controls.true_log_rr[at_truth.index]).round(3)
    expected = pd.read_csv(folder / f"{name}_coverage_r.csv").query("interval == 'calibrated'")
    assert len(expected) == 32
    for row in expected.itertuples():
        covered = at_truth[sizes == row.true_rr] > 1 - row.ci_width
        assert abs(covered.sum() - row.within * len(covered)) < 1.001


def test_the_error_model_of_the_benchmark_extract(shared):
    table = pd.read_csv(shared / "reference/metrics/benchmark_extract.csv")
    entry = json.loads((shared / "reference/metrics/expected.json").read_text())[
        "benchmark_extract"
    ]
    table = table.assign(family=table.target_id, true_log_rr=np.log(table.target_effect_size))
    *parameters, _ = entry["error_model"]["exact"].values()
    assert astuple(fit_calibration(table, method="ml").error_model) == pytest.approx(
        parameters, abs=1e-4
    )
    found = leave_family_out(table, method="ml")
    covered = table.true_log_rr.between(found.cal_log_lb, found.cal_log_ub).sum()
    assert covered == entry["loo_covered_exact"]


def test_leave_one_out_where_r_diverges(shared):
    table = pd.read_csv(shared / "reference/metrics/benchmark_extract.csv")
    expected = pd.read_csv(shared / "reference/metrics/benchmark_extract_loo_exact.csv")
    table = table.assign(family=table.target_id, true_log_rr=np.log(table.target_effect_size))
    found = leave_family_out(table, method="ml")
    assert_allclose(found.cal_p, expected.loo_cal_p, atol=1e-5)
    assert_same_intervals(found, expected, "loo", tolerance=1e-3)
    assert np.isfinite(found.cal_se_log_rr).sum() == 97


@pytest.mark.parametrize("adjustment", ["crude", "matched", "stratified"])
def test_default_covers_the_truth_of_the_benchmark_study(shared, adjustment):
    folder = shared / "workload/hades/small"
    files = [folder / "estimates.csv", folder / "estimates_positive_controls.csv"]
    table = pd.concat(map(pd.read_csv, files), ignore_index=True)
    table = table[table.adjustment == adjustment]
    table = table.assign(
        log_rr=table.logRr,
        se_log_rr=table.seLogRr,
        true_log_rr=np.log(table.targetEffectSize.fillna(1)),
        family=table.oldOutcomeId.fillna(table.outcomeId),
    )
    controls = table[table.family >= 2_009_000_000]
    found = leave_family_out(controls).dropna()
    truth = controls.true_log_rr[found.index]
    assert 0.90 <= truth.between(found.cal_log_lb, found.cal_log_ub).mean() <= 0.99
    angioedema = table[table.outcomeId == 432791]
    row = fit_calibration(controls).apply(angioedema.log_rr, angioedema.se_log_rr).iloc[0]
    assert 0 < row.cal_log_lb < np.log(3) < row.cal_log_ub

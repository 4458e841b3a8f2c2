import numpy as np
import pytest
from scipy.stats import norm

from ohdsi_lite.stats.calibration import cross_validate, fit, fit_calibration
from ohdsi_lite.stats.calibration.checks import anderson_darling
from tests.stats.calibration.examples import families, negatives

pytestmark = pytest.mark.slow


def test_anderson_darling_is_the_weighted_distance_between_the_distributions():
    values = np.random.default_rng(0).exponential(size=20)
    u = (np.arange(400_000) + 0.5) / 400_000
    steps = np.sort(norm.cdf(values, values.mean(), values.std(ddof=1)))
    distance = 20 * np.mean((np.searchsorted(steps, u) / 20 - u) ** 2 / (u * (1 - u)))
    assert anderson_darling(values) == pytest.approx(distance * (1 + 0.75 / 20 + 2.25 / 400), 1e-3)


@pytest.mark.parametrize("method", ["integrated", "ml"])
def test_a_control_with_a_real_effect_is_named_by_its_row(method):
    log_rr = np.random.default_rng(0).normal(0.1, 0.15, 30)
    log_rr[[3, 17]] = np.nan, 1.2
    assert fit_calibration(negatives(log_rr, 0.1), method=method).checks.outliers == (17,)


def test_two_clusters_of_controls_are_not_normal():
    log_rr = np.random.default_rng(0).normal(np.resize([0, 0.8], 40), 0.05)
    checks = fit_calibration(negatives(log_rr, 0.05)).checks
    assert (checks.not_normal, checks.outliers) == (True, ())


def test_sound_controls_seldom_raise_a_flag():
    rng = np.random.default_rng(0)
    checks = [
        fit_calibration(families(rng, 15).query("true_log_rr == 0")).checks for _ in range(300)
    ]
    assert 0 < np.mean([bool(each.outliers) for each in checks]) < 0.08
    assert np.mean([each.not_normal for each in checks]) < 0.03


@pytest.mark.parametrize("method", ["integrated", "ml"])
def test_p_at_the_truth_says_whether_the_interval_covers_it(method):
    controls = families(np.random.default_rng(0), 40, slope=0.8, slope_sd=0.1)
    rows = cross_validate(controls, method=method)
    covered = controls.true_log_rr.between(rows.cal_log_lb, rows.cal_log_ub)
    assert not covered.all()
    assert covered.equals(rows.cal_p_at_truth > 0.05)


def test_very_many_families_are_left_out_several_at_a_time(monkeypatch):
    controls = negatives(np.linspace(-1, 1, 12), 0.1)
    monkeypatch.setattr(fit, "MAX_FOLDS", 4)
    expected = fit_calibration(controls.drop([1, 5, 9])).apply(controls.log_rr[5], 0.1)
    assert cross_validate(controls).cal_p[5] == pytest.approx(expected.cal_p[0])

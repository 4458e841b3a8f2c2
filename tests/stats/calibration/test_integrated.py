import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from ohdsi_lite.stats.calibration import fit_calibration
from tests.stats.calibration.examples import EFFECTS, families, negatives

pytestmark = pytest.mark.slow


def with_heavy_tails(p, degrees=6):
    """Below 0.05, the normal deviate is read on Student's t with the same 95% limits."""
    return max(p, 2 * stdtr(degrees, ndtri(p / 2) * stdtrit(degrees, 0.975) / ndtri(0.975)))


@pytest.mark.parametrize("count", [5, 10, 100, 2000])
def test_exact_controls_give_the_textbook_t_prediction(count):
    y = np.random.default_rng(0).normal(0.2, 0.3, count)
    # Flat priors on the mean and the SD leave n - 2 degrees of freedom.
    scale = np.sqrt(y.var(ddof=2) * (1 + 1 / count))
    half_width = stdtrit(count - 2, 0.975) * scale
    row = fit_calibration(negatives(y, 1e-9)).apply(1, 1e-9).iloc[0]
    effect = 1 - y.mean()
    p = with_heavy_tails(2 * stdtr(count - 2, -effect / scale))
    expected = (effect - half_width, effect + half_width, p)
    assert (row.cal_log_lb, row.cal_log_ub, row.cal_p) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("sd", [0, 0.3])
def test_null_agrees_with_a_plain_grid_over_mean_and_sd(sd):
    controls = families(np.random.default_rng(0), 15, sd=sd)
    y, se = controls.query("true_log_rr == 0")[["log_rr", "se_log_rr"]].to_numpy().T
    edges = np.linspace(0, 2, 801)
    mean, spread = np.meshgrid(np.linspace(-1.5, 2, 300), (edges[1:] + edges[:-1]) / 2)
    variance = spread[..., None] ** 2 + se**2
    weight = np.exp(-(np.log(variance) + (y - mean[..., None]) ** 2 / variance).sum(axis=2) / 2)
    weight /= weight.sum()
    median = np.interp(0.5, np.append(0, weight.sum(axis=1).cumsum()), edges)
    p = 2 * np.sum(weight * ndtr((mean - 0.7) / np.hypot(spread, 0.2)))

    found = fit_calibration(controls)
    assert found.null.mean == pytest.approx(np.sum(weight * mean), abs=1e-6)
    assert found.null.sd == pytest.approx(median, abs=1e-3)
    bias_variance = np.sum(weight * (spread**2 + (mean - found.null.mean) ** 2))
    p = with_heavy_tails(p, 6 * np.sqrt(1 + 0.2**2 / bias_variance))
    assert found.apply(0.7, 0.2).cal_p[0] == pytest.approx(p, abs=1e-6)


@pytest.mark.parametrize("se", [0.02, 0.1, 0.2, 0.5, 1.0])
def test_far_tails_are_those_of_a_heavy_tailed_bias_and_normal_chance(se):
    """The bias is Student's t on 6 degrees of freedom, with the 95% limits of the fitted null."""
    found = fit_calibration(negatives(0.1 * ndtri((np.arange(2000) + 0.5) / 2000), 1e-9))
    chance = np.linspace(-9, 9, 2001)
    shares, scale = np.diff(ndtr(chance)), 0.1 * ndtri(0.975) / stdtrit(6, 0.975)
    y = np.array([3, 4, 5]) * np.hypot(0.1, se)
    exact = 2 * stdtr(6, (se * (chance[1:] + chance[:-1]) / 2 - y[:, None]) / scale) @ shares
    p = found.apply(y, np.full(3, se)).cal_p.to_numpy()
    assert np.all(p > 0.95 * exact)
    assert np.all(p < 15 * exact)


@given(
    seed=st.integers(0, 1000),
    count=st.integers(5, 20),
    slope=st.sampled_from([-0.5, 0.1, 1]),
    slope_sd=st.sampled_from([0, 0.1, 0.6]),
    form=st.sampled_from(["sd", "variance", "log-sd"]),
)
def test_p_is_significant_exactly_when_the_interval_excludes_no_effect(
    seed, count, slope, slope_sd, form
):
    controls = families(np.random.default_rng(seed), count, slope=slope, slope_sd=slope_sd)
    calibration = fit_calibration(controls, form=form)
    near_the_bounds = np.array(calibration.significance_bounds(0.1)) + np.array([-1e-6, 1e-6])
    log_rr = np.append(np.linspace(-3, 3, 40), near_the_bounds)
    rows = calibration.apply(log_rr, np.full(len(log_rr), 0.1))
    assert ((rows.cal_p < 0.05) == ((rows.cal_log_lb > 0) | (rows.cal_log_ub < 0))).all()


def test_repeating_the_positive_controls_adds_no_confidence():
    controls = families(np.random.default_rng(0), 8, slope_sd=0.2)
    repeated = pd.concat([controls, *[controls.query("true_log_rr > 0")] * 5])
    assert_allclose(*(fit_calibration(table).apply(1.2, 0.1) for table in (controls, repeated)))


def test_unusual_parents_do_not_pass_for_a_slope():
    controls = families(np.random.default_rng(0), 40, slope_sd=0)
    most_biased = controls.query("true_log_rr == 0").nlargest(5, "log_rr").family
    controls = controls[(controls.true_log_rr == 0) | controls.family.isin(most_biased)]
    model = fit_calibration(controls).error_model
    assert (model.mean_slope, model.spread_slope) == pytest.approx((1, 0), abs=1e-9)
    assert fit_calibration(controls, method="ml").error_model.mean_slope > 1.2


def test_positive_controls_of_one_family_only_shift_the_null():
    controls = families(np.random.default_rng(0), 8, slope=0.5)
    copies = [controls.query("true_log_rr > 0 and family == 0")] * 2
    found = fit_calibration(pd.concat([controls.query("true_log_rr == 0"), *copies]))
    assert (found.n_positive, found.slopes_fitted, found.error_model.mean_slope) == (6, False, 1)


def test_positive_controls_without_parents_still_give_the_slope():
    controls = families(np.random.default_rng(0), 500, slope=0.7).assign(family=None)
    assert fit_calibration(controls).error_model.mean_slope == pytest.approx(0.7, abs=0.03)


def test_positive_controls_of_unknown_family_are_not_independent_evidence():
    rng = np.random.default_rng(0)
    misses, sizes = [], []
    for _ in range(150):
        controls = families(rng, 12, sd=0.3, slope=0.9).assign(family=None)
        fit = fit_calibration(controls)
        misses.append(fit.error_model.mean_slope - 0.9)
        sizes.append(fit._for_interval.mean_slope_variance)
    assert np.mean(sizes) > np.mean(np.square(misses))
    once = fit_calibration(controls).apply(1.5, 0.1).cal_se_log_rr[0]
    repeated = pd.concat([controls, *[controls.query("true_log_rr > 0")] * 5])
    assert fit_calibration(repeated).apply(1.5, 0.1).cal_se_log_rr[0] == pytest.approx(once)


def test_one_sided_p_values_are_the_two_tails():
    calibration = fit_calibration(families(np.random.default_rng(0), 10))
    log_rr, se = [-40, -0.5, 0.9, np.nan], [0.1] * 4
    upper, lower = calibration.one_sided(log_rr, se).to_numpy().T
    assert_allclose(upper + lower, [1, 1, 1, np.nan])
    assert_allclose(2 * np.minimum(upper, lower), calibration.apply(log_rr, se).cal_p)
    assert 0 < lower[0] < 1e-4 < upper[2] < 0.05


def test_credible_intervals_agree_with_draws_from_the_textbook_posterior():
    rng = np.random.default_rng(0)
    y = rng.normal(0.1, 0.3, 12)
    sd = np.sqrt(12 * y.var() / rng.chisquare(12 - 2, 400_000))
    mean = rng.normal(y.mean(), sd / np.sqrt(12))
    ease = sd * np.sqrt(2 / np.pi) * np.exp(-((mean / sd) ** 2) / 2) + mean * (
        2 * ndtr(mean / sd) - 1
    )
    z = (0.4 - mean) / np.hypot(sd, 0.1)
    edges = [mean + side * 1.959964 * np.hypot(sd, 0.2) for side in (-1, 1)]
    drawn = [mean, sd, ease, 2 * ndtr(-np.abs(z)), ndtr(-z), *edges]

    fit = fit_calibration(negatives(y, 1e-6))
    p = fit.credible_p(0.4, 0.1).to_numpy().reshape(2, 3)
    found = [*fit.credible_null().values(), *p, *fit.credible_bounds(0.2)[:, 0]]
    assert_allclose(found, np.quantile(drawn, [0.025, 0.5, 0.975], axis=1).T, atol=5e-3)


def test_the_spread_never_shrinks_with_the_effect():
    controls = families(np.random.default_rng(0), 20, sd=0.5, slope_sd=0)
    error = controls.log_rr - controls.true_log_rr
    controls["log_rr"] -= error * controls.true_log_rr / 2
    assert fit_calibration(controls, method="ml").error_model.spread_slope < 0
    assert fit_calibration(controls).error_model.spread_slope == 0


@pytest.mark.parametrize("slope_sd", [0, 0.2])
def test_ten_families_keep_the_promise_that_maximum_likelihood_breaks(slope_sd):
    rng = np.random.default_rng(0)
    covered = {"integrated": [], "ml": []}
    for _ in range(300):
        controls, new = (families(rng, n, sd=0.3, slope=0.9, slope_sd=slope_sd) for n in (10, 5))
        for method, hits in covered.items():
            rows = fit_calibration(controls, method=method).apply(new.log_rr, new.se_log_rr)
            hits.extend(new.true_log_rr.between(rows.cal_log_lb, rows.cal_log_ub))
    by_effect = np.reshape(covered["integrated"], (-1, len(EFFECTS))).mean(axis=0)
    assert ((by_effect > 0.935) & (by_effect < 0.99)).all()
    assert np.mean(covered["ml"]) < 0.92

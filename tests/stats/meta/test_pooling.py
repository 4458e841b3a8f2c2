import math

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy import stats

from ohdsi_lite.stats.meta import Curve, Evidence, pool
from ohdsi_lite.stats.profile import GRID

pytestmark = pytest.mark.slow


def log_likelihood(x, exposed, unexposed):
    return exposed * x - (exposed + unexposed) * np.logaddexp(0, x)


def counts(exposed, unexposed):
    """A site with equal time in each arm, known only by its profile."""
    slopes = exposed - (exposed + unexposed) / (1 + np.exp(-GRID))
    return Evidence(curve=Curve.through(GRID, log_likelihood(GRID, exposed, unexposed), slopes))


def test_a_site_with_an_empty_arm_counts():
    pooled = pool([counts(4, 0), counts(2, 2), counts(0, 0)], "fixed")
    assert np.exp([pooled.log_rr, *pooled.interval]) == approx([3, 0.691, 20.47], rel=1e-3)
    assert pooled.n_sites == 2
    deviance = stats.chi2_contingency([[4, 0], [2, 2]], False, "log-likelihood").statistic
    assert pooled.heterogeneity.q == approx(deviance, abs=0.02)


def test_three_sites_worked_on_paper():
    pooled = pool([Evidence(math.log(ratio), 0.2) for ratio in (1, 2, 4)], "dl")
    between = pooled.heterogeneity
    assert (between.q, between.i2, pooled.tau2) == approx((24.02, 0.917, 0.440), rel=2e-3)
    assert np.exp([pooled.log_rr, *pooled.interval]) == approx([2, 0.913, 4.382], abs=1e-3)


def test_all_events_on_one_side_give_one_bound_and_no_estimate_from_the_prior():
    pooled = pool([counts(4, 0), counts(3, 0)])
    assert math.isnan(pooled.log_rr)
    assert log_likelihood(pooled.interval[0], 7, 0) == approx(math.log(0.025), abs=0.02)
    assert pooled.interval[1] == math.inf


def test_profiles_are_used_only_where_a_site_has_few_events():
    large = Evidence(0.0, 0.14, counts(100, 100).curve)
    assert pool([large, large]).method == "bayesian"
    assert pool([large, Evidence(0.0, 0.45, counts(10, 10).curve)]).method == "bayesian-profiles"
    assert pool([large, Evidence()]).method == "single"
    assert pool([Evidence(), Evidence(1.0, 0.0)]).reason


@pytest.mark.parametrize(
    ("sites", "se", "tau"), [(2, 0.002, 0), (3, 0.01, 1), (200, 0.02, 0.3), (50, 0.5, 0), (4, 5, 0)]
)
def test_quadrature_agrees_with_the_conjugate_posterior(sites, se, tau):
    rng = np.random.default_rng(sites)
    errors = se * rng.uniform(0.5, 2, sites)
    log_rr = rng.normal(0.7, np.hypot(errors, tau)).clip(-10, 10)  # beyond is no estimate
    taus = np.geomspace(1e-6, 4, 4000)
    weights = 1 / (errors**2 + taus[:, None] ** 2)
    precision = weights.sum(axis=1) + 1 / 4
    means = weights @ log_rr / precision
    fit = np.log(weights).sum(axis=1) - np.log(precision) - weights @ log_rr**2
    mass = (fit + precision * means**2) / 2 - 2 * taus**2 + np.log(taus)
    mass = np.exp(mass - mass.max()) / np.exp(mass - mass.max()).sum()
    pooled = pool([Evidence(*pair) for pair in zip(log_rr, errors, strict=True)], "bayesian")
    for span, variance in ((pooled.interval, 0), (pooled.prediction, taus**2)):
        below = [mass @ stats.norm.cdf(x, means, np.sqrt(1 / precision + variance)) for x in span]
        assert below == approx([0.025, 0.975], abs=1e-3)
    assert mass[taus**2 < pooled.tau2].sum() == approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    "sites", [[(1, 0), (0, 1)], [(30, 0), (9, 1), (0, 2)], [(900, 300), (0, 3)]]
)
def test_quadrature_of_skewed_likelihoods_agrees_with_a_plain_grid(sites):
    x, taus = np.linspace(-12, 12, 1201), np.arange(0.02, 3, 0.04)
    density = np.zeros(len(x))
    curves = [log_likelihood(x, *site) for site in sites]
    for tau in taus:
        spread = stats.norm.pdf(x, 0, tau)
        each = [np.convolve(np.exp(curve - curve.max()), spread, "same") for curve in curves]
        density += np.prod(each, axis=0) * stats.norm.pdf(x, 0, 2) * stats.norm.pdf(tau, 0, 0.5)
    wanted = np.interp([0.5, 0.025, 0.975], np.cumsum(density) / density.sum(), x + 0.01)
    pooled = pool([counts(*site) for site in sites])
    assert [pooled.posterior.mu.median, *pooled.interval] == approx(wanted, abs=0.02)


def test_removing_bias_from_a_normal_likelihood_is_calibrating_its_estimate():
    curve = Curve.normal(0.9, 0.4).without_bias(mean=0.1, slope=0.8, sd=0.3)
    pooled = pool([Evidence(curve=curve)])
    assert (pooled.log_rr, pooled.se_log_rr) == approx((0.8 / 0.8, 0.5 / 0.8))


@pytest.mark.parametrize("sites", [2, 3])
def test_the_default_covers_with_few_sites_that_differ(sites):
    log_rr = np.random.default_rng(sites).normal(0, math.hypot(0.2, 0.05), (300, sites))
    networks = [[Evidence(x, 0.05) for x in row] for row in log_rr]
    assert np.mean([math.prod(pool(each).interval) < 0 for each in networks]) >= 0.93
    assert np.mean([math.prod(pool(each, "dl").interval) < 0 for each in networks]) < 0.9

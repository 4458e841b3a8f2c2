import itertools
import math

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy import stats
from scipy.special import expit

from ohdsi_lite.stats.meta import Curve, Evidence, pool
from ohdsi_lite.stats.protection import FEWER, MORE, Binomial, released_estimate, told
from ohdsi_lite.stats.risk_sets import RiskSets

DRAWS = (np.arange(2000) + 0.5) / 2000


def chances(count):
    answers, times = np.unique([told(count, 5, draw) for draw in DRAWS], return_counts=True)
    return dict(zip(answers.tolist(), times / DRAWS.size, strict=True))


def evidence(*sent):
    return Evidence(
        curve=Curve.through(*vars(released_estimate(Binomial(*sent), 5).profile).values())
    )


def test_any_small_count_gives_either_answer_and_the_best_guess_gains_little():
    more = np.array([chances(count)[MORE] for count in range(5)])
    assert all(chances(count).keys() == {FEWER, MORE} for count in range(5))
    for mean in (0.5, 1, 2, 3, 5, 10):
        prior = stats.poisson.pmf(range(1, 5), mean)
        prior /= prior.sum()
        best = (prior * more[1:]).max() + (prior * (1 - more[1:])).max()
        assert best - prior.max() < 0.15


@pytest.mark.parametrize(
    ("means", "offset"), [((1, 0.5), 0), ((0.5, 2), -2), ((4, 0.5), 1.5), ((2, 7), -1), ((9, 3), 0)]
)
def test_many_small_sites_pool_to_the_truth(means, offset):
    """The expected slope of what is released, summed exactly, crosses zero at the true ratio."""
    truth, weights = math.log(means[0] / means[1]) - offset, {}
    channel = [chances(count) for count in range(30)]
    x, slope = np.linspace(-3, 3, 25), np.zeros(25)
    for a, b in itertools.product(range(30), repeat=2):
        chance = stats.poisson.pmf([a, b], means).prod()
        if min(a, b) >= 5:
            slope += chance * (a - (a + b) * expit(x + offset))
            continue
        for (one, p), (other, q) in itertools.product(channel[a].items(), channel[b].items()):
            weights[one, other] = weights.get((one, other), 0) + chance * p * q
    for sent, weight in weights.items():
        profile = released_estimate(Binomial(*sent, offset), 5).profile
        slope += weight * np.interp(x, profile.log_rr, profile.slope)
    near = np.abs(x - truth) < 0.6
    assert np.interp(0, -slope[near], x[near]) == approx(truth, abs=0.04)


def test_an_empty_arm_still_gives_a_bound_at_a_site_and_in_a_pool():
    site = released_estimate(Binomial(65, FEWER, 0.0), 5)
    assert (math.isnan(site.log_rr), site.log_ub) == (True, math.inf)
    assert 5 < math.exp(site.log_lb) < 17.1  # the exact bound of 65 against 0
    pooled = pool([evidence(65, FEWER, 0.0)] * 2)
    assert site.log_lb < pooled.interval[0] < math.log(35)
    assert (pooled.interval[1], pooled.p < 1e-6) == (math.inf, True)
    assert not pool([evidence(FEWER, FEWER, 0.0)] * 2).bounded


def test_the_pool_of_protected_likelihoods_agrees_with_a_plain_grid():
    sent = [(MORE, FEWER, 0.0), (MORE, MORE, -1.0), (7, MORE, 0.4), (FEWER, MORE, 0.0)]
    x, density = np.linspace(-10, 10, 1001), 0
    profiles = [released_estimate(Binomial(*each), 5).profile for each in sent]
    wide = np.linspace(-30, 30, 3001)
    curves = [np.exp(np.interp(wide, each.log_rr, each.log_likelihood)) for each in profiles]
    for tau in np.arange(0.02, 2.5, 0.04):
        spread = stats.norm.pdf(x, 0, tau)
        each = [np.convolve(curve, spread / spread.sum(), "same")[1000:2001] for curve in curves]
        density += np.prod(each, axis=0) * stats.norm.pdf(x, 0, 2) * stats.norm.pdf(tau, 0, 0.5)
    wanted = np.interp([0.025, 0.975], np.cumsum(density) / density.sum(), x + 0.01)
    assert pool([evidence(*each) for each in sent]).interval == approx(wanted, abs=0.08)


def test_a_stratified_estimate_keeps_its_peak_and_width_as_two_counts():
    sets = RiskSets(np.array([[9.0, 3], [4, 14]]), np.array([[800.0, 100], [100, 300]]))
    exact = sets.estimate()
    fitted = Binomial.fitted(17, 13, exact.profile)
    assert math.log(17 / 13) - fitted.offset == approx(exact.log_rr, abs=0.02)
    assert math.sqrt((1 / 17 + 1 / 13) / fitted.scale) == approx(exact.se_log_rr, rel=0.05)

import math

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from scipy.stats import binom, binomtest, poisson_binom

from ohdsi_lite.core import Estimate
from ohdsi_lite.stats.ratios import Discordant, Informative, Rate, rate_ratio


@pytest.mark.parametrize(("exposed", "unexposed"), [(64, 17), (1, 1), (9, 0), (0, 6)])
def test_the_interval_of_a_rate_ratio_is_the_exact_binomial_one(exposed, unexposed):
    estimate = rate_ratio(Rate(exposed, 300), Rate(unexposed, 100))
    odds = 3 * np.exp([estimate.log_lb, estimate.log_ub])
    expected = binomtest(exposed, exposed + unexposed).proportion_ci()
    assert 1 - 1 / (1 + odds) == pytest.approx(expected)
    if exposed and unexposed:
        assert estimate.log_rr == pytest.approx(math.log(exposed / unexposed / 3))
    else:
        assert "only one bound" in estimate.reason


def test_a_rate_ratio_needs_events_and_time():
    assert "no event" in rate_ratio(Rate(0, 10), Rate(0, 10)).reason
    assert "no unexposed time" in rate_ratio(Rate(3, 10), Rate(0, 0)).reason


@pytest.mark.parametrize("counts", [[(30, 12), (200, 170)], [(2, 9), (3, 1)], [(5, 0), (4, 6)]])
def test_the_bounds_of_a_ratio_of_odds_ratios_raise_the_deviance_by_the_critical_value(counts):
    estimate = Discordant(*counts[0]).relative_to(Discordant(*counts[1]))
    bounds = [bound for bound in (estimate.log_lb, estimate.log_ub) if math.isfinite(bound)]
    assert len(bounds) == 1 + (counts[0][1] > 0)
    for bound in bounds:
        fit = sm.GLM(counts, np.ones(2), sm.families.Binomial(), offset=[bound, 0]).fit()
        assert fit.deviance == pytest.approx(3.841459, abs=1e-5)


@pytest.mark.parametrize("counts", [[(0, 0), (3, 4)], [(3, 4), (0, 0)], [(3, 0), (5, 0)]])
def test_a_table_with_an_empty_margin_gives_a_reason(counts):
    estimate = Discordant(*counts[0]).relative_to(Discordant(*counts[1]))
    assert estimate.reason
    assert estimate.profile is None


def test_few_events_get_the_mid_p_interval_of_their_own_chances():
    chance = np.array([0.1, 0.1, 0.2, 0.3, 0.5, 0.5, 0.7, 0.9])
    found = Informative(chance).widened(Estimate(0.0, 0.0, 0.0), 3)
    for bound, tail in ((found.log_lb, 0.025), (found.log_ub, 0.975)):
        count = poisson_binom(expit(logit(chance) + bound))
        assert count.sf(3) + count.pmf(3) / 2 == pytest.approx(tail)


def test_eight_pairs_against_two_are_no_finding():
    pairs = Discordant(8, 2).odds_ratio()
    assert Informative(np.full(10, 0.5)).widened(pairs, 8).log_lb < 0 < pairs.log_lb


@pytest.mark.parametrize(("events", "share"), [(16, 0.5), (40, 0.5), (40, 0.2), (200, 0.4)])
def test_the_detectable_ratio_gives_the_exact_test_its_power(events, share):
    def power(total):
        ratio = Informative(np.full(total, share)).detectable_ratio(exact_test=True)
        least = binom.isf(0.025, total, share)
        return binom.sf(least, total, expit(logit(share) + math.log(ratio)))

    assert np.mean([power(events + more) for more in range(-3, 4)]) == pytest.approx(0.8, abs=0.03)

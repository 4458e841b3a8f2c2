import math

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.stats import binomtest

from ohdsi_lite.stats.ratios import Discordant, Rate, rate_ratio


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

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from ohdsi_lite.stats.observation_end import Ends, _Likelihood, fit_end_model, leaving_hazard


def ends_after_events(cases, fatal_share):
    """A share of events ends observation after about 15 days. The data end after 400."""
    rng = np.random.default_rng(1)
    wait = np.where(rng.random(cases) < fatal_share, rng.exponential(15, cases), np.inf)
    left = np.minimum(np.minimum(wait, rng.exponential(2000, cases)), 400).astype(int)
    observed, age = left + rng.integers(0, 900, cases), rng.integers(0, 30000, cases)
    return Ends(left < 400, observed, age, np.full(1301, 1 / 2500)), left


def test_weights_follow_the_chance_of_the_end_that_was_seen():
    ends, left = ends_after_events(20_000, 0.3)
    model = fit_end_model(ends, np.arange(left.size), left)
    for censored, ratio in ((True, 1 + 0.3 * (1 - np.exp(-2)) / (0.7 * 30 / 2000)), (False, 1.185)):
        case = np.flatnonzero(ends.censored == censored)
        month = np.full(case.size, 30)
        last, long_before = (model.sizes(case, month * before, month) for before in (0, 30))
        assert np.median(last / long_before) == pytest.approx(ratio, rel=0.1)


def test_the_hazard_of_leaving_follows_a_sudden_rise():
    rng = np.random.default_rng(1)
    days = np.minimum(rng.geometric(0.001, 50_000), 500 + rng.geometric(0.05, 50_000))
    hazard = leaving_hazard(days, np.ones(days.size, bool))
    assert hazard[[100, 400, 510]] == pytest.approx([0.001, 0.001, 0.051], rel=0.15)


def test_gradient_equals_finite_differences():
    ends, left = ends_after_events(300, 0.3)
    likelihood = _Likelihood(ends, np.arange(300), left)
    at = np.array([0.4, 0.2, 0.1, 0.2, 0.5, 0.3, 0.2, 0.1])
    expected = approx_fprime(at, lambda x: likelihood.loss(x)[0], 1e-7)
    assert likelihood.loss(at)[1] == pytest.approx(expected, rel=1e-3, abs=1e-3)

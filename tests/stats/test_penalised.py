import math

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.sparse import csc_array

from ohdsi_lite.stats.penalised import choose_penalty, penalised_fit, penalised_likelihood
from ohdsi_lite.stats.profile import maximise
from ohdsi_lite.stats.regression import ConditionalPoisson, Cox
from ohdsi_lite.stats.risk_sets import EventTimes

pytestmark = pytest.mark.slow


class Confounded:
    """The exposure does nothing. The first three sparse terms cause it and the outcome."""

    def __init__(self, rows, terms, strength=1.0, seed=1):
        random = np.random.default_rng(seed)
        self.dense = (random.random((rows, terms)) < 0.2).astype(float)
        self.sparse = csc_array(self.dense)
        self.size = np.exp(0.3 * random.normal(size=rows))
        risk = strength * self.dense[:, :3].sum(axis=1)
        self.exposure = (random.logistic(size=rows) < 1.5 * risk - 1).astype(float)
        self.events = random.poisson(0.1 * self.size * np.exp(risk))
        self.time = random.exponential(np.exp(-risk))
        self.strata = np.arange(rows) // 8

    def poisson(self, rows=slice(None)):
        return ConditionalPoisson(self.strata[rows], self.events[rows], self.size[rows])

    def cox(self, rows=slice(None)):
        event = self.time[rows] < 0.2
        return Cox(EventTimes.of(np.minimum(self.time[rows], 0.2), event, None), event)

    def penalty(self):
        terms = (self.exposure, self.sparse)
        return choose_penalty(self.poisson, *terms, groups=self.strata, events=self.events, seed=1)

    def estimate(self, penalty):
        terms = (self.exposure, self.sparse)
        return maximise(penalised_likelihood(self.poisson(), *terms, penalty))


@pytest.mark.parametrize("kind", ["poisson", "cox"])
def test_the_profile_is_that_of_a_general_optimiser(kind):
    data, penalty = Confounded(600, 40), 3.0
    model = getattr(data, kind)()
    signed, costs = np.column_stack([data.dense, -data.dense]), np.full(80, penalty)
    likelihood = penalised_likelihood(model, data.exposure, data.sparse, penalty)

    def loss(coefficients, log_rr):
        value, residual = model.evaluate(log_rr * data.exposure + signed @ coefficients)
        return costs @ coefficients - value, costs - residual @ signed

    for log_rr in (0.0, 2.0, -1.0):
        bounds = [(0, None)] * costs.size
        best = minimize(loss, 0 * costs, (log_rr,), jac=True, bounds=bounds, tol=1e-14)
        residual = model.evaluate(log_rr * data.exposure + signed @ best.x)[1]
        assert likelihood(log_rr) == pytest.approx((-best.fun, residual @ data.exposure), abs=1e-4)


def test_the_chosen_penalty_removes_most_confounding():
    draws = [Confounded(6000, 300, seed=seed) for seed in range(6)]
    crude = np.mean([data.estimate(math.inf).log_rr for data in draws])
    assert abs(np.mean([data.estimate(data.penalty()).log_rr for data in draws])) < crude / 4


def test_noise_gets_fewer_terms_than_signal():
    def terms_kept(strength, seed):
        data = Confounded(3000, 100, strength, seed)
        return penalised_fit(data.poisson(), 0 * data.exposure, data.sparse, data.penalty())[1].size

    noise, signal = ([terms_kept(strength, seed) for seed in range(6)] for strength in (0, 1))
    assert min(signal) >= 3
    assert np.median(noise) < np.median(signal)


def test_events_on_one_side_give_one_bound():
    data = Confounded(600, 40)
    data.events = data.events * (data.exposure > 0)
    found = data.estimate(data.penalty())
    assert math.isnan(found.log_rr)
    assert math.isfinite(found.log_lb)
    assert found.log_ub == math.inf


def test_a_single_event_cannot_choose_a_penalty():
    data = Confounded(80, 10)
    data.events = (np.arange(80) == 0).astype(int)
    assert data.penalty() == math.inf

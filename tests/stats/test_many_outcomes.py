"""The quick ways to estimate an outcome, against the plain ones."""

import math

import numpy as np
import pytest
from scipy.sparse import csc_array

from ohdsi_lite.stats.intervals import quantiles
from ohdsi_lite.stats.profile import maximise
from ohdsi_lite.stats.propensity import UNMATCHED, StratumArms, balance, match, stratify
from ohdsi_lite.stats.reweighting import Reweighting, RowLists
from ohdsi_lite.stats.risk_sets import EventTimes, counted_cox_sets, cox_sets
from ohdsi_lite.stats.survival import Arm, aalen_johansen


def closest_first(score, treated, max_ratio, reach):
    """Of sorted scores. Each step looks at all the neighbours that are left."""
    sets, waiting = np.full(score.size, UNMATCHED), list(range(score.size))
    for _ in range(max_ratio):
        left, served = waiting.copy(), set()
        while pairs := [
            (score[b] - score[a], a, b)
            for a, b in zip(left, left[1:], strict=False)  # noqa: RUF007
            if treated[a] != treated[b] and score[b] - score[a] < reach
        ]:
            _, *pair = min(pairs)
            sets[pair] = sets.max() + 1 if sets[pair].max() == UNMATCHED else sets[pair].max()
            left, served = [i for i in left if i not in pair], served | set(pair)
        waiting = [i for i in waiting if treated[i] == (i in served)]
    return sets


@pytest.mark.parametrize("distinct", [4, 30, 2**30])
def test_matching_takes_the_closest_pair_first_also_among_ties(distinct):
    rng = np.random.default_rng(distinct)
    for _ in range(150):
        n, ratio, reach = rng.integers(2, 50), rng.choice([1, 3, 100]), rng.choice([0.02, 0.1, 2])
        score, treated = np.sort(rng.integers(0, distinct, n)) / distinct, rng.random(n) < 0.4
        if np.ptp(score):
            found = match(score, treated, max_ratio=ratio, caliper=reach, scale="score")
            assert found.tolist() == closest_first(score, treated, ratio, reach).tolist()


def test_quantiles_are_numpys_to_the_last_bit():
    rng = np.random.default_rng(1)
    for n in (1, 2, 11, 101, 1000):
        for values in (rng.random(n), rng.integers(0, 9, n)):
            shares = np.arange(11) / 10
            assert quantiles(values, shares).tolist() == np.quantile(values, shares).tolist()


@pytest.mark.parametrize("method", ["strata", "many strata", "sets", "weights"])
def test_corrected_sums_give_the_balance_of_those_who_are_left(method):
    rng, n = np.random.default_rng(2), 1500
    score, values = rng.random(n), 1.0 * (rng.random((n, 30)) < np.geomspace(0.9, 0.001, 30))
    values[:, 0], values[:, 1], values[:, 2] = 1, rng.poisson(3, n), np.arange(n) < 3
    treated, matrix = rng.random(n) < 0.1 + 0.4 * score, csc_array(values, dtype=np.float32)

    def weights(rows):
        found = np.zeros(n)
        if method == "weights":
            found[rows] = 1 / (score[rows] + 0.01)
            return found
        sets = stratify(score[rows], 5 if method == "strata" else 40)
        if method == "sets":
            sets = match(score[rows], treated[rows], max_ratio=100, caliper=0.2)
        rows, sets = rows[sets != UNMATCHED], sets[sets != UNMATCHED]
        found[rows] = StratumArms(sets, treated[rows]).weights()
        return found

    near = Reweighting(RowLists(matrix), treated, weights(np.arange(n)))
    for removed in (0, 3, 200, 1400):
        own = weights(np.arange(removed, n))
        found, plain = near.balance(own), balance(matrix, treated, own)
        assert np.isnan(found.sdm[[0, 2]]).tolist() == [True, removed > 0]
        mean = np.average(values, 0, own * treated)
        np.testing.assert_allclose(found.target_mean, mean, atol=1e-12)
        np.testing.assert_allclose(found.sdm, plain.sdm, atol=1e-9)
        varies = ~np.isnan(plain.sdm)
        np.testing.assert_allclose(found.z[varies], plain.z[varies], atol=1e-9)


@pytest.mark.parametrize(("strata", "risk"), [(1, 0.3), (4, 0.02), (300, 0.2), (4, 0.002), (2, 0)])
def test_counted_risk_sets_and_newtons_method_give_the_general_estimate(strata, risk):
    rng = np.random.default_rng(3)
    for _ in range(20):
        days, group = rng.integers(0, [[90], [strata]], (2, 900))
        event, exposed = rng.random(900) < risk, rng.random(900) < rng.uniform(0.03, 0.9)
        sets = counted_cox_sets(days, 1 * event, exposed, group)
        plain = cox_sets(EventTimes.of(days, event, group), event, exposed, None)
        assert np.array_equal(sets.events, plain.events)
        assert np.array_equal(sets.size, plain.size)
        if event.any():
            quick, slow = sets.estimate(), maximise(plain.likelihood())
            figures = [[e.log_rr, e.log_lb, e.log_ub] for e in (quick, slow)]
            np.testing.assert_allclose(*figures, atol=1e-8)
            heights = [e.profile.log_likelihood if e.profile else 0 for e in (quick, slow)]
            np.testing.assert_allclose(*heights, atol=1e-8)


@pytest.mark.parametrize("ending", [0.05, 0.5, 1])
def test_running_sums_give_the_variance_of_each_persons_influence(ending):
    rng = np.random.default_rng(4)
    time, ended, weights = rng.integers(1, 40, 300), rng.random(300) < ending, rng.gamma(2, 1, 300)
    event = ended & (rng.random(300) < 0.6)
    arm = Arm(time, event, ended & ~event, weights)
    for day in (0, 1, 20, 39, 100):
        risk, influence = aalen_johansen(time, event, ended & ~event, weights, day)
        mean, variance = arm.mean(day)
        assert math.isclose(mean, risk, abs_tol=1e-12)
        assert math.isclose(variance, influence @ influence, abs_tol=1e-12)

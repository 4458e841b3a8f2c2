import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit

from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.calibration import cross_validate, fit_calibration
from tests.stats.calibration.examples import from_counts

TARGET, COMPARATOR = [9, 14, 7, 20, 11, 6, 5, 0, 0], [10, 11, 9, 15, 14, 8, 0, 3, 0]


def rare_counts(seed, count):
    rng = np.random.default_rng(seed)
    expected = np.exp(rng.uniform(0, np.log(10), count))
    return rng.poisson(expected * np.exp(rng.normal(0.2, 0.4, count))), rng.poisson(expected)


@pytest.mark.parametrize("seed", range(3))
def test_the_null_is_close_to_that_of_the_exact_binomial_likelihoods(seed):
    target, comparator = rare_counts(seed, 60)
    bias, means, edges = np.linspace(-8, 8, 801), np.linspace(-1, 1.5, 60), np.linspace(0, 1.6, 41)
    likelihood = np.exp(np.outer(target, log_expit(bias)) + np.outer(comparator, log_expit(-bias)))
    log_weight = []
    for sd in (edges[1:] + edges[:-1]) / 2:
        null = np.exp(-(((bias[:, None] - means) / sd) ** 2) / 2)
        log_weight.append(np.log(likelihood @ (null / null.sum(axis=0))).sum(axis=0))
    weight = np.exp(log_weight - np.max(log_weight))
    weight /= weight.sum()
    median = np.interp(0.5, np.append(0, weight.sum(axis=1).cumsum()), edges)

    controls, profiles = from_counts(target, comparator)
    null = fit_calibration(controls, profiles=profiles).null
    assert (null.mean, null.sd) == pytest.approx((np.sum(weight * means), median), abs=0.02)
    assert fit_calibration(controls).null.sd < median - 0.02


def test_a_control_with_no_event_in_one_arm_informs_the_null_and_one_with_none_does_not():
    controls, profiles = from_counts(TARGET, COMPARATOR)
    found, without = fit_calibration(controls, profiles=profiles), fit_calibration(controls)
    assert (found.n_negative, found.dropped, without.dropped) == (8, (8,), (6, 7, 8))
    controls, profiles = from_counts([*TARGET[:6], 12], [*COMPARATOR[:6], 0])
    assert fit_calibration(controls, profiles=profiles).null.mean > without.null.mean + 0.1


def test_a_thousand_events_against_none_is_an_outlier_and_no_crash():
    controls, profiles = from_counts([900, 1000, 950, 980, 940, 1010, 1000], [1000] * 6 + [0])
    found = fit_calibration(controls, profiles=profiles)
    assert found.checks.outliers == (6,)
    assert 0.5 < found.null.sd < 10


def test_profiles_change_nothing_for_large_counts_or_for_maximum_likelihood():
    controls, profiles = from_counts([200, 310, 150, 420, 90, 700], [190, 250, 160, 300, 99, 610])
    assert fit_calibration(controls, profiles=profiles) == fit_calibration(controls)
    controls, profiles = from_counts(TARGET, COMPARATOR)
    found = fit_calibration(controls, method="ml", profiles=profiles)
    assert (found, found.n_by_profile) == (fit_calibration(controls, method="ml"), 0)


def test_five_controls_must_still_have_an_estimate():
    controls, profiles = from_counts(TARGET[2:], COMPARATOR[2:])
    with pytest.raises(NotEstimableError, match="has 4"):
        fit_calibration(controls, profiles=profiles)


def test_a_control_left_out_leaves_with_its_profile_whatever_the_order():
    target, comparator = rare_counts(0, 20)
    controls, profiles = from_counts(target, comparator)
    found = cross_validate(controls, profiles=profiles)
    row = int(found.cal_p.idxmin())
    rest, their_profiles = from_counts(np.delete(target, row), np.delete(comparator, row))
    fit = fit_calibration(rest, profiles=their_profiles)
    assert found.cal_p[row] == pytest.approx(fit.apply(*controls.iloc[row, :2]).cal_p[0], rel=1e-9)
    controls, profiles = from_counts(target[::-1], comparator[::-1])
    assert_allclose(cross_validate(controls, profiles=profiles)[::-1], found, rtol=1e-9)

import math
from dataclasses import astuple

import numpy as np
import pytest
from scipy.optimize import minimize

from ohdsi_lite.stats.calibration import ErrorModel, Null, fit_calibration
from ohdsi_lite.stats.calibration.maximum_likelihood import plug_in
from ohdsi_lite.stats.calibration.model import calibrate
from tests.stats.calibration.examples import (
    bias_variance,
    families,
    log_likelihood,
    negatives,
    normal_log_likelihood,
)

pytestmark = pytest.mark.slow


def calibrated(parameters, log_rr, se):
    """The log ratio, its bounds and p under a given error model."""
    model = plug_in(ErrorModel(*map(float, parameters)), "sd")
    return calibrate(model, model, np.array([float(log_rr)]), np.array([se]))[0]


def test_variances_add_not_standard_deviations():
    *logs, p = calibrated((0.2, 1, 0.3, 0), math.log(2), 0.4)
    assert [*np.exp(logs), p] == pytest.approx([1.637, 0.615, 4.363, 0.324], abs=5e-4)


def test_an_sd_that_grows_with_the_effect_stretches_the_upper_side():
    bounds = calibrated((0, 1, 0.1, 0.2), math.log(2), 0.2)[1:3]
    assert np.exp(bounds) == pytest.approx([1.236, 4.991], abs=5e-4)


def test_an_unbounded_side_keeps_the_other_bound():
    _, lower, upper, _ = calibrated((0, 1, 0.2, 0.55), 1, 0.1)
    assert (lower, upper) == pytest.approx((0.28, math.inf), abs=0.005)


@pytest.mark.parametrize("log_rr", [0.9, -0.9])
def test_a_tiny_p_does_not_round_to_zero(log_rr):
    assert calibrated((0, 1, 0, 0), log_rr, 0.1)[3] == pytest.approx(2.257e-19, rel=1e-3, abs=0)


@pytest.mark.parametrize(("se", "sd"), [(0.1, math.sqrt(0.07)), (0.4, 0)])
def test_null_worked_on_paper(se, sd):
    null = fit_calibration(negatives([-0.3, -0.1, 0.1, 0.3, 0.5], se), method="ml").null
    assert astuple(null) == pytest.approx((0.1, sd), abs=1e-6)


@pytest.mark.parametrize(
    ("mean", "sd", "ease"), [(0, 0.4, 0.319), (0.2, 0.3, 0.291), (-0.2, 0.3, 0.291), (-0.2, 0, 0.2)]
)
def test_expected_absolute_systematic_error(mean, sd, ease):
    assert Null(mean, sd).ease == pytest.approx(ease, abs=5e-4)


@pytest.mark.parametrize("form", ["sd", "variance", "log-sd"])
@pytest.mark.parametrize("sd", [0, 0.1, 1])
@pytest.mark.parametrize("seed", range(3))
def test_scipy_finds_no_better_error_model(form, sd, seed):
    rng = np.random.default_rng(seed)
    controls = families(rng, 15, sd=sd, slope_sd=sd / 2)
    y, se, t = controls[["log_rr", "se_log_rr", "true_log_rr"]].to_numpy().T

    def loss(x):
        spread = x[2] + (x[3] - x[2]) * t / t.max()
        return -normal_log_likelihood(y - x[0] - x[1] * t, se**2 + bias_variance(spread, form))

    low, high = (-13, 1) if form == "log-sd" else (0, 3)
    bounds = [(None, None)] * 2 + [(low, high)] * 2
    starts = [[0, 1, *rng.uniform(low, high, 2)] for _ in range(4)]
    best = -min(minimize(loss, start, bounds=bounds).fun for start in starts)
    model = fit_calibration(controls, method="ml", form=form).error_model
    assert log_likelihood(controls, astuple(model), form) > best - 1e-6

"""What holds for both methods."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.calibration import fit_calibration, leave_family_out
from tests.stats.calibration.examples import families, negatives

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("method", ["integrated", "ml"])]
FIVE = [-0.3, -0.1, 0.1, 0.3, 0.5]


@pytest.fixture
def controls():
    return families(np.random.default_rng(0), 12)


def test_unusable_rows_are_listed_and_change_nothing(method):
    clean = fit_calibration(negatives(FIVE, 0.1), method=method)
    table = negatives([-18, *FIVE, np.nan, 0.1], [0, *[0.1] * 5, 0.2, np.inf])
    found = fit_calibration(table, method=method)
    assert (found.null, found.n_negative, found.dropped) == (clean.null, 5, (0, 6, 7))
    rows = found.apply(table.log_rr, table.se_log_rr)
    assert rows.isna().sum(axis=1).tolist() == [5, 0, 0, 0, 0, 0, 5, 5]


@pytest.mark.parametrize(
    ("table", "count"),
    [
        (negatives(FIVE[:4], 0.1), 4),
        (negatives(FIVE, np.nan), 0),
        (negatives(FIVE, -0.1), 0),
        (negatives([], []), 0),
        (negatives([*FIVE, 0.2], 0.1).assign(true_log_rr=np.nan), 0),
    ],
)
def test_too_few_negative_controls_give_a_reason(method, table, count):
    with pytest.raises(NotEstimableError, match=f"at least 5 negative controls .* has {count}"):
        fit_calibration(table, method=method)
    rows = leave_family_out(table, method=method)
    assert len(rows) == len(table)
    assert rows.isna().all(axis=None)


def test_four_positive_controls_only_shift_the_null(method, controls):
    nulls, positives = controls.query("true_log_rr == 0"), controls.query("true_log_rr > 0")
    alone, four, five = (
        fit_calibration(pd.concat([nulls, positives[:count]]), method=method) for count in (0, 4, 5)
    )
    assert (four.n_positive, four.slopes_fitted, five.slopes_fitted) == (4, False, True)
    assert (four.error_model.mean_slope, four.error_model.spread_slope) == (1, 0)
    assert five.error_model.mean_slope != 1
    assert_frame_equal(four.apply(1, 0.1), alone.apply(1, 0.1))


def test_thousands_of_controls_recover_the_truth(method):
    table = families(np.random.default_rng(0), 2000, slope=0.8)
    found = fit_calibration(table, method=method)
    # Each figure has a standard error near 0.005.
    assert (found.null.mean, found.null.sd) == pytest.approx((0.2, 0.2), abs=0.02)
    assert found.error_model.mean_slope == pytest.approx(0.8, abs=0.02)


@given(seed=st.integers(0, 1000))
def test_row_order_and_labels_change_no_bit(method, seed):
    rng = np.random.default_rng(seed)
    table = families(rng, 7)
    shuffled = table.sample(frac=1, random_state=rng).assign(family=lambda t: -t.family)
    found = leave_family_out(shuffled, method=method).sort_index()
    assert_frame_equal(found, leave_family_out(table, method=method), check_exact=True)


def test_significance_bounds_are_where_p_is_five_percent(method, controls):
    calibration = fit_calibration(controls, method=method)
    se = np.array([0.01, 0.2, 3])
    lower, upper = calibration.significance_bounds(se)
    assert (lower < upper).all()
    for bound in (lower, upper):
        assert_allclose(calibration.apply(bound, se).cal_p, 0.05, atol=1e-8)


@pytest.mark.parametrize("form", ["sd", "variance", "log-sd"])
def test_identical_estimates_can_be_calibrated_and_plotted(method, form, controls):
    table = controls.assign(log_rr=controls.true_log_rr + 0.1)
    calibration = fit_calibration(table, method=method, form=form)
    row = calibration.apply(0.6, 0.1).iloc[0]
    assert row.cal_log_lb < row.cal_log_rr == pytest.approx(0.5)
    lower, upper = calibration.significance_bounds(0)
    assert lower + upper == pytest.approx(0.2)


def test_estimates_without_information_have_no_influence(method, controls):
    table = controls.copy()
    table.loc[table.family == 0, ["log_rr", "se_log_rr"]] = 36, 1e8
    found, expected = (fit_calibration(t, method=method).apply(1, 0.1) for t in (table, table[4:]))
    assert_allclose(found, expected, atol=1e-4)


def test_each_row_is_calibrated_without_its_family_or_the_rows_not_to_fit_on(method, controls):
    fit_on = (controls.family > 1).to_numpy()
    found = leave_family_out(controls, method=method, fit_on=fit_on)
    for family in (0, 5):
        members = controls[controls.family == family]
        others = fit_calibration(controls[fit_on & (controls.family != family)], method=method)
        expected = others.apply(members.log_rr, members.se_log_rr)
        assert_frame_equal(found.loc[members.index], expected)


def test_controls_without_a_label_are_not_one_family(method):
    table = negatives([*FIVE, 0.2], 0.1)
    found = leave_family_out(table.assign(family=None), method=method)
    assert found.notna().all(axis=None)
    assert_frame_equal(found, leave_family_out(table, method=method))

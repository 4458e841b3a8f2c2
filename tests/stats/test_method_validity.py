import numpy as np
import pytest
from scipy.stats import binom

from ohdsi_lite.methods_benchmark.validity import (
    ErrorRates,
    allowed_error,
    coverage_given_parents,
    expected_count_mdrr,
    judge_method,
)

pytestmark = pytest.mark.slow

SOUND, BIASED = ErrorRates(200, 0.95, 0.05), ErrorRates(200, 0.6, 0.4)


def test_mdrr_sums_the_expected_cases_over_groups():
    # 100 * 50/1000 + 400 * 200/2000 = 45 expected, and (1 + 2.8016 / (2 * sqrt(45)))^2 = 1.4612.
    groups = np.array([[100, 400], [50, 200], [1000, 2000]])
    assert expected_count_mdrr(*groups) == pytest.approx(1.4612, abs=1e-4)


@pytest.mark.parametrize("negatives", [20, 25, 33, 50, 200])
def test_a_flawless_method_seldom_has_too_many_false_alarms(negatives):
    allowed = int(allowed_error(negatives) * negatives + 1e-9)
    assert binom.sf(allowed, negatives, 0.05) <= 0.05
    assert allowed_error(negatives) == 0.1 or binom.sf(allowed - 1, negatives, 0.05) > 0.05


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (SOUND, BIASED, "valid"),
        (ErrorRates(200, 0.9, 0.1), ErrorRates(), "valid"),
        (ErrorRates(25, 22 / 25, 3 / 25), ErrorRates(), "inconclusive"),
        (ErrorRates(25, 24 / 25, 1 / 25), ErrorRates(), "valid"),
        (ErrorRates(25, 23 / 25, 2 / 25), SOUND, "valid_after_calibration"),
        (BIASED, ErrorRates(20, 0.95, 0.05), "inconclusive"),
        (ErrorRates(25, 21 / 25, 4 / 25), ErrorRates(), "not_valid"),
        (ErrorRates(200, 0.89, 0.05), SOUND, "valid_after_calibration"),
        (ErrorRates(200, 0.95, 0.11), BIASED, "not_valid"),
        (BIASED, ErrorRates(6, 1.0, 0.0), "not_valid"),
        (ErrorRates(19, 1.0, 0.0), SOUND, "too_few_controls"),
    ],
)
def test_verdicts(before, after, verdict):
    assert judge_method(before, after) == verdict


def chance_of(verdict, negatives, error):
    """Exactly, for a method whose controls each err with that probability."""
    return sum(
        binom.pmf(k, negatives, error)
        for k in range(negatives + 1)
        if judge_method(ErrorRates(negatives, 1 - k / negatives, k / negatives), BIASED) == verdict
    )


def test_no_number_of_controls_makes_a_flawed_method_valid_or_a_flawless_one_not():
    for negatives in range(20, 101):
        assert chance_of("valid", negatives, 0.2) <= 0.05
        assert chance_of("not_valid", negatives, 0.05) <= 0.05
    assert chance_of("valid", 50, 0.05) > 0.95


def test_a_positive_control_is_no_surer_than_its_parent():
    # Intervals reach 0.1 below and 0.3 above. The parent is twice as unsure, surer, or absent.
    def covered(error, parent_se):
        return coverage_given_parents(*np.array([[error, 0.1, 0.3, 0.1, parent_se]]).T)

    assert [covered(error, 0.2) for error in (-0.61, -0.59, 0.19, 0.21)] == [0, 1, 1, 0]
    for parent_se in (0.05, np.nan):
        assert [covered(error, parent_se) for error in (-0.31, -0.29, 0.09, 0.11)] == [0, 1, 1, 0]

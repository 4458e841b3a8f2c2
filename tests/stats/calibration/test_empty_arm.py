import math

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

from ohdsi_lite.calibration.table import calibrate
from ohdsi_lite.results.rows import empty_arms, estimate_columns
from ohdsi_lite.stats.calibration import fit_calibration
from ohdsi_lite.stats.ratios import Discordant, Rate, rate_ratio


def controls(mean=0.2, sd=0.3):
    log_rr = stats.norm(mean, sd).ppf((np.arange(40) + 0.5) / 40)
    return pd.DataFrame({"log_rr": log_rr, "se_log_rr": 0.05, "true_log_rr": 0.0, "family": None})


def row_of(target, comparator):
    row = estimate_columns(Discordant(target, comparator).odds_ratio())
    return row | {"target_outcomes": target, "comparator_outcomes": comparator}


@pytest.mark.parametrize("counts", [(1, 0), (3, 0), (65, 0), (5000, 0), (0, 2), (0, 130)])
def test_the_plain_bound_and_p_are_the_exact_binomial_ones(counts):
    row, test = row_of(*counts), stats.binomtest(counts[0], sum(counts))
    assert (row["status"], math.isnan(row["rr"])) == ("estimated", True)
    exact = np.exp(special.logit(test.proportion_ci()))
    assert [row["ci_95_lb"], row["ci_95_ub"]] == pytest.approx(exact, rel=1e-5)
    assert row["p"] == pytest.approx(test.pvalue, rel=1e-5)


@pytest.mark.parametrize("time", [1e-4, 0.1, 50, 1e4])
def test_a_bound_that_is_exact_already_stays_however_unequal_the_arms(time):
    for events in ((4, 0), (0, 4)):
        estimate = rate_ratio(Rate(events[0], time), Rate(events[1], 1))
        row, given = estimate_columns(estimate), np.exp([estimate.log_lb, estimate.log_ub])
        assert [row["ci_95_lb"], row["ci_95_ub"]] == pytest.approx(given, rel=1e-3)


@pytest.mark.parametrize("counts", [(8, 0), (65, 0), (0, 20)])
def test_the_calibrated_bound_and_p_are_the_chance_of_the_empty_arm_over_all_biases(counts):
    fitted = fit_calibration(controls(), method="ml")
    [arm] = empty_arms(pd.DataFrame([row_of(*counts)])).values()
    found, bias = fitted.with_empty_arm(arm), stats.norm(fitted.null.mean, fitted.null.sd)

    def chance(effect):
        def at(b):
            return bias.pdf(b) * stats.binom.pmf(counts[0], sum(counts), special.expit(effect + b))

        return integrate.quad(at, -4, 4, epsabs=0)[0]

    bound, other = (found[name] for name in ("cal_log_lb", "cal_log_ub")[:: arm.side])
    assert other == arm.side * math.inf
    assert 0.022 < chance(bound) <= 0.025
    assert 0.9999 < found["cal_p"] / (2 * chance(0)) < 1.1  # it allows for unlike strata


def test_a_table_with_one_limit_is_calibrated():
    table = controls().assign(ci_95_lb=np.nan, ci_95_ub=np.nan)
    asked = pd.DataFrame({"ci_95_lb": [17, np.nan, 0.5], "ci_95_ub": [np.nan, 0.1, np.inf]})
    harm, benefit, neither = calibrate(pd.concat([asked, table])).estimates[:3].itertuples()
    assert 8 < harm.cal_ci_95_lb < 17 / 1.2
    assert harm.cal_ci_95_ub == math.inf
    assert harm.p < harm.cal_p < 0.05
    assert math.isnan(harm.cal_rr)
    assert benefit.cal_ci_95_lb == 0
    assert benefit.cal_ci_95_ub < 1
    assert benefit.cal_p < 0.05
    assert neither.cal_p > 0.05

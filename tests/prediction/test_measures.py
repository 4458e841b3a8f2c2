"""The measures against worked cases, sums over all pairs, other libraries and the truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from numpy.testing import assert_allclose

from ohdsi_lite.prediction.stats.cox import CoxModel
from ohdsi_lite.prediction.stats.decisions import decision_curve, net_benefit
from ohdsi_lite.prediction.stats.discrimination import Ranking
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.performance import Performance, brier, resampled, resamples
from ohdsi_lite.prediction.stats.predictions import Predictions
from ohdsi_lite.prediction.validate.result import Validation
from ohdsi_lite.prediction.validate.validate import validate
from testbed.risks import simulate_risks

pytestmark = pytest.mark.slow


def follow_up(rows):
    return FollowUp(rows.time.to_numpy(float), rows.event.to_numpy() == 1)


def test_someone_censored_at_an_events_time_was_still_at_risk_of_it():
    people = FollowUp(np.array([1.0, 2, 2, 4, 5]), np.array([1, 1, 0, 0, 0]) == 1)
    outcomes = AtHorizon(people, 3)
    assert_allclose(outcomes.weights, [1, 1, 0, 1.5, 1.5])
    assert brier(outcomes, np.array([0.8, 0.6, 0.5, 0.3, 0.1])).estimate == pytest.approx(0.07)


@pytest.mark.parametrize("stragglers", [0, 2])
def test_follow_up_cut_at_the_horizon_gives_the_same_figures_as_uncut(stragglers):
    whole = simulate_risks(600)
    cut = whole.assign(time=whole.time.clip(upper=5), event=whole.event * (whole.time <= 5))
    cut.loc[cut.index[cut.time == 5][:stragglers], "time"] = 5.01
    uncut, found = (validate(rows, 5, threshold=0.2, curves=False).metrics for rows in (whole, cut))
    assert np.isfinite(found[["estimate", "lb", "ub"]]).all(axis=None)
    assert_allclose(found.estimate, uncut.estimate, atol=1e-9)


def test_risks_that_both_round_to_one_are_ranked_by_their_log_odds():
    model = {"intercept": 0, "predictors": {"x": {"coefficients": [1]}}}
    found = validate(pd.DataFrame({"x": [38, 40], "event": [0, 1]}), model=model)
    assert found.interval("auc").estimate == 1


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans(), st.integers(0, 4)), max_size=25))
def test_concordance_and_its_error_equal_sums_over_all_pairs(rows):
    time, event, score = map(np.array, zip(*rows, (1, True, 2), (7, False, 1), strict=True))
    people = FollowUp(1.0 * time, event)
    outcomes, ranking = AtHorizon(people, 4.5), Ranking(people, 1.0 * score)
    agrees = (np.sign(score[:, None] - score) + 1) / 2
    outlasts = (time > time[:, None]) | ((time == time[:, None]) & ~event)
    for measure, power in ((ranking.harrell_c(4.5), 0), (ranking.uno_c(4.5), 2)):
        weights = outlasts * (outcomes.case * outcomes.weights**power)[:, None]
        c = np.average(agrees, weights=weights)
        excess = weights * (agrees - c)
        assert measure.estimate == pytest.approx(c)
        assert_allclose(
            measure.influence() * weights.sum(), excess.sum(0) + excess.sum(1), atol=1e-8
        )
    pairs = np.outer(outcomes.case_weights, outcomes.control)
    assert ranking.auc(outcomes).estimate == pytest.approx(np.average(agrees, weights=pairs))
    assert outcomes.case_weights.mean() == pytest.approx(outcomes.observed)


def test_cox_and_kaplan_meier_agree_with_lifelines_on_heavily_tied_times():
    rows = simulate_risks(400)[["time", "event", "age", "smoker"]].round()
    theirs = CoxPHFitter().fit(
        rows, "time", "event", fit_options={"precision": 1e-12, "r_precision": 1e-14}
    )
    ours = CoxModel(follow_up(rows), rows[["age", "smoker"]].to_numpy(float).T).fit()
    assert_allclose(ours.coefficients, theirs.params_, atol=1e-6)
    assert_allclose(ours.covariance, theirs.variance_matrix_, rtol=1e-5)
    curve = KaplanMeierFitter().fit(rows.time, rows.event).survival_function_at_times([0, 2.5, 7])
    assert_allclose(follow_up(rows).kaplan_meier([0, 2.5, 7]).survival, curve)


def test_the_decision_curve_is_the_net_benefit_at_each_threshold():
    rows = simulate_risks(500).round({"time": 0})
    outcomes, risk = AtHorizon(follow_up(rows), 5), rows.risk.to_numpy()
    curve = decision_curve(outcomes, risk, [0.1, 0.3, 0.999])
    for row in curve[:2].itertuples():
        single = net_benefit(outcomes, risk, row.threshold).interval()
        assert_allclose([row.net_benefit, row.lb, row.ub], list(single.as_record().values()))
    assert np.isnan(curve.net_benefit[2])
    assert net_benefit(outcomes, risk, 0.999).estimate == 0


def test_analytic_errors_match_the_bootstrap_alone_and_in_pairs():
    rows, names = simulate_risks(1500), ["harrell_c", "uno_c", "auc", "brier", "ipa", "net_benefit"]
    outcomes = AtHorizon(follow_up(rows), 5)
    risks = rows.risk, rows.groupby(["stage", "smoker"]).risk.transform("mean")
    first, second = (Performance(outcomes, Predictions.of_risks(r.to_numpy()), 0.2) for r in risks)
    drawn = resampled([first, second], names, resamples(len(rows), 400, 1))
    own = [first.measures[name]() for name in names]
    gaps = [second.measures[name]() - first.measures[name]() for name in names]
    for measures, values in ((own, drawn[:, 0]), (gaps, drawn[:, 1] - drawn[:, 0])):
        errors = [np.linalg.norm(measure.influence()) for measure in measures]
        assert_allclose(errors, values.std(axis=0), rtol=0.12)  # 400 draws: 3.5% of noise


def test_a_known_miscalibration_is_recovered():
    rows = simulate_risks(20_000, hazard_ratio=1.5, slope=0.6)
    found = validate(rows, 5, compare_risk="true_risk", curves=False)
    truths = {
        ("risk", "oe_ratio"): rows.true_risk.mean() / rows.risk.mean(),
        ("risk", "calibration_slope"): 0.6,
        ("risk", "ici"): (rows.true_risk - rows.risk).abs().mean(),
        ("true_risk", "calibration_slope"): 1,
        ("true_risk", "brier"): (rows.true_risk * (1 - rows.true_risk)).mean(),
    }
    for (model, metric), truth in truths.items():
        interval = found.interval(metric, model)
        assert abs(interval.estimate - truth) < 0.75 * (interval.ub - interval.lb)  # three errors
    assert found.difference("brier").ub < 0
    assert found.difference("auc").estimate == pytest.approx(0, abs=1e-6)


def test_a_binary_outcome_agrees_with_statsmodels_and_delong():
    rows = simulate_risks(800)[["event", "risk"]]
    found, odds = validate(rows, threshold=0.3), np.log(rows.risk / (1 - rows.risk))
    slope = sm.GLM(rows.event, sm.add_constant(odds), sm.families.Binomial()).fit()
    shift = sm.GLM(rows.event, np.ones(800), sm.families.Binomial(), offset=odds).fit()
    for metric, fit in (("calibration_slope", slope), ("calibration_intercept", shift)):
        theirs = [fit.params.iloc[-1], *fit.conf_int().iloc[-1]]
        assert_allclose(list(found.interval(metric).as_record().values()), theirs, atol=1e-5)
    cases, others = (rows.risk[rows.event == value].to_numpy() for value in (1, 0))
    agrees, auc = (np.sign(cases[:, None] - others) + 1) / 2, found.interval("auc")
    variance = sum(agrees.mean(axis).var(ddof=1) / agrees.shape[1 - axis] for axis in (0, 1))
    assert auc.estimate == pytest.approx(agrees.mean())
    assert auc.ub - auc.estimate == pytest.approx(1.96 * variance**0.5, rel=0.005)
    assert found.interval("brier").estimate == pytest.approx(((rows.event - rows.risk) ** 2).mean())
    benefit = ((cases >= 0.3).sum() - (others >= 0.3).sum() * 3 / 7) / 800
    assert found.interval("net_benefit").estimate == pytest.approx(benefit)


def test_row_order_changes_no_digit_and_no_table_grows_with_the_people():
    rows = simulate_risks(700).round({"time": 1, "risk": 2})
    first, second = (validate(each, 5, bootstrap=100) for each in (rows, rows[::-1]))
    for name, table in Validation(**first.tables()).tables().items():
        pd.testing.assert_frame_equal(table, second.tables()[name], check_exact=True)
        assert len(table) <= 201


def test_certain_and_constant_risks_lose_only_what_cannot_be_estimated():
    rows = simulate_risks(600).assign(same=0.2)
    rows.loc[:2, "risk"] = [0, 1, 0]
    found = validate(rows, 5, compare_risk="same")
    inner = rows.risk[3:]
    halfway = rows.risk.clip(min(inner.min() / 2, 0.005), max((1 + inner.max()) / 2, 0.995))
    rounded = validate(rows.assign(risk=halfway), 5, curves=False).interval("calibration_slope")
    assert found.interval("calibration_slope").estimate == pytest.approx(rounded.estimate)
    assert found.interval("auc", "same").estimate == pytest.approx(0.5)
    assert np.isnan(found.interval("calibration_slope", "same").estimate)
    notices = " ".join(found.notices.message)
    assert "3 of the risks are exactly 0 or 1" in notices
    assert "Everyone has the same predicted risk" in notices


@pytest.mark.parametrize("misjudged", [{}, {"hazard_ratio": 1.4, "slope": 0.8}])
def test_the_lower_limits_of_the_calibration_errors_are_seldom_above_the_truth(misjudged):
    """Percentile limits are above the true E90 in 100% and 15% of such samples."""
    everyone = simulate_risks(50_000, seed=0, **misjudged)
    truth = (everyone.true_risk - everyone.risk).abs().quantile(0.9)
    too_high = 0
    for seed in range(1, 41):
        people = simulate_risks(1000, seed=seed, **misjudged)
        outcomes = AtHorizon(FollowUp(people.time.to_numpy(), people.event.to_numpy() == 1), 5)
        scored = Performance(outcomes, Predictions.of_risks(people.risk.to_numpy()))
        too_high += scored.interval("e90").lb > truth
    assert too_high <= 3  # 98% of runs of 40, at 2.5% each

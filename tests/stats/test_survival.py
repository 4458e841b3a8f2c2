import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import proportional_hazard_test
from statsmodels.stats.proportion import confint_proportions_2indep

from ohdsi_lite.stats.outcome_model import Outcomes, hazard_ratio_drift
from ohdsi_lite.stats.survival import Arm, aalen_johansen, risk_difference


def censored(rows):
    random = np.random.default_rng(1)
    return random.integers(1, 40, rows), random.random(rows) < 0.4, random.gamma(2, size=rows)


def arm(time, event, weights):
    return Arm(time, event, np.zeros_like(event), weights)


def test_equal_weights_give_greenwoods_band():
    time, event, _ = censored(200)
    days = np.arange(3, 36, 4)
    ours = arm(time, event, np.full(200, 0.3)).curve(days)
    theirs = KaplanMeierFitter().fit(time, event, timeline=days)
    assert ours[["lb", "ub"]].to_numpy() == pytest.approx(theirs.confidence_interval_.to_numpy())
    assert list(ours.at_risk) == [(time >= day).sum() for day in days]


def test_a_persons_influence_is_the_derivative_by_their_weight():
    time, event, weights = censored(40)

    def log_survival(weights):
        left = [
            1 - weights[event & (time == d)].sum() / weights[time >= d].sum() for d in range(21)
        ]
        return np.log(left).sum()

    logged = log_survival(weights)
    influence = [(log_survival(weights * (1 + 1e-6 * one)) - logged) / 1e-6 for one in np.eye(40)]
    risk, ours = aalen_johansen(time, event, np.zeros_like(event), weights, 20)
    assert 1 - risk == pytest.approx(np.exp(logged))
    assert -ours / (1 - risk) == pytest.approx(influence, abs=1e-5)


def test_a_risk_difference_covers_where_a_few_people_carry_an_arm():
    random, covered = np.random.default_rng(1), []
    weights = np.sort(random.lognormal(0, 1.6, 1000))
    risk = 0.02 * np.exp(np.linspace(-1, 1, 1000))
    truth = np.average(risk, weights=weights)
    for _ in range(400):
        event = random.random((2, 1000)) < [np.full(1000, truth), risk]
        arms = map(arm, np.where(event, 5, 10), event, (np.ones(1000), weights))
        found = risk_difference(*arms, 10)
        covered.append(found["lb"] <= 0 <= found["ub"])
    assert np.mean(covered) >= 0.93


@pytest.mark.parametrize("cases", [(9, 3), (5, 0), (0, 0)])
def test_without_censoring_a_risk_difference_has_newcombes_interval(cases):
    treated = np.arange(130) < 50
    event = np.r_[np.arange(50) < cases[0], np.arange(80) < cases[1]]
    time = np.where(event, 1 + np.arange(130) % 30, 60)
    arms = [arm(time[rows], event[rows], np.ones(rows.sum())) for rows in (treated, ~treated)]
    found = risk_difference(*arms, 30)
    interval = confint_proportions_2indep(cases[0], 50, cases[1], 80, method="newcomb")
    expected = [cases[0] / 50 - cases[1] / 80, *interval]
    assert [found[key] for key in ("difference", "lb", "ub")] == pytest.approx(expected)
    assert np.isnan(list(risk_difference(*arms, 61).values())).all()


def survival_times(random, rows, shape=1.0, weighted=False):
    """The target's hazard rises with time if `shape` is above 1."""
    cause = random.normal(size=rows) * weighted
    score = 1 / (1 + np.exp(-cause))
    treated = random.random(rows) < score
    time = (random.exponential(2, rows) * np.exp(-0.3 * cause)) ** np.where(treated, 1 / shape, 1)
    weights = 1 / np.where(treated, score, 1 - score) if weighted else None
    events, days = (time < 1).astype(int), np.minimum(time, 1)
    return Outcomes("cox", treated, events, days, np.arange(rows), weights=weights)


def test_the_drift_test_agrees_with_lifelines():
    outcomes = survival_times(np.random.default_rng(1), 1500, shape=1.2)
    table = pd.DataFrame({"x": outcomes.treated, "days": outcomes.days, "event": outcomes.events})
    theirs = proportional_hazard_test(CoxPHFitter().fit(table, "days", "event"), table, "rank")
    ours = hazard_ratio_drift(outcomes)
    assert ours.change > 0
    # lifelines takes the variance to be the same at every event.
    assert np.log(ours.p) == pytest.approx(np.log(theirs.p_value[0]), rel=0.02)


def test_weights_do_not_make_proportional_hazards_seem_to_drift():
    random = np.random.default_rng(1)
    p = [hazard_ratio_drift(survival_times(random, 600, weighted=True)).p for _ in range(600)]
    assert np.mean(np.array(p) < 0.05) == pytest.approx(0.05, abs=0.025)


def test_few_events_give_no_drift_test():
    assert hazard_ratio_drift(survival_times(np.random.default_rng(1), 12)) is None

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines import CoxPHFitter
from scipy.interpolate import CubicHermiteSpline
from scipy.sparse import csc_array, csr_array
from scipy.special import logsumexp
from scipy.stats import binom, hypergeom

from ohdsi_lite.core import Z_95, Estimate
from ohdsi_lite.stats.outcome_model import Outcomes, Penalised, estimate_ratio, sandwich
from ohdsi_lite.stats.penalised import penalised_likelihood
from ohdsi_lite.stats.power import Power, effective_size, minimum_detectable_ratio
from ohdsi_lite.stats.profile import maximise
from ohdsi_lite.stats.regression import ConditionalLogistic
from ohdsi_lite.stats.risk_sets import RiskSets

pytestmark = pytest.mark.slow

FAMILIES = ["cox", "poisson", "logistic"]
REFERENCE_CASES = [
    *(f"cox_{kind}" for kind in ("unstratified", "stratified", "matched_sets", "weighted")),
    *(f"cox_{kind}" for kind in ("heavy_ties", "adjusted")),
    *(f"cox_zero_events_{arm}" for arm in ("treated", "untreated")),
    "conditional_logistic_one_case",
    *(f"conditional_logistic_many_cases_{rule}" for rule in ("breslow", "exact")),
    *("conditional_poisson", "poisson", "poisson_zero_events_treated"),
]


def outcomes_of(family, treated, events, days=None, **more):
    treated, events = np.asarray(treated, bool), np.asarray(events, int)
    days = np.ones(treated.size) if days is None else np.asarray(days)
    return Outcomes(family, treated, events, days, np.arange(treated.size), **more)


def bounds(estimate):
    return estimate.log_rr, estimate.log_lb, estimate.log_ub


def read_case(shared, name):
    folder = shared / "reference" / "regression"
    case = json.loads((folder / "expected.json").read_text())["unpenalised"][name]
    table = pd.read_csv(folder / case["file"])
    columns = {key: table[key].to_numpy() for key in table}
    # Breslow's rule for conditional logistic regression is a Poisson model with equal times.
    outcomes = outcomes_of(
        {"cox": "cox", "clr_exact": "logistic"}.get(case["model"], "poisson"),
        *(columns.get(key) for key in ("treatment", "outcome", "time")),
        strata=columns.get("stratum_id"),
        weights=columns.get("weight"),
    )
    return case, outcomes, table.filter(regex=r"^x\d").to_numpy()


@pytest.mark.parametrize("name", REFERENCE_CASES)
def test_estimates_bounds_and_profiles_are_those_of_r(shared, name):
    case, outcomes, others = read_case(shared, name)
    if others.size:
        terms = (1.0 * outcomes.treated, csc_array(others))
        likelihood = penalised_likelihood(outcomes.model(), *terms, 0.0)
    elif outcomes.family == "logistic":
        likelihood = outcomes.risk_sets().exact_likelihood()
    else:
        likelihood = outcomes.risk_sets().likelihood()
    found, exact = maximise(likelihood), case["exact"]
    absent = {"log_rr": math.nan, "log_lb": -math.inf, "log_ub": math.inf}
    expected = [absent[key] if exact[key] is None else exact[key] for key in absent]
    assert bounds(found) == pytest.approx(expected, abs=1e-5, nan_ok=True)
    if not others.size and outcomes.weights is None:
        assert bounds(estimate_ratio(outcomes)) == pytest.approx(expected, abs=1e-5, nan_ok=True)
    if exact["se_wald"]:
        curvature = (likelihood(found.log_rr - 5e-3)[1] - likelihood(found.log_rr + 5e-3)[1]) / 1e-2
        assert curvature**-0.5 == pytest.approx(exact["se_wald"], abs=1e-5)

    profiles = pd.read_csv(shared / "reference" / "regression" / "profiles.csv")
    profile = profiles[profiles.case == name]
    ours = np.array([likelihood(log_rr)[0] for log_rr in profile.log_rr])
    theirs = profile.log_likelihood_exact.to_numpy()
    assert ours - ours.max() == pytest.approx(theirs - theirs.max(), abs=1e-6)


def robust_se(outcomes, log_rr, penalised=None):
    information, score_variance = sandwich(outcomes, log_rr, penalised)
    return math.sqrt(score_variance) / information


def test_the_robust_variance_is_that_of_r(shared):
    case, outcomes, _ = read_case(shared, "cox_weighted")
    log_rr = estimate_ratio(outcomes).log_rr
    assert log_rr == pytest.approx(case["exact"]["log_rr"], abs=1e-5)
    assert robust_se(outcomes, log_rr) == pytest.approx(case["se_robust_sandwich"], abs=1e-5)


def simulated(family, rows=500, weighted=True):
    random = np.random.default_rng(1)
    covariates = (random.random((rows, 3)) < 0.4).astype(float)
    treated = random.random(rows) < 0.3 + 0.4 * covariates[:, 0]
    days = random.uniform(0.5, 1.5, rows)
    events = random.poisson(0.15 * days * np.exp(0.5 * treated + covariates @ [1, 0.5, 0]))
    events = events if family == "poisson" else np.minimum(events, 1)
    weights = random.gamma(2, size=rows) if weighted else None
    return outcomes_of(family, treated, events, days, weights=weights), covariates


def second_opinion(outcomes, others):
    """The log ratio and its robust standard error, by lifelines or statsmodels."""
    terms = np.column_stack([outcomes.treated, others]).astype(float)
    if outcomes.family == "cox":
        table = pd.DataFrame(terms).add_prefix("x")
        table = table.assign(days=outcomes.days, event=outcomes.events, weight=outcomes.weights)
        options = {"precision": 1e-11, "r_precision": 1e-14}
        fit = CoxPHFitter().fit(
            table, "days", "event", weights_col="weight", robust=True, fit_options=options
        )
        return fit.params_["x0"], fit.standard_errors_["x0"]
    kind = {"family": sm.families.Binomial()}
    if outcomes.family == "poisson":
        kind = {"family": sm.families.Poisson(), "exposure": outcomes.days}
    model = sm.GLM(outcomes.events, sm.add_constant(terms), var_weights=outcomes.weights, **kind)
    fit = model.fit(cov_type="HC0", tol=1e-12)
    return fit.params[1], fit.bse[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_weighted_profile_has_the_curvature_of_the_robust_variance(family):
    outcomes, covariates = simulated(family)
    log_rr, se = second_opinion(outcomes, covariates[:, :0])
    found = estimate_ratio(outcomes)
    assert (found.log_rr, robust_se(outcomes, log_rr)) == pytest.approx((log_rr, se), abs=1e-5)
    assert found.se_log_rr > se
    # The allowance for a heavy event that was not seen fades as events grow.
    outcomes, _ = simulated(family, rows=5000)
    found = estimate_ratio(outcomes)
    log_rr, se = found.log_rr, robust_se(outcomes, found.log_rr)
    assert found.se_log_rr == pytest.approx(se, rel=0.01)
    curvature = -np.gradient(found.profile.slope, found.profile.log_rr)
    assert np.interp(log_rr, found.profile.log_rr, curvature) == pytest.approx(se**-2, rel=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_without_a_penalty_an_adjusted_weighted_model_is_the_ordinary_one(family):
    outcomes, covariates = simulated(family)
    unpenalised = Penalised(csc_array(covariates), 1e-8)
    terms = (1.0 * outcomes.treated, unpenalised.covariates)
    log_rr = maximise(penalised_likelihood(outcomes.model(), *terms, 1e-8)).log_rr
    found = (log_rr, robust_se(outcomes, log_rr, unpenalised))
    assert found == pytest.approx(second_opinion(outcomes, covariates), abs=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("events_in", [[0, 1], [0], [1]])
def test_the_scale_of_the_weights_changes_nothing(family, events_in):
    outcomes, _ = simulated(family)
    outcomes = replace(outcomes, events=outcomes.events * np.isin(outcomes.treated, events_in))
    tenfold = estimate_ratio(replace(outcomes, weights=10 * outcomes.weights))
    assert bounds(tenfold) == pytest.approx(bounds(estimate_ratio(outcomes)), nan_ok=True)
    assert np.isfinite(bounds(tenfold)).sum() == (3 if len(events_in) == 2 else 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_repeating_each_person_does_not_narrow_a_robust_interval(family):
    outcomes, _ = simulated(family)
    twice = outcomes.subset(np.repeat(np.arange(500), 2))
    assert bounds(estimate_ratio(twice)) == pytest.approx(bounds(estimate_ratio(outcomes)))


def test_uneven_weights_in_an_arm_without_events_loosen_its_bound():
    even = outcomes_of("poisson", [1] * 50 + [0] * 50, [1] * 9 + [0] * 91, weights=np.ones(100))
    uneven = replace(even, weights=np.r_[np.ones(50), np.tile([0.1, 1.9], 25)])
    unweighted = estimate_ratio(replace(even, weights=None))
    assert estimate_ratio(even).log_lb == pytest.approx(unweighted.log_lb)
    assert estimate_ratio(uneven).log_lb < unweighted.log_lb - 0.5


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("design", ["plain", "weighted", "pairs", "large strata"])
def test_penalised_covariates_remove_confounding(family, design):
    random, rows = np.random.default_rng(2), 2000
    covariates = random.random((rows, 12)) < 0.4
    treated = random.random(rows) < 0.2 + 0.6 * covariates[:, 0]
    events = random.random(rows) < np.where(covariates[:, 0], 0.4, 0.04)
    more = {
        "plain": {},
        "weighted": {"weights": random.uniform(0.5, 2, rows)},
        "pairs": {"strata": np.arange(rows) // 2},
        "large strata": {"strata": np.arange(rows) % 3},
    }
    outcomes = outcomes_of(family, treated, events, **more[design])
    crude, adjusted = estimate_ratio(outcomes), estimate_ratio(outcomes, csr_array(covariates))
    assert adjusted.log_lb < 0 < adjusted.log_ub < crude.log_rr


def test_a_logistic_interval_is_where_the_refitted_likelihood_has_fallen():
    outcomes, _ = simulated("logistic", weighted=False)
    peak, *ends = [
        sm.Logit(outcomes.events, np.ones(500), offset=log_rr * outcomes.treated).fit(disp=0).llf
        for log_rr in bounds(estimate_ratio(outcomes))
    ]
    assert [peak - end for end in ends] == pytest.approx([Z_95**2 / 2] * 2, abs=1e-6)


@pytest.mark.parametrize("log_rr", [-3, 0, 0.4, 3])
def test_a_large_stratum_follows_the_noncentral_hypergeometric_law(log_rr):
    sets = RiskSets(np.array([[900.0, 700.0]]), np.array([[6000.0, 3000.0]]))
    value, slope = sets.exact_likelihood()(log_rr)
    cases = np.arange(1601)
    log_chance = hypergeom.logpmf(cases, 9000, 3000, 1600) + log_rr * cases
    log_chance -= logsumexp(log_chance)
    assert (value, slope) == pytest.approx((log_chance[700], 700 - np.exp(log_chance) @ cases))


def test_conditional_logistic_sums_over_every_choice_of_cases():
    predictor, is_case = np.random.default_rng(1).normal(0, 2, 9), np.arange(9) % 3 == 0
    choices = np.array([np.isin(range(9), c) for c in itertools.combinations(range(9), 3)])
    log_chance = choices @ predictor - logsumexp(choices @ predictor)
    value, residual = ConditionalLogistic(np.zeros(9, int), is_case).evaluate(predictor)
    assert value == pytest.approx(log_chance[(choices == is_case).all(axis=1)].item())
    assert residual == pytest.approx(is_case - np.exp(log_chance) @ choices)


def test_the_saddlepoint_for_many_cases_is_close_to_exact():
    outcomes, covariates = simulated("logistic", weighted=False)
    outcomes = replace(outcomes, strata=np.arange(500) % 6)
    assert np.bincount(outcomes.strata, outcomes.events).max() > 20
    terms = (1.0 * outcomes.treated, csc_array(covariates))
    found = maximise(penalised_likelihood(outcomes.model(), *terms, math.inf))
    assert bounds(found) == pytest.approx(bounds(estimate_ratio(outcomes)), abs=1e-3)


def test_four_events_against_none_give_one_bound():
    found = estimate_ratio(outcomes_of("poisson", [1, 0], [4, 0]))
    assert np.exp(bounds(found)) == pytest.approx([np.nan, 1.622, np.inf], abs=1e-3, nan_ok=True)
    assert "only one bound" in found.reason


@pytest.mark.parametrize("family", FAMILIES)
def test_no_event_gives_a_reason(family):
    assert "no event" in estimate_ratio(outcomes_of(family, [1, 0], [0, 0])).reason


def test_an_outcome_that_everyone_has_gives_no_odds_ratio():
    assert "Everyone" in estimate_ratio(outcomes_of("logistic", [1, 0], [1, 1])).reason


def test_the_interval_is_the_profile_one_and_the_standard_error_follows_it():
    found = estimate_ratio(outcomes_of("poisson", [1, 0], [6, 2]))
    assert np.exp(bounds(found)) == pytest.approx([3, 0.691, 20.47], rel=1e-3)
    assert found.se_log_rr == pytest.approx(0.864, abs=1e-3)


def test_ties_follow_breslow():
    events, days = [1, 1, 1, 0, 1, 0, 0, 0], [1, 1, 2, 3, 1, 3, 3, 3]
    found = estimate_ratio(outcomes_of("cox", [1] * 4 + [0] * 4, events, days))
    assert math.exp(found.log_rr) == pytest.approx(3.345, abs=1e-3)


def test_a_tiny_p_is_not_zero():
    p = Estimate(0.9, 0.9 - 0.1 * Z_95, 0.9 + 0.1 * Z_95).p
    assert p == pytest.approx(2.26e-19, rel=2e-3, abs=0)


def test_only_events_with_both_arms_at_risk_inform_or_give_power():
    sets = np.repeat(np.arange(40), 2)
    treated, days = np.tile([1, 0], 40), np.where(sets < 30, [5, 9] * 40, [9, 5] * 40)
    lost = outcomes_of("cox", treated, treated, days, strata=sets)
    fewer = outcomes_of("cox", treated, treated * (sets < 30), days, strata=sets)
    assert lost.informative_events() == fewer.informative_events() == (30, 0)
    assert lost.power() == fewer.power() == Power(30, 0.5)


@pytest.mark.parametrize("share", [0.15, 0.5, 0.8])
def test_stated_power_is_that_of_the_interval_over_every_count(share):
    def exact(events):
        odds = Power(events, share).detectable_ratio() * share / (1 - share)
        rows = (
            outcomes_of("poisson", [1, 0], [k, events - k], [share, 1 - share]) for k in range(99)
        )
        needed = next(k for k, each in enumerate(rows) if estimate_ratio(each).log_lb > 0)
        return binom.sf(needed - 1, events, odds / (1 + odds))

    assert np.mean([exact(events) for events in range(25, 40)]) == pytest.approx(0.8, abs=0.03)


def test_with_many_events_power_is_schoenfelds():
    found = Power(20_000, 0.3).detectable_ratio()
    assert math.log(found) == pytest.approx(math.log(minimum_detectable_ratio(20_000, 0.3)), 0.01)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("events", [15, 50])
def test_a_weighted_interval_ends_where_its_profile_has_fallen(family, events):
    outcomes, _ = simulated(family)
    few = outcomes.events * (np.cumsum(outcomes.events > 0) <= events)
    found = estimate_ratio(replace(outcomes, events=few, weights=outcomes.weights**2))
    profile = CubicHermiteSpline(*vars(found.profile).values())
    ends = [end for end in bounds(found)[1:] if abs(end) < 3]
    assert ends
    assert profile(ends) == pytest.approx(-(Z_95**2) / 2, abs=1e-3)


def test_heavy_people_without_an_event_widen_the_interval_on_their_side():
    treated, events = np.arange(400) < 200, np.arange(400) % 200 < np.repeat([30, 5], 200)
    weights = np.where(np.arange(400) < 396, 1.0, 50)
    found = estimate_ratio(outcomes_of("poisson", treated, events, weights=weights))
    # One event in a heavy person would make the ratio 1.1.
    assert math.exp(found.log_rr) == pytest.approx(11.88)
    assert math.exp(found.log_lb) < 1.1


def test_the_minimum_detectable_ratio():
    found = [minimum_detectable_ratio(*study) for study in ((100, 0.5), (100, 0.2), (0, 0.5))]
    assert found == pytest.approx([1.751, 2.015, math.inf], abs=1e-3)
    assert effective_size(np.array([1.0, 1, 4])) == 2

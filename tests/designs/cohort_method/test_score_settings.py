"""How the score is fitted and used, and where balance is judged, on simulated people."""

import numpy as np
import pytest
from scipy.special import logit

from ohdsi_lite.core import Check
from ohdsi_lite.stats.propensity import UNMATCHED, Balance, match, trim_tails
from testbed.cohort_worlds import Population

NONE = {"method": "none"}


@pytest.fixture(scope="module")
def people():
    return Population(np.random.default_rng(1), people=3000)


def adjusted(analysis):
    return analysis.select(np.ones_like(analysis.at_risk)).adjusted


def test_a_fixed_variance_gives_the_mode_under_a_laplace_prior(people):
    score = people.analysis(propensity={"variance": 0.02}).score
    residual = people.treated - score
    # At the mode no covariate's gradient passes sqrt(2 / variance), and those in use reach it.
    gradient = np.abs(residual @ people.covariates)
    assert residual.sum() == pytest.approx(0, abs=1e-4)
    assert gradient[:6] == pytest.approx(10, abs=1e-4)
    assert gradient.max() < 10 + 1e-4


def test_a_model_of_sampled_arms_keeps_the_share_of_the_target(people):
    score = people.analysis(propensity={"max_rows": 700, "repeats": 2, "folds": 3}).score
    assert score.mean() == pytest.approx(people.treated.mean(), abs=0.015)


def test_whom_the_model_is_fitted_to(people):
    def analysis(fit_on, least=1):
        model = {"fit_on": fit_on, "variance": 1.0}
        window = {"start": "cohort_start + 50", "min_days": least}
        return people.analysis(propensity=model, time_at_risk=window)

    everyone = analysis("population")
    np.testing.assert_array_equal(analysis("entries", 300).score, everyone.score)
    assert np.isnan(analysis("population", 300).score[people.days < 350]).all()
    # Those with a prior outcome are the target's people with the first covariate.
    free = ~(people.treated & people.covariates[:, 0])
    strata = {"method": "stratify", "strata": 2}
    refitted = people.analysis(propensity={"fit_on": "each_outcome"}, adjustment=strata)
    kept = refitted.select(free).adjusted
    assert not kept.sets[people.covariates[kept.rows, 0]].any()


def test_a_covariate_that_is_left_out_of_the_model_is_still_judged(people):
    def balance(**settings):
        analysis = people.analysis(propensity={"exclude_ids": [1]}, **settings)
        return analysis.diagnose(detailed=False).diagnostics[1].status

    assert balance() is Check.FAIL
    assert balance(balance={"overall": {"ids": [2, 3]}}) is not Check.FAIL
    assert balance(balance={"overall": {"analyses": [210]}}) is Check.FAIL


def test_a_controls_own_balance_can_go_unjudged(people):
    sample = people.analysis(balance={"outcomes": "of_interest"}).sample(people.outcome("cox", 1))
    names = [[d.name for d in sample.diagnose(detailed=each).diagnostics] for each in (True, False)]
    assert names == [["balance", "mdrr"], ["mdrr"]]


@pytest.mark.parametrize("method", ["match", "stratify"])
def test_sets_are_equal_on_the_exact_covariates(people, method):
    found = adjusted(people.analysis(adjustment={"method": method, "exact": [20, 21]}))
    cells = np.column_stack([found.sets, people.covariates[found.rows, 20:22]])
    assert len(np.unique(cells, axis=0)) == np.unique(found.sets).size >= 40


def test_strata_can_be_cut_at_one_arms_quantiles(people):
    rule = {"method": "stratify", "strata": 4, "quantiles_of": "target"}
    found = adjusted(people.analysis(adjustment=rule, propensity={"variance": 1.0}))
    assert np.ptp(np.bincount(found.sets[found.treated])) <= 2


def test_reverse_matching_gives_a_comparator_several_targets():
    people = Population(np.random.default_rng(1), people=600)
    people.data.cohorts["cohort_definition_id"] = 3 - people.data.cohorts.cohort_definition_id
    people.data.cohorts.sort_values(["cohort_definition_id", "person"], inplace=True)
    for reverse in (False, True):
        rule = {"method": "match", "max_ratio": 3, "reverse": reverse}
        found = adjusted(people.analysis(adjustment=rule))
        one, many = (
            np.bincount(found.sets[found.treated == arm]) for arm in (not reverse, reverse)
        )
        assert (one.max(), many.max()) == (1, 3)


def test_caliper_scales():
    score, treated = np.array([0.1, 0.2, 0.8, 0.95]), np.array([True, False, True, False])
    on_logit, on_score = logit(score).std(ddof=1), score.std(ddof=1)
    for scale, just_the_first in [
        ("score", 0.12),
        ("sd", 0.12 / on_score),
        ("logit_sd", 1 / on_logit),
        ("logit_sd_on_score", 0.12 / on_logit),
    ]:
        sets = match(score, treated, max_ratio=1, caliper=just_the_first, scale=scale)
        assert sets.tolist() == [0, 0, UNMATCHED, UNMATCHED]


def test_tails_are_cut_whatever_the_other_arms_range():
    score = np.r_[np.linspace(0.5, 0.9, 5), np.linspace(0.1, 0.5, 5)]
    kept = trim_tails(score, np.arange(10) < 5, 0.2, reverse=False, in_range=False)
    assert np.flatnonzero(~kept).tolist() == [0, 9]


def test_a_difference_beyond_the_limit():
    # Of two covariates, each is tested at 2.5%: 1.96 standard errors above the limit.
    sdm = np.array([0.139, -0.140])
    assert Balance(sdm, sdm, sdm, sdm, 0.02).beyond_limit(0.1, 0.05).tolist() == [False, True]


def test_weights_taken_for_counts_give_the_plain_interval(people):
    rule = {"method": "weight", "estimand": "overlap", "robust": False}
    analysis = people.analysis(adjustment=rule, outcome_model="poisson")
    sample = analysis.sample(people.outcome("poisson", 1, yearly=0.5))
    rows = sample.outcomes
    events = np.bincount(rows.treated, rows.weights * rows.events)
    found = sample.estimate(detailed=False).estimate
    assert found.se_log_rr == pytest.approx(np.sqrt((1 / events).sum()), rel=0.01)


def test_a_sample_of_each_arm_is_the_same_in_every_analysis(people):
    one, other = (people.analysis(max_entries=500, **each) for each in ({}, {"adjustment": NONE}))
    assert np.bincount(one.population.treated).tolist() == [500, 500]
    assert one.population.person.max() > 2900
    np.testing.assert_array_equal(one.population.person, other.population.person)

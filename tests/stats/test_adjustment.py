import numpy as np
import pytest
from scipy.sparse import csc_array
from scipy.special import expit, logit

from ohdsi_lite.stats.propensity import (
    UNMATCHED,
    StratumArms,
    balance,
    match,
    preference_score,
    score_weights,
    stratify,
    trim_tails,
)

pytestmark = pytest.mark.slow


def greedy_sets(score, treated, max_ratio, caliper):
    """Every pair is looked at, closest first."""
    position = logit(score)
    reach = caliper * position.std(ddof=1) or np.inf
    pairs = sorted(
        (abs(position[target] - position[comparator]), target, comparator)
        for target in np.flatnonzero(treated)
        for comparator in np.flatnonzero(~treated)
    )
    sets, taken = {}, set()
    for _ in range(max_ratio):
        served = set()
        for distance, target, comparator in pairs:
            if distance < reach and target not in served and comparator not in taken:
                served.add(target)
                taken.add(comparator)
                sets.setdefault(target, {target}).add(comparator)
    return {frozenset(members) for members in sets.values()}


@pytest.mark.parametrize("max_ratio", [1, 3, 100])
@pytest.mark.parametrize("caliper", [0, 0.02, 0.2])
def test_matching_is_greedy_over_all_pairs(max_ratio, caliper):
    random = np.random.default_rng(1)
    for centre in (-2, -1, 0, 1):
        score = expit(random.normal(centre, 1, 80))
        treated = random.random(80) < score
        sets = match(score, treated, max_ratio=max_ratio, caliper=caliper)
        found = {frozenset(np.flatnonzero(sets == each)) for each in set(sets) - {UNMATCHED}}
        assert found == greedy_sets(score, treated, max_ratio, caliper)


def test_scores_of_0_and_1_leave_the_caliper_finite():
    score, treated = np.array([0, 1, 0.5, 0.5]), np.array([False, True, False, True])
    assert list(match(score, treated, max_ratio=1, caliper=0.2)) == [UNMATCHED, UNMATCHED, 0, 0]
    assert np.isfinite(score_weights(score, ~treated, "ate", 0.5)).all()


def test_equal_scores_all_match_and_make_one_stratum():
    score, treated = np.full(10, 0.5), np.arange(10) < 5
    assert UNMATCHED not in match(score, treated, max_ratio=1, caliper=0.2)
    assert set(stratify(score, 5)) == {0}


def test_strata_are_closed_on_the_right():
    assert list(stratify(np.array([0.1, 0.2, 0.3, 0.4, 0.5]), 2)) == [0, 0, 0, 1, 1]


def test_the_preference_score_removes_the_treated_share():
    assert preference_score(np.array([0.2]), 0.1) == pytest.approx([0.692], abs=1e-3)


@pytest.mark.parametrize(("estimand", "mean"), [("att", 5 / 7), ("ate", 0.5), ("overlap", 25 / 41)])
def test_weights_give_both_arms_the_covariates_of_their_estimand(estimand, mean):
    has_it = np.repeat([1, 1, 0, 0], [5, 5, 2, 8])
    treated = np.repeat([True, False, True, False], [5, 5, 2, 8])
    weights = score_weights(np.where(has_it, 0.5, 0.2), treated, estimand, 0.35)
    after = balance(csc_array(has_it[:, None]), treated, weights)
    assert [*after.target_mean, *after.comparator_mean] == pytest.approx([mean, mean])


@pytest.mark.parametrize(
    ("reverse", "targets", "comparators"),
    [(False, [4, 5, 6, 7], [3, 4, 5, 6]), (True, [3, 4, 5, 6], [4, 5, 6, 7])],
)
def test_tails_are_cut_within_the_range_of_both_arms(reverse, targets, comparators):
    tenths, treated = np.r_[3:10, 1:8], np.arange(14) < 7
    kept = trim_tails(tenths / 10, treated, 0.2, reverse=reverse)
    assert (list(tenths[kept & treated]), list(tenths[kept & ~treated])) == (targets, comparators)


def test_sets_of_unequal_size_count_the_same_in_balance():
    covariate, sets = csc_array([[1], [1], [0], [0], [0], [0]]), np.array([0, 0, 1, 1, 1, 1])
    treated = np.array([1, 0, 1, 0, 0, 0], bool)
    after = balance(covariate, treated, StratumArms(sets, treated).weights())
    assert [*after.target_mean, *after.comparator_mean, *after.sdm] == pytest.approx([0.5, 0.5, 0])
    assert balance(covariate, treated, np.ones(6)).comparator_mean == pytest.approx([0.25])


def test_standardized_differences_pool_both_variances():
    treated, tenth = np.arange(20) < 10, np.arange(20) % 10
    columns = [tenth < np.where(treated, 3, 1), treated & (tenth < 1), treated, tenth >= 0]
    found = balance(csc_array(np.column_stack(columns), dtype=float), treated, np.ones(20)).sdm
    assert found == pytest.approx([0.516, 0.471, np.inf, np.nan], abs=1e-3, nan_ok=True)

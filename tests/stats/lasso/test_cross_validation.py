from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.special import xlogy

from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.lasso import cross_validate, fit, models, solver
from tests.stats.lasso.cases import (
    FAMILIES,
    TRUE_COEFFICIENTS,
    design_of,
    mean_of,
    optimality_gap,
    simulate,
)

pytestmark = pytest.mark.slow


def deviance_by_separate_fits(design, y, family, offset, penalty, folds):
    mean = np.empty(len(y))
    for fold in np.unique(folds):
        model = fit(
            design, y, family=family, penalty=penalty, offset=offset, included=folds != fold
        )
        mean[folds == fold] = mean_of(family, model.linear_predictor + offset)[folds == fold]
    if family == "logistic":
        return -2 * np.log(np.where(y, mean, 1 - mean)).sum()
    return 2 * (xlogy(y, y / mean) - y + mean).sum()


@pytest.mark.parametrize(("folds", "shared_steps"), [(10, 15), (3, 15), (15, 15), (10, 0)])
@pytest.mark.parametrize("family", FAMILIES)
def test_held_out_deviance_equals_that_of_separate_fits(monkeypatch, family, folds, shared_steps):
    monkeypatch.setattr(models, "_MAX_SHARED_STEPS", shared_steps)  # 0 solves each fold alone
    x, y, offset = simulate(family)
    design, assigned = design_of(x), models.assign_folds(y, folds, seed=3)
    model = cross_validate(design, y, family=family, seed=3, offset=offset, folds=folds)
    expected = [
        deviance_by_separate_fits(design, y, family, offset, penalty, assigned)
        for penalty in model.penalties
    ]
    # Folds are solved less tightly than a final fit. For scale, a useless column costs about 2.
    assert model.held_out_deviance == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize("family", FAMILIES)
def test_recovers_a_simulated_truth(family):
    x, y, offset = simulate(family, n_rows=20_000, n_columns=100)
    model = cross_validate(design_of(x), y, family=family, seed=1, offset=offset)
    assert model.coefficients == pytest.approx(np.r_[TRUE_COEFFICIENTS, np.zeros(96)], abs=0.12)
    assert optimality_gap(model, x, y, family, offset) < 1e-5
    best = model.held_out_deviance.argmin()
    assert model.penalties[best + 1] < model.penalty < model.penalties[best - 1]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", FAMILIES)
def test_the_search_ends_where_a_longer_one_finds_nothing_better(monkeypatch, family, seed):
    x, y, offset = simulate(family, n_columns=600, seed=seed)
    short = cross_validate(design_of(x), y, family=family, seed=1, offset=offset)
    monkeypatch.setattr(models, "_FAR_WORSE", 300)
    monkeypatch.setattr(models, "_CLEARLY_WORSE", 300)
    long = cross_validate(design_of(x), y, family=family, seed=1, offset=offset)
    assert len(long.penalties) > len(short.penalties)
    assert long.penalty == short.penalty


@pytest.mark.parametrize("family", FAMILIES)
def test_columns_that_were_not_watched_are_still_checked(monkeypatch, family):
    x, y, offset = simulate(family)
    usual = cross_validate(design_of(x), y, family=family, seed=1, offset=offset)
    monkeypatch.setattr(models, "_STRONG", 0.999)
    monkeypatch.setattr(solver, "_FAR_PENALTY", 1)
    model = cross_validate(design_of(x), y, family=family, seed=1, offset=offset)
    assert model.held_out_deviance == pytest.approx(usual.held_out_deviance, abs=0.25)
    assert optimality_gap(model, x, y, family, offset) < 1e-6


def test_swapping_the_arms_changes_no_score(monkeypatch):
    monkeypatch.setattr(models, "assign_folds", lambda y, *_: (np.arange(len(y)) % 10).astype("u1"))
    x, y, _ = simulate("logistic")
    one, other = (cross_validate(design_of(x), z, family="logistic", seed=1) for z in (y, 1 - y))
    assert one.held_out_deviance == pytest.approx(other.held_out_deviance, abs=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_masked_rows_equal_dropped_rows(family):
    x, y, offset = simulate(family)
    keep = x[:, 5] == 0
    x[:, 2], x[:, -1] = x[:, 2].clip(-1, 1), x[:, -1].clip(-1, 1)
    dropped = cross_validate(
        design_of(x[keep]), y[keep], family=family, seed=1, offset=offset[keep]
    )
    y, offset = np.where(keep, y, np.nan), np.where(keep, offset, -np.inf)
    masked = cross_validate(design_of(x), y, family=family, seed=1, offset=offset, included=keep)
    assert np.array_equal(masked.held_out_deviance, dropped.held_out_deviance)
    assert np.array_equal(masked.coefficients, dropped.coefficients)
    assert masked.linear_predictor == pytest.approx(masked.intercept + x @ masked.coefficients)


def test_threads_that_share_a_design_give_the_same_bits():
    x, y, offset = simulate("poisson")
    design = design_of(x)

    def run(seed):
        model = cross_validate(design, y, family="poisson", seed=seed, offset=offset)
        return model.linear_predictor.tobytes() + model.held_out_deviance.tobytes()

    serial = [run(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == serial
    assert len(set(serial)) == 4


def test_events_and_rows_spread_evenly_over_folds():
    y = (np.arange(1003) < 20) * 2.0
    folds = models.assign_folds(y, 10, seed=1)
    assert list(np.bincount(folds[y > 0])) == [2] * 10
    assert set(np.bincount(folds)) == {100, 101}


@pytest.mark.parametrize("family", FAMILIES)
def test_noise_is_mostly_left_out(family):
    kept = []
    for seed in range(9):
        x, y, offset = simulate(family, seed=seed, strength=0)
        model = cross_validate(design_of(x), y, family=family, seed=seed, offset=offset)
        kept.append(np.count_nonzero(model.coefficients))
    assert min(kept) == 0
    assert np.median(kept) <= 3


@pytest.mark.parametrize("x", [np.zeros((50, 0)), np.zeros((50, 2)), np.ones((50, 2))])
@pytest.mark.parametrize("family", FAMILIES)
def test_without_usable_columns_only_the_intercept_is_fitted(family, x):
    model = cross_validate(design_of(x), np.arange(50) < 10, family=family, seed=1)
    assert not model.coefficients.any()
    assert mean_of(family, model.linear_predictor) == pytest.approx(0.2)


@pytest.mark.parametrize("family", FAMILIES)
def test_separation_ends_with_a_finite_model(family):
    x, _, _ = simulate(family)
    model = cross_validate(design_of(x), x[:, 0], family=family, seed=1)
    assert mean_of(family, model.linear_predictor) == pytest.approx(x[:, 0], abs=0.01)


@given(st.sampled_from(FAMILIES), st.integers(4, 60), st.integers(0, 999))
def test_very_few_rows(family, n_rows, seed):
    x, y, offset = simulate(family, n_rows=n_rows, seed=seed)
    assume(2 <= np.count_nonzero(y) <= n_rows - 2)
    model = cross_validate(design_of(x), y, family=family, seed=seed, offset=offset)
    assert optimality_gap(model, x, y, family, offset) < 1e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_one_event_cannot_be_cross_validated(family):
    with pytest.raises(NotEstimableError, match="too few"):
        cross_validate(design_of(np.eye(20)), np.arange(20) == 0, family=family, seed=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_noise_in_the_folds_does_not_reach_the_final_model(family, monkeypatch):
    x, y, offset = simulate(family)
    usual = cross_validate(design_of(x), y, family=family, seed=1, offset=offset)
    monkeypatch.setattr(models, "_FOLD_TOLERANCE", 3e-4)
    closer = cross_validate(design_of(x), y, family=family, seed=1, offset=offset)
    assert not np.array_equal(closer.held_out_deviance, usual.held_out_deviance)
    assert closer.penalty == usual.penalty
    assert closer.linear_predictor == pytest.approx(usual.linear_predictor, abs=1e-7)

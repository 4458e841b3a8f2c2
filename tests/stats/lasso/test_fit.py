import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from scipy.sparse import csc_array

from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.lasso import DesignMatrix, fit, models
from ohdsi_lite.stats.lasso.curvature import descend
from ohdsi_lite.stats.lasso.design import TILE
from tests.stats.lasso.cases import FAMILIES, design_of, mean_of, optimality_gap, simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("variance", ["0_01", "0_1", "1"])
@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_cyclops(shared, family, variance):
    folder, name = shared / "reference/regression", f"{family}_variance_{variance}"
    expected = json.loads((folder / "expected.json").read_text())["l1"][name]
    cells = pd.read_csv(folder / "l1_covariates.csv")
    outcomes = pd.read_csv(folder / "l1_outcomes.csv")
    x = csc_array((cells.value, (cells.row_id - 1, cells.covariate_id - 1)), shape=(2000, 300))
    y = outcomes.y_binary if family == "logistic" else outcomes.y_count
    offset = np.log(outcomes.time.to_numpy()) * (family == "poisson")

    model = fit(
        DesignMatrix(x), y.to_numpy(), family=family, penalty=expected["lambda"], offset=offset
    )

    distribution = stats.bernoulli if family == "logistic" else stats.poisson
    loss = -distribution.logpmf(y, mean_of(family, model.linear_predictor + offset)).sum()
    objective = loss + model.penalty * np.abs(model.coefficients).sum()
    assert objective == pytest.approx(expected["objective"], abs=1e-4)
    coefficients = pd.read_csv(folder / "l1_coefficients.csv")[name].to_numpy()
    assert [model.intercept, *model.coefficients] == pytest.approx(coefficients, abs=1e-3)
    assert abs(np.count_nonzero(model.coefficients) - expected["n_nonzero"]) <= 2


def test_two_groups_worked_on_paper():
    # The penalty moves 5 events from the group with 40 to the group with 10.
    x = np.repeat([[1.0], [0.0]], 100, axis=0)
    y = np.r_[np.arange(100) < 40, np.arange(100) < 10]
    model = fit(design_of(x), y, family="poisson", penalty=5)
    assert np.exp(model.linear_predictor[[0, -1]]) == pytest.approx([0.35, 0.15])


@pytest.mark.parametrize("penalty", [0.01, 1, 20, 1e4])
@pytest.mark.parametrize("family", FAMILIES)
def test_meets_the_optimality_conditions(family, penalty):
    x, y, offset = simulate(family, n_rows=9000, n_columns=150)
    model = fit(design_of(x), y, family=family, penalty=penalty, offset=offset)
    assert optimality_gap(model, x, y, family, offset) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_empty_constant_and_duplicate_columns_change_no_prediction(family):
    x, y, _ = simulate(family)
    awkward = np.column_stack([x, np.zeros(len(x)), np.ones(len(x)), x[:, :3], 1 - x[:, 0]])
    plain = fit(design_of(x), y, family=family, penalty=2)
    model = fit(design_of(awkward), y, family=family, penalty=2)
    assert model.linear_predictor == pytest.approx(plain.linear_predictor, abs=1e-6)
    assert not model.coefficients[60:62].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_near_duplicates_and_extreme_scales_converge(family):
    x, y, _ = simulate(family, n_rows=5000)
    twins = np.tile(x[:, :1], 5)
    for k in range(5):
        twins[10 * k : 10 * k + k + 1, k] = 1 - twins[10 * k : 10 * k + k + 1, k]
    x = np.column_stack([x * np.r_[1, 1e-2, 100, np.ones(57)], twins])
    model = fit(design_of(x), y, family=family, penalty=0.1)
    assert optimality_gap(model, x, y, family) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_separation_gives_a_finite_optimum(family):
    x, _, _ = simulate(family)
    y = x[:, 0]
    model = fit(design_of(x), y, family=family, penalty=0.01)
    assert model.coefficients[0] > 10
    assert optimality_gap(model, x, y, family) < 1e-6


@given(st.sampled_from(FAMILIES), st.integers(2, 30), st.integers(0, 999), st.floats(0.01, 5))
def test_fewer_rows_than_columns(family, n_rows, seed, penalty):
    x, y, offset = simulate(family, n_rows=n_rows, seed=seed)
    assume(y.min() < y.max())
    model = fit(design_of(x), y, family=family, penalty=penalty, offset=offset)
    assert optimality_gap(model, x, y, family, offset) < 1e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_row_order_does_not_matter(family):
    x, y, _ = simulate(family)
    model = fit(design_of(x), y, family=family, penalty=2)
    backwards = fit(design_of(x[::-1]), y[::-1], family=family, penalty=2)
    assert backwards.coefficients == pytest.approx(model.coefficients, abs=1e-7)


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_to_model_is_not_estimable(family):
    x, y, _ = simulate(family)
    with pytest.raises(NotEstimableError, match="same value"):
        fit(design_of(x), y, family=family, penalty=1, included=y == 0)
    with pytest.raises(NotEstimableError, match="nobody"):
        fit(design_of(x), y, family=family, penalty=1, included=y < 0)


def test_an_unconverged_fit_is_never_returned(monkeypatch):
    monkeypatch.setattr(models, "_MAX_STEPS", 1)
    x, y, _ = simulate("logistic")
    with pytest.raises(NotEstimableError, match="did not converge"):
        fit(design_of(x), y, family="logistic", penalty=1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"y": np.array([0, 1, 2])}, "no logistic model"),
        ({"y": np.array([0, 1, -1]), "family": "poisson"}, "no poisson model"),
        ({"offset": np.array([0, 0, -np.inf])}, "y or offset"),
        ({"included": np.array([True])}, "each row"),
        ({"family": "cox"}, "no family"),
    ],
)
def test_impossible_arguments_are_refused(fault, message):
    arguments = {"y": np.array([0, 1, 1]), "family": "logistic", "penalty": 1} | fault
    with pytest.raises(ValueError, match=message):
        fit(design_of(np.eye(3)), **arguments)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_event_in_a_row_with_almost_no_weight_is_fitted(family):
    x, y, offset = np.eye(20)[:, :1], np.arange(20) < 5, np.r_[-15.0, np.zeros(19)]
    model = fit(design_of(x), y, family=family, penalty=0.5, offset=offset)
    assert mean_of(family, model.linear_predictor[0] + offset[0]) == pytest.approx(0.5)


def test_a_short_move_across_zero_is_not_skipped():
    # The score is 1.2 away from what a positive coefficient needs, but the step is only 0.2.
    coefficient, one = np.array([0.1]), np.ones(1)
    descend(np.eye(1, dtype=np.float32), -0.7 * one, coefficient, 0.5 * one, one, 0.5)
    assert coefficient == pytest.approx([-0.1])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("unused_tile", range(3))
def test_a_tile_may_hold_no_included_row(family, unused_tile):
    x, y, offset = simulate(family, n_rows=2 * TILE + 1, n_columns=20)
    x[:, 1] *= -1
    rows = np.arange(len(y))
    kept = (rows // TILE != unused_tile) & (rows % 3 != 0)
    unread = np.where(kept, y, np.nan)
    model = fit(design_of(x), unread, family=family, penalty=5, offset=offset, included=kept)
    assert optimality_gap(model, x[kept], y[kept], family, offset[kept]) < 1e-5
    assert model.linear_predictor == pytest.approx(model.intercept + x @ model.coefficients)

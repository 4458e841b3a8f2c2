import numpy as np
import pytest
from scipy.sparse import csc_array

from ohdsi_lite.stats.lasso import DesignMatrix, correlations, tidy
from tests.stats.lasso.cases import design_of, simulate

pytestmark = pytest.mark.slow


def dense(design):
    return np.column_stack([design.times(unit) for unit in np.eye(design.n_columns)])


@pytest.mark.parametrize(("values", "indices"), [("f4", "i4"), ("f8", "i8")])
def test_holds_the_matrix_and_leaves_it_unchanged(values, indices):
    # Unsorted rows, a stored zero, an empty column, and a cell given in two parts.
    data = np.array([1, -2.5, 0, 0.5, 0.5], values)
    matrix = csc_array((data, np.array([2, 0, 1, 1, 1], indices), np.array([0, 3, 3, 5], indices)))
    assert dense(DesignMatrix(matrix)).tolist() == [[-2.5, 0, 0], [0, 0, 1], [1, 0, 0]]
    assert matrix.data.tolist() == [1, -2.5, 0, 0.5, 0.5]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_missing_values_are_refused(value):
    matrix = csc_array([[value], [0.0]])
    with pytest.raises(ValueError, match="missing or infinite"):
        DesignMatrix(matrix)
    with pytest.raises(ValueError, match="missing or infinite"):
        tidy(matrix, np.array([1]), np.array([False]))


def test_correlations_agree_with_numpy_and_are_zero_for_constants():
    x, y, _ = simulate("logistic")
    design = design_of(np.column_stack([x, np.zeros(len(x)), np.full(len(x), 0.1)]))
    assert correlations(design, y) == pytest.approx([*np.corrcoef(y, x.T)[0, 1:], 0, 0])
    assert not correlations(design, np.ones(len(x))).any()


def test_tidying_drops_redundant_then_rare_columns_and_scales_the_rest():
    n = 3999  # a column needs 3 entries
    columns = [
        (1, True, range(n), 1),  # in everyone
        (1, True, range(1999), 1),  # the first of two commonest categories
        (2, True, range(2), 1),  # rare
        (1, True, range(1999, 3998), 1),
        (1, True, [3998], 1),  # rare, but a category
        (2, True, range(3), 1),
        (3, False, range(n), np.r_[4, 2, np.zeros(n - 2)]),  # a score, with its zeros stored
        (4, False, range(n), 0),  # a score that is always zero
        (2, True, [], 1),
    ]
    groups, is_binary, rows, values = zip(*columns, strict=True)
    counts = [len(r) for r in rows]
    data = np.concatenate([np.ones(len(r)) * v for r, v in zip(rows, values, strict=True)])
    matrix = csc_array((data, [i for r in rows for i in r], np.cumsum([0, *counts])))

    tidied = tidy(matrix, np.array(groups), np.array(is_binary))

    assert tidied.columns.tolist() == [3, 4, 5, 6]
    assert tidied.scale.tolist() == [1, 1, 1, 4]
    assert np.array_equal(dense(tidied.design), matrix.toarray()[:, 3:7] / [1, 1, 1, 4])


@pytest.mark.parametrize("shape", [(5, 0), (5, 2), (0, 2)])
def test_tidying_an_empty_matrix_keeps_nothing(shape):
    tidied = tidy(csc_array(shape), np.ones(shape[1], int), np.ones(shape[1], bool))
    assert (tidied.design.n_rows, tidied.design.n_columns) == (shape[0], 0)

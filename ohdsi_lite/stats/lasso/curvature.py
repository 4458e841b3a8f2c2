"""A quadratic model of the loss over the columns in play, and its penalised minimum."""

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.lasso.design import Design, Entries

TINY = 1e-100  # the information of a column that has none
_DAMPING = 1e-10  # keeps constant and duplicate columns from making the matrix indefinite
_UPDATES_PER_COLUMN = 300
_SPARE_UPDATES = 100_000


class Curvature:
    """The Hessian of a growing set of columns, at fixed row weights.

    The columns are centred, which takes the intercept out of the problem.
    """

    def __init__(self, design: Design, rows: Integers, weights: Floats) -> None:
        self._design, self._rows, self._weights = design, rows, weights
        self.columns: Integers = np.empty(0, np.int64)
        self.hessian = np.empty((0, 0))
        self.information = np.empty(0)  # the diagonal before centring
        self._totals = np.empty(0)

    def extend(self, columns: Integers) -> None:
        old, size = len(self.columns), len(self.columns) + len(columns)
        self.columns = np.concatenate([self.columns, columns])
        positions = np.full(self._design.n_columns, size, np.uint32)
        positions[self.columns] = np.arange(size)
        hessian = np.zeros((size, size))
        hessian[:old, :old] = self.hessian
        self.hessian = hessian
        self._totals = np.concatenate([self._totals, np.zeros(len(columns))])
        _add_products(
            self._design.entries,
            self._rows,
            self._weights,
            positions,
            old,
            np.empty((2, size + 1), np.uint32),
            np.empty((2, size + 1)),
            hessian,
            self._totals,
        )
        self.information = np.concatenate([self.information, hessian.diagonal()[old:] + TINY])
        _centre(hessian, old, self._totals, self._weights.sum(), self.information)


@kernel(error_model="numpy")
def _add_products(
    entries: Entries,
    rows: Integers,
    weights: Floats,
    positions: Integers,
    old: int,
    found: Integers,
    values: Floats,
    hessian: Floats,
    totals: Floats,
) -> None:
    """Sum weight * x * x' into the new rows; a pair of new columns goes on either side."""
    one_starts, one_columns, other_starts, other_columns, other_values = entries
    size = len(hessian)
    for i in range(len(rows)):
        row = rows[i]
        # Writing always and counting only what is wanted avoids branches that cannot be predicted.
        count = np.uint64(0)
        for entry in range(one_starts[row], one_starts[row + 1]):
            position = positions[one_columns[entry]]
            found[0, count], values[0, count] = position, 1.0
            count += np.uint64(position < size)
        for entry in range(other_starts[row], other_starts[row + 1]):
            position = positions[other_columns[entry]]
            found[0, count], values[0, count] = position, other_values[entry]
            count += np.uint64(position < size)
        n_old = n_new = np.uint64(0)
        for k in range(count):
            position, value = found[0, k], values[0, k]
            found[0, n_old], values[0, n_old] = position, value
            found[1, n_new], values[1, n_new] = position, value
            n_old += np.uint64(position < old)
            n_new += np.uint64(position >= old)
        for k in range(n_new):
            position, weighted = found[1, k], weights[i] * values[1, k]
            totals[position] += weighted
            found[0, n_old], values[0, n_old] = position, values[1, k]
            n_old += np.uint64(1)
            for other in range(n_old):
                hessian[position, found[0, other]] += weighted * values[0, other]


@kernel(error_model="numpy")
def _centre(hessian: Floats, old: int, totals: Floats, weight: float, information: Floats) -> None:
    for a in range(old, len(hessian)):
        mean = totals[a] / weight
        for b in range(a):
            product = hessian[a, b] + hessian[b, a] if b >= old else hessian[a, b]
            hessian[a, b] = hessian[b, a] = product - mean * totals[b]
        hessian[a, a] += _DAMPING * information[a] - mean * totals[a]


@kernel(error_model="numpy")
def descend(
    hessian: Floats,
    scores: Floats,
    coefficients: Floats,
    penalties: Floats,
    reach: Floats,
    tolerances: Floats,
) -> None:
    """Coordinate descent, in place, with each coefficient kept within `reach` of zero.

    Settled coordinates are skipped, so a slow pair of near-duplicates costs only its own updates.
    """
    size = len(scores)
    budget = _UPDATES_PER_COLUMN * size + _SPARE_UPDATES
    moved = True
    while moved and budget > 0:
        moved = False
        for j in range(size):
            curvature = hessian[j, j]
            pull = scores[j] + curvature * coefficients[j]
            length = (abs(pull) - penalties[j]) / curvature if abs(pull) > penalties[j] else 0.0
            length = length if length < reach[j] else reach[j]
            target = length if pull > 0 else 0.0 - length
            change = target - coefficients[j]
            if abs(change) * curvature > tolerances[j] or (target == 0 and change != 0):
                coefficients[j] = target
                for k in range(size):
                    scores[k] -= change * hessian[j, k]
                moved = True
                budget -= 1

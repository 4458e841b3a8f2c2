"""A quadratic model of the loss over the columns in play, and its penalised minimum."""

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.lasso.design import Design, Entries

TINY = 1e-100  # the information of a column that has none
_DAMPING = 1e-6  # with duplicate columns, rounding would otherwise make the matrix indefinite
_ROOM_TO_GROW = 1.5
_UPDATES_PER_COLUMN = 300
_SPARE_UPDATES = 100_000


class Curvature:
    """The Hessian of a growing set of columns, at fixed row weights.

    The columns are centred, which takes the intercept out of the problem, and scaled to an
    information of 1. The matrix is the top left of `hessian`, and is summed in double precision.
    """

    def __init__(self, design: Design, rows: Integers, weights: Floats) -> None:
        self._design, self._rows, self._weights = design, rows, weights
        self.columns: Integers = np.empty(0, np.int64)
        self.hessian = np.empty((0, 0), np.float32)
        self._information = np.empty(0)  # the diagonal before centring and scaling
        self._totals = np.empty(0)

    def extend(self, columns: Integers) -> None:
        old, size = len(self.columns), len(self.columns) + len(columns)
        self.columns = np.concatenate([self.columns, columns])
        positions = np.full(self._design.n_columns, size, np.uint32)
        positions[self.columns] = np.arange(size)
        products = np.zeros((len(columns), size))
        self._totals = np.concatenate([self._totals, np.zeros(len(columns))])
        _add_products(
            self._design.entries,
            self._rows,
            self._weights,
            positions,
            old,
            np.empty((2, size + 1), np.uint32),
            np.empty((2, size + 1)),
            products,
            self._totals,
        )
        self._information = np.concatenate([self._information, products.diagonal(old) + TINY])
        if size > len(self.hessian):
            room = min(int(_ROOM_TO_GROW * size), self._design.n_columns)
            larger = np.empty((room, room), np.float32)
            larger[:old, :old] = self.hessian[:old, :old]
            self.hessian = larger
        scales = 1 / np.sqrt(self._information)
        means = self._totals * scales / np.sqrt(self._weights.sum())
        _standardise(products, means, scales, self.hessian)


@kernel(error_model="numpy")
def _add_products(
    entries: Entries,
    rows: Integers,
    weights: Floats,
    positions: Integers,
    old: int,
    found: Integers,
    values: Floats,
    products: Floats,
    totals: Floats,
) -> None:
    """Sum weight * x * x' in a row for each new column; two new ones go in either's row."""
    one_starts, one_columns, other_starts, other_columns, other_values = entries
    size = len(totals)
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
            new = np.uint64(position - old)
            for other in range(n_old):
                products[new, found[0, other]] += weighted * values[0, other]


@kernel(error_model="numpy")
def _standardise(products: Floats, means: Floats, scales: Floats, hessian: Floats) -> None:
    size = len(means)
    old = size - len(products)
    for first in range(0, size, 64):  # in strips, so that the mirrored writes stay in the cache
        for a in range(old, size):
            for b in range(first, first + 64 if first + 64 < a else a):
                product = products[a - old, b] + (products[b - old, a] if b >= old else 0.0)
                centred = product * scales[a] * scales[b] - means[a] * means[b]
                hessian[a, b] = hessian[b, a] = centred
    for a in range(old, size):
        hessian[a, a] = 1 + _DAMPING - means[a] * means[a]


@kernel(error_model="numpy")
def descend(
    hessian: Floats,
    scores: Floats,
    coefficients: Floats,
    penalties: Floats,
    reach: Floats,
    tolerance: float,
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
            bounded = length > reach[j]
            length = reach[j] if bounded else length
            target = length if pull > 0 else 0.0 - length
            change = target - coefficients[j]
            # A move to a bound, or to zero or across it, may be short however far the score is out.
            leaves_side = coefficients[j] != 0 and target * coefficients[j] <= 0
            if change != 0 and (bounded or leaves_side or abs(change) * curvature > tolerance):
                coefficients[j] = target
                for k in range(size):
                    scores[k] -= change * hessian[j, k]
                moved = True
                budget -= 1

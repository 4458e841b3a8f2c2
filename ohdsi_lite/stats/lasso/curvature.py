"""A quadratic model of the loss over the columns in play, and its penalised minimum."""

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.lasso.design import TILE, DesignMatrix, Entries
from ohdsi_lite.stats.lasso.lanes import (
    WIDTH,
    add_to_doubles,
    aligned_zeros,
    doubles,
    load,
    store,
    zeros,
)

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

    def __init__(self, design: DesignMatrix, weights: Floats) -> None:
        self._design, self._weights = design, weights.astype(np.float32)
        self._total_weight = self._weights.sum(dtype=np.float64)
        self.columns: Integers = np.empty(0, np.int64)
        self.hessian = np.empty((0, 0), np.float32)
        self._information = np.empty(0)  # the diagonal before centring and scaling

    def extend(self, columns: Integers) -> None:
        """A pair costs the entries of its later column, so sparse ones should come last."""
        old, size = len(self.columns), len(self.columns) + len(columns)
        self.columns = np.concatenate([self.columns, columns])
        products, totals = np.zeros((-(-size // WIDTH), len(columns), WIDTH)), np.zeros(size)
        spread = aligned_zeros((TILE,), WIDTH)
        _add_products(
            self._design.entries, self._weights, self.columns, old, spread, products, totals
        )
        new = np.arange(old, size)
        diagonal = products[new // WIDTH, new - old, new % WIDTH]
        self._information = np.concatenate([self._information, diagonal + TINY])
        if size > len(self.hessian):
            room = min(int(_ROOM_TO_GROW * size), self._design.n_columns)
            larger = np.empty((room, room), np.float32)
            larger[:old, :old] = self.hessian[:old, :old]
            self.hessian = larger
        scales = 1 / np.sqrt(self._information)
        means = totals * scales / np.sqrt(self._total_weight)
        _standardise(products, means, scales, self.hessian)


@kernel(error_model="numpy")
def _add_products(
    entries: Entries,
    weights: Floats,
    columns: Integers,
    old: int,
    spread: Floats,
    products: Floats,
    totals: Floats,
) -> None:
    """Sum weight * x * x' for each new column and those before it, sixteen of those at a time."""
    one_starts, one_rows, other_starts, other_rows, other_values, n_rows, n_columns = entries
    size = len(columns)
    for first in range(0, n_rows, TILE):
        cells = first // TILE * n_columns
        for block in range(0, size, WIDTH):
            for cleared in range(TILE):
                store(spread, cleared, zeros(spread))
            for k in range(block, block + WIDTH if block + WIDTH < size else size):
                cell, total = cells + columns[k], 0.0
                for entry in range(one_starts[cell], one_starts[cell + 1]):
                    weighted = weights[first + one_rows[entry]]
                    spread[one_rows[entry], k % WIDTH], total = weighted, total + weighted
                for entry in range(other_starts[cell], other_starts[cell + 1]):
                    row = other_rows[entry]
                    spread[row, k % WIDTH] = weights[first + row] * other_values[entry]
                    total += spread[row, k % WIDTH]
                totals[k] += total
            for k in range(block if block > old else old, size):
                cell, product = cells + columns[k], doubles(zeros(spread))
                for entry in range(one_starts[cell], one_starts[cell + 1]):
                    product = product + doubles(load(spread, one_rows[entry]))
                for entry in range(other_starts[cell], other_starts[cell + 1]):
                    both = doubles(load(spread, other_rows[entry])) * other_values[entry]
                    product = product + both
                add_to_doubles(products, block // WIDTH * (size - old) + k - old, product)


@kernel(error_model="numpy")
def _standardise(products: Floats, means: Floats, scales: Floats, hessian: Floats) -> None:
    size = len(means)
    old = size - products.shape[1]
    for first in range(0, size, WIDTH):
        for a in range(old, size):
            for b in range(first, first + WIDTH if first + WIDTH < a else a):
                product = products[first // WIDTH, a - old, b - first]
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

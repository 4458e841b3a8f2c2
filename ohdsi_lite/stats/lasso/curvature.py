"""A quadratic model of the loss over the columns in play, and its penalised minimum."""

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.lasso.design import TILE, DesignMatrix, Entries
from ohdsi_lite.stats.lasso.lanes import (
    WIDTH,
    add_to_doubles,
    aligned_empty,
    doubles,
    load,
    store,
    zeros,
)

TINY = 1e-100  # the information of a column that has none
_DAMPING = 1e-6  # with duplicate columns, rounding would otherwise make the matrix indefinite
_FEW_JOINING = 4 * WIDTH  # it costs less to spread so few than all those that are known
_ROOM_TO_GROW = 1.5
_UPDATES_PER_COLUMN = 300
_SPARE_UPDATES = 100_000


class Curvature:
    """The Hessian of a growing set of columns, at fixed row weights.

    The columns are centred, which takes the intercept out of the problem, and scaled to an
    information of 1. The matrix is the top left of `hessian`, and is summed in double precision.
    """

    def __init__(self, design: DesignMatrix, weights: Floats) -> None:
        self._design, self._weights = design, weights
        self._total_weight = weights.sum(dtype=np.float64)
        self.columns: Integers = np.empty(0, np.int64)
        self.hessian = np.empty((0, 0), np.float32)
        self._scales, self._means = np.empty(0), np.empty(0)

    def extend(self, columns: Integers) -> None:
        """A pair costs the entries of its later column, so sparse ones should come last."""
        known, old, size = self.columns, len(self.columns), len(self.columns) + len(columns)
        self.columns = np.concatenate([known, columns])
        if size > len(self.hessian):
            room = min(int(_ROOM_TO_GROW * size), self._design.n_columns)
            larger = np.empty((room, room), np.float32)
            larger[:old, :old] = self.hessian[:old, :old]
            self.hessian = larger
        products, totals = self._products(columns, columns, True)
        new = np.arange(len(columns))
        scales = 1 / np.sqrt(products[new // WIDTH, new, new % WIDTH] + TINY)
        means = totals * scales / np.sqrt(self._total_weight)
        self._scales, self._means = np.append(self._scales, scales), np.append(self._means, means)
        _standardise(products, old, old, size, self._means, self._scales, self.hessian)
        if old and len(columns) <= _FEW_JOINING:
            across = self._products(columns, known, False)[0]
            _standardise(across, old, 0, size, self._means, self._scales, self.hessian)
        elif old:
            across = self._products(known, columns, False)[0]
            _standardise(across, 0, old, old, self._means, self._scales, self.hessian)

    def _products(self, spread: Integers, swept: Integers, same: bool) -> tuple[Floats, Floats]:
        products = np.zeros((-(-len(spread) // WIDTH), len(swept), WIDTH))
        totals, room = np.zeros(len(spread)), aligned_empty((TILE,), WIDTH)
        entries = self._design.entries
        _add_products(entries, self._weights, spread, swept, same, room, products, totals)
        return products, totals


@kernel(error_model="numpy")
def _add_products(
    entries: Entries,
    weights: Floats,
    spread: Integers,
    swept: Integers,
    same: bool,
    by_row: Floats,
    products: Floats,
    totals: Floats,
) -> None:
    """Sum weight * x * x', spreading sixteen columns at a time over the rows. Where the two lists
    are the `same`, half the pairs will do."""
    one_starts, one_rows, other_starts, other_rows, other_values, n_rows, n_columns = entries
    for first in range(0, n_rows, TILE):
        cells, own = first // TILE * n_columns, weights[first:]
        for block in range(0, len(spread), WIDTH):
            for cleared in range(TILE if len(own) > TILE else len(own)):
                store(by_row, cleared, zeros(by_row))
            for k in range(block, block + WIDTH if block + WIDTH < len(spread) else len(spread)):
                cell, lane, total = cells + spread[k], np.uint64(k - block), 0.0
                for entry in range(one_starts[cell], one_starts[cell + 1]):
                    weighted = own[one_rows[entry]]
                    by_row[one_rows[entry], lane], total = weighted, total + weighted
                for entry in range(other_starts[cell], other_starts[cell + 1]):
                    row = other_rows[entry]
                    by_row[row, lane] = own[row] * other_values[entry]
                    total += by_row[row, lane]
                totals[k] += total
            for k in range(block if same else 0, len(swept)):
                cell, product = cells + swept[k], doubles(zeros(by_row))
                for entry in range(one_starts[cell], one_starts[cell + 1]):
                    product = product + doubles(load(by_row, one_rows[entry]))
                for entry in range(other_starts[cell], other_starts[cell + 1]):
                    both = doubles(load(by_row, other_rows[entry])) * other_values[entry]
                    product = product + both
                add_to_doubles(products, block // WIDTH * len(swept) + k, product)


@kernel(error_model="numpy")
def _standardise(
    products: Floats,
    spread: int,
    swept: int,
    end: int,
    means: Floats,
    scales: Floats,
    hessian: Floats,
) -> None:
    """The columns that were spread have the places `spread` to `end`, the others from `swept`."""
    for first in range(spread, end, WIDTH):
        for a in range(first if spread == swept else swept, swept + products.shape[1]):
            for b in range(first, first + WIDTH if first + WIDTH < end else end):
                product = products[(first - spread) // WIDTH, a - swept, b - first]
                scaled = 1 + _DAMPING if a == b else product * scales[a] * scales[b]
                hessian[a, b] = hessian[b, a] = scaled - means[a] * means[b]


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

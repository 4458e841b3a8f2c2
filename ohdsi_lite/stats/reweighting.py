"""Balance under many weightings that differ little, such as those of a comparison's outcomes.

An outcome removes a few people, and moves a few more to another stratum or matched set. So the sums
over everyone are made once, and each outcome corrects them for those people alone.
"""

import numpy as np
from scipy.sparse import csc_array

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.propensity import Balance, from_sums, weighted_sums

# With up to this many weights, as under strata, all who share one may change it at no cost.
_FEW_LEVELS = 32
_BLOCK = 512  # columns whose sums stay in the cache while all levels are added
_EXACT_COUNTS = 2**24  # in single precision


class RowLists:
    """The columns of ones that each row has, and apart from them the few other columns."""

    def __init__(self, matrix: csc_array) -> None:
        self.matrix = matrix
        places = np.flatnonzero(matrix.data != 1)
        self.measured = np.unique(np.searchsorted(matrix.indptr, places, side="right") - 1)
        self.measures = matrix[:, self.measured]
        ones = matrix.data.astype(bool)
        for column in self.measured:
            ones[matrix.indptr[column] : matrix.indptr[column + 1]] = False
        by_row = csc_array((ones, matrix.indices, matrix.indptr), matrix.shape).tocsr()
        by_row.eliminate_zeros()
        self.starts, self.columns = (
            by_row.indptr.astype(np.uint64),
            by_row.indices.astype(np.uint16 if matrix.shape[1] <= 2**16 else np.uint32),
        )


class Reweighting:
    """Gives what `balance` gives, and soonest for weights that are much like the `usual` ones."""

    def __init__(self, rows: RowLists, treated: Flags, usual: Floats) -> None:
        self._rows, self._treated, self._usual = rows, treated, usual
        width = rows.matrix.shape[1]
        levels, self._level = np.unique(np.where(treated, usual, -1 - usual), return_inverse=True)
        self._by_level = levels.size <= _FEW_LEVELS and treated.size < _EXACT_COUNTS
        if self._by_level:
            self._level_treated = levels >= 0
            self._counts = np.zeros((levels.size, width), np.float32)
            _count(rows.starts, rows.columns, self._level, self._counts)
        else:
            self._sums = np.zeros((2, 2, width))
            _correct(rows.starts, rows.columns, treated, 0 * usual, usual, self._sums)

    def balance(self, weights: Floats, missing: Integers | None = None) -> Balance:
        rows, assumed = self._rows, self._usual
        sums, by_arm = np.empty((2, 2, rows.matrix.shape[1])), np.empty((weights.size, 2))
        if self._by_level:
            common = _commonest(self._level, weights, len(self._counts))
            _add_levels(self._counts, self._level_treated, common, sums)
            assumed = common[self._level]
        else:
            sums[:] = self._sums
        _correct(rows.starts, rows.columns, self._treated, assumed, weights, sums)
        _split(weights, self._treated, by_arm)
        of_measures = weighted_sums(rows.measures, by_arm)
        sums[:, :, rows.measured] = of_measures[0]
        return from_sums(sums, rows.measured, of_measures[1], by_arm, missing)


@kernel()
def _count(starts: Integers, columns: Integers, level: Integers, counts: Floats) -> None:
    for row in range(level.size):
        own = counts[level[row]]
        for entry in range(starts[row], starts[row + 1]):
            own[columns[entry]] += 1


@kernel()
def _commonest(level: Integers, weights: Floats, levels: int) -> Floats:
    """Each level's weight by Boyer and Moore's majority vote. A wrong one only costs time."""
    leading, lead = np.zeros(levels), np.zeros(levels, np.int64)
    for row in range(level.size):
        own = level[row]
        if lead[own] == 0:
            leading[own] = weights[row]
        lead[own] += 1 if weights[row] == leading[own] else -1
    return leading


@kernel()
def _add_levels(counts: Floats, treated: Flags, weights: Floats, sums: Floats) -> None:
    width = counts.shape[1]
    for first in range(0, width, _BLOCK):
        block = range(np.uint64(first), np.uint64(min(first + _BLOCK, width)))
        for arm in range(2):
            for column in block:
                sums[arm, 0, column] = sums[arm, 1, column] = 0
        for level in range(weights.size):
            arm, weight = 1 - treated[level], weights[level]
            for column in block:
                sums[arm, 0, column] += weight * counts[level, column]
                sums[arm, 1, column] += weight * weight * counts[level, column]


@kernel()
def _correct(
    starts: Integers, columns: Integers, treated: Flags, old: Floats, new: Floats, sums: Floats
) -> None:
    """`sums` has by arm, for each column, the sum of the weights and that of their squares."""
    for row in range(new.size):
        if new[row] != old[row]:
            arm = np.uint64(1 - treated[row])
            change, squared = new[row] - old[row], new[row] ** 2 - old[row] ** 2
            for entry in range(starts[row], starts[row + 1]):
                sums[arm, 0, columns[entry]] += change
                sums[arm, 1, columns[entry]] += squared


@kernel()
def _split(weights: Floats, treated: Flags, by_arm: Floats) -> None:
    for row in range(weights.size):
        by_arm[row, 0] = weights[row] * treated[row]
        by_arm[row, 1] = weights[row] - by_arm[row, 0]

"""A sparse matrix of covariates, tidied and put in the form that the kernels read."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel

TILE = 8192  # rows whose vectors stay in the cache while all columns visit them
_ROWS_PER_REQUIRED_ENTRY = 1000


class Entries(NamedTuple):
    """Compressed columns, cut into tiles of rows. Cell `tile * n_columns + column` lists its rows.

    Nearly all entries are ones, which are kept apart and store no value. Indices are unsigned,
    which spares the kernels a test for negative ones.
    """

    one_starts: Integers
    one_rows: Integers
    other_starts: Integers
    other_rows: Integers
    other_values: Floats
    n_rows: int
    n_columns: int


class DesignMatrix:
    """Built once and never changed, so that many fits and threads can share it.

    It holds `matrix[:, columns] / scale`, by default the whole matrix as it is.
    """

    def __init__(
        self, matrix: csc_array, columns: Integers | None = None, scale: Floats | None = None
    ) -> None:
        matrix = canonical(matrix)
        columns = np.arange(matrix.shape[1]) if columns is None else columns
        scale = np.ones(len(columns)) if scale is None else scale
        self.n_rows: int = matrix.shape[0]
        self.n_columns = len(columns)
        self.largest = np.zeros(self.n_columns)  # each column's greatest absolute value

        source = (matrix.indptr.astype(np.int64), matrix.indices, matrix.data, columns, scale)
        starts = np.zeros((2, -(-self.n_rows // TILE) * self.n_columns + 1), np.uint64)
        _count_cells(*source, starts[0, 1:], starts[1, 1:])
        ones, others = starts.cumsum(axis=1)
        self.entries = Entries(
            ones,
            np.empty(ones[-1], np.uint16),
            others,
            np.empty(others[-1], np.uint16),
            np.empty(others[-1]),
            self.n_rows,
            self.n_columns,
        )
        _fill_cells(*source, ones.copy(), others.copy(), self.entries, self.largest)

    def times(self, coefficients: Floats) -> Floats:
        product = np.zeros(self.n_rows)
        _multiply(self.entries, np.array(coefficients, np.float64), product)
        return product


def canonical(matrix: csc_array) -> csc_array:
    """The matrix by columns, with each cell stored once; a copy only where that takes one."""
    matrix = csc_array(matrix)
    if not np.isfinite(matrix.data.sum(dtype=np.float64)):
        raise ValueError("The matrix holds a missing or infinite value.")
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def correlations(design: DesignMatrix, y: Floats) -> Floats:
    """Pearson's correlation of each column with `y`; 0 where either is constant."""
    y = np.asarray(y, np.float64)
    if y.shape != (design.n_rows,):
        raise ValueError("y needs one value for each row.")
    result = np.zeros(design.n_columns)
    if design.n_rows == 0 or y.min() == y.max():
        return result
    centred = y - y.mean()
    sums, squares, products = moments = np.zeros((3, design.n_columns))
    _add_moments(design.entries, centred, moments)
    spread = squares - sums**2 / design.n_rows
    varies = spread > 1e-10 * squares  # anything less is rounding error
    result[varies] = products[varies] / np.sqrt(spread[varies] * np.square(centred).sum())
    return result.clip(-1, 1)


@kernel(error_model="numpy")
def _count_cells(
    starts: Integers,
    rows: Integers,
    values: Floats,
    columns: Integers,
    scale: Floats,
    ones: Integers,
    others: Integers,
) -> None:
    for j in range(len(columns)):
        for entry in range(starts[columns[j]], starts[columns[j] + 1]):
            cell = rows[entry] // TILE * len(columns) + j
            if values[entry] == scale[j]:
                ones[cell] += 1
            elif values[entry] != 0:
                others[cell] += 1


@kernel(error_model="numpy")
def _fill_cells(
    starts: Integers,
    rows: Integers,
    values: Floats,
    columns: Integers,
    scale: Floats,
    next_one: Integers,
    next_other: Integers,
    entries: Entries,
    largest: Floats,
) -> None:
    for j in range(len(columns)):
        for entry in range(starts[columns[j]], starts[columns[j] + 1]):
            cell, row = rows[entry] // TILE * len(columns) + j, rows[entry] % TILE
            value = values[entry] / scale[j]
            if values[entry] == scale[j]:
                entries.one_rows[next_one[cell]] = row
                next_one[cell] += 1
            elif values[entry] != 0:
                entries.other_rows[next_other[cell]] = row
                entries.other_values[next_other[cell]] = value
                next_other[cell] += 1
            if abs(value) > largest[j]:
                largest[j] = abs(value)


@kernel(error_model="numpy")
def _multiply(entries: Entries, coefficients: Floats, product: Floats) -> None:
    one_starts, one_rows, other_starts, other_rows, other_values, n_rows, n_columns = entries
    for first in range(0, n_rows, TILE):
        for column in range(n_columns):
            cell, coefficient = first // TILE * n_columns + column, coefficients[column]
            if coefficient != 0:
                for entry in range(one_starts[cell], one_starts[cell + 1]):
                    product[first + one_rows[entry]] += coefficient
                for entry in range(other_starts[cell], other_starts[cell + 1]):
                    product[first + other_rows[entry]] += coefficient * other_values[entry]


@kernel(error_model="numpy")
def _add_moments(entries: Entries, y: Floats, moments: Floats) -> None:
    one_starts, one_rows, other_starts, other_rows, other_values, _, n_columns = entries
    for cell in range(len(one_starts) - 1):
        first, column = cell // n_columns * TILE, cell % n_columns
        for entry in range(one_starts[cell], one_starts[cell + 1]):
            moments[0, column] += 1.0
            moments[1, column] += 1.0
            moments[2, column] += y[first + one_rows[entry]]
        for entry in range(other_starts[cell], other_starts[cell + 1]):
            value = other_values[entry]
            moments[0, column] += value
            moments[1, column] += value * value
            moments[2, column] += value * y[first + other_rows[entry]]


@dataclass(frozen=True, eq=False)
class Tidied:
    design: DesignMatrix
    columns: Integers  # where each of the design's columns was in the matrix
    scale: Floats  # what it was divided by


def tidy(
    matrix: csc_array, groups: Integers, is_binary: Flags, units: Floats | None = None
) -> Tidied:
    """Columns come in ascending covariate id, and `groups` holds their analysis ids.

    A stored zero, such as a score of 0, counts as an entry. A column of nothing but zeros is rare.
    A column is divided by its entry in `units`, or where that is NaN by its largest value.
    """
    matrix = canonical(matrix)
    n_rows, n_columns = matrix.shape
    counts = np.diff(matrix.indptr)
    stored = counts > 0
    starts, values = matrix.indptr[:-1][stored], matrix.data[: matrix.nnz]
    scale = np.zeros(n_columns)
    scale[stored] = np.maximum(
        np.maximum.reduceat(values, starts), -np.minimum.reduceat(values, starts).astype(float)
    )

    redundant = is_binary & stored & (counts == n_rows)
    exempt = np.zeros(n_columns, bool)
    candidates = is_binary & stored & ~redundant
    for group in np.unique(groups[candidates]):
        members = np.flatnonzero(candidates & (groups == group))
        if counts[members].sum() == n_rows:  # categories, of which one is the reference
            redundant[members[counts[members].argmax()]] = True
            exempt[members] = True

    too_few = counts < n_rows // _ROWS_PER_REQUIRED_ENTRY
    rare = ~redundant & ((too_few & ~exempt) | (scale == 0))
    columns = np.flatnonzero(~redundant & ~rare)
    if units is not None:
        scale = np.where(units > 0, units, scale)
    design = DesignMatrix(matrix, columns, scale[columns])
    return Tidied(design, columns, scale[columns])

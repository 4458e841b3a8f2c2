"""Dropping redundant and rare covariates and scaling the rest, by FeatureExtraction's rules."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.lasso.design import Design, canonical

_ROWS_PER_REQUIRED_ENTRY = 1000


@dataclass(frozen=True, eq=False)
class Tidied:
    design: Design
    columns: Integers  # where each of the design's columns was in the matrix
    scale: Floats  # what it was divided by
    n_rare: int
    n_redundant: int


def tidy(matrix: csc_array, groups: Integers, is_binary: Flags) -> Tidied:
    """Columns come in ascending covariate id, and `groups` holds their analysis ids.

    A stored zero, such as a score of 0, counts as an entry. A column of nothing but zeros is rare.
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
    design = Design(matrix, columns, scale[columns])
    return Tidied(design, columns, scale[columns], int(rare.sum()), int(redundant.sum()))

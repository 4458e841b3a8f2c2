"""Quadratic spline bases without a constant, which a conditional model could not estimate."""

import numpy as np
from scipy.interpolate import BSpline

from ohdsi_lite.core import Floats, Integers

DEGREE = 2


def spline_basis(x: Floats | Integers, knots: Floats | Integers) -> Floats:
    """A column for each distinct knot. The curve is level beyond the outer two."""
    distinct = np.unique(knots).astype(np.float64)
    if distinct.size < 2:
        return np.zeros((x.size, 0))
    inside = np.clip(x, distinct[0], distinct[-1])
    padded = np.pad(distinct, DEGREE, mode="edge")
    return BSpline.design_matrix(inside, padded, DEGREE).toarray()[:, 1:]


def cyclic_basis(phase: Floats, knots: int) -> Floats:
    """Even knots from phase 0 to phase 1, where the curve meets its own start."""
    pieces = knots - 1
    padded = np.arange(-DEGREE, knots + DEGREE) / pieces
    basis = BSpline.design_matrix(phase % 1, padded, DEGREE).toarray()
    basis[:, :DEGREE] += basis[:, pieces:]
    return basis[:, 1:pieces]

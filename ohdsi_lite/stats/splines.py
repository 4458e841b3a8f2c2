"""Spline bases. None has a constant, which a conditional model could not estimate."""

import numpy as np
import scipy
from numpy.typing import ArrayLike

from ohdsi_lite.core import Floats, Integers

DEGREE = 2
# Harrell's choice of the outer knots' quantile, by the number of knots.
_OUTER = {3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05, 7: 0.025}


def spline_basis(x: Floats | Integers, knots: Floats | Integers) -> Floats:
    """Quadratic, with a column for each distinct knot. The curve is level beyond the outer two."""
    distinct = np.unique(knots).astype(np.float64)
    if distinct.size < 2:
        return np.zeros((x.size, 0))
    inside = np.clip(x, distinct[0], distinct[-1])
    padded = np.pad(distinct, DEGREE, mode="edge")
    return scipy.interpolate.BSpline.design_matrix(inside, padded, DEGREE).toarray()[:, 1:]


def cyclic_basis(phase: Floats, knots: int) -> Floats:
    """Even knots from phase 0 to phase 1, where the curve meets its own start."""
    pieces = knots - 1
    padded = np.arange(-DEGREE, knots + DEGREE) / pieces
    basis = scipy.interpolate.BSpline.design_matrix(phase % 1, padded, DEGREE).toarray()
    basis[:, :DEGREE] += basis[:, pieces:]
    return basis[:, 1:pieces]


def spline_terms(x: Floats, knots: ArrayLike) -> Floats:
    """A restricted cubic spline in Harrell's form, in which published models give coefficients.

    A row for x, and one for each knot but the last two. Under three knots, it is a line.
    """
    k = np.asarray(knots, dtype=np.float64)
    if k.size < 3:
        return x[None, :]
    beyond = np.maximum(x - k[:, None], 0)
    cubes = beyond * beyond * beyond
    last_gap, first = k[-1] - k[-2], k[:-2, None]
    tails = (cubes[-1] * (k[-2] - first) - cubes[-2] * (k[-1] - first)) / last_gap
    return np.vstack([x, (cubes[:-2] + tails) / (k[-1] - k[0]) ** 2])


def quantile_knots(x: Floats, count: int) -> Floats:
    """Fewer than asked for where many people share a value."""
    return np.unique(np.quantile(x, np.linspace(_OUTER[count], 1 - _OUTER[count], count)))

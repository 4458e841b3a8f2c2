"""Restricted cubic splines in Harrell's form, in which published models give their coefficients."""

import numpy as np
from numpy.typing import ArrayLike

from ohdsi_lite.core import Floats

# Harrell's choice of the outer knots' quantile, by the number of knots.
_OUTER = {3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05, 7: 0.025}


def spline_terms(x: Floats, knots: ArrayLike) -> Floats:
    """A row for x, and one for each knot but the last two. Under three knots, it is a line."""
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

"""A local linear smooth, to guide the eye along a few hundred drawn points."""

import numpy as np

from ohdsi_lite.core import Floats

SPAN = 0.5
FEWEST_POINTS = 12


def loess(x: Floats, y: Floats) -> Floats:
    """With tricube weights on the nearest half of the points. Too few come back as they are."""
    if np.unique(x).size < FEWEST_POINTS:
        return y
    gap = x - x[:, None]
    reach = np.quantile(np.abs(gap), SPAN, axis=1, keepdims=True).clip(1e-300)
    weights = (1 - (np.minimum(np.abs(gap), reach) / reach) ** 3) ** 3
    weights /= weights.sum(axis=1, keepdims=True)
    centre = (weights * gap).sum(axis=1)
    centred = gap - centre[:, None]
    spread = (weights * centred**2).sum(axis=1)
    slope = (weights * centred) @ y / np.where(spread > 1e-20, spread, np.inf)
    return weights @ y - slope * centre

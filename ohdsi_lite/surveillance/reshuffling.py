"""Looks that agree less than growing counts do, as when people are matched anew at each.

A share of each statistic's variance is then its own, and gives further chances to cross a boundary.
The negative controls show how large that share is, and a look's alpha is charged for it.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from ohdsi_lite.store.tables import Record

SERIES, STEP = 40_000, 0.05


def own_share(controls: Iterable[Sequence[Record]]) -> float:
    """From the changes between the looks of each control, which its bias does not move."""
    steps = [
        [*_estimate(earlier), *_estimate(later)]
        for looks in controls
        for earlier, later in pairwise(looks)
        if min(earlier["information"], later["information"]) >= 1
    ]
    if not steps:
        return 0.0
    before, wide, after, narrow = np.array(steps).T
    growth = (wide - narrow) / narrow
    excess = ((after - before) ** 2 / narrow - growth) / 2
    share = np.average(excess, weights=(np.maximum(growth, 0) + 0.5) ** -2)
    return STEP * math.floor(min(max(share, 0), 1) / STEP)


def _estimate(look: Record) -> tuple[float, float]:
    """A one-step log ratio, and its variance."""
    variance = 1 / look["information"]
    return (look["exposed_events"] - look["expected_events"]) * variance, variance


@cache
def alpha_charge(share: float, looks: int, alpha: float) -> float:
    """How many times the chance of a false signal is raised, for normal statistics at even looks.

    A bias, which all looks share, would make it less.
    """
    if not share:
        return 1.0
    steps, own = np.random.default_rng(0).standard_normal((2, SERIES, looks))
    growing = steps.cumsum(axis=1) / np.sqrt(np.arange(1, looks + 1))
    highest = (math.sqrt(1 - share) * growing + math.sqrt(share) * own).max(axis=1)
    crossed = np.count_nonzero(growing.max(axis=1) > np.quantile(highest, 1 - alpha))
    return min(max(alpha * SERIES / max(int(crossed), 1), 1.0), looks)

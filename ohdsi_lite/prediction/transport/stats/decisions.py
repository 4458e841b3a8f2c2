"""The decision curve in the target, from the source's people under inverse-odds weights."""

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.stats.decisions import benefit, decision_table


class WeightedSides:
    """The source's people at or above each threshold, and those below it."""

    def __init__(self, risk: Floats, outcome: Floats, thresholds: Floats) -> None:
        self._reached = np.searchsorted(thresholds, risk, side="right")
        self._outcome, self._bins = outcome, thresholds.size + 1

    def figures(self, weight: Floats) -> Floats:
        """By threshold: the share treated, the risks of the treated and the spared, and of all."""
        people, cases = self._sums(weight), self._sums(weight * self._outcome)
        with np.errstate(invalid="ignore"):
            everyone = people.sum(axis=0)
            return np.array([people[0] / everyone, *(cases / people), cases.sum(axis=0) / everyone])

    def sizes(self, weight: Floats) -> Floats:
        """The effective numbers of the treated and the spared."""
        with np.errstate(invalid="ignore"):
            return self._sums(weight) ** 2 / self._sums(weight**2)

    def _sums(self, values: Floats) -> Floats:
        bins = np.bincount(self._reached, values, self._bins)
        return np.array([bins[::-1].cumsum()[-2::-1], bins.cumsum()[:-1]])


def weighted_curve(thresholds: Floats, found: Floats, draws: Floats, sizes: Floats) -> pd.DataFrame:
    """From `figures`, those of each bootstrap sample, and `sizes`. No draws give no limits."""
    net = np.nan_to_num(draws[:, 0] * benefit(draws[:, 1], 1 - draws[:, 1], thresholds))
    # A side may be empty in some samples, which pandas passes over.
    se, *spreads = (pd.DataFrame(each).std().to_numpy() for each in (net, draws[:, 1], draws[:, 2]))
    known = sizes if len(draws) else sizes * np.nan
    return decision_table(
        thresholds, found[0], se, found[3, 0], found[1:3], np.square(spreads), known
    )

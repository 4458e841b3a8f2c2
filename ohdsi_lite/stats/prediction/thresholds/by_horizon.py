"""Two-by-two tables that respect censoring: Kaplan-Meier risk on each side of a threshold."""

import math

import numpy as np
import pandas as pd

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.stats.prediction.censoring import AtHorizon
from ohdsi_lite.stats.prediction.thresholds.sweep import accuracy

# Each threshold takes a pass over the people, so their number is bounded.
CENTILES, EVEN_STEPS = 100, 40


def threshold_grid(score: Floats) -> Floats:
    """Scores that occur: at each centile, and at even steps for the sparse tails."""
    distinct = np.unique(score)
    if distinct.size <= CENTILES + EVEN_STEPS:
        return distinct
    centiles = np.quantile(score, np.linspace(0, 1, CENTILES + 1), method="lower")
    steps = np.searchsorted(distinct, np.linspace(distinct[0], distinct[-1], EVEN_STEPS))
    return np.union1d(centiles, distinct[steps])


class ByHorizon:
    """People who each count `weights` times, held in the order in which they leave."""

    def __init__(self, outcomes: AtHorizon, score: Floats, weights: Floats) -> None:
        order = outcomes.follow_up.order
        self.score, self.weights, self.case = score[order], weights[order], outcomes.case[order]
        self.reached = outcomes.follow_up.time[order] >= outcomes.horizon
        self.cases, self.controls = int(outcomes.case.sum()), int(outcomes.control.sum())

    def risk_between(self, low: float = -math.inf, high: float = math.inf) -> float:
        return 1 - self._side((self.score >= low) & (self.score < high))[1]

    def sweep(self, thresholds: Floats) -> pd.DataFrame:
        """The columns of `crude_sweep`, and equal to it where all are followed to the horizon."""
        found = np.array([self._table(threshold) for threshold in thresholds]).T
        rows = accuracy(thresholds, found[:4], found[4])
        for name, share, variance, known in (
            ("effective_cases", rows.sensitivity, found[5], self.cases),
            ("effective_controls", rows.specificity, found[6], self.controls),
        ):
            # The number of people whose binomial share would be as precise.
            rows[name] = (1 / (variance * share * (1 - share))).where(share % 1 > 0, known)
        return rows

    def _table(self, threshold: float) -> list[float]:
        """The cells, then the variances of log RR, logit sensitivity and logit specificity."""
        high = self.score >= threshold
        cells, variances = np.zeros((2, 2)), np.zeros(3)
        for place, side in enumerate((high, ~high)):
            if not side.any():
                continue
            weights, survival, of_hazard = self._side(side)
            cells[place] = weights.sum() * (1 - survival), weights.sum() * survival
            of_size = weights / weights.sum()
            of_risk = of_hazard * (survival / (1 - survival) if survival < 1 else math.nan)
            influences = of_risk, of_size + of_risk, of_size - of_hazard
            variances += [each @ each for each in influences]
        return [*cells.ravel(), *variances]

    def _side(self, rows: Flags) -> tuple[Floats, float, Floats]:
        """Weights, survival, and each person's influence on minus its log.

        Survival is NaN if follow-up runs out before the horizon. Tied events taken one at a time
        give the same product and variance as taken together.
        """
        weights, case = self.weights[rows], self.case[rows]
        at_risk, events = weights[::-1].cumsum()[::-1], weights * case
        left = np.append(at_risk[1:], math.inf)
        survival = float(np.prod(1 - events / at_risk))
        if survival and not self.reached[rows].any():
            survival = math.nan
        return weights, survival, weights * (case / left - np.cumsum(events / (at_risk * left)))

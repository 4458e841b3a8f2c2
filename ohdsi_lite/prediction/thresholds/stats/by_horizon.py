"""Two-by-two tables that respect censoring: the observed risk on each side of a threshold."""

import math

import numpy as np
import pandas as pd

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.prediction.stats.censoring import AtHorizon
from ohdsi_lite.prediction.stats.decisions import is_high
from ohdsi_lite.prediction.stats.follow_up import incidence
from ohdsi_lite.prediction.thresholds.stats.sweep import accuracy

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
        self.ended = self.case | outcomes.died[order]
        self.known = self.ended | (outcomes.follow_up.time[order] >= outcomes.horizon)
        self.stratum = outcomes.follow_up.stratum[order]
        self.cases, self.controls = int(outcomes.case.sum()), int(outcomes.control.sum())

    def risk_between(self, low: float = -math.inf, high: float = math.inf) -> float:
        return self._side(is_high(self.score, low) & ~is_high(self.score, high))[1]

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
        high = is_high(self.score, threshold)
        cells, variances = np.zeros((2, 2)), np.zeros(3)
        for place, side in enumerate((high, ~high)):
            if not side.any():
                continue
            weights, risk, influence = self._side(side)
            cells[place] = weights.sum() * risk, weights.sum() * (1 - risk)
            of_size = weights / weights.sum()
            of_risk = influence / (risk or math.nan)
            influences = of_risk, of_size + of_risk, of_size - influence / ((1 - risk) or math.inf)
            variances += [each @ each for each in influences]
        return [*cells.ravel(), *variances]

    def _side(self, rows: Flags) -> tuple[Floats, float, Floats]:
        """Weights, the risk, and each person's influence on it. NaN if follow-up runs out first."""
        places = np.flatnonzero(rows)
        weights = self.weights[places]
        if not (places.size and self.known[places[-1]]):
            return weights, math.nan, weights * math.nan
        risk, influence = incidence(
            self.case[places], self.ended[places], self.stratum[places], weights
        )
        return weights, min(risk, 1.0), influence

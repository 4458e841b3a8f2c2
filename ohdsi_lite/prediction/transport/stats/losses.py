"""Weights by which people whose outcome is known stand for those like them who were lost."""

from collections.abc import Sequence

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.prediction.stats.cox import Cox
from ohdsi_lite.prediction.stats.fitting import Derivatives, maximise
from ohdsi_lite.prediction.stats.follow_up import FollowUp
from ohdsi_lite.prediction.stats.splines import quantile_knots, spline_terms
from ohdsi_lite.prediction.transport.stats.fitting import Regression
from ohdsi_lite.prediction.transport.stats.sample import RISK, Sample, log_odds
from ohdsi_lite.prediction.transport.stats.terms import Term, design

KNOTS = 4
LOSSES_A_TERM = 10
# On standardised terms. It settles those that are redundant, or mark people who are never lost.
RIDGE = 0.25
_LARGEST_LOG_WEIGHT = 30.0


class Losses:
    """A Cox model of being lost before the horizon, on the terms and the log odds of the risk."""

    def __init__(self, terms: Sequence[Term], source: Sample) -> None:
        self._source, self._lost = source, source.lost
        if not self._lost.any():
            return
        assert source.time is not None
        # Whoever has the event or dies at the time of a loss was not at risk of that loss.
        self._turn = 2.0 * np.unique(source.time, return_inverse=True)[1] + self._lost
        self._terms = _standardised_terms(terms, source)
        cox, size = self._cox(np.arange(len(source))), len(self._terms)
        self._fit = maximise(lambda at: _penalised(cox, at), np.zeros(size), np.ones(size))
        self._weights = self._inverse_chance(cox, self._fit.coefficients)

    def weights(self) -> Floats:
        """0 for the lost, and for the rest one over the chance of being followed as long."""
        return self._weights if self._lost.any() else self._source.weight

    def redraw(self, rng: np.random.Generator) -> Floats:
        """The weights in one bootstrap sample, to which the model takes one step of Newton's."""
        counts = self._source.redraw(rng)
        if not counts[self._lost].any():
            return counts * self._source.weight * ~self._lost
        cox = self._cox(np.repeat(np.arange(counts.size), counts.astype(np.int64)))
        step = self._fit.covariance @ _penalised(cox, self._fit.coefficients)[1]
        return counts * self._inverse_chance(cox, self._fit.coefficients + step)

    def _cox(self, rows: Integers) -> Cox:
        return Cox(FollowUp(self._turn[rows], self._lost[rows]), self._terms.take(rows, axis=1))

    def _inverse_chance(self, cox: Cox, coefficients: Floats) -> Floats:
        relative = np.exp(coefficients @ self._terms - coefficients @ cox.means)
        hazard = cox.baseline(coefficients).at(self._turn) * relative
        return np.exp(np.minimum(hazard, _LARGEST_LOG_WEIGHT)) * ~self._lost


def _standardised_terms(terms: Sequence[Term], source: Sample) -> Floats:
    """Numbers may bend, where the losses are enough to show it."""
    lines = [*design(terms, source)[1].T, *source.of_loss]
    if RISK in source.columns:
        lines.append(log_odds(source.columns[RISK]))
    numbers = (x for x in lines if np.unique(x).size > KNOTS)
    bends = [bend for x in numbers for bend in spline_terms(x, quantile_knots(x, KNOTS))[1:]]
    if source.lost.sum() >= LOSSES_A_TERM * (len(lines) + len(bends)):
        lines += bends
    # The row of ones has no effect, and leaves a term where nothing else varies.
    return Regression(np.column_stack(lines)).rows.T


def _penalised(cox: Cox, coefficients: Floats) -> Derivatives:
    value, gradient, information = cox.derivatives(coefficients)
    return (
        value - RIDGE * float(coefficients @ coefficients) / 2,
        gradient - RIDGE * coefficients,
        information + RIDGE * np.eye(coefficients.size),
    )

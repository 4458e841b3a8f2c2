"""Choosing among many on-off terms of a conditional Poisson model, under an L1 penalty.

A step on one term touches only the rows where it is on, which makes cross-validation some ten
times cheaper than it is for the general models of `penalised`. The search follows the same rules.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.penalised import COARSE, FOLDS, MAX_PENALTIES, PATIENCE, PENALTY_STEP
from ohdsi_lite.stats.risk_sets import sum_by

_FINE = 1e-7
_MAX_SWEEPS = 1000


@dataclass(frozen=True)
class SparseTerms:
    """Strata are consecutive rows, numbered from 0. `expected` is the fit without the penalised
    terms, which follow the first `free` columns of `on`."""

    strata: Integers
    events: Integers
    expected: Floats
    on: csc_array
    free: int

    def choose_penalty(self, seed: int) -> float:
        """The penalty that best predicts held-out strata; infinite if no term helps."""
        fold = np.random.default_rng(seed).permutation(self.strata[-1] + 1) % FOLDS
        fits = [_Fit(self, (fold != k)[self.strata] * self.events) for k in np.unique(fold)]
        pull = (self.on.T @ (self.events - self.expected))[self.free :]
        penalty = float(np.abs(pull).max(initial=0))
        best, best_score, setbacks = math.inf, sum(fit.held_out(math.inf) for fit in fits), 0
        for _ in range(MAX_PENALTIES):
            penalty *= PENALTY_STEP
            if setbacks == PATIENCE or penalty < COARSE:
                break
            if (score := sum(fit.held_out(penalty) for fit in fits)) > best_score + COARSE:
                best, best_score, setbacks = penalty, score, 0
            else:
                setbacks += 1
        return best

    def coefficients(self, penalty: float) -> Floats:
        """Those of the penalised terms."""
        fit = _Fit(self, self.events)
        fit.solve(penalty, _FINE)
        return fit.coefficients[self.free :]


class _Fit:
    def __init__(self, terms: SparseTerms, training_events: Integers) -> None:
        self._terms = terms
        self._stratum_events = sum_by(terms.strata, training_events)
        self._observed = terms.on.T @ training_events.astype(np.float64)
        self._held_out = np.flatnonzero(terms.events - training_events)
        self._rate = terms.expected.copy()
        self._total = sum_by(terms.strata, self._rate)
        self.coefficients = np.zeros(self._observed.size)

    def solve(self, penalty: float, gain: float) -> None:
        terms = self._terms
        penalties = np.where(np.arange(self.coefficients.size) < terms.free, 0.0, penalty)
        state = (self._stratum_events, self._observed, self._rate, self._total, self.coefficients)

        def sweep(columns: Integers) -> float:
            on = terms.on
            return _sweep(columns, on.indptr, on.indices, terms.strata, penalties, *state)

        for _ in range(_MAX_SWEEPS):
            in_use = np.flatnonzero((self.coefficients != 0) | (penalties == 0))
            if sweep(in_use) >= gain:
                continue
            unused = np.flatnonzero((self.coefficients == 0) & (penalties > 0))
            if math.isinf(penalty) or sweep(unused) < gain:
                return

    def held_out(self, penalty: float) -> float:
        self.solve(penalty, 10 * COARSE)
        rows, terms = self._held_out, self._terms
        return float(
            terms.events[rows] @ np.log(self._rate[rows] / self._total[terms.strata[rows]])
        )


@kernel(error_model="numpy")
def _sweep(
    columns: Integers,
    starts: Integers,
    rows: Integers,
    strata: Integers,
    penalties: Floats,
    stratum_events: Floats,
    observed: Floats,
    rate: Floats,
    total: Floats,
    coefficients: Floats,
) -> float:
    """A bounded Newton step on each of `columns` in turn. Gives about twice the gain."""
    gained = 0.0
    for column in columns:
        mine = rows[starts[column] : starts[column + 1]]
        pull, curvature, inside = observed[column], 1e-10, 0.0
        for i in range(mine.size):
            stratum = strata[mine[i]]
            inside += rate[mine[i]]
            if i + 1 == mine.size or strata[mine[i + 1]] != stratum:
                share, inside = min(inside / total[stratum], 1.0), 0.0
                pull -= stratum_events[stratum] * share
                curvature += stratum_events[stratum] * share * (1 - share)
        aim = coefficients[column] * curvature + pull
        best = np.sign(aim) * max(abs(aim) - penalties[column], 0.0) / curvature
        change = min(max(best - coefficients[column], -1.0), 1.0)
        if change != 0:
            coefficients[column] += change
            gained += curvature * change**2
            growth = math.expm1(change)
            for row in mine:
                total[strata[row]] += growth * rate[row]
                rate[row] += growth * rate[row]
    return gained

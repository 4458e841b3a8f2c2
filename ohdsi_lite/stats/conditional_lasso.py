"""Choosing among many on-off terms of a conditional Poisson model, under an L1 penalty.

A step on one term touches only the rows where it is on, which makes cross-validation some ten
times cheaper than it is for the general models of `penalised`.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.penalised import COARSE, FOLDS, search_penalty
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
        fits = _Fits(self, fold[:, None] != np.arange(FOLDS))
        pull = (self.on.T @ (self.events - self.expected))[self.free :]
        return search_penalty(fits.held_out, float(np.abs(pull).max(initial=0)))

    def coefficients(self, penalty: float) -> Floats:
        """Those of the penalised terms."""
        fit = _Fits(self, np.ones((self.strata[-1] + 1, 1), bool))
        fit.solve(penalty, _FINE)
        return fit.coefficients[self.free :, 0]


class _Fits:
    """A fit to the strata flagged in each column of `training`.

    The fits are the last axis of every array, so that one walk over a term's rows serves them all.
    """

    def __init__(self, terms: SparseTerms, training: Flags) -> None:
        self._terms, fits = terms, training.shape[1]
        self._hit = np.flatnonzero(terms.events > 0)
        events, trains = terms.events[self._hit, None], training[terms.strata[self._hit]]
        self._held_out = events * ~trains
        self._observed = terms.on[self._hit].T @ (events * trains).astype(np.float64)
        self._stratum_events = sum_by(terms.strata, terms.events)[:, None] * training
        self._rate = np.repeat(terms.expected[:, None], fits, axis=1)
        self._total = np.repeat(sum_by(terms.strata, terms.expected)[:, None], fits, axis=1)
        rows = terms.on.indices.astype(np.uint32)
        self._on = (terms.on.indptr.astype(np.uint64), rows, terms.strata[rows].astype(np.uint32))
        self.coefficients = np.zeros(self._observed.shape)

    def solve(self, penalty: float, gain: float) -> None:
        """Each fit settles the terms that it uses and then tries the others, until none enters."""
        free = np.arange(len(self.coefficients))[:, None] < self._terms.free
        penalties = np.where(free[:, 0], 0.0, penalty)
        state = (self._stratum_events, self._observed, self._rate, self._total, self.coefficients)

        def gaining(chosen: Flags, fits: Flags) -> Flags:
            return _sweep(chosen, tuple(fits.tolist()), self._on, penalties, *state) >= gain

        unsolved = moving = np.ones(self.coefficients.shape[1], bool)
        for _ in range(_MAX_SWEEPS):
            moving = gaining(free | (self.coefficients != 0), moving)
            if not moving.any() and math.isfinite(penalty):
                unsolved = moving = gaining(~free & (self.coefficients == 0), unsolved)
            if not moving.any():
                return

    def held_out(self, penalty: float) -> float:
        self.solve(penalty, 10 * COARSE)
        share = self._rate[self._hit] / self._total[self._terms.strata[self._hit]]
        return float((self._held_out * np.log(share, where=self._held_out > 0, out=share)).sum())


@kernel(error_model="numpy")
def _sweep(
    chosen: Flags,
    running: tuple[bool, ...],
    on: tuple[Integers, ...],
    penalties: Floats,
    stratum_events: Floats,
    observed: Floats,
    rate: Floats,
    total: Floats,
    coefficients: Floats,
) -> Floats:
    """A bounded Newton step on each chosen term of each running fit. Gives about twice the gains.

    `running` is a tuple so that the compiler knows the number of fits.
    """
    (starts, rows, strata), fits = on, len(running)
    gained, inside, growth = np.zeros(fits), np.zeros(fits), np.zeros(fits)
    for term in range(penalties.size):
        stepping = chosen[term] & np.array(running)
        if not stepping.any():
            continue
        first, after = starts[term], starts[term + 1]
        pull, curvature = observed[term].copy(), np.full(fits, 1e-10)
        for i in range(first, after):
            row, stratum, following = rows[i], strata[i], i + np.uint64(1)
            for fit in range(fits):
                inside[fit] += rate[row, fit]
            if following == after or strata[following] != stratum:
                for fit in range(fits):
                    share, inside[fit] = min(inside[fit] / total[stratum, fit], 1.0), 0.0
                    expected = stratum_events[stratum, fit] * share
                    pull[fit] -= expected
                    curvature[fit] += expected * (1 - share)
        for fit in range(fits):
            aim = coefficients[term, fit] * curvature[fit] + pull[fit]
            best = np.sign(aim) * max(abs(aim) - penalties[term], 0.0) / curvature[fit]
            change = min(max(best - coefficients[term, fit], -1.0), 1.0) * stepping[fit]
            coefficients[term, fit] += change
            gained[fit] += curvature[fit] * change**2
            growth[fit] = math.expm1(change)
        if growth.any():
            for i in range(first, after):
                row, stratum = rows[i], strata[i]
                for fit in range(fits):
                    added = growth[fit] * rate[row, fit]
                    total[stratum, fit] += added
                    rate[row, fit] += added
    return gained

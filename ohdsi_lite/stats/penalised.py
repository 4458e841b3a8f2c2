"""Outcome models that adjust for many sparse terms under an L1 penalty.

The objective is the summed log-likelihood less `penalty` times the absolute coefficients of the
sparse terms. The exposure carries no penalty.
"""

import copy
import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csc_array

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.profile import Likelihood
from ohdsi_lite.stats.regression import MAX_MOVE, MAX_STEPS, Model

FOLDS = 10
PENALTY_STEP = 0.7
MAX_PENALTIES = 25
# The search ends after this many penalties in a row that are no better than the best.
PATIENCE = 2
# Gains in the objective too small to pursue: for an estimate, and for ranking penalties.
FINE, COARSE = 1e-11, 1e-3
# At extreme ratios the search can creep along a level ridge, gaining less than this a step.
_RIDGE_GAIN = 1e-6
_FIRST_TERMS = 10
_MAX_SWEEPS = 1000


def penalised_likelihood(
    model: Model, exposure: Floats, sparse: csc_array, penalty: float
) -> Likelihood:
    """The penalised likelihood of the exposure's coefficient, with all others refitted."""
    fitted = {0.0: _Fit(model, np.empty((exposure.size, 0)), sparse, np.arange(exposure.size))}

    def likelihood(log_rr: float) -> tuple[float, float]:
        nearest = min(fitted, key=lambda known: abs(known - log_rr))
        fit = fitted[log_rr] = copy.copy(fitted[nearest])
        value, residual = fit.solve(log_rr * exposure, penalty, FINE)
        return value, float(residual @ exposure)

    return likelihood


def penalised_fit(
    model: Model, offset: Floats, sparse: csc_array, penalty: float
) -> tuple[Floats, Integers]:
    """Each row's predictor at the best fit, and the sparse terms whose coefficient is not zero."""
    fit = _Fit(model, np.empty((offset.size, 0)), sparse, np.arange(offset.size))
    fit.solve(offset, penalty, FINE)
    return offset + fit.predictor(fit.coefficients), fit.working[fit.coefficients != 0]


def choose_penalty(
    model_of: Callable[[Integers], Model],
    exposure: Floats,
    sparse: csc_array,
    *,
    groups: Integers,
    events: Integers,
    seed: int,
) -> float:
    """The penalty that best predicts held-out rows; infinite if it is best to use no sparse term.

    `model_of` gives the model of some rows, listed in rising order. Rows of one of `groups` are
    held out together: pass the strata of a conditional model, or else the people.
    """
    unpenalised = exposure[:, None].astype(np.float64)
    everyone = np.arange(exposure.size)
    fold = _folds(groups, events, seed)
    training = [np.flatnonzero(fold != held_out) for held_out in range(FOLDS)]
    training = [rows for rows in training if 0 < events[rows].sum() < events.sum()]
    if not training or not sparse.nnz:
        return math.inf
    whole = model_of(everyone)
    fits = [_Fit(model_of(rows), unpenalised, sparse, rows) for rows in training]

    def score(penalty: float) -> float:
        # What the held-out rows add to the likelihood, which also suits shared risk sets.
        total = 0.0
        for fit in fits:
            trained = fit.solve(0.0, penalty, COARSE)[0] + fit.cost(fit.coefficients, penalty)
            total += whole.evaluate(fit.predictor(fit.coefficients))[0] - trained
        return total

    residual = _Fit(whole, unpenalised, sparse, everyone).solve(0.0, math.inf, COARSE)[1]
    return search_penalty(score, float(np.abs(sparse.T @ residual).max()))


def search_penalty(score: Callable[[float], float], penalty: float) -> float:
    """The best by `score`, from `penalty` downwards; infinite if none beats an infinite one."""
    best, best_score, setbacks = math.inf, score(math.inf), 0
    for _ in range(MAX_PENALTIES):
        penalty *= PENALTY_STEP
        if setbacks == PATIENCE or penalty < COARSE:
            break
        if (found := score(penalty)) > best_score + COARSE:
            best, best_score, setbacks = penalty, found, 0
        else:
            setbacks += 1
    return best


def _folds(groups: Integers, events: Integers, seed: int) -> Integers:
    """Each row's fold. Groups are dealt out in order of their events, so every fold has some."""
    group = np.unique(groups, return_inverse=True)[1]
    group_events = np.bincount(group, events)
    order = np.lexsort((np.random.default_rng(seed).random(group_events.size), group_events))
    return (np.argsort(order) % FOLDS)[group]


class _Fit:
    """Proximal Newton steps on a working set of terms, grown until no other term would enter.

    `model` is that of `rows`. `free` holds the exposure where it is fitted, and is otherwise empty.
    Arrays are replaced and never changed, so a copy is a warm start.
    """

    def __init__(self, model: Model, free: Floats, sparse: csc_array, rows: Integers) -> None:
        self.model, self.free, self.sparse, self.rows = model, free, sparse, rows
        self.by_term = sparse.T
        self.coefficients: Floats = np.zeros(free.shape[1])
        self.working: Integers = np.zeros(0, np.int64)
        self._work_on(self.working)

    def solve(self, offset: Floats | float, penalty: float, gain: float) -> tuple[float, Floats]:
        """The objective at its best, and the residual of every row."""
        while True:
            value, residual = self._climb(offset, penalty, gain)
            if math.isinf(penalty):
                return value, residual
            pull = np.abs(self.by_term @ residual)
            pull[self.working] = 0
            entering = np.flatnonzero(pull > penalty * (1 + math.sqrt(gain)))
            if not entering.size:
                return value, residual
            strongest = entering[np.argsort(-pull[entering], kind="stable")]
            self._work_on(strongest[: max(_FIRST_TERMS, self.working.size)])

    def predictor(self, coefficients: Floats) -> Floats:
        free = self.free.shape[1]
        return self.free @ coefficients[:free] + self.terms @ coefficients[free:]

    def cost(self, coefficients: Floats, penalty: float) -> float:
        size = float(np.abs(coefficients[self.free.shape[1] :]).sum())
        return penalty * size if size else 0.0

    def _work_on(self, entering: Integers) -> None:
        self.working = np.append(self.working, entering)
        self.coefficients = np.append(self.coefficients, np.zeros(entering.size))
        self.terms = self.sparse[:, self.working].astype(np.float64)
        self.by_working_term = self.terms.T
        self.curvature: _Curvature | None = None

    def _climb(self, offset: Floats | float, penalty: float, gain: float) -> tuple[float, Floats]:
        def objective(coefficients: Floats) -> tuple[float, Floats]:
            residual = np.zeros(self.free.shape[0])
            predictor = (offset + self.predictor(coefficients))[self.rows]
            value, residual[self.rows] = self.model.evaluate(predictor)
            return value - self.cost(coefficients, penalty), residual

        value, residual = objective(self.coefficients)
        promised_before = math.inf
        for _ in range(MAX_STEPS):
            now = self.coefficients
            if self.curvature is None:
                terms = np.column_stack([self.free, self.terms.toarray()])[self.rows]
                predictor = (offset + self.predictor(now))[self.rows]
                information = self.model.information(predictor, terms) if now.size else terms[:0]
                self.curvature = _Curvature(information, self.free.shape[1])
            gradient = np.append(residual @ self.free, self.by_working_term @ residual)
            step = self.curvature.step(gradient, now, penalty, gain)
            added_cost = self.cost(now + step, penalty) - self.cost(now, penalty)
            promised = float(gradient @ step) - added_cost
            if promised < gain:
                return value, residual
            step *= min(1.0, MAX_MOVE / np.abs(step).max())
            while (trial := objective(now + step))[0] < value - 1e-9:
                step /= 2
                self.curvature = None
            # The information matrix is the costly part, so it is kept for as long as it works.
            if promised > promised_before / 10:
                self.curvature = None
            self.coefficients, (value, residual), promised_before = now + step, trial, promised
        if promised < _RIDGE_GAIN:
            return value, residual
        raise NotEstimableError("The penalised outcome model did not converge.")


class _Curvature:
    """The information with the free terms solved out, as they may be all but collinear."""

    def __init__(self, information: Floats, free: int) -> None:
        self.free = free
        self.inverse = np.linalg.pinv(information[:free, :free], rcond=1e-13, hermitian=True)
        self.carry = self.inverse @ information[:free, free:]
        self.rest = information[free:, free:] - information[free:, :free] @ self.carry

    def step(self, gradient: Floats, coefficients: Floats, penalty: float, gain: float) -> Floats:
        of_free, start = gradient[: self.free], coefficients[self.free :]
        pull = gradient[self.free :] - of_free @ self.carry
        step = descend(self.rest, pull, start, penalty, gain / 100) - start
        return np.append(self.inverse @ of_free - self.carry @ step, step)


@kernel()
def descend(
    information: Floats, pull: Floats, start: Floats, penalty: float, gain: float
) -> Floats:
    """Coordinate descent on the penalised quadratic."""
    coefficients, pull = start.copy(), pull.copy()
    for _ in range(_MAX_SWEEPS):
        gained = 0.0
        for term in range(start.size):
            curvature = max(information[term, term], 1e-10)
            aim = coefficients[term] * curvature + pull[term]
            change = np.sign(aim) * max(abs(aim) - penalty, 0.0) / curvature - coefficients[term]
            if change != 0:
                coefficients[term] += change
                for other in range(start.size):
                    pull[other] -= change * information[term, other]
                gained += curvature * change**2
        if gained < gain:
            break
    return coefficients

"""Conditional Poisson regression whose terms depend on a few factors, such as the month.

A row's rate is then a product of looked-up numbers, so a pass over the rows costs the same however
many terms there are.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from ohdsi_lite.core import Z_95, Estimate, Floats, Integers, LikelihoodProfile
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.profile import DROP_95, GRID, Likelihood, maximise
from ohdsi_lite.stats.regression import MAX_MOVE, MAX_STEPS
from ohdsi_lite.stats.risk_sets import sum_by
from ohdsi_lite.stats.summed_cases import SummedCases

TOLERANCE = 1e-7
# Along a profile, a gain is too small to pursue at this share of the fall from the peak.
SHARE_OF_FALL = 1e-4
# The information is worked out again once a step leaves more than this share of the gain.
SLOW = 0.05
# Beyond this standard error, a ratio may be on its way to zero or infinity.
WIDE = 2.0
NO_CONVERGENCE = "The outcome model did not converge."
NO_CONTRAST = "No case has time both inside and outside the window, apart from other terms."


@dataclass(frozen=True)
class Factor:
    """The level of each row, and the values of the terms at each level."""

    level: Integers
    terms: Floats
    # Taken from the log-likelihood for each unit of a coefficient: an L1 penalty, with its sign.
    charge: Floats | float = 0.0
    # The values of the terms in each cell of the model's summed cases, if it has any.
    in_cells: Floats | None = None


class FactorPoisson:
    """The rows of a stratum are consecutive. Terms are numbered through the factors in order."""

    def __init__(
        self,
        strata: Integers,
        events: Integers,
        size: Floats,
        factors: Sequence[Factor],
        summed: SummedCases | None = None,
    ) -> None:
        self._bounds = np.append(np.flatnonzero(np.diff(strata, prepend=-1)), strata.size)
        self._stratum_events = np.add.reduceat(events, self._bounds[:-1]).astype(np.float64)
        self._size = size
        self._terms = scipy.linalg.block_diag(*(factor.terms for factor in factors))
        self._levels = np.empty((len(factors), strata.size), np.uint32)
        first = 0
        for levels, factor in zip(self._levels, factors, strict=True):
            levels[:] = factor.level + first
            first += len(factor.terms)
        hit = np.flatnonzero(events)
        by_level = sum(sum_by(levels[hit], events[hit], first) for levels in self._levels)
        charges = [np.broadcast_to(factor.charge, factor.terms.shape[1]) for factor in factors]
        self._observed = by_level @ self._terms - np.concatenate(charges)
        self._summed, total = summed, self._stratum_events.sum()
        if summed:
            self._in_cells = np.hstack([f.in_cells for f in factors if f.in_cells is not None])
            self._observed += summed.events @ self._in_cells
            total += summed.events.sum()
        # Keeps a term that the data do not inform where it is.
        self.ridge = 1e-11 * (1 + total)

    @property
    def term_count(self) -> int:
        return self._terms.shape[1]

    def evaluate(self, coefficients: Floats) -> tuple[float, Floats]:
        """The log-likelihood, up to a constant, and its gradient.

        Where few events are separated, a step can leave the range of floats. It is then no gain.
        """
        log_totals, _, by_level = self._pass(coefficients)
        of_summed, by_cell = self.share_summed(coefficients)
        log_totals += of_summed
        if not np.isfinite(log_totals + by_level.sum() + by_cell.sum()):
            return -math.inf, np.zeros(self.term_count)
        gradient = self._observed - by_level @ self._terms
        if self._summed:
            gradient -= by_cell @ self._in_cells
        return float(self._observed @ coefficients - log_totals), gradient

    def expected(self, coefficients: Floats) -> Floats:
        """The events of each stratum, shared among its rows."""
        return self._pass(coefficients)[1]

    def information(self, coefficients: Floats) -> Floats:
        expected = self.expected(coefficients)
        if not np.isfinite(expected).all():
            raise NotEstimableError(NO_CONVERGENCE)
        own = _information(self._bounds, self._stratum_events, expected, self._levels, self._terms)
        if self._summed:
            own += self._summed.information(_rates(self._in_cells, coefficients), self._in_cells)
            if not np.isfinite(own).all():
                raise NotEstimableError(NO_CONVERGENCE)
        return own

    def share_summed(self, coefficients: Floats) -> tuple[float, Floats]:
        if not self._summed:
            return 0.0, np.zeros(0)
        return self._summed.share(_rates(self._in_cells, coefficients))

    def variance(self, term: int, coefficients: Floats) -> float:
        """Of one term, when the others are estimated too."""
        return float(_invert(self.information(coefficients), self.ridge)[term, term])

    def _pass(self, coefficients: Floats) -> tuple[float, Floats, Floats]:
        rates = _rates(self._terms, coefficients)
        return _share(self._bounds, self._stratum_events, self._size, self._levels, rates)


def _rates(terms: Floats, coefficients: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.exp(terms @ coefficients)


class FactorFit:
    def __init__(self, model: FactorPoisson) -> None:
        self._model = model
        start, every = np.zeros(model.term_count), np.arange(model.term_count)
        self._first_information = model.information(start)
        search = _Search(model, every, self._first_information)
        near = search.climb(start)[0]
        self._information = model.information(near)
        # One step with fresh information doubles the digits that are right.
        self.coefficients, self._top, _ = _Search(model, every, self._information).climb(near)

    def estimate(self, term: int, *, with_profile: bool) -> Estimate:
        """One term's log ratio and profile-likelihood interval."""
        if self._variance(self._first_information, term) * self._model.ridge > 1e-3:
            return Estimate(reason=NO_CONTRAST)
        likelihood, peak = self._profile(term), float(self.coefficients[term])
        error = math.sqrt(self._variance(self._information, term))
        if error > WIDE:
            return maximise(likelihood)
        lower, upper = (self._bound(likelihood, peak, side * error) for side in (-1, 1))
        if not with_profile:
            return Estimate(peak, lower, upper)
        values = np.empty((GRID.size, 2))
        for point in np.argsort(np.abs(GRID - peak)):
            values[point] = likelihood(float(GRID[point]))
        profile = LikelihoodProfile(GRID, values[:, 0] - self._top, values[:, 1])
        return Estimate(peak, lower, upper, profile)

    def _variance(self, information: Floats, term: int) -> float:
        return float(_invert(information, self._model.ridge)[term, term])

    def _bound(self, likelihood: Likelihood, peak: float, error: float) -> float:
        """Newton's method, which cannot overshoot twice on a concave curve."""
        bound = peak + Z_95 * error
        for _ in range(MAX_STEPS):
            value, slope = likelihood(bound)
            move = (self._top - DROP_95 - value) / slope
            bound += move
            if move**2 < 1e-5 * abs(error):  # what is left is about a quarter of their ratio
                return bound
        raise NotEstimableError("The confidence interval did not converge.")

    def _profile(self, term: int) -> Likelihood:
        others = np.delete(np.arange(self.coefficients.size), term)
        search = _Search(self._model, others, self._information)
        # Each point's best coefficients, and how they were changing along the profile there.
        fitted = {float(self.coefficients[term]): (self.coefficients, search.drift(term))}

        def likelihood(log_rr: float) -> tuple[float, float]:
            nearest = min(fitted, key=lambda known: abs(known - log_rr))
            (before, drift), move = fitted[nearest], log_rr - nearest
            start = before + np.clip(move * drift, -1, 1)
            start[term] = log_rr
            best, value, gradient = search.climb(start, self._top)
            fitted[log_rr] = best, (best - before) / move if abs(move) > 0.1 else drift
            return value, float(gradient[term])

        return likelihood


class _Search:
    """Newton's method on the terms `free`, which keeps its information for as long as it serves."""

    def __init__(self, model: FactorPoisson, free: Integers, information: Floats) -> None:
        self._model, self._free = model, free
        self._use(information)

    def _use(self, information: Floats) -> None:
        block = np.ix_(self._free, self._free)
        self._information, self._inverse = information, np.zeros_like(information)
        self._inverse[block] = _invert(information[block], self._model.ridge)

    def drift(self, term: int) -> Floats:
        """How the best free coefficients change with that of a fixed term."""
        return -self._inverse @ self._information[term]

    def climb(self, point: Floats, top: float = -math.inf) -> tuple[Floats, float, Floats]:
        """The best coefficients, with the log-likelihood and gradient there.

        `top` is the peak of the profile that the point is on, if any.
        """
        value, gradient = self._model.evaluate(point)
        last_gain = math.inf
        for _ in range(MAX_STEPS):
            step, enough = self._inverse @ gradient, max(TOLERANCE, SHARE_OF_FALL * (top - value))
            if gradient @ step > max(SLOW * last_gain, enough):
                self._use(self._model.information(point))
                step = self._inverse @ gradient
            last_gain = float(gradient @ step)
            if last_gain < enough:
                return point + step, value + last_gain / 2, gradient - self._information @ step
            step *= min(1.0, MAX_MOVE / np.abs(step).max())
            while not (trial := self._model.evaluate(point + step))[0] >= value - TOLERANCE:
                step /= 2
            point, (value, gradient) = point + step, trial
        raise NotEstimableError(NO_CONVERGENCE)


def _invert(information: Floats, ridge: float) -> Floats:
    return np.linalg.inv(information + ridge * np.eye(len(information)))


@kernel(error_model="numpy")
def _share(
    bounds: Integers, stratum_events: Floats, size: Floats, levels: Integers, rates: Floats
) -> tuple[float, Floats, Floats]:
    expected, by_level = size.copy(), np.zeros(rates.size)
    for level in levels:
        for row in range(size.size):
            expected[row] *= rates[level[row]]
    log_totals = 0.0
    for stratum in range(stratum_events.size):
        rows = expected[bounds[stratum] : bounds[stratum + 1]]
        total = rows.sum()
        log_totals += stratum_events[stratum] * math.log(total)
        scale = stratum_events[stratum] / total
        for row in range(rows.size):
            rows[row] *= scale
    for level in levels:
        for row in range(size.size):
            by_level[level[row]] += expected[row]
    return log_totals, expected, by_level


@kernel()
def _information(
    bounds: Integers, stratum_events: Floats, expected: Floats, levels: Integers, terms: Floats
) -> Floats:
    """The terms' second moments, gathered by level, less the squares of the strata's means."""
    count = terms.shape[1]
    by_level, means = np.zeros(terms.shape), np.zeros((stratum_events.size, count))
    values = np.empty(count)
    for stratum in range(stratum_events.size):
        if stratum_events[stratum] == 0:
            continue
        for row in range(bounds[stratum], bounds[stratum + 1]):
            values[:] = 0.0
            for factor in range(levels.shape[0]):
                level, weight = levels[factor, row], expected[row]
                for term in range(count):
                    values[term] += weight * terms[level, term]
            for factor in range(levels.shape[0]):
                level = levels[factor, row]
                for term in range(count):
                    by_level[level, term] += values[term]
            for term in range(count):
                means[stratum, term] += values[term]
        means[stratum] /= math.sqrt(stratum_events[stratum])
    return terms.T @ by_level - means.T @ means

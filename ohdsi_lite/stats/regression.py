"""Likelihoods for outcome models with more terms than the exposure. Intercepts are no terms."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.risk_sets import EventTimes, sum_by

MAX_STEPS = 200
MAX_MOVE = 5.0
# Beyond this many cases in a stratum, the saddlepoint is as good as the recursion and far quicker.
MAX_EXACT_CASES = 20


class Model(Protocol):
    """A log-likelihood that depends on the coefficients only through each row's predictor."""

    def evaluate(self, predictor: Floats) -> tuple[float, Floats]:
        """The log-likelihood, and its derivative by each row's predictor."""

    def information(self, predictor: Floats, terms: Floats) -> Floats:
        """Minus the second derivative by the coefficients of `terms`."""


@dataclass(frozen=True)
class ConditionalPoisson:
    """Events shared among the rows of a stratum by rate times size.

    One stratum makes it Poisson regression with an intercept. Sizes of 1 make it conditional
    logistic regression with Breslow's rule.
    """

    strata: Integers
    events: Integers | Floats
    size: Floats

    def evaluate(self, predictor: Floats) -> tuple[float, Floats]:
        share, stratum_events = self._shares(predictor)
        happened = self.events > 0
        value = float(self.events[happened] @ np.log(share[happened]))
        return value, self.events - stratum_events[self.strata] * share

    def information(self, predictor: Floats, terms: Floats) -> Floats:
        share, stratum_events = self._shares(predictor)
        means = np.column_stack([sum_by(self.strata, share * term) for term in terms.T])
        centred = terms - means[self.strata]
        return centred.T @ (centred * (stratum_events[self.strata] * share)[:, None])

    def scores(self, predictor: Floats, term: Floats) -> Floats:
        mean = sum_by(self.strata, self._shares(predictor)[0] * term)
        return self.evaluate(predictor)[1] * (term - mean[self.strata])

    def _shares(self, predictor: Floats) -> tuple[Floats, Floats]:
        rate = self.size * np.exp(predictor - predictor.max())
        share = rate / sum_by(self.strata, rate)[self.strata]
        return share, sum_by(self.strata, self.events)


class Cox:
    def __init__(
        self,
        time: Floats | Integers,
        event: Flags,
        strata: Integers | None,
        weights: Floats | None = None,
    ) -> None:
        self.weights = np.ones(event.size) if weights is None else weights
        self.events = self.weights * event
        self.times = EventTimes.of(time, event, strata)
        self.set_events = self.times.sum_over_events(event, self.weights)

    def evaluate(self, predictor: Floats) -> tuple[float, Floats]:
        _, set_risk, expected = self._risks(predictor)
        value = self.events @ (predictor - predictor.max()) - self.set_events @ np.log(set_risk)
        return float(value), self.events - expected

    def information(self, predictor: Floats, terms: Floats) -> Floats:
        risk, set_risk, expected = self._risks(predictor)
        means = self.times.sum_over_members(terms * risk[:, None]) / set_risk[:, None]
        return terms.T @ (terms * expected[:, None]) - means.T @ (means * self.set_events[:, None])

    def scores(self, predictor: Floats, term: Floats, by_set: Floats | float = 1.0) -> Floats:
        """Lin and Wei's residuals. `by_set` multiplies the term, so that it can vary in time."""
        risk, set_risk, _ = self._risks(predictor)
        mean = self.times.sum_over_members((term * risk)[:, None])[:, 0] / set_risk
        hazard, own = by_set * self.set_events / set_risk, self.times.last_set
        observed = self.events * np.broadcast_to(by_set, mean.shape)[own] * (term - mean[own])
        over_sets = self.times.sum_over_sets
        return observed - risk * (term * over_sets(hazard) - over_sets(hazard * mean))

    def _risks(self, predictor: Floats) -> tuple[Floats, Floats, Floats]:
        risk = self.weights * np.exp(predictor - predictor.max())
        set_risk = self.times.sum_over_members(risk[:, None])[:, 0]
        return risk, set_risk, risk * self.times.sum_over_sets(self.set_events / set_risk)


@dataclass(frozen=True)
class Logistic:
    """Each row has `cases` among `size` people. Weights multiply both."""

    cases: Floats
    size: Floats

    def evaluate(self, predictor: Floats) -> tuple[float, Floats]:
        log_odds, risk = self._fitted(predictor)
        value = self.cases @ log_odds - self.size @ np.log1p(np.exp(log_odds))
        return float(value), self.cases - self.size * risk

    def information(self, predictor: Floats, terms: Floats) -> Floats:
        variance = self._variance(predictor)
        centred = terms - variance @ terms / variance.sum()
        return centred.T @ (centred * variance[:, None])

    def scores(self, predictor: Floats, term: Floats) -> Floats:
        variance = self._variance(predictor)
        return self.evaluate(predictor)[1] * (term - variance @ term / variance.sum())

    def _variance(self, predictor: Floats) -> Floats:
        log_odds, risk = self._fitted(predictor)
        return self.size * risk / (1 + np.exp(log_odds))

    def _fitted(self, predictor: Floats) -> tuple[Floats, Floats]:
        relative = predictor - predictor.max()
        odds = np.exp(relative)
        factor = _odds_factor(odds, self.size, self.cases.sum())
        return relative + math.log(factor), odds / (odds + 1 / factor)


class ConditionalLogistic:
    """The chance of these cases, given their number in each stratum."""

    def __init__(self, strata: Integers, is_case: Flags) -> None:
        is_mixed = (sum_by(strata, 1.0 * is_case) * sum_by(strata, 1.0 * ~is_case) > 0)[strata]
        # The rows of the strata that have both cases and others, stratum by stratum.
        self.rows = np.flatnonzero(is_mixed)[np.argsort(strata[is_mixed], kind="stable")]
        self.strata = np.unique(strata[self.rows], return_inverse=True)[1]
        self.starts = np.append(0, np.cumsum(np.bincount(self.strata)))
        self.is_case = is_case[self.rows]
        self.cases = self._sums(1.0 * self.is_case)

    def evaluate(self, predictor: Floats) -> tuple[float, Floats]:
        value, risk = self._given_counts(predictor[self.rows])
        residual = np.zeros(predictor.size)
        residual[self.rows] = self.is_case - risk
        return value, residual

    def information(self, predictor: Floats, terms: Floats) -> Floats:
        """Hajek's approximation, made exact for pairs. It only steers the search for the peak."""
        risk, terms = self._given_counts(predictor[self.rows])[1], terms[self.rows]
        variance = np.maximum(risk * (1 - risk), 1e-300)
        share = variance / self._sums(variance)[self.strata]
        centred = terms - self._sums(share[:, None] * terms)[self.strata]
        variance /= np.maximum(1 - self._sums(share**2), 0.5)[self.strata]
        return centred.T @ (centred * variance[:, None])

    def _given_counts(self, predictor: Floats) -> tuple[float, Floats]:
        """The log-likelihood, and each row's chance of being among its stratum's cases."""
        odds = np.exp(predictor - np.maximum.reduceat(predictor, self.starts[:-1])[self.strata])
        # Any intercepts give the same answer. These make the observed counts the expected ones.
        odds *= _factors(odds, self.starts, self.cases)[self.strata]
        risk, spared = odds / (1 + odds), 1 / (1 + odds)

        # The saddlepoint. Adding 1 keeps a chance at most 1 where the cases are all but certain.
        variance, skew = risk * spared, spared - risk
        skew -= (self._sums(variance * skew) / self._sums(variance))[self.strata]
        spread = 1 + 2 * math.pi * self._sums(variance)
        chance, given = spread**-0.5, risk - math.pi * variance * skew / spread[self.strata]
        _make_exact(risk, spared, self.starts, self.cases, chance, given)
        value = np.log(np.where(self.is_case, risk, spared)).sum() - np.log(chance).sum()
        return float(value), given

    def _sums(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.starts[:-1])


@kernel()
def _odds_factor(odds: Floats, size: Floats, cases: float) -> float:
    """What to multiply the odds by for `cases` to be expected. Newton's steps rise to it."""
    factor = 0.0
    for _ in range(300):
        expected = slope = 0.0
        for i in range(odds.size):
            spared = 1 / (1 + factor * odds[i])
            expected += size[i] * factor * odds[i] * spared
            slope += size[i] * odds[i] * spared**2
        step = (cases - expected) / slope
        factor += step
        if step <= 1e-9 * factor:
            break
    return factor


@kernel()
def _factors(odds: Floats, starts: Integers, cases: Floats) -> Floats:
    factors, size = np.empty(cases.size), np.ones(odds.size)
    for stratum in range(cases.size):
        first, end = starts[stratum], starts[stratum + 1]
        factors[stratum] = _odds_factor(odds[first:end], size[first:end], cases[stratum])
    return factors


@kernel()
def _recur(risk: Floats, spared: Floats, cases: int, before: Floats, given: Floats) -> float:
    """The chance that independent people give this many cases. `given` gets their risks if so.

    `before` is room for the chance of each count among the people ahead of each one.
    """
    after = before[-1]
    for count in range(cases + 1):
        before[0, count] = after[count] = count == 0
    for i in range(risk.size):
        before[i + 1, 0] = before[i, 0] * spared[i]
        for count in range(1, cases + 1):
            before[i + 1, count] = before[i, count] * spared[i] + before[i, count - 1] * risk[i]
    chance = before[risk.size, cases]
    for i in range(risk.size - 1, -1, -1):
        given[i] = 0
        for count in range(cases - 1, -1, -1):
            given[i] += before[i, cases - 1 - count] * risk[i] * after[count] / chance
            after[count] = after[count] * spared[i] + (after[count - 1] * risk[i] if count else 0)
    return chance


@kernel()
def _make_exact(
    risk: Floats, spared: Floats, starts: Integers, cases: Floats, chance: Floats, given: Floats
) -> None:
    """Overwrite `chance` and `given` for the strata with few cases."""
    before = np.empty((risk.size + 2, MAX_EXACT_CASES + 1))
    for stratum in range(cases.size):
        if cases[stratum] <= MAX_EXACT_CASES:
            first, end, count = starts[stratum], starts[stratum + 1], int(cases[stratum])
            chance[stratum] = _recur(
                risk[first:end], spared[first:end], count, before, given[first:end]
            )

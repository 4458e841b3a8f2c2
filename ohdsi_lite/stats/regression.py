"""Likelihoods for outcome models with more terms than the exposure. Intercepts are no terms."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.events import runs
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
    """The hazard rises in steps: one a risk set by Breslow's rule, and one an event by Efron's.

    Efron's kth of d tied events meets its set less k/d of each of those d. It takes no weights.
    """

    def __init__(
        self,
        times: EventTimes,
        event: Flags,
        weights: Floats | None = None,
        ties: Literal["breslow", "efron"] = "breslow",
    ) -> None:
        self.weights = np.ones(event.size) if weights is None else weights
        self.times, self.events = times, self.weights * event
        self.set_events = self._step_events = times.sum_over_events(event, self.weights)
        self.step_set: Integers = np.arange(self.set_events.size)
        self._efron = ties == "efron" and (self.set_events > 1).any()
        if self._efron:
            tied = self.set_events.astype(np.int64)
            self.step_set, earlier = runs(0 * tied, tied)
            self._gone, self._step_events = earlier / tied[self.step_set], np.ones(earlier.size)
            # Each set's own events, as a stratum of their own.
            self._tied = EventTimes(np.where(event, times.last_set, -1), np.ones(tied.size, bool))

    def evaluate(self, predictor: Floats) -> tuple[float, Floats]:
        value, _, _, expected = self._risks(predictor)
        return value, self.events - expected

    def information(self, predictor: Floats, terms: Floats) -> Floats:
        return self.derivatives(predictor, terms)[2]

    def derivatives(
        self, predictor: Floats, terms: Floats, by_set: Floats | None = None
    ) -> tuple[float, Floats, Floats]:
        """The log-likelihood, gradient and information. `by_set` multiplies each set's share."""
        events, steps = self.events, self._step_events
        if by_set is not None:
            events, steps = events * by_set[self.times.last_set], steps * by_set[self.step_set]
        value, risk, at_risk, expected = self._risks(predictor, steps)
        means = self.sum_at_risk(terms * risk[:, None]) / at_risk[:, None]
        information = terms.T @ (terms * expected[:, None]) - means.T @ (means * steps[:, None])
        return value, (events - expected) @ terms, information

    def scores(self, predictor: Floats, term: Floats, by_set: Floats | float = 1.0) -> Floats:
        """Lin and Wei's, for Breslow's rule. `by_set` multiplies the term, so that it can vary."""
        _, risk, set_risk, _ = self._risks(predictor)
        mean = self.times.sum_over_members((term * risk)[:, None])[:, 0] / set_risk
        hazard, own = by_set * self.set_events / set_risk, self.times.last_set
        observed = self.events * np.broadcast_to(by_set, mean.shape)[own] * (term - mean[own])
        over_sets = self.times.sum_over_sets
        return observed - risk * (term * over_sets(hazard) - over_sets(hazard * mean))

    def sum_at_risk(self, values: Floats) -> Floats:
        """For each step, the column sums of `values` over the people at risk."""
        sums = self.times.sum_over_members(values)
        if not self._efron:
            return sums
        tied = self._tied.sum_over_members(values).take(self.step_set, axis=0)
        return sums.take(self.step_set, axis=0) - self._gone[:, None] * tied

    def _risks(
        self, predictor: Floats, steps: Floats | None = None
    ) -> tuple[float, Floats, Floats, Floats]:
        """The log-likelihood, the rows' risks, the steps' totals, and the rows' expected events."""
        relative = predictor - predictor.max()
        risk = self.weights * np.exp(relative)
        at_risk = self.sum_at_risk(risk[:, None])[:, 0]
        rise = (self._step_events if steps is None else steps) / at_risk
        if self._efron:
            hazard = self.times.sum_over_sets(sum_by(self.step_set, rise))
            hazard -= self._tied.sum_over_sets(sum_by(self.step_set, rise * self._gone))
        else:
            hazard = self.times.sum_over_sets(rise)
        value = self.events @ relative - self._step_events @ np.log(at_risk)
        return float(value), risk, at_risk, risk * hazard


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

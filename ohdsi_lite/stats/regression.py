"""Outcome models with more terms than the exposure, profiled over all the others."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import gammaln, logsumexp

from ohdsi_lite.core import Estimate, Flags, Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.profile import Likelihood, maximise
from ohdsi_lite.stats.risk_sets import EventTimes, RiskSets, sum_by

MAX_STEPS = 200
MAX_MOVE = 5.0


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
    events: Integers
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

    def _shares(self, predictor: Floats) -> tuple[Floats, Floats]:
        rate = self.size * np.exp(predictor - predictor.max())
        share = rate / sum_by(self.strata, rate)[self.strata]
        return share, sum_by(self.strata, self.events)


class Cox:
    def __init__(self, time: Floats | Integers, event: Flags, strata: Integers | None) -> None:
        self.event = event
        self.times = EventTimes.of(time, event, strata)
        self.set_events = self.times.sum_over_events(event, np.ones(event.size))

    def evaluate(self, predictor: Floats) -> tuple[float, Floats]:
        risk, set_risk, expected = self._risks(predictor)
        value = np.log(risk[self.event]).sum() - self.set_events @ np.log(set_risk)
        return float(value), self.event - expected

    def information(self, predictor: Floats, terms: Floats) -> Floats:
        risk, set_risk, expected = self._risks(predictor)
        means = self.times.sum_over_members(terms * risk[:, None]) / set_risk[:, None]
        return terms.T @ (terms * expected[:, None]) - means.T @ (means * self.set_events[:, None])

    def _risks(self, predictor: Floats) -> tuple[Floats, Floats, Floats]:
        risk = np.exp(predictor - predictor.max())
        set_risk = self.times.sum_over_members(risk[:, None])[:, 0]
        return risk, set_risk, risk * self.times.sum_over_sets(self.set_events / set_risk)


def profile_likelihood(model: Model, exposure: Floats, others: Floats) -> Likelihood:
    """The likelihood of the exposure's coefficient, with those of `others` refitted."""
    fitted: dict[float, Floats] = {0.0: np.zeros(others.shape[1])}

    def likelihood(log_rr: float) -> tuple[float, float]:
        nearest = min(fitted, key=lambda known: abs(known - log_rr))
        fitted[log_rr] = fit_coefficients(model, others, log_rr * exposure, fitted[nearest])
        value, residual = model.evaluate(log_rr * exposure + others @ fitted[log_rr])
        return value, float(residual @ exposure)

    return likelihood


def fit_coefficients(model: Model, terms: Floats, offset: Floats, start: Floats) -> Floats:
    """Newton's method with step halving. A term that the data do not inform stays put."""
    coefficients = start
    value, residual = model.evaluate(offset + terms @ coefficients)
    for _ in range(MAX_STEPS):
        gradient = residual @ terms
        information = model.information(offset + terms @ coefficients, terms)
        step = np.linalg.lstsq(information, gradient, rcond=1e-13)[0]
        if gradient @ step < 1e-11:
            return coefficients + step * (np.abs(step) < 1e-3)
        step *= min(1.0, MAX_MOVE / np.abs(step).max())
        while (trial := model.evaluate(offset + terms @ (coefficients + step)))[0] < value - 1e-9:
            step /= 2
        coefficients, (value, residual) = coefficients + step, trial
    raise NotEstimableError("The outcome model did not converge.")


def exact_conditional_logistic(sets: RiskSets) -> Estimate:
    """For strata that hold several cases, where Breslow's rule pulls the ratio towards 1."""
    informative = (sets.size > 0).all(axis=1) & sets.events.any(axis=1)
    if not informative.any():
        return sets.estimate()
    cases = sets.events[informative].sum(axis=1, keepdims=True)
    unexposed, exposed = sets.size[informative].T[:, :, None]
    possible = np.arange(cases.max() + 1)
    ways = _log_choose(exposed, possible) + _log_choose(unexposed, cases - possible)
    excess = possible - sets.events[informative, 1:]

    def likelihood(log_rr: float) -> tuple[float, float]:
        weight = ways + log_rr * excess
        total = logsumexp(weight, axis=1, keepdims=True)
        return -float(total.sum()), -float((np.exp(weight - total) * excess).sum())

    return maximise(likelihood)


def _log_choose(n: Floats, k: Floats) -> Floats:
    """Minus infinity where `k` is impossible."""
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

"""Likelihoods for outcome models with more terms than the exposure."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.risk_sets import EventTimes, sum_by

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

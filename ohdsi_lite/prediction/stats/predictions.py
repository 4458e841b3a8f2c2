"""What a model says of each person. Where death competes, it is a Cox model of each cause."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.special import exprel, logit

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.coarsening import coarse_baseline
from ohdsi_lite.prediction.stats.cox import CoxBaseline, CoxModel
from ohdsi_lite.prediction.stats.follow_up import FollowUp

_LARGEST_LOG_RATIO = 600


@dataclass(frozen=True)
class Predictions:
    """`lp` ranks people, since risks that differ can round to the same 0 or 1.

    It is a log hazard ratio for an outcome in time, and log odds for a binary one. A model with a
    whole `baseline` gives the cumulative hazard at any time: baseline times exp(lp - center).
    """

    risk: Floats
    lp: Floats
    baseline: CoxBaseline | None = None
    center: float = 0.0

    @classmethod
    def of_risks(cls, risk: Floats, *, binary: bool = False) -> "Predictions":
        with np.errstate(divide="ignore"):
            return cls(risk, logit(risk) if binary else np.log(-np.log1p(-risk)))

    @classmethod
    def of_cox(
        cls, lp: Floats, baseline: CoxBaseline, center: float, horizon: float
    ) -> "Predictions":
        return cls(risk_of(lp - center, baseline.at(horizon)), lp, baseline, center)

    def take(self, rows: Integers | Flags) -> "Predictions":
        return Predictions(self.risk[rows], self.lp[rows], self.baseline, self.center)


def risk_of(log_hazard_ratio: Floats, cumulative_hazard: Floats | float = 1.0) -> Floats:
    # Beyond this the risk is 1 whatever the baseline, and exp would overflow.
    return -np.expm1(-cumulative_hazard * np.exp(np.minimum(log_hazard_ratio, 600)))


def linear(coefficients: Floats, terms: Floats) -> Floats:
    """Term by term: a matrix product can round two people with the same values apart."""
    return (coefficients[:, None] * terms).sum(axis=0)


@dataclass(frozen=True)
class Cause:
    """Its cumulative hazard is the baseline times exp(lp - center)."""

    coefficients: Floats
    center: float
    baseline: CoxBaseline

    @classmethod
    def of(cls, cox: CoxModel, coefficients: Floats) -> "Cause":
        return cls(coefficients, float(coefficients @ cox.means), cox.baseline(coefficients))

    def coarse(self, horizon: float, *asked: float) -> "Cause":
        """The exact centre is a sum over the people, which would give their counts."""
        center, fine = round(self.center, 1) + 0.0, self.baseline
        moved = CoxBaseline(fine.time, fine.hazard * np.exp(center - self.center), fine.events)
        return Cause(self.coefficients, center, coarse_baseline(moved, horizon, asked or [horizon]))

    def relative(self, terms: Floats) -> Floats:
        log_ratio = linear(self.coefficients, terms) - self.center
        return np.exp(np.minimum(log_ratio, _LARGEST_LOG_RATIO))


def cumulative_incidence(event: Cause, death: Cause, terms: Floats, horizon: float) -> Floats:
    """Between the points of coarse baselines both hazards are constant, so the sum is exact."""
    times = np.union1d(event.baseline.time, death.baseline.time)
    times = np.concatenate([[0], times[times < horizon], [horizon]])
    rises = (np.diff(each.baseline.at(times)) for each in (event, death))
    of_event, of_death = event.relative(terms), death.relative(terms)
    risk, free = np.zeros(of_event.size), np.ones(of_event.size)
    for own, other in zip(*rises, strict=True):
        either = own * of_event + other * of_death
        risk += free * own * of_event * exprel(-either)
        free *= np.exp(-either)
    return np.minimum(risk, 1)


def fit_death(follow_up: FollowUp, terms: Floats, used: Flags) -> Cause:
    """Terms that are not `used` have coefficients of 0."""
    deaths, coefficients = follow_up.of_death(), np.zeros(len(terms))
    if used.any():
        coefficients[used] = CoxModel(deaths, terms[used]).fit().coefficients
    return Cause.of(CoxModel(deaths, terms), coefficients)


def terms_for_death(follow_up: FollowUp, terms: Floats) -> Flags:
    """All, or else as many as can be fitted: nobody in some class may have died."""
    used = np.ones(len(terms), bool)
    with suppress(NotEstimableError):
        fit_death(follow_up, terms, used)
        return used
    used[:] = False
    for term in range(len(terms)):
        used[term] = True
        try:
            fit_death(follow_up, terms, used)
        except NotEstimableError:
            used[term] = False
    return used

"""A risk model by Cox's regression: its fit, its baseline hazard, and checks of its form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import chdtrc

from ohdsi_lite.core import Z_95, Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.follow_up import FollowUp
from ohdsi_lite.stats.newton import COLLINEAR, Derivatives, Fit, inverse, maximise, with_intercept
from ohdsi_lite.stats.regression import Cox
from ohdsi_lite.stats.risk_sets import EventTimes
from ohdsi_lite.stats.splines import spline_terms


@dataclass(frozen=True)
class CoxBaseline:
    """A cumulative hazard that rises in steps at these times, or if `coarse` in straight lines."""

    time: Floats
    hazard: Floats
    events: Integers | None = None  # in each step, where that is known
    coarse: bool = False

    def at(self, time: ArrayLike) -> Floats:
        if self.coarse:
            return np.interp(np.asarray(time), np.append(0, self.time), np.append(0, self.hazard))
        return np.append(0.0, self.hazard)[np.searchsorted(self.time, time, side="right")]


class CoxModel:
    """With Efron's ties, in the baseline hazard too.

    `terms` has a row for each term. They are centred, so the baseline is the average person's.
    """

    def __init__(self, follow_up: FollowUp, terms: Floats) -> None:
        # In their order of leaving, people's sums are gathered in one pass through memory.
        self.means, order, has_event = terms.mean(axis=1), follow_up.order, follow_up.events > 0
        self._terms = terms.take(order, axis=1) - self.means[:, None]
        self.times, self._tied = follow_up.times[has_event], follow_up.events[has_event]
        self.event_times = np.repeat(self.times, self._tied)
        last_set = (has_event.cumsum() - 1)[follow_up.position[order]]
        sets = EventTimes(last_set, np.arange(self.times.size) == 0)
        self._cox = Cox(sets, follow_up.event[order], ties="efron")

    def fit(self, start: Floats | None = None) -> Fit:
        if not self.times.size:
            raise NotEstimableError("There is no event.")
        if not np.ptp(self._terms, axis=1).all():
            raise NotEstimableError(COLLINEAR)
        start = np.zeros(self.means.size) if start is None else start
        return maximise(self.derivatives, start, self._terms.std(axis=1))

    def derivatives(self, coefficients: Floats, by_time: Floats | None = None) -> Derivatives:
        """`by_time` multiplies the share of each of `times` in the gradient and the information."""
        return self._cox.derivatives(coefficients @ self._terms, self._terms.T, by_time)

    def baseline(self, coefficients: Floats) -> CoxBaseline:
        at_risk = self._cox.sum_at_risk(np.exp(coefficients @ self._terms)[:, None])[:, 0]
        return CoxBaseline(self.times, np.cumsum(1 / at_risk)[self._tied.cumsum() - 1], self._tied)

    def with_final_hazard(self, fit: Fit) -> Fit:
        """Puts first an intercept: the log of the final cumulative hazard, at terms of 0."""
        at_risk, means = self._risk_sets(fit.coefficients)
        hazard = np.sum(1 / at_risk)
        typical = self.means + means @ (1 / at_risk) / hazard
        jacobian = np.vstack([-typical, np.eye(typical.size)])
        covariance = jacobian @ fit.covariance @ jacobian.T
        covariance[0, 0] += np.sum(1 / at_risk**2) / hazard**2
        intercept = np.log(hazard) - fit.coefficients @ self.means
        return Fit(np.append(intercept, fit.coefficients), covariance, fit.log_likelihood)

    def scaled_schoenfeld(self, fit: Fit) -> Floats:
        """For each event, a noisy look at the coefficients that hold at its time."""
        means, tie = self._risk_sets(fit.coefficients)[1], self._cox.step_set
        shared = np.array([np.bincount(tie, mean) / self._tied for mean in means])[:, tie]
        own = self._terms[:, self._cox.events > 0]
        return fit.coefficients[:, None] + tie.size * fit.covariance @ (own - shared)

    @cached_property
    def at_zero(self) -> tuple[float, float]:
        """The log-likelihood of no effect at all, and the score test's statistic against it."""
        value, gradient, information = self.derivatives(np.zeros(self.means.size))
        return value, float(gradient @ inverse(information) @ gradient)

    def _risk_sets(self, coefficients: Floats) -> tuple[Floats, Floats]:
        """For each event, the sum of the relative hazards, and the terms' means under them."""
        relative = np.exp(coefficients @ self._terms)
        sums = self._cox.sum_at_risk((with_intercept(self._terms) * relative).T).T
        return sums[0], sums[1:] / sums[0]


@dataclass(frozen=True)
class ChiSquare:
    chisq: float
    df: int

    def as_record(self) -> dict[str, float]:
        return {"chisq": self.chisq, "df": self.df, "p": float(chdtrc(self.df, max(self.chisq, 0)))}


class SplineShape:
    """The log hazard as a spline of one predictor, without the others."""

    def __init__(self, follow_up: FollowUp, x: Floats, knots: Floats) -> None:
        self._knots = knots
        self.fit = CoxModel(follow_up, spline_terms(x, knots)).fit()
        gain = self.fit.log_likelihood - CoxModel(follow_up, x[None, :]).fit().log_likelihood
        self.against_line = ChiSquare(2 * gain, knots.size - 2)

    def at(self, x: Floats, reference: float) -> pd.DataFrame:
        """Columns estimate, lb and ub: the log hazard ratio against the reference value."""
        terms = spline_terms(x, self._knots) - spline_terms(np.array([reference]), self._knots)
        return _band(*self.fit.predict(terms))


def proportional_hazards(
    cox: CoxModel, fit: Fit, groups: Mapping[str, Sequence[int]]
) -> dict[str, ChiSquare]:
    """For each group of terms, the score test for adding their products with time."""
    time = cox.times - cox.event_times.mean()
    _, score, across = cox.derivatives(fit.coefficients, time)
    information = cox.derivatives(fit.coefficients, time**2)[2] - across @ fit.covariance @ across
    tests = {}
    for name, group in groups.items():
        terms = list(group)
        chisq = score[terms] @ inverse(information[np.ix_(terms, terms)]) @ score[terms]
        tests[name] = ChiSquare(float(chisq), len(terms))
    return tests


def coefficients_over_time(cox: CoxModel, fit: Fit, times: Floats) -> list[pd.DataFrame]:
    """For each term, its scaled Schoenfeld residuals smoothed by a natural spline with 4 df."""
    knots = np.unique(np.quantile(cox.event_times, [0, 1 / 3, 2 / 3, 1]))
    seen, shown = (with_intercept(spline_terms(t, knots)) for t in (cox.event_times, times))
    spread = inverse(seen @ seen.T)
    variances = cox.event_times.size * fit.covariance.diagonal()
    return [
        _band(*Fit(spread @ seen @ residuals, spread * variance, 0.0).predict(shown))
        for residuals, variance in zip(cox.scaled_schoenfeld(fit), variances, strict=True)
    ]


def _band(value: Floats, se: Floats) -> pd.DataFrame:
    return pd.DataFrame({"estimate": value, "lb": value - Z_95 * se, "ub": value + Z_95 * se})

"""Whether risks are as high as predicted at a horizon: overall, in their spread, and by a curve."""

import math
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit

from ohdsi_lite.core import Z_95, Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.prediction.censoring import AtHorizon
from ohdsi_lite.stats.prediction.cox import Cox
from ohdsi_lite.stats.prediction.fitting import Fit, logistic, with_intercept
from ohdsi_lite.stats.prediction.interval import Interval
from ohdsi_lite.stats.prediction.predictions import Predictions, risk_of
from ohdsi_lite.stats.prediction.splines import quantile_knots, spline_terms
from ohdsi_lite.stats.shares import wilson_limits

ERRORS = ("ici", "e50", "e90")
CURVE_DRAWS = 1000
CURVE_PEOPLE = 200
CURVE_STEPS = 9
GROUPS = 10


def oe_ratio(outcomes: AtHorizon, risk: Floats, *, binary: bool = False) -> Interval:
    """Events are taken as a Poisson count in time, and as a binomial one without."""
    if not (risk.any() and outcomes.observed):
        raise NotEstimableError("No event was predicted, or none happened.")
    variance = (1 - outcomes.observed * binary) / outcomes.case.sum()
    return Interval.log_normal(outcomes.observed / risk.mean(), math.sqrt(variance))


class Recalibration:
    """Regressions of the outcome on the linear predictor: Cox's, or logistic if it is binary.

    A risk of exactly 0 or 1 has no linear predictor, so such people are left out.
    """

    def __init__(self, outcomes: AtHorizon, predictions: Predictions, *, binary: bool) -> None:
        finite = np.isfinite(predictions.lp)
        self.binary, self.predictions = binary, predictions.take(finite)
        people = outcomes.until_horizon
        self._people = people if finite.all() else people.take(finite)

    def slope(self) -> Interval:
        terms = self.predictions.lp[None, :]
        if self.binary or not terms.size:
            return self.fit(terms).interval(1)
        return Cox(self._people, terms).fit(start=np.ones(1)).interval(0)

    def intercept(self) -> Interval:
        """Of a binary outcome, with the slope held at 1."""
        lp = self.predictions.lp
        return logistic(self._people.event, np.zeros((0, lp.size)), lp).interval(0)

    def fit(self, terms: Floats) -> Fit:
        """With an intercept, on the scale of log odds or of log cumulative hazard."""
        if not (terms.size and np.ptp(terms[0])):
            raise NotEstimableError("Everyone has the same predicted risk.")
        if self.binary:
            return logistic(self._people.event, terms, np.zeros(terms.shape[1]))
        cox = Cox(self._people, terms)
        return cox.with_final_hazard(cox.fit())


class CalibrationCurve:
    """Observed risk as a three-knot spline of the linear predictor."""

    def __init__(self, recalibration: Recalibration) -> None:
        self._binary, self._predictions = recalibration.binary, recalibration.predictions
        lp = self._predictions.lp
        # A spline needs three distinct values; two make a line.
        self.knots = quantile_knots(lp, 3) if np.unique(lp).size > 2 else np.zeros(0)
        self.fit = recalibration.fit(spline_terms(lp, self.knots))

    def at(self, lp: Floats) -> pd.DataFrame:
        """Columns risk, observed, lb and ub."""
        value, se = self.fit.predict(self._terms(lp))
        if self._binary:
            low, high = expit(value - Z_95 * se), expit(value + Z_95 * se)
        else:
            low, high = (risk_of(value, np.maximum(1 + z * se, 0)) for z in (-Z_95, Z_95))
        risk = self._risk(lp + self._shift)
        return pd.DataFrame({"risk": risk, "observed": self._risk(value), "lb": low, "ub": high})

    def errors(self) -> dict[str, float]:
        """The mean, median and 90th centile of the gap between observed and predicted risk."""
        gaps = self._errors(self.fit.coefficients, self._predictions)
        return dict(zip(ERRORS, gaps.tolist(), strict=True))

    def error_intervals(self, random: np.random.Generator) -> dict[str, Interval]:
        """From curves drawn from the fit's normal approximation, in place of refits.

        Noise widens a gap whatever its sign, so a low centile of the draws would be too high. The
        lower limit is the least error that could have shown as the one found, among the curves on
        the way from perfect calibration to the fit.
        """
        order = np.argsort(self._predictions.lp)
        if order.size > CURVE_PEOPLE:
            order = order[((np.arange(CURVE_PEOPLE) + 0.5) * order.size / CURVE_PEOPLE).astype(int)]
        fitted, few = self.fit.coefficients, self._predictions.take(order)
        noise = random.standard_normal((CURVE_DRAWS, fitted.size))
        noise = noise @ np.linalg.cholesky(self.fit.covariance).T
        perfect = np.append([self._shift, 1.0], np.zeros(fitted.size - 2))
        curves = np.linspace(perfect, fitted, CURVE_STEPS)
        true = self._errors(curves, few)
        true[:, 0] = 0  # but for rounding
        shown = np.transpose(
            [np.quantile(self._errors(curve + noise, few), 0.975, axis=1) for curve in curves]
        )
        intervals = {}
        for (name, estimate), errors, highs in zip(self.errors().items(), true, shown, strict=True):
            found = errors[-1]
            low = np.interp(found, np.maximum.accumulate(highs), errors)
            lb = estimate * min(low / found, 1) if low else 0.0
            intervals[name] = Interval(estimate, lb, estimate + highs[-1] - found).within(0, 1)
        return intervals

    @cached_property
    def _shift(self) -> float:
        """What lp lacks of the link of the risk. A middling risk gives it most surely."""
        middling = np.argmin(np.abs(self._predictions.risk - 0.5))
        known = self._predictions.take(np.array([middling]))
        [shift] = Predictions.of_risks(known.risk, binary=self._binary).lp - known.lp
        return float(shift) if np.isfinite(shift) else 0.0

    def _errors(self, coefficients: Floats, people: Predictions) -> Floats:
        gaps = np.abs(self._risk(coefficients @ self._terms(people.lp)) - people.risk)
        return np.array([gaps.mean(axis=-1), *np.quantile(gaps, [0.5, 0.9], axis=-1)])

    def _terms(self, lp: Floats) -> Floats:
        return with_intercept(spline_terms(lp, self.knots))

    def _risk(self, value: Floats) -> Floats:
        return expit(value) if self._binary else risk_of(value)


def risk_groups(outcomes: AtHorizon, risk: Floats) -> pd.DataFrame:
    """Predicted and Kaplan-Meier risk in tenths of predicted risk. Equal risks stay together."""
    group = np.searchsorted(np.quantile(risk, np.arange(1, GROUPS) / GROUPS), risk)
    rows = []
    for number in np.unique(group):
        members = group == number
        people = outcomes.follow_up.take(members)
        observed, size = people.risk_by(outcomes.horizon), float(len(people))
        if variance := np.square(people.risk_influence(outcomes.horizon)).sum():
            size = observed * (1 - observed) / variance
        lb, ub = map(float, wilson_limits(observed, size))
        if people.times[-1] < outcomes.horizon and observed < 1:  # none was followed that long
            observed = lb = ub = math.nan
        rows.append((len(people), risk[members].mean(), observed, lb, ub))
    return pd.DataFrame(rows, columns=["people", "risk", "observed", "lb", "ub"])

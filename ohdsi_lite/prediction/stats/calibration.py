"""Whether risks are as high as predicted, at a horizon and over all times up to it."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit

from ohdsi_lite.core import Z_95, Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.cox import CoxBaseline, CoxModel
from ohdsi_lite.prediction.stats.follow_up import AtHorizon
from ohdsi_lite.prediction.stats.predictions import Predictions, risk_of
from ohdsi_lite.stats.intervals import Interval, wilson_limits
from ohdsi_lite.stats.newton import (
    Derivatives,
    Fit,
    glm,
    inverse,
    logistic,
    maximise,
    poisson,
    with_intercept,
)
from ohdsi_lite.stats.splines import quantile_knots, spline_terms

ERRORS = ("ici", "e50", "e90")
CURVE_DRAWS = 1000
CURVE_PEOPLE = 200
CURVE_STEPS = 9
GROUPS = 10
ROUNDED_AWAY = 0.005  # the most that a risk of 0 is taken to stand for


def oe_ratio(outcomes: AtHorizon, risk: Floats, *, binary: bool = False) -> Interval:
    if not (risk.any() and outcomes.observed):
        raise NotEstimableError("No event was predicted, or none happened.")
    variance = oe_variance(outcomes, binary=binary)
    return Interval.log_normal(outcomes.observed / risk.mean(), math.sqrt(variance))


def oe_variance(outcomes: AtHorizon, *, binary: bool = False) -> float:
    """Of its log. Plain events are a Poisson count in time, and a binomial one without."""
    if outcomes.plain:
        return float((1 - outcomes.observed * binary) / outcomes.case.sum())
    return float(outcomes.pseudo_values.var() / outcomes.case.size / outcomes.observed**2)


class Recalibration:
    """Regressions of the outcome on the linear predictor: Cox's, or logistic if it is binary.

    With deaths or strata they are of pseudo-values, on the complementary log-log scale.
    """

    def __init__(self, outcomes: AtHorizon, predictions: Predictions, *, binary: bool) -> None:
        self.binary, self.predictions = binary, _finite(predictions, binary)
        self.by_cox, self._outcomes = outcomes.plain and not binary, outcomes

    @cached_property
    def shift(self) -> float:
        """What lp lacks of the link of the risk. A middling risk gives it most surely."""
        middling = np.argmin(np.abs(self.predictions.risk - 0.5))
        known = self.predictions.take(np.array([middling]))
        [shift] = Predictions.of_risks(known.risk, binary=self.binary).lp - known.lp
        return float(shift) if np.isfinite(shift) else 0.0

    def slope(self) -> Interval:
        terms = self.predictions.lp[None, :]
        if not self.by_cox:
            return self.fit(terms).interval(1)
        return CoxModel(self._outcomes.until_horizon, terms).fit(start=np.ones(1)).interval(0)

    def intercept(self) -> Interval:
        """With the slope held at 1. Cox's model has none."""
        lp = self.predictions.lp
        return self._regression(np.zeros((0, lp.size)), lp + self.shift).interval(0)

    def fit(self, terms: Floats) -> Fit:
        """With an intercept, on the scale of log odds or of log cumulative hazard."""
        if not np.ptp(terms[0]):
            raise NotEstimableError("Everyone has the same predicted risk.")
        if not self.by_cox:
            return self._regression(terms, np.zeros(terms.shape[1]))
        cox = CoxModel(self._outcomes.until_horizon, terms)
        return cox.with_final_hazard(cox.fit())

    def _regression(self, terms: Floats, offset: Floats) -> Fit:
        if self.binary:
            return glm(logistic, self._outcomes.case, terms, offset)
        return pseudo_value_fit(self._outcomes.pseudo_values, terms, offset)


def _finite(given: Predictions, binary: bool) -> Predictions:
    """A risk of 0 or 1 is placed halfway to the nearest other, as if it had been rounded."""
    if np.isfinite(given.lp).all():
        return given
    inner = given.risk[(given.risk > 0) & (given.risk < 1)]
    low, gap = (each.min(initial=2 * ROUNDED_AWAY) / 2 for each in (inner, 1 - inner))
    moved = given.risk.clip(max(low, 1e-300), 1 - max(gap, 1e-15))
    lp = np.where(np.isinf(given.lp), Predictions.of_risks(moved, binary=binary).lp, given.lp)
    return replace(given, lp=lp)


def pseudo_value_fit(values: Floats, terms: Floats, offset: Floats) -> Fit:
    """Least squares with a sandwich covariance. The first coefficient is the intercept."""
    design = with_intercept(terms)

    def at(coefficients: Floats) -> tuple[Floats, Floats, Floats]:
        hazard = np.exp(np.minimum(offset + coefficients @ design, 5))
        return hazard, values + np.expm1(-hazard), design * (hazard * np.exp(-hazard))

    def derivatives(coefficients: Floats) -> Derivatives:
        hazard, residuals, gradients = at(coefficients)
        expected = gradients @ gradients.T
        observed = expected - (gradients * (residuals * (1 - hazard))) @ design.T
        # Newton's steps are quick near the answer, and Gauss and Newton's are safe far from it.
        near = np.isfinite(observed).all() and np.linalg.eigvalsh(observed - expected / 4)[0] > 0
        return (
            -float(residuals @ residuals) / 2,
            gradients @ residuals,
            observed if near else expected,
        )

    if not 0 < values.mean() < 1:
        raise NotEstimableError("It takes people both with and without the event.")
    level = math.log(-math.log1p(-values.mean())) - float(np.median(offset))
    found = maximise(
        derivatives, np.append(level, np.zeros(len(terms))), np.append(1, terms.std(axis=1))
    )
    _, residuals, gradients = at(found.coefficients)
    influence = inverse(gradients @ gradients.T) @ gradients * residuals
    return replace(found, covariance=influence @ influence.T)


class CalibrationCurve:
    """Observed risk as a three-knot spline of the linear predictor."""

    def __init__(self, recalibration: Recalibration) -> None:
        self._binary, self._predictions = recalibration.binary, recalibration.predictions
        self._by_cox, self._shift = recalibration.by_cox, recalibration.shift
        self.lp = lp = self._predictions.lp
        # A spline needs three distinct values; two make a line.
        self.knots = quantile_knots(lp, 3) if np.unique(lp).size > 2 else np.zeros(0)
        self.fit = recalibration.fit(spline_terms(lp, self.knots))

    def at(self, lp: Floats) -> pd.DataFrame:
        """Columns risk, observed, lb and ub."""
        value, se = self.fit.predict(self._terms(lp))
        if not self._by_cox:
            low, high = self._risk(value - Z_95 * se), self._risk(value + Z_95 * se)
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
        try:
            noise = noise @ np.linalg.cholesky(self.fit.covariance).T
        except np.linalg.LinAlgError:
            raise NotEstimableError("The events are too few for a curve.") from None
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

    def _errors(self, coefficients: Floats, people: Predictions) -> Floats:
        gaps = np.abs(self._risk(coefficients @ self._terms(people.lp)) - people.risk)
        return np.array([gaps.mean(axis=-1), *np.quantile(gaps, [0.5, 0.9], axis=-1)])

    def _terms(self, lp: Floats) -> Floats:
        return with_intercept(spline_terms(lp, self.knots))

    def _risk(self, value: Floats) -> Floats:
        return expit(value) if self._binary else risk_of(value)


def risk_groups(outcomes: AtHorizon, risk: Floats) -> pd.DataFrame:
    """Predicted and observed risk in tenths of predicted risk. Equal risks stay together."""
    group = np.searchsorted(np.quantile(risk, np.arange(1, GROUPS) / GROUPS), risk)
    rows = []
    for number in np.unique(group):
        members = group == number
        people = outcomes.follow_up.take(members)
        observed, size = people.risk_by(outcomes.horizon), float(len(people))
        if variance := np.square(people.risk_influence(outcomes.horizon)).sum():
            size = observed * (1 - observed) / variance
        lb, ub = map(float, wilson_limits(observed, size))
        if people.times[-1] < outcomes.horizon and people.censored[-1]:  # none was followed so long
            observed = lb = ub = math.nan
        rows.append((len(people), risk[members].mean(), observed, lb, ub))
    return pd.DataFrame(rows, columns=["people", "risk", "observed", "lb", "ub"])


class TimeRange:
    """Calibration over all times up to the horizon, from the events expected of each person.

    Those who left before the baseline's first step are expected no events, and are left out.
    """

    def __init__(
        self, outcomes: AtHorizon, lp: Floats, baseline: CoxBaseline, center: float
    ) -> None:
        hazard = baseline.at(
            np.minimum(outcomes.follow_up.subdistribution().time, outcomes.horizon)
        )
        kept = hazard > 0
        self.left_out = int(np.count_nonzero(~kept))
        self._everyone, self._lp, self._event = lp, lp[kept], outcomes.case[kept]
        self._log_expected = np.log(hazard[kept]) + self._lp - center

    def oe_ratio(self) -> Interval:
        events = self._events()
        return Interval.log_normal(events / np.exp(self._log_expected).sum(), 1 / math.sqrt(events))

    def slope(self) -> Interval:
        self._events()
        excess = glm(poisson, self._event, self._lp[None, :] - self._lp.mean(), self._log_expected)
        return Interval.normal(1 + excess.coefficients[1], math.sqrt(excess.covariance[1, 1]))

    def oe_by_lp(self, lp: Floats) -> pd.DataFrame:
        """Columns lp, oe, lb and ub. It is not centred, so it shows the overall level too."""
        self._events()
        knots = np.unique(np.quantile(self._everyone, [0, 1 / 3, 2 / 3, 1]))
        fit = glm(poisson, self._event, spline_terms(self._lp, knots), self._log_expected)
        value, se = fit.predict(with_intercept(spline_terms(lp, knots)))
        oe, lb, ub = np.exp([value, value - Z_95 * se, np.minimum(value + Z_95 * se, 600)])
        return pd.DataFrame({"lp": lp, "oe": oe, "lb": lb, "ub": ub})

    def _events(self) -> int:
        if not self._event.any():
            raise NotEstimableError("No event happened at a time when the model expects any.")
        return int(self._event.sum())

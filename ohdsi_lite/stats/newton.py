"""Maximum likelihood by Newton's method, for models with a few terms, one in each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.intervals import Interval

MAX_EVALUATIONS = 60
# A term that separates the outcomes gains about one unit a step for ever.
MAX_STEPS = 25
PRECISION = 1e-7  # of a coefficient, times its term's spread
COLLINEAR = "A term is constant, or follows from the others."
SEPARATED = "A term separates those with the event from the rest, so its coefficient is infinite."

# The log-likelihood, its gradient and the information matrix.
Derivatives = tuple[float, Floats, Floats]
MOST_STEPS = 60
MAX_HALVINGS = 30
TOLERANCE = 1e-9  # of the gain in log-likelihood that a step promises
# Added to the curvature alone: it moves no peak, and keeps redundant columns from breaking a step.
_FLOOR = 1e-11


@dataclass(frozen=True)
class Fit:
    coefficients: Floats
    covariance: Floats
    log_likelihood: float

    def interval(self, term: int) -> Interval:
        return Interval.normal(self.coefficients[term], np.sqrt(self.covariance[term, term]))

    def predict(self, terms: Floats) -> tuple[Floats, Floats]:
        """The linear predictor and its standard error."""
        variance = (self.covariance @ terms * terms).sum(axis=0)
        return self.coefficients @ terms, np.sqrt(np.maximum(variance, 0))


def maximise(derivatives: Callable[[Floats], Derivatives], start: Floats, spread: Floats) -> Fit:
    point, step, best, steps = start, np.zeros(start.size), -np.inf, 0
    for _ in range(MAX_EVALUATIONS):
        with np.errstate(all="ignore"):  # a step that overflows is halved
            value, gradient, information = derivatives(point + step)
        if not (value >= best - 1e-10 * abs(best) and np.isfinite(value + information.sum())):
            step = step / 2
            continue
        point, best, steps = point + step, value, steps + 1
        try:
            covariance = inverse(information)
        except NotEstimableError:
            raise NotEstimableError(COLLINEAR if steps == 1 else SEPARATED) from None
        step = covariance @ gradient
        if np.abs(step * spread).max() < PRECISION:
            return Fit(point + step, covariance, value)
        if steps == MAX_STEPS:
            break
    raise NotEstimableError(SEPARATED)


def inverse(information: Floats) -> Floats:
    if not (information.diagonal() > 0).all():
        raise NotEstimableError(COLLINEAR)
    scale = np.sqrt(np.outer(information.diagonal(), information.diagonal()))
    values, vectors = np.linalg.eigh(information / scale)
    if values[0] < 1e-12:
        raise NotEstimableError(COLLINEAR)
    return (vectors / values) @ vectors.T / scale


def with_intercept(terms: Floats) -> Floats:
    return np.vstack([np.ones(terms.shape[1]), terms])


def poisson(event: Flags, terms: Floats, offset: Floats) -> Fit:
    """The first coefficient is the intercept."""
    design = with_intercept(terms)

    def derivatives(coefficients: Floats) -> Derivatives:
        predictor = offset + coefficients @ design
        mean = np.exp(predictor)
        value = float(event @ predictor - mean.sum())
        return value, design @ (event - mean), (design * mean) @ design.T

    start = np.append(np.log(event.sum() / np.exp(offset).sum()), np.zeros(len(terms)))
    return maximise(derivatives, start, np.append(1, terms.std(axis=1)))


def logistic(event: Flags, terms: Floats, offset: Floats) -> Fit:
    """The first coefficient is the intercept."""
    design = with_intercept(terms)

    def derivatives(coefficients: Floats) -> Derivatives:
        predictor = offset + coefficients @ design
        mean = expit(predictor)
        value = float(event @ predictor - np.logaddexp(0, predictor).sum())
        return value, design @ (event - mean), (design * (mean * (1 - mean))) @ design.T

    return maximise(derivatives, np.zeros(len(design)), np.append(1, terms.std(axis=1)))


class Regression:
    """Coefficients are on an inner, standardised scale; `named` gives them on the columns' own."""

    def __init__(self, columns: Floats) -> None:
        self._varies = np.ptp(columns, axis=0) > 0
        self._mean = columns[:, self._varies].mean(axis=0)
        self._sd = columns[:, self._varies].std(axis=0)
        self.rows = self.standardised(columns)

    def standardised(self, columns: Floats) -> Floats:
        scaled = (columns[:, self._varies] - self._mean) / self._sd
        return np.asfortranarray(np.column_stack([np.ones(len(columns)), scaled]))

    def logistic(self, outcome: Floats, weight: Floats, start: Floats | None = None) -> Floats:
        """Under separation the fitted chances settle at 0 and 1, which is all that is used."""
        weight = weight / weight.mean()
        coefficients = np.zeros(self.rows.shape[1]) if start is None else start
        value, chance = self._evaluate(coefficients, outcome, weight)
        for _ in range(MOST_STEPS):
            slope = (weight * (outcome - chance)) @ self.rows
            step = np.linalg.solve(self.information(weight * chance * (1 - chance)), slope)
            if step @ slope < TOLERANCE:
                return coefficients + step
            for _ in range(MAX_HALVINGS):
                reached, moved = self._evaluate(coefficients + step, outcome, weight)
                if reached >= value:
                    break
                step = step / 2
            else:
                break
            coefficients, value, chance = coefficients + step, reached, moved
        return coefficients

    def linear(self, outcome: Floats) -> Floats:
        return np.linalg.solve(self.information(np.ones(outcome.size)), outcome @ self.rows)

    def information(self, weight: Floats) -> Floats:
        floor = _FLOOR * len(self.rows) * np.eye(self.rows.shape[1])
        return (self.rows.T * weight) @ self.rows + floor

    def named(self, coefficients: Floats, names: Sequence[str]) -> dict[str, float]:
        """A column that does not vary has no coefficient."""
        slopes = coefficients[1:] / self._sd
        kept = [name for name, varies in zip(names, self._varies, strict=True) if varies]
        intercept = float(coefficients[0] - slopes @ self._mean)
        return {"(intercept)": intercept} | dict(zip(kept, slopes.tolist(), strict=True))

    def _evaluate(
        self, coefficients: Floats, outcome: Floats, weight: Floats
    ) -> tuple[float, Floats]:
        predictor = self.rows @ coefficients
        softplus = np.maximum(predictor, 0) + np.log1p(np.exp(-np.abs(predictor)))
        return float(weight @ (outcome * predictor - softplus)), expit(predictor)

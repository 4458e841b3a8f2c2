"""Maximum likelihood by Newton's method, for models with a few terms, one in each row."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.interval import Interval

MAX_EVALUATIONS = 60
# A term that separates the outcomes gains about one unit a step for ever.
MAX_STEPS = 25
PRECISION = 1e-7  # of a coefficient, times its term's spread
COLLINEAR = "A term is constant, or follows from the others."
SEPARATED = "A term separates those with the event from the rest, so its coefficient is infinite."

# The log-likelihood, its gradient and the information matrix.
Derivatives = tuple[float, Floats, Floats]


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

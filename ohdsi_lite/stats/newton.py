"""Maximum likelihood by Newton's method, for models with a few terms, one in each row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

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
_STEPS_TO_SETTLE = 60
_LEAST_GAIN = 1e-9  # in the log-likelihood
# Added to the curvature alone: it moves no peak, and keeps redundant columns from breaking a step.
_FLOOR = 1e-11

# The log-likelihood, its gradient and the information matrix.
Derivatives = tuple[float, Floats, Floats]
# From the linear predictor: the cumulant, and its two derivatives, the mean and the variance.
Family = Callable[[Floats], tuple[Floats, Floats, Floats]]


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


def _climb(
    derivatives: Callable[[Floats], Derivatives],
    start: Floats,
    solve: Callable[[Floats, Floats], Floats],
    evaluations: int = MAX_EVALUATIONS,
) -> Iterator[tuple[Floats, Floats, Derivatives]]:
    """Each point reached, Newton's step from it, and its derivatives, until the caller stops."""
    point, step, best = start, np.zeros_like(start), -np.inf
    for _ in range(evaluations):
        with np.errstate(all="ignore"):  # a step that overflows is halved
            value, gradient, information = found = derivatives(point + step)
        if value >= best - 1e-10 * abs(best) and np.isfinite(value + information.sum()):
            point, step, best = point + step, solve(information, gradient), value
            yield point, step, found
        else:
            step = step / 2


def maximise(derivatives: Callable[[Floats], Derivatives], start: Floats, spread: Floats) -> Fit:
    """For coefficients that are to be read, so each must be finite and determined."""
    reason = COLLINEAR
    steps = _climb(derivatives, start, lambda matrix, vector: inverse(matrix) @ vector)
    try:
        for point, step, (value, _, information) in islice(steps, MAX_STEPS):
            if np.abs(step * spread).max() < PRECISION:
                return Fit(point + step, inverse(information), value)
            reason = SEPARATED  # if the information is singular only further on
    except NotEstimableError:
        raise NotEstimableError(reason) from None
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


def logistic(predictor: Floats) -> tuple[Floats, Floats, Floats]:
    mean = expit(predictor)
    return np.maximum(predictor, 0) + np.log1p(np.exp(-np.abs(predictor))), mean, mean * (1 - mean)


def poisson(predictor: Floats) -> tuple[Floats, Floats, Floats]:
    mean = np.exp(predictor)
    return mean, mean, mean


def glm(family: Family, event: Flags, terms: Floats, offset: Floats) -> Fit:
    """The first coefficient is the intercept."""
    design, start = with_intercept(terms), np.zeros(len(terms) + 1)
    if family is poisson:  # from far off, its steps are short or overflow
        start[0] = np.log(event.sum() / np.exp(offset).sum())
    derivatives = partial(_glm_derivatives, family, event, design, np.ones(event.size), offset)
    return maximise(derivatives, start, np.append(1, terms.std(axis=1)))


def _glm_derivatives(
    family: Family,
    outcome: Flags | Floats,
    design: Floats,
    weight: Floats,
    offset: Floats | float,
    coefficients: Floats,
) -> Derivatives:
    predictor = offset + coefficients @ design
    cumulant, mean, variance = family(predictor)
    return (
        float(weight @ (outcome * predictor - cumulant)),
        design @ (weight * (outcome - mean)),
        (design * (weight * variance)) @ design.T,
    )


class Regression:
    """Many fits to the same columns, for their fitted values. Columns may be redundant.

    Coefficients are on an inner, standardised scale; `named` gives them on the columns' own.
    """

    def __init__(self, columns: Floats) -> None:
        self._varies = np.ptp(columns, axis=0) > 0
        self._mean = columns[:, self._varies].mean(axis=0)
        self._sd = columns[:, self._varies].std(axis=0)
        self.rows = self.standardised(columns)
        self._floor = _FLOOR * len(self.rows) * np.eye(self.rows.shape[1])

    def standardised(self, columns: Floats) -> Floats:
        scaled = (columns[:, self._varies] - self._mean) / self._sd
        return np.asfortranarray(np.column_stack([np.ones(len(columns)), scaled]))

    def logistic(self, outcome: Floats, weight: Floats, start: Floats | None = None) -> Floats:
        """Under separation the fitted chances settle at 0 and 1, which is all that is used."""
        weight = weight / weight.mean()
        derivatives = partial(_glm_derivatives, logistic, outcome, self.rows.T, weight, 0.0)
        point = np.zeros(self.rows.shape[1]) if start is None else start
        steps = _climb(derivatives, point, self._solve, 10 * _STEPS_TO_SETTLE)
        for point, step, (_, gradient, _) in islice(steps, _STEPS_TO_SETTLE):
            if step @ gradient < _LEAST_GAIN:
                return point + step
        return point

    def linear(self, outcome: Floats, weight: Floats | float = 1.0) -> Floats:
        return self._solve((self.rows.T * weight) @ self.rows, (weight * outcome) @ self.rows)

    def named(self, coefficients: Floats, names: Sequence[str]) -> dict[str, float]:
        """A column that does not vary has no coefficient."""
        slopes = coefficients[1:] / self._sd
        kept = [name for name, varies in zip(names, self._varies, strict=True) if varies]
        intercept = float(coefficients[0] - slopes @ self._mean)
        return {"(intercept)": intercept} | dict(zip(kept, slopes.tolist(), strict=True))

    def _solve(self, information: Floats, gradient: Floats) -> Floats:
        return np.linalg.solve(information + self._floor, gradient)

"""Three ways to simulate a target from its summary. Each matches the stated means, SDs and shares.

They differ in what the summary leaves open: the shape of a covariate, and how covariates go
together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from scipy import special

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.transport.stats.sample import (
    RISK,
    Columns,
    Moments,
    PersonRows,
    TargetSummary,
    Term,
    by_name,
    design,
    indicators,
    log_odds,
)
from ohdsi_lite.stats.newton import Regression

INDEPENDENT, JOINT, BEST_FIT = GENERATORS = ("independent", "joint", "best_fit")
NORMAL, EXPONENTIAL, GAMMA, LOG_NORMAL = FAMILIES = ("normal", "exponential", "gamma", "log-normal")


@dataclass(frozen=True)
class Shape:
    """How well each family that can hold a covariate's values fits them."""

    aic: dict[str, float]
    # Mean and SD; rate; shape and rate; or the mean and SD of the logs.
    parameters: dict[str, tuple[float, ...]]
    skewness: float
    kurtosis: float

    @property
    def best(self) -> str:
        return min(self.aic, key=self.aic.__getitem__)

    @classmethod
    def of(cls, values: Floats) -> "Shape":
        mean, sd = values.mean(), values.std()
        if sd <= 1e-6 * abs(mean):
            return cls({NORMAL: math.nan}, {NORMAL: (mean, sd)}, math.nan, math.nan)
        fits: dict[str, tuple[Any, tuple[float, ...]]] = {
            NORMAL: (scipy.stats.norm(mean, sd), (mean, sd))
        }
        if values.min() >= 0:
            fits[EXPONENTIAL] = scipy.stats.expon(0, mean), (1 / mean,)
        if values.min() > 0:
            shape, _, scale = scipy.stats.gamma.fit(values, floc=0)
            fits[GAMMA] = scipy.stats.gamma(shape, 0, scale), (shape, 1 / scale)
            mean, sd = np.log(values).mean(), np.log(values).std()
            fits[LOG_NORMAL] = scipy.stats.lognorm(sd, 0, math.exp(mean)), (mean, sd)
        return cls(
            {name: 2 * (len(fit) - law.logpdf(values).sum()) for name, (law, fit) in fits.items()},
            {name: fit for name, (_, fit) in fits.items()},
            float(scipy.stats.skew(values, bias=False)),
            float(scipy.stats.kurtosis(values, fisher=False, bias=False)),
        )


class Simulator:
    """The summary's covariates and levels go by the source's names, and the source is complete."""

    def __init__(self, source: PersonRows, summary: TargetSummary) -> None:
        self._source = source
        self._moments: dict[str, Moments] = {}
        self._shares: dict[str, Floats] = {}
        for name in by_name(source.columns):
            told = summary.covariates.get(name)
            if isinstance(told, Moments):
                self._moments[name] = told
            elif told:
                shares = np.array([told.get(level, 0.0) for level in source.levels[name]])
                self._shares[name] = shares / shares.sum()
        self.shapes = {name: Shape.of(source.columns[name]) for name in self._moments}
        self._logged = {name for name in self._moments if source.columns[name].min() > 0}
        # What is never negative in the source stays so.
        self._plain_family = {
            name: LOG_NORMAL if source.columns[name].min() >= 0 else NORMAL
            for name in self._moments
        }
        scaled = self._predictors(source.columns, list(self._moments), len(source))
        centred = scaled - scaled.mean(axis=0)
        centred /= np.where(np.ptp(scaled, axis=0) > 0, centred.std(axis=0), np.inf)
        self.correlation = centred.T @ centred / len(source)
        np.fill_diagonal(self.correlation, 1)
        self._level_models = {name: self._fit_levels(name) for name in self._shares}

    def draw(self, generator: str, size: int, rng: np.random.Generator) -> PersonRows:
        normal = rng.standard_normal((len(self._moments), size))
        if generator == JOINT and self._moments:
            values, vectors = np.linalg.eigh(self.correlation)
            normal = (vectors * np.sqrt(values.clip(0))) @ vectors.T @ normal
        columns: dict[str, Floats] = {}
        for (name, moments), scores in zip(self._moments.items(), normal, strict=True):
            family = self.shapes[name].best if generator == BEST_FIT else self._plain_family[name]
            columns[name] = _numbers(family, moments, scores, name in self._logged, rng)
        for name, shares in self._shares.items():
            if generator == JOINT:
                columns[name] = self._draw_levels(name, columns, size, rng)
            else:
                columns[name] = 1.0 * rng.choice(shares.size, size, p=shares)
        return PersonRows(columns, self._source.levels, np.ones(size), np.full(size, math.nan))

    def _predictors(self, columns: Columns, names: Sequence[str], size: int) -> Floats:
        parts: list[Floats] = [np.empty((size, 0))]
        for name in names:
            if name in self._shares:
                parts.append(indicators(columns[name], self._source.levels[name]))
            else:
                parts.append(np.log(columns[name]) if name in self._logged else columns[name])
        return np.column_stack(parts)

    def _before(self, name: str) -> list[str]:
        order = [*self._moments, *self._shares]
        return order[: order.index(name)]

    def _fit_levels(self, name: str) -> tuple[Regression, list[Floats]]:
        """For each level in turn, its chance among those who have no earlier one."""
        source, codes = self._source, self._source.columns[name]
        model = Regression(self._predictors(source.columns, self._before(name), len(source)))
        return model, [
            model.logistic(1.0 * (codes == level), 1.0 * (codes >= level))
            if (codes == level).any() and (codes > level).any()
            else np.zeros(model.rows.shape[1])
            for level in range(self._shares[name].size - 1)
        ]

    def _draw_levels(
        self, name: str, columns: Columns, size: int, rng: np.random.Generator
    ) -> Floats:
        (model, fits), shares = self._level_models[name], self._shares[name]
        rows = model.standardised(self._predictors(columns, self._before(name), size))
        drawn = np.full(size, float(len(fits)))
        for level, fit in enumerate(fits):
            left = np.flatnonzero(drawn == len(fits))
            if left.size and shares[level]:
                chance = _shifted(rows[left] @ fit, shares[level] / shares[level:].sum())
                drawn[left[rng.random(left.size) < chance]] = level
        return drawn


class RiskRecipe:
    """Risks for simulated people: the source's log-odds fitted on the terms, plus a residual.

    It is exact for a logistic model of those terms.
    """

    def __init__(self, terms: Sequence[Term], source: PersonRows) -> None:
        self._terms, given = terms, log_odds(source.columns[RISK])
        self._model = Regression(design(terms, source)[1])
        self._fit = self._model.linear(given)
        self._residuals = given - self._model.rows @ self._fit
        self.explained = float(1 - self._residuals.var() / given.var()) if np.ptp(given) else 1.0

    def draw(self, target: PersonRows, rng: np.random.Generator) -> Floats:
        fitted = self._model.standardised(design(self._terms, target)[1]) @ self._fit
        return special.expit(fitted + rng.choice(self._residuals, len(target)))


def _numbers(
    family: str, told: Moments, scores: Floats, positive: bool, rng: np.random.Generator
) -> Floats:
    if told.sd == 0:
        return np.full(scores.size, told.mean)
    if family == NORMAL:
        values = told.mean + told.sd * scores
        # A term may take the log of what is always positive in the source.
        return np.maximum(values, told.mean / 1000) if positive else values
    if family == LOG_NORMAL:
        variance = math.log1p((told.sd / told.mean) ** 2)
        return told.mean * np.exp(math.sqrt(variance) * scores - variance / 2)
    # An exponential cannot match both a mean and an SD; the gamma, which includes it, can.
    values = rng.gamma((told.mean / told.sd) ** 2, told.sd**2 / told.mean, scores.size)
    return np.maximum(values, np.finfo(np.float64).tiny)


def _shifted(predictor: Floats, share: float) -> Floats:
    """The chances, with the intercept moved until they average `share`."""
    if share > 1 - 1e-9:
        return np.ones(predictor.size)
    aim = special.logit(share)
    shift = scipy.optimize.brentq(
        lambda by: special.expit(predictor + by).mean() - share,
        aim - predictor.max() - 1,
        aim - predictor.min() + 1,
    )
    return special.expit(predictor + shift)

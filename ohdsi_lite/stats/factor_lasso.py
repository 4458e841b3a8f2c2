"""An L1 penalty on a few dense terms, such as splines, of a conditional Poisson model."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.factor_poisson import (
    NO_CONVERGENCE,
    TOLERANCE,
    Factor,
    FactorFit,
    FactorPoisson,
)
from ohdsi_lite.stats.penalised import FOLDS, descend, search_penalty
from ohdsi_lite.stats.regression import MAX_MOVE, MAX_STEPS


class ShrunkenTerms:
    """The first factor's terms are free. Strata are consecutive rows, numbered from 0."""

    def __init__(
        self, strata: Integers, events: Integers, size: Floats, factors: Sequence[Factor]
    ) -> None:
        self._rows, self._factors = (strata, events, size), factors
        self._model = FactorPoisson(*self._rows, factors)
        free = FactorFit(FactorPoisson(*self._rows, factors[:1])).coefficients
        self._free = free.size
        self._start = np.pad(free, (0, self._model.term_count - free.size))

    def choose_penalty(self, seed: int) -> float:
        """The one that best predicts held-out strata; infinite if no term helps.

        Each fold's likelihood is taken to second order about the fit without the terms, so that
        the whole search costs one pass over the rows.
        """
        strata = self._rows[0]
        fold = (np.random.default_rng(seed).permutation(strata[-1] + 1) % FOLDS)[strata]
        folds = []
        for rows in (fold == each for each in np.unique(fold)):
            factors = [replace(each, level=each.level[rows]) for each in self._factors]
            model = FactorPoisson(strata[rows], self._rows[1][rows], self._rows[2][rows], factors)
            folds.append((model.evaluate(self._start)[1], model.information(self._start)))
        gradient, information = (np.sum(parts, axis=0) for parts in zip(*folds, strict=True))

        def held_out(penalty: float) -> float:
            gain = 0.0
            for pull, curvature in folds:
                step = self._step(self._start, gradient - pull, information - curvature, penalty)
                gain += float(pull @ step - step @ curvature @ step / 2)
            return gain

        return search_penalty(held_out, float(np.abs(gradient[self._free :]).max(initial=0)))

    def coefficients(self, penalty: float) -> Floats:
        """By proximal Newton steps."""
        point = self._start
        if math.isinf(penalty):
            return point

        def objective(at: Floats) -> tuple[float, Floats]:
            value, gradient = self._model.evaluate(at)
            return value - penalty * float(np.abs(at[self._free :]).sum()), gradient

        value, gradient = objective(point)
        for _ in range(MAX_STEPS):
            information = self._model.information(point)
            step = self._step(point, gradient, information, penalty)
            if step @ information @ step < TOLERANCE:
                return point + step
            step *= min(1.0, MAX_MOVE / np.abs(step).max())
            while not (trial := objective(point + step))[0] >= value - TOLERANCE:
                step /= 2
            point, (value, gradient) = point + step, trial
        raise NotEstimableError(NO_CONVERGENCE)

    def at(self, penalty: float) -> list[Factor]:
        """The factors with only the terms that the penalty keeps, each charged with its sign."""
        ends = np.cumsum([factor.terms.shape[1] for factor in self._factors])
        fitted = np.split(self.coefficients(penalty), ends[:-1])
        return [self._factors[0]] + [
            Factor(factor.level, factor.terms[:, own != 0], penalty * np.sign(own[own != 0]))
            for factor, own in zip(self._factors[1:], fitted[1:], strict=True)
            if own.any()
        ]

    def _step(self, point: Floats, gradient: Floats, information: Floats, penalty: float) -> Floats:
        """To the best of the penalised quadratic, whose free terms are first solved for."""
        n = self._free
        inverse = np.linalg.inv(information[:n, :n] + self._model.ridge * np.eye(n))
        carry = inverse @ information[:n, n:]
        rest = information[n:, n:] - information[n:, :n] @ carry
        pull = gradient[n:] - gradient[:n] @ carry
        step = descend(rest, pull, point[n:], penalty, TOLERANCE / 1e4) - point[n:]
        return np.append(inverse @ gradient[:n] - carry @ step, step)

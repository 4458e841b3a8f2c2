"""Unpenalised regressions that are refitted many times on the same columns."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from ohdsi_lite.core import Floats

MAX_STEPS = 60
MAX_HALVINGS = 30
TOLERANCE = 1e-9  # of the gain in log-likelihood that a step promises
# Added to the curvature alone: it moves no peak, and keeps redundant columns from breaking a step.
_FLOOR = 1e-11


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
        for _ in range(MAX_STEPS):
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

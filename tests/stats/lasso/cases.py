"""Simulated data, and the optimality conditions in plain numpy."""

import numpy as np
from scipy.sparse import csc_array
from scipy.special import expit

from ohdsi_lite.stats.lasso import DesignMatrix

FAMILIES = ["logistic", "poisson"]
TRUE_COEFFICIENTS = np.array([1.0, -0.8, 0.6, -0.5])


def simulate(family, n_rows=1500, n_columns=60, seed=0, strength=1.0):
    """Mostly binary columns, of which the first four matter; the third and last are continuous."""
    rng = np.random.default_rng(seed)
    prevalence = np.geomspace(0.4, 0.01, n_columns)
    x = (rng.random((n_rows, n_columns)) < prevalence).astype(float)
    x[:, [2, -1]] = rng.normal(size=(n_rows, 2))
    offset = rng.normal(0, 0.5, n_rows)
    predictor = offset - 1 + strength * x[:, :4] @ TRUE_COEFFICIENTS
    y = (
        rng.binomial(1, expit(predictor))
        if family == "logistic"
        else rng.poisson(np.exp(predictor))
    )
    return x, y, offset


def design_of(x):
    return DesignMatrix(csc_array(x))


def mean_of(family, predictor):
    return expit(predictor) if family == "logistic" else np.exp(predictor)


def optimality_gap(model, x, y, family, offset=0.0):
    residuals = y - mean_of(family, model.intercept + x @ model.coefficients + offset)
    scores = x.T @ residuals
    gaps = np.where(
        model.coefficients == 0,
        np.abs(scores) - model.penalty,
        np.abs(scores - model.penalty * np.sign(model.coefficients)),
    )
    return gaps.max(initial=abs(residuals.sum()))

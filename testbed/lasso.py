"""The lasso's solver at a given penalty, which a study never asks for."""

from types import SimpleNamespace

from ohdsi_lite.stats.lasso import models


def fit(design, y, *, family, penalty, offset=None, included=None):
    sample = models._sample(design, y, family, offset, included)
    start = models._rough_null_model(design, sample)
    solver = models._solved(design, sample, start, float(penalty), models._FINAL_TOLERANCE)
    intercept, coefficients = float(solver.coefficients[-1, 0]), solver.coefficients[:-1, 0]
    return SimpleNamespace(
        intercept=intercept,
        coefficients=coefficients,
        penalty=penalty,
        linear_predictor=intercept + design.times(coefficients),
    )

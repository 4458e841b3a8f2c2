"""L1-penalised logistic and Poisson regression on large sparse matrices."""

from ohdsi_lite.stats.lasso.design import DesignMatrix, Tidied, correlations, tidy
from ohdsi_lite.stats.lasso.models import MAX_FOLDS, LassoFit, cross_validate, fit

__all__ = [
    "MAX_FOLDS",
    "DesignMatrix",
    "LassoFit",
    "Tidied",
    "correlations",
    "cross_validate",
    "fit",
    "tidy",
]

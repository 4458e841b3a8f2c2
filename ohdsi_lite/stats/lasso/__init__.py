"""L1-penalised logistic and Poisson regression on large sparse matrices."""

from ohdsi_lite.stats.lasso.design import Design, correlations
from ohdsi_lite.stats.lasso.models import MAX_FOLDS, LassoFit, cross_validate, fit
from ohdsi_lite.stats.lasso.tidying import Tidied, tidy

__all__ = [
    "MAX_FOLDS",
    "Design",
    "LassoFit",
    "Tidied",
    "correlations",
    "cross_validate",
    "fit",
    "tidy",
]

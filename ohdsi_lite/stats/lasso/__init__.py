"""L1-penalised logistic and Poisson regression on large sparse matrices."""

from ohdsi_lite.stats.lasso.design import DesignMatrix, Tidied, correlations, tidy
from ohdsi_lite.stats.lasso.models import cross_validate

__all__ = ["DesignMatrix", "Tidied", "correlations", "cross_validate", "tidy"]

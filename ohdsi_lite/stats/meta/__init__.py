"""Evidence synthesis: one estimate from those of several sites."""

from ohdsi_lite.stats.meta.bayesian import Prior
from ohdsi_lite.stats.meta.curves import Curve
from ohdsi_lite.stats.meta.sites import (
    METHOD_NAMES,
    Evidence,
    Heterogeneity,
    Method,
    Pooled,
    check_method,
    pool,
)

__all__ = [
    "METHOD_NAMES",
    "Curve",
    "Evidence",
    "Heterogeneity",
    "Method",
    "Pooled",
    "Prior",
    "check_method",
    "pool",
]

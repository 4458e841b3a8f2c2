"""Evidence synthesis: one estimate from those of several sites."""

from ohdsi_lite.stats.meta.curves import Curve
from ohdsi_lite.stats.meta.heterogeneity import Heterogeneity
from ohdsi_lite.stats.meta.pooled import METHOD_NAMES, Method, Pooled, check_method
from ohdsi_lite.stats.meta.sites import Evidence, pool

__all__ = [
    "METHOD_NAMES",
    "Curve",
    "Evidence",
    "Heterogeneity",
    "Method",
    "Pooled",
    "check_method",
    "pool",
]

"""The results store's tables: aggregates only, each column declaring what it discloses.

A row with an `exposure_id` and no `question_id` holds for all outcomes of that exposure.
"""

from ohdsi_lite.results.schema import (  # noqa: F401  (each declares its tables)
    benchmark,
    calibration,
    case_designs,
    cohort_method,
    estimates,
    network,
    prediction,
    sccs,
    study,
)
from ohdsi_lite.results.schema.columns import Discloses, metadata

__all__ = ["Discloses", "metadata"]

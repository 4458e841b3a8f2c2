"""The new-user cohort method: people who start the target against people who start another."""

from ohdsi_lite.designs.cohort_method.comparison import Comparison
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings
from ohdsi_lite.designs.contract import Design

DESIGN = Design(CohortMethodSettings, Comparison, needs_comparator=True)

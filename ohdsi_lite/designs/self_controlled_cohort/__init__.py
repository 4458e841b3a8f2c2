"""The self-controlled cohort: users' rate of the outcome on exposure against their rate before."""

from ohdsi_lite.designs.contract import Design
from ohdsi_lite.designs.self_controlled_cohort.settings import SelfControlledCohortSettings
from ohdsi_lite.designs.self_controlled_cohort.study import SelfControlledCohort

DESIGN = Design(SelfControlledCohortSettings, SelfControlledCohort, needs_comparator=False)

"""The case-crossover design: a case's exposure on the day of the outcome against an earlier day."""

from ohdsi_lite.designs.case_crossover.settings import CaseCrossoverSettings
from ohdsi_lite.designs.case_crossover.study import CaseCrossover
from ohdsi_lite.designs.contract import Design

DESIGN = Design(CaseCrossoverSettings, CaseCrossover, needs_comparator=False)

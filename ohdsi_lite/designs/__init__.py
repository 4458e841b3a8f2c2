"""Study designs. Each is a module, an entry here and a partial of the report."""

from ohdsi_lite.designs import (
    case_control,
    case_crossover,
    cohort_method,
    sccs,
    self_controlled_cohort,
)
from ohdsi_lite.designs.contract import Design

DESIGNS: dict[str, Design] = {
    module.__name__.rpartition(".")[2]: module.DESIGN
    for module in (cohort_method, sccs, self_controlled_cohort, case_control, case_crossover)
}

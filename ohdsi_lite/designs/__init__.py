"""Study designs. Each is a module, an entry here and a partial of the report."""

from ohdsi_lite.designs import cohort_method
from ohdsi_lite.designs.contract import Design

DESIGNS: dict[str, Design] = {"cohort_method": cohort_method.DESIGN}

"""The self-controlled case series: each case's time at risk against the rest of their own time."""

from ohdsi_lite.designs.contract import Design
from ohdsi_lite.designs.sccs.series import Series
from ohdsi_lite.designs.sccs.settings import SccsSettings

DESIGN = Design(SccsSettings, Series, needs_comparator=False)

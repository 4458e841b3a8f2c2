"""The case-control design: exposure on the day of the outcome, in cases against matched people."""

from ohdsi_lite.designs.case_control.settings import CaseControlSettings
from ohdsi_lite.designs.case_control.study import CaseControl
from ohdsi_lite.designs.contract import Design

DESIGN = Design(CaseControlSettings, CaseControl, needs_comparator=False)

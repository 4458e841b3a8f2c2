"""One analysis of one target: all that its outcomes share."""

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import Exposure
from ohdsi_lite.designs.common.observed_time import ExposedTime
from ohdsi_lite.designs.contract import Diagnosis
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.designs.sccs.other_drugs import OtherDrugs
from ohdsi_lite.designs.sccs.population import Population
from ohdsi_lite.designs.sccs.sample import CaseSample
from ohdsi_lite.designs.sccs.settings import SccsSettings
from ohdsi_lite.designs.sccs.windows import window_terms
from ohdsi_lite.stats.events import Events


class Series:
    def __init__(self, data: StudyData, settings: SccsSettings, exposure: Exposure) -> None:
        self._settings, self._limits = settings, data.limits
        self._population = Population(data, settings, exposure)
        entries = data.entries(exposure.target)
        self._terms = window_terms(self._population.spans, entries, settings)
        windows = self._terms[0].pieces.extents(len(entries))
        self._exposed = ExposedTime(data, settings, exposure, *windows)
        self._others = OtherDrugs(data, settings, exposure) if settings.other_exposures else None

    def diagnose(self, *, detailed: bool) -> Diagnosis:
        # Who is a case depends on the outcome, and so does every diagnostic.
        return Diagnosis()

    def sample(self, outcome: Events) -> CaseSample:
        return CaseSample(
            self._population, self._terms, self._others, outcome, self._settings, self._limits
        )

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        first_only = self._settings.first_outcome_only
        return self._exposed.time_at_risk(outcome, first_outcome_only=first_only)

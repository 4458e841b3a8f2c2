"""Which eras are studied, and their exposed and unexposed days."""

import numpy as np

from ohdsi_lite.core import Flags, Integers
from ohdsi_lite.designs.common.matched.checks import attrition_step, numbered
from ohdsi_lite.designs.common.matched.eras import Eras
from ohdsi_lite.designs.common.matched.pool import Pool
from ohdsi_lite.designs.self_controlled_cohort.settings import SelfControlledCohortSettings
from ohdsi_lite.stats.events import length
from ohdsi_lite.store.tables import Record

# The first and the last day for each era.
Bounds = tuple[Integers, Integers]


class Windows:
    """No day is in two windows, and no unexposed day is in any era or its time at risk."""

    def __init__(
        self, eras: Eras, pool: Pool, settings: SelfControlledCohortSettings, restrictions: str
    ) -> None:
        self.eras = eras
        unexposed = settings.unexposed_time
        days = unexposed.days or length(eras.risk_start, eras.uncut_risk_end)
        days = days + (eras.end - eras.start) * unexposed.plus_exposure_length
        last_unexposed = eras.start - 1 - unexposed.gap_days
        first_unexposed = last_unexposed - days + 1
        first_seen = np.maximum(eras.observed_from, settings.first_day)
        last_seen = np.minimum(eras.observed_to, settings.last_day)

        self.used = np.ones_like(eras.is_first)
        self._steps = [attrition_step("In the cohort", eras.person)]
        if settings.first_exposure_only:
            self._keep("First exposure only", eras.is_first)
        self._keep(restrictions, pool.spans.covers(eras.person, eras.start))
        if follow_up := settings.min_follow_up_days:
            self._keep(
                f"Observed for {follow_up:,} days after", last_seen - eras.start >= follow_up
            )
        if settings.fully_observed:
            whole = (first_unexposed >= first_seen) & (eras.uncut_risk_end <= last_seen)
            self._keep("Both windows fully observed", whole)

        self.clear_from = np.maximum(eras.unexposed_from(), first_seen)
        risk_end = np.minimum(eras.risk_end_before_next(self.used), last_seen)
        self.exposed = self.of_used(eras.risk_start, risk_end)
        self.unexposed = self.of_used(np.maximum(first_unexposed, self.clear_from), last_unexposed)

    def _keep(self, description: str, rows: Flags) -> None:
        self.used &= rows
        self._steps.append(attrition_step(description, self.eras.person[self.used]))

    @property
    def attrition(self) -> list[Record]:
        return numbered(self._steps)

    def of_used(self, first: Integers, last: Integers) -> Bounds:
        return first, np.where(self.used, last, first - 1)

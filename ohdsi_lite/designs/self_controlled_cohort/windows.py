"""Which eras are studied, and their exposed and unexposed days."""

import numpy as np

from ohdsi_lite.designs.common.observed_time import Eras
from ohdsi_lite.designs.common.pool import Pool
from ohdsi_lite.designs.common.windows import TwoWindows
from ohdsi_lite.designs.self_controlled_cohort.settings import SelfControlledCohortSettings
from ohdsi_lite.stats.events import length


class EraWindows(TwoWindows):
    """No day is in two windows, and no unexposed day is in any era or its time at risk."""

    def __init__(
        self, eras: Eras, pool: Pool, settings: SelfControlledCohortSettings, restrictions: str
    ) -> None:
        super().__init__(eras, pool, settings, restrictions)
        unexposed = settings.unexposed_time
        days = unexposed.days or length(eras.risk_start, eras.uncut_risk_end)
        days = days + (eras.end - eras.start) * unexposed.plus_exposure_length
        last_unexposed = eras.start - 1 - unexposed.gap_days
        first_unexposed = last_unexposed - days + 1
        if follow_up := settings.min_follow_up_days:
            followed = self.last_seen - eras.start >= follow_up
            self.keep(f"Observed for {follow_up:,} days after", followed)
        if settings.fully_observed:
            whole = (first_unexposed >= self.first_seen) & (eras.uncut_risk_end <= self.last_seen)
            self.keep("Both windows fully observed", whole)
        self.exposed = self.at_risk()
        self.unexposed = self.of_used(np.maximum(first_unexposed, self.clear_from), last_unexposed)

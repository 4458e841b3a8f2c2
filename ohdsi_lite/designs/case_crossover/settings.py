"""An `[analyses.*]` table whose design is case-crossover."""

from typing import Annotated, Literal

from pydantic import Field

from ohdsi_lite.designs.common.settings import MatchingSettings, RatioLimit
from ohdsi_lite.io.settings import Days


class CaseCrossoverSettings(MatchingSettings):
    design: Literal["case_crossover"]
    control_days_before: Annotated[Days, Field(ge=1)] = 30
    """How long before the outcome the control day is. A shorter washout is raised to this."""
    time_control: bool = False
    """Divide out the trend in matched controls, as a case-time-control study, and drop cases that
    have no control. Otherwise the controls serve only the diagnostic."""
    max_exposure_trend_ratio: RatioLimit = 1.1
    """The limit of exposure_trend and of its inverse: the design's own odds ratio in the controls.
    With time_control, it is the trend before the control day in cases over that in controls, which
    is inconclusive in all but very large studies."""

    @property
    def matches_people(self) -> bool:
        return self.time_control

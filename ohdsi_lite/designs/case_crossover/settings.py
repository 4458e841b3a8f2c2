"""An `[analyses.*]` table whose design is case-crossover."""

from typing import Annotated, Literal

from pydantic import Field

from ohdsi_lite.designs.common.settings import MatchingSettings, RatioLimit
from ohdsi_lite.io.settings import Days


class CaseCrossoverSettings(MatchingSettings):
    design: Literal["case_crossover"]
    control_days_before: Annotated[Days, Field(ge=1)] = 30
    """How long before the outcome the control day is."""
    time_control: bool = False
    """Divide out the trend in matched controls: a case-time-control study."""
    max_exposure_trend_ratio: RatioLimit = 1.1
    """The limit of the odds ratio that a trend in exposure gives, and of its inverse."""

    @property
    def matches_people(self) -> bool:
        return self.time_control

"""An `[analyses.*]` table whose design is the self-controlled cohort."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ohdsi_lite.designs.common.settings import ExposureSettings, RatioLimit, RiskWindow
from ohdsi_lite.designs.settings import MomentText
from ohdsi_lite.io.settings import Days, Settings


class ExposedWindow(RiskWindow):
    start: MomentText = "cohort_start + 1"
    end: MomentText = "cohort_end + 30"


class UnexposedWindow(Settings):
    days: Annotated[Days, Field(ge=1)] | None = None
    """Its length. By default that of the time at risk."""
    plus_exposure_length: bool = False
    """Add the era's length to days."""
    gap_days: Days = 0
    """Days left out between this window and the era."""

    @model_validator(mode="after")
    def _has_days_to_add_to(self) -> Self:
        if self.plus_exposure_length and self.days is None:
            raise ValueError("plus_exposure_length adds to days; give days too, or remove it")
        return self


class SelfControlledCohortSettings(ExposureSettings):
    design: Literal["self_controlled_cohort"]
    first_exposure_only: bool = True
    time_at_risk: ExposedWindow = ExposedWindow()
    unexposed_time: UnexposedWindow = UnexposedWindow()
    """The window before each era that the time at risk is compared with."""
    fully_observed: bool = False
    """Drop an era if observation or the study dates cut either window."""
    min_follow_up_days: Days = 0
    """Days of observation needed after an era starts."""
    max_pre_exposure_ratio: RatioLimit = 1.25
    max_time_trend_ratio: RatioLimit = 1.1
    max_end_of_observation_ratio: RatioLimit = 2.0
    max_outcome_prevalence: Annotated[float, Field(gt=0, le=1)] = 0.1

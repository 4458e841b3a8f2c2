"""An `[analyses.*]` table whose design is the self-controlled risk interval."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ohdsi_lite.designs.common.settings import AcuteWindow, ExposureSettings, RatioLimit
from ohdsi_lite.designs.settings import Moment, MomentText, Window


def precedes_exposure(end: str) -> bool:
    last = Moment.parse(end)
    return last.anchor == "start" and last.days < 0


class ControlWindow(Window):
    # From the era's end, so that by default a second dose or a long course is no control time.
    start: MomentText = "cohort_end + 43"
    end: MomentText = "cohort_end + 70"

    @model_validator(mode="after")
    def _is_on_one_side(self) -> Self:
        if precedes_exposure(self.start) != precedes_exposure(self.end):
            raise ValueError(
                f"it runs from {self.start} to {self.end}, across the start of exposure; give both "
                "its ends before cohort_start, or both after the time at risk"
            )
        return self


class RiskIntervalSettings(ExposureSettings):
    design: Literal["self_controlled_risk_interval"]
    time_at_risk: AcuteWindow = AcuteWindow()
    control_window: ControlWindow = ControlWindow()
    """The days that the time at risk is compared with: before exposure, or after that time. They
    never include a day at risk or a day of another era."""
    max_pre_exposure_ratio: RatioLimit = 1.25
    max_time_trend_ratio: RatioLimit = 1.1
    max_end_of_observation_ratio: RatioLimit = 2.0
    max_outcome_prevalence: Annotated[float, Field(gt=0, le=1)] = 0.05

    @model_validator(mode="after")
    def _windows_are_apart(self) -> Self:
        first, last = Moment.parse(self.control_window.start), Moment.parse(self.time_at_risk.end)
        # Other overlaps depend on an era's length, and are cut from the control window.
        certain = first.days <= last.days and (first.anchor, last.anchor) != ("end", "start")
        if certain and not precedes_exposure(self.control_window.end):
            raise ValueError(
                f"control_window starts ({first}) before time_at_risk is over ({last}); "
                "start it later, or end it before cohort_start"
            )
        return self

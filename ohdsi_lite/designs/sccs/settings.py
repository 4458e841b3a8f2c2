"""An `[analyses.*]` table whose design is the self-controlled case series."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ohdsi_lite.designs.settings import AnalysisSettings, MomentText, Window
from ohdsi_lite.io.settings import Days, Name

# The length of the windows that the diagnostics look at, where the model has none of its own.
PROBE_DAYS = 30

Spline = Literal["age", "season", "calendar_time"]
Ratio = Annotated[float, Field(gt=1)]


class SeriesWindow(Window):
    # An event on the first day is as likely to be the reason for the exposure as its effect.
    start: MomentText = "cohort_start + 1"


class SccsSettings(AnalysisSettings):
    design: Literal["sccs"]
    first_outcome_only: bool = True
    time_at_risk: SeriesWindow = SeriesWindow()
    further_windows: dict[Name, SeriesWindow] = Field(default={}, max_length=8)
    """More named windows, each with a ratio of its own."""
    pre_exposure_days: list[Annotated[Days, Field(ge=1)]] = Field(
        default=[PROBE_DAYS], max_length=4
    )
    """Where each window before exposure starts: [60, 30] is days -60 to -31 and -30 to -1."""
    end_of_observation_days: Days = PROBE_DAYS
    """A term for each case's last days observed; 0 for none."""
    splines: list[Spline] = Field(default=["season", "calendar_time"])
    """Smooth terms for time."""
    spline_knots: Annotated[int, Field(ge=4, le=13)] = 5
    """The knots of each spline."""
    other_exposures: bool = False
    """Adjust for all other drug ingredients, under an L1 penalty."""
    event_dependent_observation: bool = False
    """Correct for events that end observation."""
    max_pre_exposure_ratio: Ratio = 1.25
    max_end_of_observation_ratio: Ratio = 2.0
    max_time_trend_ratio: Ratio = 1.1
    max_outcome_prevalence: Annotated[float, Field(gt=0, le=1)] = 0.1

    @field_validator("pre_exposure_days", "splines")
    @classmethod
    def _in_falling_order(cls, values: list[Any]) -> list[Any]:
        return sorted(set(values), reverse=True)

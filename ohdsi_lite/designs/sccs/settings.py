"""An `[analyses.*]` table whose design is the self-controlled case series."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ohdsi_lite.designs.common.settings import PopulationSettings
from ohdsi_lite.designs.settings import MomentText, Window
from ohdsi_lite.io.settings import Days, Name

# The length of the windows that the diagnostics look at, where the model has none of its own.
PROBE_DAYS = 30

Spline = Literal["age", "season", "calendar_time"]
Ratio = Annotated[float, Field(gt=1)]


class SeriesWindow(Window):
    # An event on the first day is as likely to be the reason for the exposure as its effect.
    start: MomentText = "cohort_start + 1"


class SccsSettings(PopulationSettings):
    design: Literal["sccs"]
    first_outcome_only: bool = True
    time_at_risk: SeriesWindow = SeriesWindow()
    further_windows: dict[Name, SeriesWindow] = Field(default={}, max_length=8)
    """More named windows, each with a ratio of its own that is blinded with the estimate and not
    calibrated. Where windows overlap their ratios multiply, so keep them clear of the time at
    risk."""
    pre_exposure_days: list[Annotated[Days, Field(ge=1)]] = Field(
        default=[PROBE_DAYS], max_length=4
    )
    """Where each window before exposure starts: [60, 30] is days -60 to -31 and -30 to -1."""
    end_of_observation_days: Days = PROBE_DAYS
    """A term for each case's last days observed; 0 for none."""
    splines: list[Spline] = Field(default=["season", "calendar_time"])
    """Quadratic splines for time, constant within a calendar month. They are left out with fewer
    than five events for each of their terms, and time_trend then says so."""
    spline_knots: Annotated[int, Field(ge=4, le=13)] = 5
    """The knots of each spline."""
    spline_penalty: Literal["none", "lasso"] = "none"
    """lasso shrinks the splines under an L1 penalty. The interval profiles over the terms that are
    kept, so under a strong trend it can be too short."""
    spline_variance: Annotated[float, Field(gt=0)] | None = None
    """The variance of that penalty's Laplace prior. Without it, cross-validation chooses one."""
    spline_cases: Annotated[int, Field(ge=1)] | None = None
    """With splines, a case without exposure is kept only if it is in a sample of this many."""
    max_cases: Annotated[int, Field(ge=1)] | None = None
    """Of an outcome with more cases, study a random sample of this many."""
    exposure_period: bool = False
    """Study only the calendar time from the target's first entry to the end of its last."""
    rounded_ages: bool = False
    """Round the days at which min_age and max_age fall, as HADES does, and not upwards."""
    known_sex: bool = False
    """Study only people who are recorded as male or female."""
    other_exposures: bool = False
    """Adjust for the eras of all other ingredients, under a cross-validated L1 penalty, which
    leaves some of a strong confounder's bias. List any drug that defines the outcome under
    covariates.exclude."""
    event_dependent_observation: bool = False
    """Apply Farrington's correction for events that end observation."""
    max_pre_exposure_ratio: Ratio = 1.25
    max_end_of_observation_ratio: Ratio = 2.0
    max_time_trend_ratio: Ratio = 1.1
    max_outcome_prevalence: Annotated[float, Field(gt=0, le=1)] = 0.1

    @property
    def reads_age(self) -> bool:
        return "age" in self.splines or self.event_dependent_observation

    @property
    def reads_sex(self) -> bool:
        return self.known_sex

    @property
    def sums_unexposed(self) -> bool:
        """Whether all cases without exposure have one rate by month, so that they can be summed."""
        apart = self.other_exposures or self.event_dependent_observation or "age" in self.splines
        return not apart and not (self.splines and self.spline_penalty != "none")

    @field_validator("pre_exposure_days", "splines")
    @classmethod
    def _in_falling_order(cls, values: list[Any]) -> list[Any]:
        return sorted(set(values), reverse=True)

    @model_validator(mode="after")
    def _penalties_agree(self) -> Self:
        if self.spline_variance and self.spline_penalty == "none":
            raise ValueError('spline_variance takes spline_penalty = "lasso"')
        if self.other_exposures and self.spline_penalty != "none":
            raise ValueError("other_exposures holds the splines fixed; remove spline_penalty")
        return self

"""An `[analyses.*]` table whose design is the historical comparator."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ohdsi_lite.designs.common.settings import AcuteWindow, ExposureSettings, RatioLimit
from ohdsi_lite.io.settings import Date, Settings


class HistoricalPeriod(Settings):
    start: Date
    """Its first date, such as 2017-01-01."""
    end: Date
    """Its last date. Only exposures that start after it are studied."""

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if self.start > self.end:
            raise ValueError(f"it starts ({self.start}) after it ends ({self.end}); swap them")
        return self


class HistoricalComparatorSettings(ExposureSettings):
    design: Literal["historical_comparator"]
    time_at_risk: AcuteWindow = AcuteWindow()
    history: HistoricalPeriod | None = None
    """The dates that give the expected rates; by default the calendar year before each era's. The
    history is everybody's time before their first exposure, restricted by the washout, ages, sex
    and nesting cohort."""
    age_band_years: Annotated[int, Field(ge=1, le=20)] = 5
    """The width of the bands of age. Bands also start at 3 and 6 months, and at 1 to 5 years."""
    max_time_trend_ratio: RatioLimit = 1.1
    max_earlier_rate_ratio: RatioLimit = 1.25
    """The limit of earlier_rate and of its inverse: users' own rate in the history, over
    everybody's. Users lived to be exposed, so a fatal outcome lowers it even in a sound study."""

    @model_validator(mode="after")
    def _leaves_time_to_study(self) -> Self:
        if self.history and self.study_end and self.history.end >= self.study_end:
            raise ValueError(
                f"history ends ({self.history.end}) no earlier than study_end ({self.study_end}), "
                "so no exposure can follow it; end the history earlier"
            )
        return self

    @property
    def reads_age(self) -> bool:
        return True

    @property
    def reads_sex(self) -> bool:
        return True

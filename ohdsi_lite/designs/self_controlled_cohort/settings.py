"""An `[analyses.*]` table whose design is the self-controlled cohort."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ohdsi_lite.designs.common.matched.settings import ExposureSettings, RatioLimit, RiskWindow
from ohdsi_lite.designs.settings import MomentText
from ohdsi_lite.io.settings import Days, Settings


class ExposedWindow(RiskWindow):
    start: MomentText = "cohort_start + 1"
    end: MomentText = "cohort_end + 30"


class UnexposedWindow(Settings):
    # None makes it as long as the era's time at risk.
    days: Annotated[Days, Field(ge=1)] | None = None
    plus_exposure_length: bool = False
    gap_days: Days = 0

    @model_validator(mode="after")
    def _has_days_to_add_to(self) -> Self:
        if self.plus_exposure_length and self.days is None:
            raise ValueError("plus_exposure_length adds to days; give days too, or remove it")
        return self

    def describe(self) -> str:
        days = "as many days" if self.days is None else f"{self.days:,} days"
        more = " plus the length of exposure" if self.plus_exposure_length else ""
        end = f"{self.gap_days + 1:,} days" if self.gap_days else "the day"
        return f"{days}{more}, ending {end} before exposure"


class SelfControlledCohortSettings(ExposureSettings):
    design: Literal["self_controlled_cohort"]
    first_exposure_only: bool = True
    time_at_risk: ExposedWindow = ExposedWindow()
    unexposed_time: UnexposedWindow = UnexposedWindow()
    fully_observed: bool = False
    min_follow_up_days: Days = 0
    max_pre_exposure_ratio: RatioLimit = 1.25
    max_time_trend_ratio: RatioLimit = 1.1
    max_end_of_observation_ratio: RatioLimit = 2.0
    max_outcome_prevalence: Annotated[float, Field(gt=0, le=1)] = 0.1

    def describe(self) -> str:
        sentences = [
            self.describe_study("Self-controlled cohort"),
            f"Compared with {self.unexposed_time.describe()}.",
        ]
        if self.min_follow_up_days:
            sentences.append(f"Observed for {self.min_follow_up_days:,} days after the start.")
        if self.fully_observed:
            sentences.append("Both windows must be fully observed.")
        return " ".join([*sentences, "Ratio of the pooled rates, with an exact interval."])

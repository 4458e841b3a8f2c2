"""Settings of the self-controlled cohort, case-control and case-crossover designs."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ohdsi_lite.designs.settings import AnalysisSettings, Moment, Window

# A check fails when its ratio is shown to lie beyond this limit or its inverse.
RatioLimit = Annotated[float, Field(gt=1)]


class RiskWindow(Window):
    @model_validator(mode="after")
    def _follows_exposure(self) -> Self:
        start = Moment.parse(self.start)
        if start.anchor == "start" and start.days < 0:
            raise ValueError(
                f'it starts ({start}) before exposure; start at "cohort_start" or later'
            )
        return self


class ExposureSettings(AnalysisSettings):
    time_at_risk: RiskWindow = RiskWindow()
    first_exposure_only: bool = False
    first_outcome_only: bool = True

    def describe_study(self, design: str) -> str:
        exposures = "first" if self.first_exposure_only else "all"
        outcomes = "first" if self.first_outcome_only else "all"
        who = ", ".join(self.describe_restrictions())
        return (
            f"{design} on {exposures} exposures and {outcomes} outcomes, {who}. "
            f"At risk {self.time_at_risk.describe()}."
        )


class MatchingSettings(ExposureSettings):
    controls_per_case: Annotated[int, Field(ge=1, le=100)] = 10
    match_on_sex: bool = True
    # 150 matches people of any age.
    age_caliper_years: Annotated[float, Field(ge=0, le=150)] = 2.0

    def describe_matching(self) -> str:
        controls = "control" if self.controls_per_case == 1 else "controls"
        return (
            f"up to {self.controls_per_case} {controls} of the same date"
            f"{' and sex' if self.match_on_sex else ''}, "
            f"born within {self.age_caliper_years:g} years"
        )

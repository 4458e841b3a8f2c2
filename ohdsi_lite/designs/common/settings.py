"""Settings of the designs that follow eras of exposure, or match people to cases."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ohdsi_lite.designs.settings import AnalysisSettings, Moment, MomentText, Window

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


class AcuteWindow(RiskWindow):
    """The four weeks after a dose. A record on the day itself may precede the dose."""

    start: MomentText = "cohort_start + 1"
    end: MomentText = "cohort_start + 28"


class PopulationSettings(AnalysisSettings):
    """Of a design that studies people who never use the target, too."""

    sample_size: Annotated[int, Field(ge=0)] = 100_000
    """Of data with twice as many people or more, study the target's users and a random sample of at
    least this many people. 0 studies everybody."""
    sample_per_user: Annotated[int, Field(ge=1)] = 10
    """That sample also has at least this many people for each user of their sex and year of birth.
    """


class ExposureSettings(PopulationSettings):
    time_at_risk: RiskWindow = RiskWindow()
    first_exposure_only: bool = False
    first_outcome_only: bool = True


class MatchingSettings(ExposureSettings):
    controls_per_case: Annotated[int, Field(ge=1, le=100)] = 10
    """The most controls that a case gets."""
    match_on_sex: bool = True
    """Controls have the case's sex."""
    age_caliper_years: Annotated[float, Field(ge=0, le=150)] = 2.0
    """The most that birth dates may differ; 150 matches any age."""

    @property
    def matches_people(self) -> bool:
        return True

    @property
    def reads_age(self) -> bool:
        return self.matches_people and self.age_caliper_years < 150

    @property
    def reads_sex(self) -> bool:
        return self.matches_people and self.match_on_sex

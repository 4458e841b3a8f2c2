"""An `[analyses.*]` table whose design is the self-controlled case series."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ohdsi_lite.designs.settings import AnalysisSettings, MomentText, Window
from ohdsi_lite.io.settings import Days, Name

# The length of the windows that the diagnostics look at, where the model has none of its own.
PROBE_DAYS = 30

Spline = Literal["age", "season", "calendar_time"]
Ratio = Annotated[float, Field(gt=1)]


class RiskWindow(Window):
    # An event on the first day is as likely to be the reason for the exposure as its effect.
    start: MomentText = "cohort_start + 1"


class SccsSettings(AnalysisSettings):
    design: Literal["sccs"]
    first_outcome_only: bool = True
    time_at_risk: RiskWindow = RiskWindow()
    further_windows: dict[Name, RiskWindow] = Field(default={}, max_length=8)
    # Where each window before exposure starts; it lasts until the next.
    pre_exposure_days: list[Annotated[Days, Field(ge=1)]] = Field(
        default=[PROBE_DAYS], max_length=4
    )
    end_of_observation_days: Days = PROBE_DAYS
    splines: list[Spline] = Field(default=["season", "calendar_time"])
    spline_knots: Annotated[int, Field(ge=4, le=13)] = 5
    other_exposures: bool = False
    event_dependent_observation: bool = False
    max_pre_exposure_ratio: Ratio = 1.25
    max_end_of_observation_ratio: Ratio = 2.0
    max_time_trend_ratio: Ratio = 1.1
    max_outcome_prevalence: Annotated[float, Field(gt=0, le=1)] = 0.1

    @field_validator("pre_exposure_days", "splines")
    @classmethod
    def _in_falling_order(cls, values: list[Any]) -> list[Any]:
        return sorted(set(values), reverse=True)

    def describe(self) -> str:
        terms = [f"{name} ({w.describe()})" for name, w in sorted(self.further_windows.items())]
        if self.pre_exposure_days:
            first, *splits = self.pre_exposure_days
            split = f" (split at {' and '.join(map(str, splits))})" if splits else ""
            terms.append(f"the {first:,} days before exposure{split}")
        if self.end_of_observation_days:
            terms.append(f"the last {self.end_of_observation_days:,} days observed")
        terms += [name.replace("_", " ") for name in self.splines]
        if self.other_exposures:
            terms.append("all other drugs")
        sentences = [
            f"Self-controlled case series of {'first' if self.first_outcome_only else 'all'} "
            f"events, {', '.join(self.describe_restrictions())}",
            f"At risk {self.time_at_risk.describe()}",
            f"Adjusted for {', '.join(terms)}" if terms else "No adjustment for time",
        ]
        if self.event_dependent_observation:
            sentences.append("Corrected for events that end observation")
        return ". ".join(sentences) + ". Conditional Poisson model, giving a rate ratio."

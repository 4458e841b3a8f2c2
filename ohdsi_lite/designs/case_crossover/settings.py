"""An `[analyses.*]` table whose design is case-crossover."""

from typing import Annotated, Literal

from pydantic import Field

from ohdsi_lite.designs.common.matched.settings import MatchingSettings, RatioLimit
from ohdsi_lite.io.settings import Days


class CaseCrossoverSettings(MatchingSettings):
    design: Literal["case_crossover"]
    control_days_before: Annotated[Days, Field(ge=1)] = 30
    # Whether to divide by the same ratio in matched controls: the case-time-control design.
    time_control: bool = False
    max_exposure_trend_ratio: RatioLimit = 1.1

    def describe(self) -> str:
        design = "Case-time-control study" if self.time_control else "Case-crossover study"
        use = "divided out" if self.time_control else "checked"
        return (
            f"{self.describe_study(design)} The day of the outcome is compared with the day "
            f"{self.control_days_before:,} days before. The trend in exposure is {use}, using "
            f"{self.describe_matching()}. Conditional logistic regression, giving an odds ratio."
        )

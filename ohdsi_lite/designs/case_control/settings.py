"""An `[analyses.*]` table whose design is case-control."""

from typing import Literal

from ohdsi_lite.designs.common.matched.settings import MatchingSettings, RatioLimit


class CaseControlSettings(MatchingSettings):
    design: Literal["case_control"]
    max_case_balance_ratio: RatioLimit = 1.25

    def describe(self) -> str:
        return (
            f"{self.describe_study('Case-control study')} "
            f"Each case has {self.describe_matching()}. "
            "Conditional logistic regression, giving an odds ratio."
        )

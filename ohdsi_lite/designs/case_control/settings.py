"""An `[analyses.*]` table whose design is case-control."""

from typing import Literal

from ohdsi_lite.designs.common.settings import MatchingSettings, RatioLimit


class CaseControlSettings(MatchingSettings):
    design: Literal["case_control"]
    max_case_balance_ratio: RatioLimit = 1.25
    """The limit of the odds ratio of past users against people who never used, and of its
    inverse."""

"""An `[analyses.*]` table whose design is case-control."""

from typing import Literal

from ohdsi_lite.designs.common.settings import MatchingSettings, RatioLimit


class CaseControlSettings(MatchingSettings):
    design: Literal["case_control"]
    max_case_balance_ratio: RatioLimit = 1.25
    """The limit of case_balance and of its inverse: the odds ratio of past users against people who
    never used. Use is past from 31 days after both the era and its time at risk have ended."""

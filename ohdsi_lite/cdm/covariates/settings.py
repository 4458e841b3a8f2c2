"""An analysis's `covariates` table. Light enough for `--help` to import."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from ohdsi_lite.cdm.covariates.catalogue import (
    ANALYSIS_NAMES,
    DEFAULTS,
    TERMS,
    CovariateGroup,
    Term,
)
from ohdsi_lite.io.settings import MAX_DAYS, ConceptId, Days, Settings

CovariateId = Annotated[int, Field(gt=0, lt=2**63)]


def _can_be_built(analysis_id: int) -> int:
    if analysis_id not in ANALYSIS_NAMES:
        raise ValueError(
            f"no covariate analysis has the id {analysis_id}. The manual's page on covariates "
            "lists them"
        )
    return analysis_id


AnalysisId = Annotated[int, AfterValidator(_can_be_built)]


class CovariateSettings(Settings):
    include: list[CovariateGroup] = Field(default=list(DEFAULTS), min_length=1)
    analyses: Annotated[list[AnalysisId], Field(min_length=1)] | None = None
    exclude: list[ConceptId] = Field(default=[])
    exclude_descendants: bool = True
    exclude_ids: list[CovariateId] = Field(default=[])
    exclude_exposures: bool = True
    only: list[ConceptId] = Field(default=[])
    only_descendants: bool = True
    only_ids: list[CovariateId] = Field(default=[])
    long_term_days: Days = 365
    medium_term_days: Days = 180
    short_term_days: Days = 30
    gap_days: Days = 0

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.analyses and self.include != list(DEFAULTS):
            raise ValueError("analyses takes the place of include; keep one of the two")
        if self.short_term_days > self.long_term_days and not self.analyses:
            raise ValueError("short_term_days must not be more than long_term_days")
        if any(self.days(TERMS[each]) < self.gap_days for each in self.built & TERMS.keys()):
            raise ValueError(f"gap_days ({self.gap_days}) leaves a window with no days; lower it")
        return self

    @property
    def built(self) -> set[int]:
        """The analysis ids."""
        return set(self.analyses or (each for group in self.include for each in DEFAULTS[group]))

    def days(self, term: Term) -> int:
        """How long before the index day a window starts."""
        return {
            "AnyTimePrior": MAX_DAYS,
            "LongTerm": self.long_term_days,
            "MediumTerm": self.medium_term_days,
            "ShortTerm": self.short_term_days,
            "Overlapping": self.gap_days,
        }[term]

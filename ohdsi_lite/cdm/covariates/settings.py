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
from ohdsi_lite.io.settings import MAX_DAYS, ConceptId, Days, Name, Settings

CovariateId = Annotated[int, Field(gt=0, lt=2**63)]


def _can_be_built(analysis_id: int) -> int:
    if analysis_id not in ANALYSIS_NAMES:
        raise ValueError(
            f"no covariate analysis has the id {analysis_id}. The manual's page on covariates "
            "lists them"
        )
    return analysis_id


AnalysisId = Annotated[int, AfterValidator(_can_be_built)]


class CohortCovariate(Settings):
    cohort: Name
    """A cohort with a cohort_id. The covariate's id is that times 1,000, plus analysis."""
    analysis: Annotated[int, Field(ge=1, le=999)] = 150
    """The analysis id, which tells apart covariates from one cohort."""
    days: Days = 365
    """The window starts this many days before the index day."""
    gap_days: Days = 0
    """The window ends this many days before the index day."""
    count: bool = False
    """The value is the number of entries that reach into the window, and not just 0 or 1."""

    @model_validator(mode="after")
    def _has_days(self) -> Self:
        if self.gap_days > self.days:
            raise ValueError(f"gap_days ({self.gap_days}) must not be more than days ({self.days})")
        return self


class CovariateSettings(Settings):
    include: list[CovariateGroup] = Field(default=list(DEFAULTS), min_length=1)
    analyses: list[AnalysisId] | None = None
    cohorts: list[CohortCovariate] = Field(default=[], max_length=10_000)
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
        if not (self.built or self.cohorts):
            raise ValueError("analyses is empty, so there is no covariate. List some, or remove it")
        if taken := self.built & {each.analysis for each in self.cohorts}:
            raise ValueError(f"the analysis id {min(taken)} of cohorts is in use. Choose another")
        if len({(each.cohort, each.analysis) for each in self.cohorts}) < len(self.cohorts):
            raise ValueError("cohorts has one cohort twice. Give each covariate its own analysis")
        if self.analyses is not None and self.include != list(DEFAULTS):
            raise ValueError("analyses takes the place of include; keep one of the two")
        if self.short_term_days > self.long_term_days and self.analyses is None:
            raise ValueError("short_term_days must not be more than long_term_days")
        if any(self.days(TERMS[each]) < self.gap_days for each in self.built & TERMS.keys()):
            raise ValueError(f"gap_days ({self.gap_days}) leaves a window with no days; lower it")
        return self

    @property
    def built(self) -> set[int]:
        """The analysis ids."""
        if self.analyses is not None:
            return set(self.analyses)
        return {each for group in self.include for each in DEFAULTS[group]}

    def days(self, term: Term) -> int:
        """How long before the index day a window starts."""
        return {
            "AnyTimePrior": MAX_DAYS,
            "LongTerm": self.long_term_days,
            "MediumTerm": self.medium_term_days,
            "ShortTerm": self.short_term_days,
            "Overlapping": self.gap_days,
        }[term]

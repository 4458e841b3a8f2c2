"""An analysis's `covariates` table. Light enough for `--help` to import."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from ohdsi_lite.cdm.covariates.catalogue import (
    ANALYSIS_NAMES,
    DEFAULTS,
    MISSING,
    NUMBER,
    TERMS,
    CovariateGroup,
    Term,
)
from ohdsi_lite.io.settings import MAX_DAYS, ConceptId, Days, Name, Settings

CovariateId = Annotated[int, Field(gt=0, lt=2**63)]
Listed = Annotated[list[Name], Field(max_length=20_000)]
AGE = "age"


def _can_be_built(analysis_id: int) -> int:
    if analysis_id not in ANALYSIS_NAMES:
        raise ValueError(
            f"no covariate analysis has the id {analysis_id}. The manual's page on covariates "
            "lists them"
        )
    return analysis_id


AnalysisId = Annotated[int, AfterValidator(_can_be_built)]


class _Window(Settings):
    days: Days = 365
    """The window starts this many days before the index day."""
    gap_days: Days = 0
    """The window ends this many days before the index day."""

    @model_validator(mode="after")
    def _has_days(self) -> Self:
        if self.gap_days > self.days:
            raise ValueError(f"gap_days ({self.gap_days}) must not be more than days ({self.days})")
        return self


class ValueCovariate(_Window):
    measurements: list[ConceptId] = Field(min_length=1, max_length=10_000)
    """The concepts of the measurement, whose latest value in the window counts."""
    units: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(min_length=1, max_length=100)
    """The concepts of its one unit, with 0 for records that state none. Others are passed over."""
    between: list[Annotated[float, Field(ge=-1e15, le=1e15)]] = Field(
        default=[-1e15, 1e15], min_length=2, max_length=2
    )
    """The lowest and the highest value that are believed."""

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if self.between[0] >= self.between[1]:
            raise ValueError("between is the lowest and then the highest value that is believed")
        return self


class CohortCovariate(_Window):
    cohort: Name
    """A cohort. If it has a cohort_id, the covariate's id is that times 1,000, plus analysis."""
    analysis: Annotated[int, Field(ge=1, le=999)] = 150
    """The analysis id, which tells apart covariates from one cohort."""
    count: bool = False
    """The value is the number of entries that reach into the window, and not just 0 or 1."""


class CovariateSettings(Settings):
    include: list[CovariateGroup] = Field(default=list(DEFAULTS), min_length=1)
    analyses: list[AnalysisId] | None = None
    cohorts: list[CohortCovariate] = Field(default=[], max_length=10_000)
    values: dict[Name, ValueCovariate] = Field(default={}, max_length=200)
    """Measurements' values, each under a name of your own. A value in another unit, or outside
    between, counts as missing."""
    age: bool = False
    """Add age in years as a number, named age."""
    columns: Listed | None = None
    """On plain tables, the only columns of people to use. If empty, all."""
    exclude_columns: Listed = Field(default=[])
    """On plain tables, columns and codes to leave out."""
    categories: Listed = Field(default=[])
    """On plain tables, columns whose numbers stand for categories."""
    trusted: Listed = Field(default=[])
    """On plain tables, columns and codes to use though they look like an id, or seem to give away
    an outcome."""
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
        if not (self.built or self.own_names):
            raise ValueError("analyses is empty, so there is no covariate. List some, or remove it")
        if taken := {*self.built, *range(NUMBER, MISSING + 1)} & {
            each.analysis for each in self.cohorts
        }:
            raise ValueError(f"the analysis id {min(taken)} of cohorts is in use. Choose another")
        if len({(each.cohort, each.analysis) for each in self.cohorts}) < len(self.cohorts):
            raise ValueError("cohorts has one cohort twice. Give each covariate its own analysis")
        if twice := self.values.keys() & {*[AGE] * self.age, *(c.cohort for c in self.cohorts)}:
            raise ValueError(f"two covariates have the name {min(twice)}. Rename that of values")
        if self.analyses is not None and self.include != list(DEFAULTS):
            raise ValueError("analyses takes the place of include; keep one of the two")
        if self.short_term_days > self.long_term_days and self.analyses is None:
            raise ValueError("short_term_days must not be more than long_term_days")
        if any(self.days(TERMS[each]) < self.gap_days for each in self.built & TERMS.keys()):
            raise ValueError(f"gap_days ({self.gap_days}) leaves a window with no days; lower it")
        return self

    @property
    def own_names(self) -> list[str]:
        """Of the study's own covariates on a CDM."""
        return [*self.values, *[AGE] * self.age, *(each.cohort for each in self.cohorts)]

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

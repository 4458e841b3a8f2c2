"""Settings that keep one name and meaning in every design."""

import math
import re
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.cdm.schema import SEX_CONCEPTS as SEX_CONCEPTS
from ohdsi_lite.core import Integers
from ohdsi_lite.io.settings import MAX_DAYS, Date, Days, Label, Settings

EPOCH = date(1970, 1, 1)
DAYS_A_YEAR = 365.25

_MOMENT = re.compile(
    r"(?:cohort[_ ]?(start|end)|observation[_ ]?end)\s*(?:([+-])\s*(\d{1,5})\s*(?:days?)?)?"
)
OBSERVATION_END = "observation_end"


class Moment(NamedTuple):
    """A number of days from the start or the end of a cohort entry, or the end of observation."""

    anchor: str
    days: int

    @classmethod
    def parse(cls, text: str) -> "Moment":
        found = _MOMENT.fullmatch(re.sub("[\u2212\u2013]", "-", text).strip().lower())
        if not found:
            raise ValueError(
                'write "cohort_start" or "cohort_end", alone or with days: "cohort_end + 30"'
            )
        return cls(found[1] or OBSERVATION_END, int(found[2] + found[3]) if found[2] else 0)

    def __str__(self) -> str:
        offset = f" {'+' if self.days > 0 else '-'} {abs(self.days)}" if self.days else ""
        return f"{'cohort_' * (self.anchor != OBSERVATION_END)}{self.anchor}{offset}"

    def of(self, start_day: Integers, end_day: Integers) -> Integers:
        return (start_day if self.anchor == "start" else end_day) + self.days


def _of_entry(text: str) -> str:
    moment = Moment.parse(text)
    if moment.anchor == OBSERVATION_END:
        raise ValueError(
            "only the end of a comparison of two cohorts' time at risk can be observation_end. "
            'Count from "cohort_start" or "cohort_end"; time at risk always ends with observation'
        )
    return str(moment)


MomentText = Annotated[str, AfterValidator(_of_entry)]
EndText = Annotated[str, AfterValidator(lambda text: str(Moment.parse(text)))]
Sex = Literal["male", "female"]
Age = Annotated[int, Field(ge=0, le=150)]
# A limit that may be infinite. JSON has no such number, so there it is the text "inf".
Ceiling = Annotated[
    float,
    Field(allow_inf_nan=True),
    BeforeValidator(lambda value: math.inf if value == "inf" else value),
    PlainSerializer(lambda value: "inf" if value == math.inf else value, when_used="json"),
]


class Window(Settings):
    start: MomentText = "cohort_start"
    end: MomentText = "cohort_end"

    @model_validator(mode="after")
    def _starts_before_it_ends(self) -> Self:
        start, end = Moment.parse(self.start), Moment.parse(self.end)
        can_grow = end.anchor == OBSERVATION_END or (start.anchor, end.anchor) == ("start", "end")
        if start.days > end.days and not can_grow:
            raise ValueError(f"it starts ({start}) after it ends ({end})")
        return self

    def days(self, start_day: Integers, end_day: Integers) -> tuple[Integers, Integers]:
        """The first and last day for each cohort entry."""
        return (
            Moment.parse(self.start).of(start_day, end_day),
            Moment.parse(self.end).of(start_day, end_day),
        )


class DiagnosticThresholds(Settings):
    """The `[diagnostics]` table: what a question must meet before it is unblinded."""

    max_sdm: Annotated[float, Field(gt=0)] = 0.1
    balance_rule: Literal["beyond_chance", "beyond_limit", "plain"] = "beyond_chance"
    balance_alpha: Annotated[float, Field(gt=0, lt=1)] = 0.05
    equipoise_rule: Literal["each_arm", "pooled"] = "each_arm"
    min_equipoise: Annotated[float, Field(ge=0, le=1)] = 0.2
    # Unless this is set, generalizability is reported and not judged.
    max_generalizability_sdm: Annotated[float, Field(gt=0)] | None = None
    max_mdrr: Annotated[Ceiling, Field(gt=1)] = 10.0
    max_ease: Annotated[Ceiling, Field(gt=0)] = 0.25


class AnalysisSettings(Settings):
    design: str
    # Whether it alone answers for its estimand, with the others as sensitivity analyses.
    primary: bool = False
    washout_days: Days = 365
    min_age: Age | None = None
    max_age: Age | None = None
    sex: Sex | None = None
    study_start: Date | None = None
    study_end: Date | None = None
    # Whether to keep to the question's nesting cohort, where it names one.
    nested: bool = True
    covariates: CovariateSettings = CovariateSettings()
    label: Label | None = None
    """Text to show beside its name. It is no part of the protocol hash."""
    id: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """A number for its rows of the results, as analysis_id. It is no part of the hash."""
    # The reader fills it up from the study's table, so that it stands alone.
    diagnostics: DiagnosticThresholds | None = None
    """Limits for this analysis, over those of the study's [diagnostics]."""

    @model_validator(mode="after")
    def _ranges_are_in_order(self) -> Self:
        require_order(self)
        return self

    @property
    def supplied_columns(self) -> tuple[str, ...]:
        """The columns of plain tables that hold the user's own scores or weights."""
        return ()

    @property
    def forced_names(self) -> list[str]:
        """The covariates that must be in a model."""
        return []

    @property
    def reads_age(self) -> bool:
        """Whether everybody's age is needed, and not only to restrict the people."""
        return False

    @property
    def reads_sex(self) -> bool:
        return False

    @property
    def shared_population(self) -> dict[str, Any] | None:
        """What comparisons must agree on to share covariates and rate models; None if none do."""
        return None

    @property
    def first_day(self) -> int:
        return -MAX_DAYS * 100 if self.study_start is None else (self.study_start - EPOCH).days

    @property
    def last_day(self) -> int:
        return MAX_DAYS * 100 if self.study_end is None else (self.study_end - EPOCH).days

    # These three name steps of attrition.
    def describe_ages(self) -> str:
        return between(vars(self), "min_age", "max_age", "aged")

    def describe_dates(self) -> str:
        return between(vars(self), "study_start", "study_end", "dated")

    def describe_restrictions(self) -> list[str]:
        parts = [self.sex, self.describe_ages(), self.describe_dates()]
        return [f"observed for {self.washout_days:,} days before", *filter(None, parts)]


def require_order(settings: Settings) -> None:
    for low, high in (("min_age", "max_age"), ("study_start", "study_end")):
        first, last = getattr(settings, low), getattr(settings, high)
        if first is not None and last is not None and first > last:
            raise ValueError(f"{low} ({first}) is after {high} ({last}); swap them")


def between(settings: Mapping[str, Any], low: str, high: str, lead: str, unit: str = "") -> str:
    sides = {"from": settings.get(low), "up to": settings.get(high)}
    ends = [f"{side} {end}" for side, end in sides.items() if end is not None]
    return f"{lead} {' '.join(ends)}{unit}" if ends else ""

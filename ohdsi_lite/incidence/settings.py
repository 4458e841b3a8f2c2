"""An `[incidence.*]` table: each target, for each outcome, over each time at risk."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.designs.settings import Age, Moment, MomentText, between
from ohdsi_lite.io.settings import Date, Days, Name, Settings, suggest
from ohdsi_lite.report.formats import counted, listing

MAX_TABLES = 1_000
MAX_LISTED = 10_000
MAX_COMBINATIONS = 200_000
_NAMED = 6  # cohorts in a sentence; more are counted

Id = Annotated[int, Field(ge=0, lt=2**53)]
Caption = Annotated[str, Field(min_length=1, max_length=5_000)]


class _OfCohort(Settings):
    cohort: Name
    """The name of a cohort. The name alone may stand for this table."""
    label: Caption | None = None
    """What the results call it. By default, the cohort's own label."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"cohort": given} if isinstance(given, str) else given

    @property
    def shown(self) -> str:
        return self.label or self.cohort


class CountedOutcome(_OfCohort):
    clean_window_days: Days = 0
    """After an outcome has ended, a person is not at risk for this many days."""
    exclude: Name | None = None
    """A cohort during whose entries a person is not at risk."""
    id: Id | None = None
    """Its outcome_id in the results. By default outcomes are numbered from 1."""

    def describe(self) -> str:
        rules = [f"clean window {counted(self.clean_window_days, 'day')}"]
        rules = rules * (self.clean_window_days > 0)
        rules += [f"not during {self.exclude}"] * bool(self.exclude)
        return f"{self.shown} ({', '.join(rules)})" if rules else self.shown


class CohortSubgroup(_OfCohort):
    id: Annotated[Id, Field(ge=1)] | None = None
    """Its subgroup_id in the results, where 0 is everyone. By default they are numbered from 1."""


class IncidenceWindow(Settings):
    start: MomentText = "cohort_start"
    """The first day at risk, such as "cohort_start + 1"."""
    end: MomentText = "cohort_end"
    """The last day at risk, unless observation ends first."""
    id: Id | None = None
    """Its tar_id in the results. By default times at risk are numbered from 1."""

    @property
    def is_empty(self) -> bool:
        start, end = Moment.parse(self.start), Moment.parse(self.end)
        may_lie_apart = start.anchor != end.anchor and (start.anchor, end.anchor) != (
            "end",
            "start",
        )
        return start.days > end.days and not may_lie_apart

    def describe(self) -> str:
        return f"{self.start} to {self.end}".replace("_", " ")


def _one_or_several(given: Any) -> Any:
    flat = isinstance(given, list) and given and not any(isinstance(x, list) for x in given)
    return [given] if flat else given


def _rising(ages: list[int]) -> list[int]:
    if any(later <= earlier for earlier, later in pairwise(ages)):
        raise ValueError("list each age once, the lowest first")
    return ages


Breaks = Annotated[list[Age], Field(min_length=1), AfterValidator(_rising)]


class IncidenceSettings(Settings):
    targets: list[Name] = Field(min_length=1, max_length=MAX_LISTED)
    """The cohorts whose people are at risk."""
    outcomes: list[CountedOutcome] = Field(min_length=1, max_length=MAX_LISTED)
    """The cohorts whose entries are cases: names, or tables with a clean window."""
    times_at_risk: list[IncidenceWindow] = Field(
        default_factory=lambda: [IncidenceWindow()], min_length=1, max_length=100
    )
    """Each gives rates of its own. By default, from the start of an entry to its end."""
    subgroups: list[CohortSubgroup] = Field(default=[], max_length=100)
    """Cohorts. Each gives rates for the times at risk that start during one of its entries."""
    strata: list[Literal["age", "sex", "year"]] = Field(default=[])
    """Give rates by these too, alone and in every combination."""
    age_breaks: Annotated[list[Breaks], BeforeValidator(_one_or_several)] = Field(
        default=[], max_length=20
    )
    """The ages at which a new group starts, or several such lists. By default, every ten years."""
    study_start: Date | None = None
    """Leave out times at risk that start before this day."""
    study_end: Date | None = None
    """Leave out times at risk that start after this day, and end the others on it."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.study_start and self.study_end and self.study_start > self.study_end:
            raise ValueError("study_start is after study_end; swap them")
        if self.age_breaks and "age" not in self.strata:
            raise ValueError('age_breaks takes strata = ["age"]. Add it, or remove them')
        for key in ("targets", "outcomes", "times_at_risk", "subgroups", "strata"):
            if len(set(listed := getattr(self, key))) < len(listed):
                raise ValueError(f"{key} has the same entry twice. Keep one")
        return self

    @property
    def age_sets(self) -> list[list[int]]:
        return (self.age_breaks or [list(range(10, 100, 10))]) if "age" in self.strata else []

    @property
    def combinations(self) -> int:
        crossed = len(self.targets) * len(self.outcomes) * len(self.times_at_risk)
        return crossed * (1 + len(self.subgroups))

    def cohort_names(self) -> list[str]:
        of_outcomes = [name for o in self.outcomes for name in (o.cohort, o.exclude) if name]
        return [*self.targets, *of_outcomes, *(each.cohort for each in self.subgroups)]

    def describe(self) -> str:
        outcomes = _some([each.describe() for each in self.outcomes], "outcome")
        windows = listing(f"from {each.describe()}" for each in self.times_at_risk)
        text = f"Incidence of {outcomes} in {_some(self.targets, 'cohort')}, {windows}."
        if dates := between(vars(self), "study_start", "study_end", "Only time"):
            text += f" {dates} counts."
        if self.subgroups:
            text += f" Also within {_some([each.shown for each in self.subgroups], 'subgroup')}."
        if self.strata:
            text += f" Also by {listing(self.strata)} at the start of time at risk."
        if self.age_sets:
            breaks = "; and at ".join(listing(map(str, ages)) for ages in self.age_sets)
            text += f" Age groups start at {breaks}."
        return text


def _some(names: list[str], kind: str) -> str:
    return listing(names) if len(names) <= _NAMED else counted(len(names), kind)


def incidence_faults(
    tables: Mapping[str, IncidenceSettings],
    names: list[str],
    definitions: Mapping[str, CohortDefinition],
) -> Iterator[str]:
    """`names` are all the file's cohorts, and `definitions` the sound ones."""
    known = set(names)
    for table, asked in tables.items():
        for name in dict.fromkeys(asked.cohort_names()):
            if name not in known:
                yield f"incidence.{table}: there is no cohort {name!r}. {suggest(name, names)}"
        days = [n for n in asked.targets if n in definitions and not definitions[n].has_duration]
        if days and any("end" not in each.model_fields_set for each in asked.times_at_risk):
            yield (
                f"incidence.{table}.times_at_risk: {days[0]} ends on the day that it starts, so "
                'say how long people are at risk: [{ end = "cohort_start + 365" }].'
            )
    for key in ("outcomes", "times_at_risk", "subgroups"):
        distinct = {each for asked in tables.values() for each in getattr(asked, key)}
        for number, times in Counter(each.id for each in distinct).items():
            if number is not None and times > 1:
                yield f"incidence: {times} different {key} have the id {number}. Change one."
    if (total := sum(asked.combinations for asked in tables.values())) > MAX_COMBINATIONS:
        yield (
            f"incidence: it asks for {total:,} combinations of target, outcome, time at risk and "
            f"subgroup, which is over the limit of {MAX_COMBINATIONS:,}. Split the study."
        )


def incidence_notices(tables: Mapping[str, IncidenceSettings]) -> list[str]:
    return [
        f"The time at risk from {window.describe()} of incidence.{name} ends before it starts, "
        "so nobody is at risk in it."
        for name, asked in tables.items()
        for window in asked.times_at_risk
        if window.is_empty
    ]

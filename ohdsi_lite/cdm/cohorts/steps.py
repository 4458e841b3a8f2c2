"""The steps by which a subset keeps some of another cohort's entries."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ohdsi_lite.cdm.schema import SEX_CONCEPTS
from ohdsi_lite.io.settings import Date, Name, Settings

MAX_STEPS = 50
MAX_WINDOWS = 10
MAX_OFFSET = 10_000_000

_Count = Annotated[int, Field(ge=0, le=MAX_OFFSET)]
_Offset = Annotated[int, Field(ge=-MAX_OFFSET, le=MAX_OFFSET)]
# 0 stands for "not recorded".
_Concepts = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]
_Names = Annotated[list[Name], Field(min_length=1)]


class SubsetWindow(Settings):
    other: Literal["start", "end"] = "start"
    """Which date of the other cohort's entry is tested."""
    since: Literal["start", "end"] = "start"
    """Which date of this entry is day 0."""
    first_day: _Offset | None = None
    """The earliest day on which the other date may fall. By default there is none."""
    last_day: _Offset | None = None
    """The latest day on which the other date may fall. By default there is none."""
    negate: bool = False
    """true asks that the other date fall outside these days."""

    def describe(self) -> str:
        first, last = self.first_day, self.last_day
        if first is not None and last is not None:
            days = f"on days {first:,} to {last:,}"
        elif first is not None:
            days = f"on or after day {first:,}"
        else:
            days = "on any day" if last is None else f"on or before day {last:,}"
        verb = f"does not {self.other}" if self.negate else f"{self.other}s"
        return f"{verb} {days} from this entry's {self.since}"


class SubsetStep(Settings):
    entry: Literal["first", "last"] | None = None
    """Keep only each person's first or last entry. It needs a step of its own."""
    min_age: _Count | None = None
    """The lowest age: the year of the entry less the year of birth."""
    max_age: _Count | None = None
    """The highest age: the year of the entry less the year of birth."""
    sex: _Concepts | None = None
    """Keep to "female", "male", or a list of gender concept ids."""
    race: _Concepts | None = None
    """Race concept ids, without descendants."""
    ethnicity: _Concepts | None = None
    """Ethnicity concept ids, without descendants."""
    observed_days_before: _Count = 0
    """Days of the observation period needed before the entry's start."""
    observed_days_after: _Count = 0
    """Days of the observation period needed after the entry's start."""
    start_from: Date | None = None
    """The first date on which an entry may start."""
    start_to: Date | None = None
    """The last date on which an entry may start."""
    min_duration_days: _Count = 0
    """The least that an entry's end less its start may be."""
    in_any: _Names | None = None
    """The person must have an entry in one of these cohorts that meets all the windows."""
    in_all: _Names | None = None
    """The person must have, in each of these cohorts, an entry that meets all the windows."""
    windows: list[SubsetWindow] = Field(default=[], max_length=MAX_WINDOWS)
    """When the entry in the other cohort must be. Without any, every entry will do."""
    negate: bool = False
    """true keeps the entries that in_any or in_all would drop."""

    @model_validator(mode="before")
    @classmethod
    def _sex_by_name(cls, table: Any) -> Any:
        if not isinstance(table, dict) or not isinstance(sex := table.get("sex"), str):
            return table
        if sex not in SEX_CONCEPTS:
            raise ValueError('write sex as "female", "male", or a list of concept ids')
        return table | {"sex": [SEX_CONCEPTS[sex]]}

    @model_validator(mode="after")
    def _is_plain(self) -> Self:
        if self.entry and len(self.model_dump(exclude_defaults=True)) > 1:
            raise ValueError("give entry a step of its own, before or after the tests")
        if self.in_any and self.in_all:
            raise ValueError("give in_any and in_all a step each")
        if (self.windows or self.negate) and not self.others:
            raise ValueError("windows and negate go with in_any or in_all. Name the cohorts")
        ranges: list[tuple[str, Any, str, Any]] = [
            ("min_age", self.min_age, "max_age", self.max_age),
            ("start_from", self.start_from, "start_to", self.start_to),
            *(("first_day", each.first_day, "last_day", each.last_day) for each in self.windows),
        ]
        for low_key, low, high_key, high in ranges:
            if low is not None and high is not None and low > high:
                raise ValueError(f"{low_key} must not be after {high_key}")
        return self

    @property
    def others(self) -> list[str]:
        return list(dict.fromkeys(self.in_any or self.in_all or ()))

    def describe(self, shown: Mapping[str, str]) -> str:
        """A clause. `shown` has the text for each cohort's name."""
        if self.entry:
            return f"each person's {self.entry} entry"
        return ", ".join(filter(None, self._tests(shown))) or "every entry"

    def _tests(self, shown: Mapping[str, str]) -> Iterator[str]:
        if ages := _range(self.min_age, self.max_age):
            yield f"aged {ages} in the year of entry"
        words = {concept: word for word, concept in SEX_CONCEPTS.items()}
        for key in ("sex", "race", "ethnicity"):
            if ids := getattr(self, key):
                yield f"of {key} {either([words.get(each, f'concept {each}') for each in ids])}"
        if self.observed_days_before or self.observed_days_after:
            before, after = self.observed_days_before, self.observed_days_after
            yield f"observed for {before:,} days before and {after:,} after"
        if dates := _range(self.start_from, self.start_to):
            yield f"starting {dates}"
        if self.min_duration_days:
            yield f"ending at least {self.min_duration_days:,} days after the start"
        if names := [shown[name] for name in self.others]:
            every = self.in_all and len(names) > 1
            which = f"each of {' and '.join(names)}" if every else either(names)
            when = " and ".join(window.describe() for window in self.windows)
            yield f"with{'out' * self.negate} an entry in {which}" + f" that {when}" * bool(when)


def _range(low: object, high: object) -> str:
    if low is not None and high is not None:
        return f"from {low} to {high}"
    if low is not None:
        return f"from {low}"
    return "" if high is None else f"up to {high}"


def either(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]

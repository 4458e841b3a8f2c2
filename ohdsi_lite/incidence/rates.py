"""A study's tables of incidence, from its cohorts."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache
from itertools import count, product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ohdsi_lite.core import Cohort, Integers
from ohdsi_lite.designs.settings import DAYS_A_YEAR, EPOCH, SEX_CONCEPTS, Moment
from ohdsi_lite.incidence.arithmetic import (
    COUNTS,
    EVERY,
    Occurrences,
    Strata,
    Stretches,
    binomial_limits,
    count_incidence,
    poisson_limits,
    windows_at_risk,
)
from ohdsi_lite.incidence.settings import (
    CohortSubgroup,
    CountedOutcome,
    IncidenceSettings,
    IncidenceWindow,
)
from ohdsi_lite.stats.events import FOREVER
from ohdsi_lite.store.tables import Record, Tables

if TYPE_CHECKING:  # it loads the lasso, which views of the rates do without
    from ohdsi_lite.designs.inputs import StudyData

COMPUTED, BLINDED = "computed", "blinded"
# With the table's name, these say which row of `incidence_definition` a rate is of.
IDS = ["ref_id", "target_cohort_definition_id", "tar_id", "subgroup_id", "outcome_id"]
STRATA = ["age_group_id", "gender_id", "start_year"]
_SEXES = {concept: name.upper() for name, concept in SEX_CONCEPTS.items()}

# Whether a rate may not be computed yet, from the cohorts that it reads.
Hidden = Callable[[list[Cohort]], bool]


def incidence_tables(
    asked: Mapping[str, IncidenceSettings],
    cohorts: Mapping[str, Cohort],
    data: "StudyData",
    is_hidden: Hidden = lambda _: False,
    advance: Callable[[int], object] = lambda _: None,
) -> Tables:
    """`advance` is told of each target that is done."""
    counter, ids = _Counter(cohorts, data), _Ids(asked.values())
    definitions: list[Record] = []
    blocks: list[Integers] = []
    for name, settings in asked.items():
        for target in settings.targets:
            for window, group in product(settings.times_at_risk, [None, *settings.subgroups]):
                counted: dict[int, CountedOutcome] = {}
                for outcome in settings.outcomes:
                    read = [target, group and group.cohort, outcome.cohort, outcome.exclude]
                    if not (hidden := is_hidden([cohorts[each] for each in read if each])):
                        counted[len(definitions)] = outcome
                    row = ids.describe(settings, cohorts, target, window, group, outcome)
                    status = BLINDED if hidden else COMPUTED
                    definitions.append({"incidence": name, **row, "status": status})
                if counted:
                    blocks += counter.rows(settings, target, window, group, counted)
            advance(1)
    defined = pd.DataFrame(definitions)
    designs = {ids.design(settings): settings for settings in asked.values()}
    ages = [
        {"ref_id": ref_id} | group
        for ref_id, settings in designs.items()
        for group in _age_groups(settings.age_sets)
    ]
    return {
        "incidence_definition": defined,
        "incidence_age_group": pd.DataFrame(ages),
        "incidence": with_rates(_summary(defined, blocks)),
    }


def with_rates(rows: pd.DataFrame, slack: int = 0) -> pd.DataFrame:
    """For each 100 people and 100 years. Limits allow for cases that are off by `slack`."""
    cases, events, people, days = (
        rows[name].to_numpy(float, na_value=np.nan)
        for name in ("person_outcomes", "outcomes", "persons_at_risk", "person_days")
    )
    proportion, rate = np.full((2, 3, len(rows)), np.nan)
    known = (people > 0) & (cases >= 0)
    k, n = cases[known], people[known]
    lower, upper = binomial_limits(np.maximum(k - slack, 0), n)
    upper = binomial_limits(np.minimum(k + slack, n), n)[1] if slack else upper
    proportion[:, known] = 100 * np.array([k / n, lower, upper])
    known = (days > 0) & (events >= 0)
    k, years = events[known], days[known] / DAYS_A_YEAR
    lower, upper = poisson_limits(np.maximum(k - slack, 0))
    upper = poisson_limits(k + slack)[1] if slack else upper
    rate[:, known] = 100 * np.array([k, lower, upper]) / years
    names = ["incidence_proportion_p100p", "proportion_lb", "proportion_ub"]
    names += ["incidence_rate_p100py", "rate_lb", "rate_ub"]
    return rows.assign(**dict(zip(names, [*proportion, *rate], strict=True)))


def _summary(defined: pd.DataFrame, blocks: list[Integers]) -> pd.DataFrame:
    """A block's columns are the row of `defined`, the `STRATA` and the `COUNTS`."""
    whole = np.concatenate([np.empty((0, 1 + len(STRATA) + len(COUNTS)), np.int64), *blocks])
    rows = defined[["incidence", *IDS]].take(whole[:, 0]).reset_index(drop=True)
    for place, name in enumerate([*STRATA, *COUNTS], 1):
        column = whole[:, place]
        rows[name] = pd.arrays.IntegerArray(column.copy(), column == EVERY)
    place, sexes = pd.factorize(rows.gender_id)  # a missing one has the last place
    names = np.array([*(_SEXES.get(sex, f"Concept {sex}") for sex in sexes), None], object)
    return rows.assign(gender_name=names[place])


def _age_groups(sets: list[list[int]]) -> Iterator[Record]:
    """As in CohortIncidence, `max_age` is the first age that is not in the group."""
    number = count(1)
    for ages in sets:
        for low, high in zip([None, *ages], [*ages, None], strict=True):
            name = f"<{high}" if low is None else f">={low}" if high is None else None
            yield {
                "age_group_id": next(number),
                "age_group_name": name or f"{low} - {(high or 0) - 1}",
                "min_age": low,
                "max_age": high,
            }


def _years(days: Integers) -> Integers:
    return days.astype("datetime64[D]").astype("datetime64[Y]").astype(np.int64) + EPOCH.year


class _Counter:
    def __init__(self, cohorts: Mapping[str, Cohort], data: "StudyData") -> None:
        self._cohorts, self._data = cohorts, data
        self._occurrences, self._covered = cache(self._find_occurrences), cache(self._find_covered)
        self._sex, self._born = np.zeros((2, data.person_ids.size), np.int64)
        self._sex[data.periods.person] = data.periods.gender_concept_id
        self._born[data.periods.person] = _years(data.periods.birth_day.to_numpy())
        self._periods = Stretches.merged(*_spans(data.periods))

    def rows(
        self,
        settings: IncidenceSettings,
        target: str,
        window: IncidenceWindow,
        group: CohortSubgroup | None,
        outcomes: Mapping[int, CountedOutcome],
    ) -> Iterator[Integers]:
        """For each outcome, a block of rows that start with its key in `outcomes`."""
        days = settings.study_start, settings.study_end
        first, last = (None if day is None else (day - EPOCH).days for day in days)
        windows = self._windows(target, window).between(
            -FOREVER if first is None else first, FOREVER if last is None else last
        )
        if group:
            windows = windows[self._covered(group.cohort).covers(windows.first)]
        person, year = windows.person, _years(windows.start_day)
        age, ages, number = year - self._born[person], [], 1
        for breaks in settings.age_sets:
            ages.append(number + np.searchsorted(breaks, age, side="right"))
            number += len(breaks) + 1
        sexes, years = ([self._sex[person]], "sex"), ([year], "year")
        others = [levels * (factor in settings.strata) for levels, factor in (sexes, years)]
        strata = Strata.of(person.size, [ages, *others])
        counts = count_incidence(windows, strata, [*map(self._occurrences, outcomes.values())])
        for key, own in zip(outcomes, counts, strict=True):
            yield np.column_stack([np.full(len(own), key), strata.levels, own])

    def _windows(self, target: str, window: IncidenceWindow) -> Stretches:
        person, start, end = self._entries(target)
        observed = self._periods.holding(person, start)
        first, last = (Moment.parse(text).of(start, end) for text in (window.start, window.end))
        return windows_at_risk(person, first, last, observed)

    def _entries(self, name: str) -> list[Integers]:
        return _spans(self._data.entries(self._cohorts[name]))

    def _find_covered(self, name: str) -> Stretches:
        return Stretches.merged(*self._entries(name))

    def _find_occurrences(self, outcome: CountedOutcome) -> Occurrences:
        excluded = self._entries(outcome.exclude) if outcome.exclude else []
        return Occurrences.of(self._entries(outcome.cohort), outcome.clean_window_days, excluded)


def _spans(rows: pd.DataFrame) -> list[Integers]:
    return [rows[column].to_numpy(np.int64) for column in ("person", "start_day", "end_day")]


class _Ids:
    """What has no id of its own is numbered in the order of the file, alike in all its tables."""

    def __init__(self, tables: Iterable[IncidenceSettings]) -> None:
        self._designs: dict[Hashable, int] = {}
        self._of: dict[Any, int] = {}
        tables = list(tables)
        for key in ("outcomes", "times_at_risk", "subgroups"):
            listed = dict.fromkeys(each for table in tables for each in getattr(table, key))
            taken = {each.id for each in listed}
            free = (number for number in count(1) if number not in taken)
            self._of |= {each: next(free) if each.id is None else each.id for each in listed}

    def design(self, settings: IncidenceSettings) -> int:
        """CohortIncidence has one study window and one set of strata for each `ref_id`."""
        strata = frozenset(settings.strata), str(settings.age_sets)
        key = strata, settings.study_start, settings.study_end
        return self._designs.setdefault(key, len(self._designs) + 1)

    def describe(
        self,
        settings: IncidenceSettings,
        cohorts: Mapping[str, Cohort],
        target: str,
        window: IncidenceWindow,
        group: CohortSubgroup | None,
        outcome: CountedOutcome,
    ) -> Record:
        start, end = Moment.parse(window.start), Moment.parse(window.end)
        return {
            "ref_id": self.design(settings),
            "target_cohort_definition_id": cohorts[target].id,
            "target": target,
            "target_name": cohorts[target].label,
            "tar_id": self._of[window],
            "time_at_risk": window.describe(),
            "tar_start_with": start.anchor,
            "tar_start_offset": start.days,
            "tar_end_with": end.anchor,
            "tar_end_offset": end.days,
            "subgroup_id": self._of[group] if group else 0,
            "subgroup_name": (group.label or cohorts[group.cohort].label) if group else "All",
            "outcome_id": self._of[outcome],
            "outcome": outcome.cohort,
            "outcome_name": outcome.label or cohorts[outcome.cohort].label,
            "outcome_cohort_definition_id": cohorts[outcome.cohort].id,
            "clean_window": outcome.clean_window_days,
            "excluded_cohort": outcome.exclude,
            "excluded_cohort_definition_id": cohorts[outcome.exclude].id if outcome.exclude else 0,
        }

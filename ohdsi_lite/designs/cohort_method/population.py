"""Who enters the comparison, and when they are at risk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.core import ARM_NAMES, Exposure, Flags, Integers
from ohdsi_lite.designs.cohort_method import ENDINGS
from ohdsi_lite.designs.cohort_method.settings import (
    IN_BOTH_COHORTS,
    CohortMethodSettings,
    SecondPass,
)
from ohdsi_lite.designs.inputs import StudyData, span_covering
from ohdsi_lite.designs.settings import DAYS_A_YEAR, SEX_CONCEPTS, Moment
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.stats.events import count_people, counted_from, moments
from ohdsi_lite.store.tables import Record

_COMMON_PERIOD = "While both exposures were in use"
_DAYS = ("index_day", "first_index_day", "observed_from", "risk_start", "risk_end", "death_day")


def head_count(description: str, person: Integers, treated: Flags) -> Record:
    """A row of the attrition table. `person` is sorted."""
    row: Record = {"description": description}
    is_once = count_people(person) == person.size
    for arm, own in zip(ARM_NAMES, (treated, ~treated), strict=True):
        entries = np.count_nonzero(own)
        row[f"{arm}_subjects"] = entries if is_once else count_people(person.compress(own))
        row[f"{arm}_entries"] = entries
    return row


@dataclass(frozen=True)
class Population:
    """Cohort entries before any outcome is looked at, by person and index day."""

    person: Integers
    treated: Flags
    index_day: Integers
    # The year of the index day less that of birth, as HADES counts it.
    age: Integers
    # The person's first day 0 in either cohort, even if that entry is not in the population.
    first_index_day: Integers
    observed_from: Integers
    risk_start: Integers
    risk_end: Integers
    death_day: Integers
    # Why the time at risk ends, unless by death, as a place in `ENDINGS`.
    ending: Integers
    # The entries that the second pass leaves. The others count only before adjustment.
    studied: Flags
    attrition: list[Record]

    @property
    def days_at_risk(self) -> Integers:
        return self.risk_end - self.risk_start + 1

    def counted_from(self, origin: Integers) -> "Population":
        """With no calendar date: each row's days count from its `origin`."""
        days: dict[str, Any] = {name: counted_from(getattr(self, name), origin) for name in _DAYS}
        return replace(self, **days)

    def at_risk(self, settings: CohortMethodSettings) -> Flags:
        return self.studied & (self.days_at_risk >= settings.time_at_risk.min_days)

    def head_count(self, description: str, rows: Flags | Integers) -> Record:
        return head_count(description, self.person[rows], self.treated[rows])

    def time_before(self, settings: CohortMethodSettings) -> tuple[Integers, Integers, Integers]:
        """Where an outcome is prior: before the time at risk."""
        first = self.index_day - settings.prior_outcome_days + 1
        if not settings.prior_outcomes_before_observation:
            first = np.maximum(self.observed_from, first)
        return self.person, first, self.risk_start - 1


def build_population(
    data: StudyData, settings: CohortMethodSettings, exposure: Exposure
) -> Population:
    arms = [data.entries(arm).assign(treated=arm == exposure.target) for arm in exposure.arms]
    rows = pd.concat(arms).sort_values(["person", "start_day", "treated"], ignore_index=True)
    rows = rows.astype({"start_day": np.int64, "end_day": np.int64})
    periods = data.periods_covering(rows.person.to_numpy(), rows.start_day.to_numpy())
    rows = rows.join(periods.rename(columns={"start_day": "from_day", "end_day": "to_day"}))
    rows["first_day"] = rows.start_day.groupby(rows.person).transform("min")
    attrition: list[Record] = []

    def keep(description: str, kept: pd.DataFrame) -> pd.DataFrame:
        attrition.append(head_count(description, kept.person.to_numpy(), kept.treated.to_numpy()))
        return kept

    rows = keep("In the cohort", rows)
    if settings.in_both_cohorts != "keep_all":
        rule = settings.in_both_cohorts
        rows = keep(IN_BOTH_COHORTS[rule], _one_arm_each(rows, rule))
    if settings.first_exposure_only:
        rows = keep("First exposure only", rows.drop_duplicates(["person", "treated"]))
    for description, eligible in _restrictions(rows, arms, settings):
        rows = keep(description, rows[eligible[rows.index]])
    if exposure.nesting:
        spans = data.nesting_spans(exposure.nesting)
        inside = span_covering(spans, rows.person.to_numpy(), rows.start_day.to_numpy()) >= 0
        rows = keep(f"In {exposure.nesting.label}", rows[inside])
    if most := settings.max_entries:
        drawn = _sampled(rows, most, comparison_seed(data, exposure))
        rows = keep(f"A sample of at most {most:,} entries", drawn)
    left = rows
    for description, step in _second_pass(settings.second_pass):
        left = keep(f"{description}, of the entries left", step(left))
    studied = rows.index.isin(left.index)

    window, index_day = settings.time_at_risk, rows.start_day.to_numpy()
    ends = (np.minimum(rows[key].to_numpy(), settings.last_day) for key in ("end_day", "to_day"))
    start, end = window.within(index_day, *ends)
    is_full = Moment.parse(window.end).anchor == "start"
    observed_from, planned = rows.from_day.to_numpy(), end
    start = np.maximum(start, observed_from)
    end = np.minimum(np.minimum(end, start + window.max_days), rows.to_day.to_numpy())
    person, end = rows.person.to_numpy(), np.minimum(end, settings.last_day)
    uncut = end.copy()
    if settings.cut_overlaps:
        windows = (each[studied] for each in (person, index_day, start, end))
        end[studied] = _cut_overlaps(*windows, by_date=settings.next_window == "by_date")
    reasons = {
        "window": (end == start + window.max_days) | (is_full & (end == planned)),
        "observation": end == rows.to_day.to_numpy(),
        "study": end == settings.last_day,
        "reentry": end < uncut,
        "exposure": np.ones(end.size, bool),
    }
    years = np.array([index_day, rows.birth_day]).astype("datetime64[D]").astype("datetime64[Y]")
    return Population(
        person=person,
        treated=rows.treated.to_numpy(),
        index_day=index_day,
        age=(years[0] - years[1]).astype(np.int32),
        first_index_day=rows.first_day.to_numpy(),
        observed_from=observed_from,
        risk_start=start,
        risk_end=np.maximum(end, start - 1),
        death_day=data.death_day[person],
        ending=np.argmax([reasons[why] for why in ENDINGS], axis=0).astype(np.int8),
        studied=studied,
        attrition=attrition,
    )


def comparison_seed(data: StudyData, exposure: Exposure) -> int:
    return seed_from(data.seed, [arm.identity for arm in exposure.arms])


def _sampled(rows: pd.DataFrame, most: int, seed: int) -> pd.DataFrame:
    shuffled = rows.iloc[np.random.default_rng(seed).permutation(len(rows))]
    return shuffled.groupby("treated").head(most).sort_index()


def _second_pass(rules: SecondPass) -> Iterator[tuple[str, Callable[[pd.DataFrame], pd.DataFrame]]]:
    """Each step sees only what the last one left, so the order matters."""
    if rules.first_exposure_only:
        yield "First exposure only", lambda rows: rows.drop_duplicates(["person", "treated"])
    if rules.common_period:
        yield (
            _COMMON_PERIOD,
            lambda rows: rows[_in_common_period(rows, [rows[rows.treated], rows[~rows.treated]])],
        )
    if rules.in_both_cohorts == "remove":
        yield "In one cohort only", lambda rows: _one_arm_each(rows, "remove")
    if rules.in_both_cohorts == "earliest":
        yield "Each person's earliest", _earliest
    if days := rules.washout_days:
        yield (
            f"Observed for {days:,} days before",
            lambda rows: rows[rows.start_day - rows.from_day >= days],
        )


def _earliest(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.drop_duplicates(["person", "start_day"], keep=False).drop_duplicates("person")


def _in_common_period(rows: pd.DataFrame, arms: list[pd.DataFrame]) -> pd.Series:
    first = max(arm.start_day.min() for arm in arms)
    last = min(arm.start_day.max() for arm in arms)
    return rows.start_day.between(first, last)


def _cut_overlaps(
    person: Integers, index_day: Integers, start: Integers, end: Integers, *, by_date: bool
) -> Integers:
    """The last days at risk, if a window stops when the person's next one starts."""
    rows = np.flatnonzero((end >= start) | (not by_date))
    order = start if by_date else start - index_day
    rows = rows[np.argsort(moments(person[rows], order[rows]), kind="stable")]
    same = person[rows[:-1]] == person[rows[1:]]
    earlier, later, cut = rows[:-1][same], rows[1:][same], end.copy()
    cut[earlier] = np.minimum(end[earlier], start[later] - 1)
    # Days that follow a start of both treatments at once belong to neither.
    tied = later[(index_day[earlier] == index_day[later]) & (start[earlier] == start[later])]
    cut[tied] = start[tied] - 1
    return cut


def _one_arm_each(rows: pd.DataFrame, rule: str) -> pd.DataFrame:
    """Entries that start before the person's first in the other arm. A tie drops both."""
    never = 2**31

    def first_start(in_arm: pd.Series) -> pd.Series:
        return rows.start_day.where(in_arm, never).groupby(rows.person).transform("min")

    other_start = first_start(~rows.treated).where(rows.treated, first_start(rows.treated))
    if rule == "remove":
        return rows[other_start == never]
    if rule == "truncate":
        rows = rows.assign(end_day=rows.end_day.where(rows.end_day <= other_start, other_start - 1))
    return rows[rows.start_day < other_start]


def _restrictions(
    rows: pd.DataFrame, arms: list[pd.DataFrame], settings: CohortMethodSettings
) -> list[tuple[str, pd.Series]]:
    washout = settings.washout_days
    steps = [(f"Observed for {washout:,} days before", rows.start_day - rows.from_day >= washout)]
    if settings.common_period:
        steps.append((_COMMON_PERIOD, _in_common_period(rows, arms)))
    if ages := settings.describe_ages():
        age = (rows.start_day - rows.birth_day) // DAYS_A_YEAR
        oldest = np.inf if settings.max_age is None else settings.max_age
        steps.append((ages.capitalize(), age.between(settings.min_age or 0, oldest)))
    if settings.sex:
        of_that_sex = rows.gender_concept_id == SEX_CONCEPTS[settings.sex]
        steps.append((settings.sex.capitalize(), of_that_sex))
    if dates := settings.describe_dates():
        in_study = rows.start_day.between(settings.first_day, settings.last_day)
        steps.append((dates.capitalize(), in_study))
    return steps

"""The people whom a study's risk model scores, with their predictors and follow-up."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.latest_values import latest_values
from ohdsi_lite.core import Cohort, Flags, Floats, Integers
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.designs.settings import SEX_CONCEPTS
from ohdsi_lite.store.tables import Record
from ohdsi_lite.study.predictions import PredictionSettings, PredictorSource

_SEXES = {SEX_CONCEPTS["female"]: 0.0, SEX_CONCEPTS["male"]: 1.0}  # places in a source's `values`
_EVER = 10**7  # days: more than all dates span


class Population:
    """`people` has person, day, days, event and died; `values` has their predictors."""

    def __init__(
        self, data: StudyData, cohorts: Mapping[str, Cohort], asked: PredictionSettings
    ) -> None:
        self._data, self._cohorts = data, cohorts
        self.attrition: list[Record] = []
        self.other_units: dict[str, pd.DataFrame] = {}  # of each measured predictor
        first = data.entries(cohorts[asked.cohort]).drop_duplicates("person")
        person, day = first.person.to_numpy(), first.start_day.to_numpy(np.int64)
        self.people = data.periods_covering(person, day).assign(person=person, day=day)
        self._keep(np.ones(len(first), bool), f"First entry into {asked.cohort}")
        self._keep(self.people.start_day <= self.people.day, "Under observation at entry")
        washed = self.people.day - self.people.start_day >= asked.washout_days
        self._keep(washed, f"At least {asked.washout_days:,} days of earlier observation")
        if asked.remove_prior_outcomes:
            self._keep(~self._had(asked.outcome, _EVER), f"No {asked.outcome} by the day of entry")
        self._keep(self.people.end_day > self.people.day, "At least a day of follow-up")
        self._follow(asked.outcome)
        self.eligible = len(self.people)

        found = pd.DataFrame(
            {name: self._read(name, source) for name, source in asked.predictors.items()},
            index=self.people.index,
        )
        for name, source in asked.predictors.items():
            coding = asked.model.predictors[name]
            if coding.log and not source.values:
                found[name] = found[name].where(coding.bounded(found[name].to_numpy()) > 0)
            known = found[name][self.people.index].notna()
            if source.fill is None and (source.kind in ("sex", "measurement") or coding.log):
                self._keep(known, f"A value of {name}")
        found = found.loc[self.people.index]
        self.filled = found.isna().sum().to_dict()
        self.values = pd.DataFrame(
            {name: _as_given(found[name], source) for name, source in asked.predictors.items()}
        )

    def _keep(self, kept: Flags | pd.Series, description: str) -> None:
        self.people = self.people[kept]
        step = {"step": len(self.attrition) + 1, "description": description}
        self.attrition.append(step | {"people": len(self.people)})

    def _beside_entry(self, cohort: str) -> pd.DataFrame:
        """The cohort's entries of these people, each with its person's day of entry."""
        entries = self._data.entries(self._cohorts[cohort])
        return entries.merge(self.people[["person", "day"]], on="person")

    def _had(self, cohort: str, days: int) -> Flags:
        rows = self._beside_entry(cohort)
        lasts = self._data.definitions[self._cohorts[cohort].id].has_duration
        last_day = rows.end_day if lasts else rows.start_day
        inside = (rows.start_day <= rows.day) & (last_day >= rows.day - days)
        return self.people.person.isin(rows.person[inside]).to_numpy()

    def _follow(self, outcome: str) -> None:
        """Observation ends at death, if not before. A death that is the outcome is an event."""
        rows, people = self._beside_entry(outcome), self.people
        next_day = people.person.map(
            rows[rows.start_day > rows.day].groupby("person").start_day.min()
        )
        event = next_day <= people.end_day
        days = (next_day.where(event, people.end_day) - people.day).astype(np.int64)
        died = ~event & (self._data.death_day[people.person.to_numpy()] <= people.end_day)
        self.people = people.assign(days=days, event=event, died=died)

    def _read(self, name: str, source: PredictorSource) -> Floats:
        people = self.people
        if source.kind == "age":
            years = _calendar(people.day.to_numpy()) - _calendar(people.birth_day.to_numpy())
            return np.maximum(years // 10_000, 0).astype(np.float64)
        if source.cohort is None:
            return people.gender_concept_id.map(_SEXES).to_numpy(np.float64)
        days = _EVER if source.lookback_days is None else source.lookback_days
        if source.between is None:
            return self._had(source.cohort, days).astype(np.float64)
        entries = pd.DataFrame(
            {
                "person_id": self._data.person_ids[people.person.to_numpy()],
                "first_day": people.day - days,
                "index_day": people.day,
            }
        )
        measured = self._data.definitions[self._cohorts[source.cohort].id]
        asked = (measured, source.between, source.units or [])
        found = self._data.cache.step(
            "latest values",
            (entries.to_numpy(), *asked),
            lambda: latest_values(self._data.cdm(), entries, *asked),
        )
        self.other_units[name] = found["other_units"]
        return found["latest"].value.to_numpy(np.float64)


def _calendar(days: Integers) -> Integers:
    """Days since 1970 as numbers like 20200131, whose differences count birthdays."""
    dates = days.astype(np.int64).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    return year * 10_000 + month * 100 + (dates - months).astype(np.int64)


def _as_given(found: pd.Series, source: PredictorSource) -> pd.Series:
    values = found.map(dict(enumerate(source.values))) if source.values else found
    return values.astype(object).where(found.notna(), source.fill).infer_objects()

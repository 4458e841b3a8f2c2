"""What designs may ask of the CDM. Costly answers are cached, so the CDM may stay closed."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition, CovariateSettings
from ohdsi_lite.cdm.covariates.extract import extract_covariates
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.core import Cohort, Exposure, Integers
from ohdsi_lite.designs.settings import Limits
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.stats import lasso
from ohdsi_lite.stats.events import Events, moments
from ohdsi_lite.store.cache import StepCache
from ohdsi_lite.store.tables import Tables

Value = TypeVar("Value")

# Two, since threads can be at work on the last analysis of one exposure and the first of the next.
_REMEMBERED = 2

# Stands in for the period of a day on which a person was not observed: it covers no day.
_UNOBSERVED = {"start_day": 2**30, "end_day": -(2**30), "birth_day": 0, "gender_concept_id": 0}


def span_covering(spans: pd.DataFrame, person: Integers, day: Integers) -> Integers:
    """For each person and day, the row of the span that covers it, or -1.

    `spans` has the columns person, start_day and end_day; it is sorted, and none overlap.
    """
    owner, wanted = spans.person.to_numpy(), moments(person, day)
    row = np.searchsorted(moments(owner, spans.start_day.to_numpy()), wanted, side="right") - 1
    row[np.append(moments(owner, spans.end_day.to_numpy()), -1)[row] < wanted] = -1
    return row


class StudyData:
    """People are numbered from 0 in the order of their ids, and dates are days since 1970."""

    def __init__(
        self,
        cohorts: Tables,
        definitions: Mapping[int, CohortDefinition],
        *,
        cdm: Callable[[], Cdm],
        cache: StepCache,
        limits: Limits,
        seed: int,
        progress: Progress,
    ) -> None:
        self.cdm, self.cache, self.limits = cdm, cache, limits
        self.seed, self.progress, self.definitions = seed, progress, definitions
        entries, periods = cohorts["cohort"], cohorts["observation"]
        self.person_ids = np.union1d(entries.subject_id, periods.person_id)
        entries = entries.assign(person=np.searchsorted(self.person_ids, entries.subject_id))
        self._entries = entries.sort_values(["cohort_definition_id", "person", "start_day"])
        periods = periods.assign(person=np.searchsorted(self.person_ids, periods.person_id))
        self.periods = periods.sort_values(["person", "start_day"], ignore_index=True)
        # For each person. Those with no recorded death have a day after every other.
        self.death_day = np.full(self.person_ids.size, 2**30, np.int32)
        if (deaths := cohorts.get("death")) is not None:
            deaths = deaths[deaths.person_id.isin(self.person_ids)]
            self.death_day[np.searchsorted(self.person_ids, deaths.person_id)] = deaths.death_day
        self._remembered: dict[str, dict[str, Any]] = {}
        self._lock = threading.RLock()

    def entries(self, cohort: Cohort) -> pd.DataFrame:
        """Columns person, start_day and end_day, in that order of rows."""
        ids = self._entries.cohort_definition_id.to_numpy()
        first, last = np.searchsorted(ids, [cohort.id, cohort.id + 1])
        return self._entries.iloc[first:last][["person", "start_day", "end_day"]]

    def events(self, cohort: Cohort) -> Events:
        entries = self.entries(cohort)
        return Events.of(entries.person.to_numpy(), entries.start_day.to_numpy())

    def dated(self, events: Events) -> pd.DataFrame:
        """The events with the CDM's person ids, and dates."""
        dates = events.day.astype("datetime64[D]")
        return pd.DataFrame({"subject_id": self.person_ids[events.person], "event_date": dates})

    def periods_covering(self, person: Integers, day: Integers) -> pd.DataFrame:
        """For each person and day, the observation period with its birth day and sex."""
        row = span_covering(self.periods, person, day)
        return pd.DataFrame(
            {key: np.append(self.periods[key], none)[row] for key, none in _UNOBSERVED.items()}
        )

    def nesting_spans(self, cohort: Cohort) -> pd.DataFrame:
        """When people are in a nesting cohort. A diagnosis holds from its first record onwards."""
        entries = self.entries(cohort)
        if self.definitions[cohort.id].has_duration:
            return entries
        return entries.drop_duplicates("person").assign(end_day=2**30)

    def remember(self, kind: str, key: str, compute: Callable[[], Value]) -> Value:
        """Keep the latest values of each kind in memory: the next analysis often wants them.

        One thread at a time is in here, so this is also where the CDM may be read.
        """
        with self._lock:
            kept = self._remembered.setdefault(kind, {})
            if key not in kept:
                if len(kept) == _REMEMBERED:
                    del kept[next(iter(kept))]
                kept[key] = compute()
            return kept[key]


class Baseline:
    """The covariates of people on their index days, without the study's own exposures.

    Models are fitted to the rows `modelled`. Nothing is extracted until it is needed.
    """

    def __init__(
        self,
        data: StudyData,
        person: Integers,
        index_day: Integers,
        modelled: Integers,
        settings: CovariateSettings,
        exposure: Exposure,
    ) -> None:
        self._data, self.modelled = data, modelled
        exposures = [data.definitions[arm.id] for arm in exposure.arms]
        self._inputs = (data.person_ids[person], index_day, settings, exposures)
        self._covariates_key = digest(self._inputs)
        self.key = digest(self._covariates_key, modelled)

    def covariates(self) -> Covariates:
        def load() -> Covariates:
            return Covariates.from_tables(
                self._data.cache.step("covariates", self._inputs, extract)
            )

        def extract() -> Tables:
            person_ids, index_day, settings, exposures = self._inputs
            entries = pd.DataFrame({"person_id": person_ids, "index_day": index_day})
            with self._data.progress.stage("Extracting covariates"):
                return extract_covariates(
                    self._data.cdm(), entries, settings, exposures
                ).to_tables()

        return self._data.remember("covariates", self._covariates_key, load)

    def tidied(self) -> lasso.Tidied:
        def tidy() -> lasso.Tidied:
            covariates = self.covariates()
            matrix, reference = covariates.matrix, covariates.reference
            if self.modelled.size < matrix.shape[0]:
                matrix = matrix[self.modelled]
            return lasso.tidy(
                matrix, reference.analysis_id.to_numpy(), reference.is_binary.to_numpy()
            )

        return self._data.remember("tidied covariates", self.key, tidy)

    def design(self) -> lasso.DesignMatrix:
        return self.tidied().design

"""Getting from the CDM what tasks need. Costly answers are cached, so the CDM may stay closed."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import pandas as pd

from ohdsi_lite.cdm.covariates.catalogue import own_id
from ohdsi_lite.cdm.covariates.extract import drug_eras, drugs_left_out, extract_covariates
from ohdsi_lite.cdm.covariates.from_cohorts import CovariateCohort
from ohdsi_lite.cdm.covariates.latest_values import latest_values
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.cdm.covariates.own import joined
from ohdsi_lite.cdm.covariates.settings import AGE
from ohdsi_lite.cdm.covariates.values import as_blocks, common_values, own_values
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.controls.positive import RateModel, Rates
from ohdsi_lite.core import Cohort, Integers
from ohdsi_lite.designs.inputs import Baseline, DrugEras, Shared, StudyData
from ohdsi_lite.designs.settings import DAYS_A_YEAR
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.run.tasks import analysis_of
from ohdsi_lite.store.cache import StepCache
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.plan import Task

Value = TypeVar("Value")

# Two, since threads can be at work on the last analysis of one exposure and the first of the next.
_REMEMBERED = 2


@dataclass(frozen=True)
class Extractor:
    data: StudyData
    cdm: Callable[[], Cdm]
    cache: StepCache
    progress: Progress
    lock: "threading.RLock" = field(default_factory=threading.RLock)
    _remembered: dict[str, dict[str, Any]] = field(default_factory=dict)

    def remember(self, kind: str, key: str, compute: Callable[[], Value]) -> Value:
        """Keep the latest values of each kind in memory: the next analysis often wants them.

        One thread at a time is in here, so this is also where the CDM may be read.
        """
        with self.lock:
            kept = self._remembered.setdefault(kind, {})
            if key not in kept and len(kept) == _REMEMBERED:
                del kept[next(iter(kept))]
            kept[key] = value = kept.pop(key) if key in kept else compute()
            return value

    def covariates(self, task: Task, person: Integers, index_day: Integers) -> Covariates:
        """Without the task's own exposures."""
        inputs = person_ids, _, *asked = self.asked(task, person, index_day)

        def extract() -> Tables:
            entries = pd.DataFrame({"person_id": person_ids, "index_day": index_day})
            with self.progress.stage("Extracting covariates"):
                return extract_covariates(self.cdm(), entries, *asked).to_tables()

        def load() -> Covariates:
            found = Covariates.from_tables(self.cache.step("covariates", inputs, extract))
            return self._with_own(found, task, person, index_day)

        return self.remember("covariates", digest(inputs), load)

    def _with_own(
        self, found: Covariates, task: Task, person: Integers, day: Integers
    ) -> Covariates:
        """With the analysis's own numbers, and with the names of its covariates from cohorts."""
        asked = task.settings.covariates
        if not asked.own_names:
            return found
        numbers = [self._covariate_number(cohort) for cohort in task.covariate_cohorts]
        pairs = zip(numbers, asked.cohorts, strict=True)
        names = {1000 * number + each.analysis: each.cohort for number, each in pairs}
        reference = found.reference.assign(source=found.reference.covariate_id.map(names.get))
        entries = pd.DataFrame({"person_id": self.data.person_ids[person], "index_day": day})
        values = entries[[]]
        if asked.values:
            values = self.cache.step(
                "own values",
                (entries.to_numpy(), asked.values),
                lambda: {"values": own_values(self.cdm(), entries, asked.values)},
            )["values"]
        if asked.age:
            born = self.data.periods_covering(person, day).birth_day
            values = values.assign(**{AGE: (day - born) / DAYS_A_YEAR})
        both = joined([Covariates(found.matrix, reference), *as_blocks(values)])
        return both.narrowed(asked.exclude_ids, asked.only_ids)

    def unused_values(self, task: Task, person: Integers, index_day: Integers) -> Covariates | None:
        """The values of common measurements that are no covariates."""
        entries = pd.DataFrame({"person_id": self.data.person_ids[person], "index_day": index_day})
        asked = task.settings.covariates

        def load() -> Covariates | None:
            found = self.cache.step(
                "common values", inputs, lambda: common_values(self.cdm(), entries, asked)
            )
            return joined(blocks) if (blocks := as_blocks(found["values"])) else None

        inputs = (entries.to_numpy(), asked)
        return self.remember("common values", digest(inputs), load)

    def supplied(self, task: Task, person: Integers, index_day: Integers) -> pd.DataFrame | None:
        """A user's own scores and weights, of which a CDM has none."""
        return None

    def asked(self, task: Task, person: Integers, index_day: Integers) -> tuple[Any, ...]:
        """All that decides the covariates."""
        exposures = [self.data.definitions[arm.id] for arm in task.exposure.arms]
        cohorts = list(map(self._covariate_cohort, task.covariate_cohorts))
        return self.data.person_ids[person], index_day, task.settings.covariates, exposures, cohorts

    def _covariate_cohort(self, cohort: Cohort) -> CovariateCohort:
        person, start, end = self.data.entries(cohort).to_numpy().T
        label = cohort.label or cohort.name
        number = self._covariate_number(cohort)
        return CovariateCohort(number, label, self.data.person_ids[person], start, end)

    def _covariate_number(self, cohort: Cohort) -> int:
        """An id that the plan chose would move when another cohort is added."""
        return self.data.definitions[cohort.id].cohort_id or own_id(cohort.name) // 1000

    def other_drugs(self, task: Task) -> DrugEras:
        target, asked = self.data.definitions[task.exposure.target.id], task.settings.covariates
        inputs = (target, asked.exclude, asked.exclude_descendants)

        def find() -> Tables:
            return {"drugs": pd.DataFrame({"concept_id": drugs_left_out(self.cdm(), *inputs)})}

        with self.lock:
            left_out = self.cache.step("drugs left out", inputs, find)["drugs"].concept_id
        return DrugEras(self.remember("drug eras", "all", self._drug_eras), left_out.to_numpy())

    def _drug_eras(self) -> pd.DataFrame:
        found = self.cache.step("drug eras", (), lambda: {"eras": drug_eras(self.cdm())})
        return self.data.numbered(found["eras"])

    def latest_values(self, entries: pd.DataFrame, *asked: Any) -> Tables:
        inputs = (entries.to_numpy(), *asked)
        return self.cache.step(
            "latest values", inputs, lambda: latest_values(self.cdm(), entries, *asked)
        )


class TaskExtraction:
    """One task's inputs, with the fits that it shares with other analyses."""

    def __init__(self, source: Extractor, task: Task) -> None:
        self._source, self._task = source, task
        self._needs = analysis_of(task).needs(source.data, task.settings, task.exposure)
        self._rows = self._needs.person, self._needs.index_day
        self._key = digest(source.asked(task, *self._rows), self._needs.modelled)

    def inputs(self) -> StudyData:
        """Covariates that only rate models read wait for `rates`: few controls may have one."""
        source, needs, known = self._source, self._needs, dict(self._needs.known)
        judged = needs.unused_values and self._task.of_interest
        data = replace(
            source.data,
            baseline=self.baseline() if needs.covariates else None,
            other_drugs=source.other_drugs(self._task) if needs.other_drugs else None,
            unused_values=source.unused_values(self._task, *self._rows) if judged else None,
            supplied=source.supplied(self._task, *self._rows) if needs.supplied else None,
        )
        if pool := needs.pool:
            known[pool.key] = source.remember(pool.kind, pool.key, lambda: pool.compute(data))
        if needs.propensity:
            known[needs.propensity.key] = self._fitted(needs.propensity, data)
        if needs.refined:
            known[needs.refined.key] = self._fitted(needs.refined, replace(data, known=known))
        return replace(data, known=known)

    def baseline(self) -> Baseline:
        def load() -> Baseline:
            return Baseline(self._source.covariates(self._task, *self._rows), self._needs.modelled)

        return self._source.remember("baselines", self._key, load)

    def rates(self, model: RateModel) -> Rates:
        with self._source.lock:  # or each thread would tidy the covariates
            design = self.baseline().tidied.design
        inputs = (self._key, model)
        fitted = self._source.cache.step("rate models", inputs, lambda: model.fit(design))
        return model.rates(design, fitted)

    def _fitted(self, model: Shared[Tables], data: StudyData) -> Tables:
        def fit() -> Tables:
            with self._source.progress.stage("Fitting the propensity model"):
                return model.compute(data)

        return self._source.cache.step(model.kind, (self._key, model.key), fit)

"""Getting from the CDM what tasks need. Costly answers are cached, so the CDM may stay closed."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.covariates.catalogue import own_id
from ohdsi_lite.cdm.covariates.extract import Pasts, drug_eras, drugs_left_out, extract_covariates
from ohdsi_lite.cdm.covariates.from_cohorts import CovariateCohort
from ohdsi_lite.cdm.covariates.latest_values import latest_values
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.cdm.covariates.own import joined
from ohdsi_lite.cdm.covariates.settings import AGE, CovariateSettings
from ohdsi_lite.cdm.covariates.values import as_blocks, common_values, own_values
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.controls.positive import RateModel, Rates, RiskWindows
from ohdsi_lite.core import Cohort, Integers, remembered
from ohdsi_lite.designs.inputs import Baseline, DrugEras, Needs, Shared, StudyData, extracted
from ohdsi_lite.designs.settings import DAYS_A_YEAR
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.io.digest import digest, seed_from
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.run.kin import Kin
from ohdsi_lite.run.samples import narrowed
from ohdsi_lite.run.tasks import Map, analysis_of
from ohdsi_lite.stats.events import Events, moments
from ohdsi_lite.stats.lasso import DesignMatrix
from ohdsi_lite.store.cache import StepCache
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.plan import Task

Value = TypeVar("Value")
Fit = Callable[[Any], Tables]

# Two, since threads can be at work on the last analysis of one exposure and the first of the next.
_REMEMBERED = 2


def _fit_here(fit: Fit, _key: str, matrix: object) -> Tables:
    return fit(matrix)


@dataclass(frozen=True)
class Extractor:
    data: StudyData
    cdm: Callable[[], Cdm]
    cache: StepCache
    progress: Progress
    # By analysis and exposure id.
    kin: Mapping[tuple[str, str], Kin] = field(default_factory=dict)
    # Likewise, for the tasks that study a sample: it takes one person in so many.
    samples: Mapping[tuple[str, str], int] = field(default_factory=dict)
    # Applies a rate model's fit to its matrix, which comes with a key. A cluster puts in its own.
    fit_rates: Callable[[Fit, str, object], Tables] = _fit_here
    lock: "threading.RLock" = field(default_factory=threading.RLock)
    _remembered: dict[str, dict[str, Any]] = field(default_factory=dict)
    _together: dict[str, "_Together"] = field(default_factory=dict)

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

    def forget(self) -> None:
        self._remembered.clear()
        self._together.clear()

    def kin_of(self, task: Task) -> Kin | None:
        return self.kin.get((task.analysis, task.exposure.id))

    def one_in(self, task: Task) -> int | None:
        return self.samples.get((task.analysis, task.exposure.id))

    def people_key(self, task: Task) -> str:
        """The same for tasks that are given the same people."""
        whom = task.exposure.target.identity, getattr(task.exposure.nesting, "identity", None)
        return digest(whom, self.one_in(task)) if self.one_in(task) else "all"

    def data_of(self, task: Task) -> StudyData:
        if not (one_in := self.one_in(task)):
            return self.data
        narrow = partial(narrowed, self.data, task.exposure, one_in)
        return self.remember("samples", self.people_key(task), narrow)

    def together(self, task: Task) -> "_Together | None":
        if not (kin := self.kin_of(task)):
            return None
        with self.lock:
            return self._together.setdefault(kin.key, _Together(self, kin))

    def needs(self, task: Task) -> Needs:
        """With the population of the task before, which is often this one's too."""
        known = self._remembered.get("populations", {}).copy()
        needs = analysis_of(task).needs(
            replace(self.data, known=known), task.settings, task.exposure
        )
        if needs.windows:
            self._remembered["populations"] = dict(
                [*(known | dict(needs.known)).items()][-_REMEMBERED:]
            )
        return needs

    def covariates(
        self, task: Task, person: Integers, index_day: Integers, among: "_Together | None" = None
    ) -> Covariates:
        """Without the task's own exposures."""
        inputs = person_ids, _, *asked = self.asked(task, person, index_day)

        def extract() -> Tables:
            with self.progress.stage("Extracting covariates"):
                if among:
                    return among.cut(moments(person, index_day), *asked).to_tables()
                entries = pd.DataFrame({"person_id": person_ids, "index_day": index_day})
                return extract_covariates(self.cdm(), entries, *asked).to_tables()

        def load() -> Covariates:
            found = Covariates.from_tables(self.cache.step("covariates", inputs, extract))
            return self.with_own(found, task, person, index_day)

        return self.remember("covariates", digest(inputs), load)

    def with_own(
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
        ids = self.data.person_ids
        found = self.cache.step("drug eras", ids, lambda: {"eras": drug_eras(self.cdm(), ids)})
        return self.data.numbered(found["eras"])

    def rates(self, model: RateModel, key: str, design: DesignMatrix, by_row: Any = None) -> Rates:
        """`key` follows the design. Given the same `by_row`, the model is fitted to a sample."""
        fit = partial(self.fit_rates, model.fit, key, design)
        if by_row is not None:
            fit = partial(self.fit_rates, model.fit_to_sample, key, by_row)
        return model.rates(design, self.cache.step("rate models", (key, model), fit))

    def latest_values(self, entries: pd.DataFrame, *asked: Any) -> Tables:
        inputs = (entries.to_numpy(), *asked)
        return self.cache.step(
            "latest values", inputs, lambda: latest_values(self.cdm(), entries, *asked)
        )


class _Together:
    """The entries of all the comparisons that are kin, and what is worked out once for them."""

    def __init__(self, source: Extractor, kin: Kin) -> None:
        self._source, self._tasks = source, kin.tasks
        self._rates: dict[str, Rates | None] = {}
        self._fitting = threading.Lock()  # or all tasks under way would ask for the same models

    @remembered
    def _people(self) -> tuple[Events, RiskWindows]:
        """Every entry, and the windows of those that are at risk."""
        entries, windows = Events(np.empty(0, np.int64)), list[RiskWindows]()
        for needs in map(self._source.needs, self._tasks):
            entries = entries.plus(Events(moments(needs.person, needs.index_day)))
            windows = [RiskWindows.joined([*windows, extracted(needs.windows)])]
        return entries, windows[0]

    def cut(self, entries: Integers, settings: CovariateSettings, *asked: Any) -> Covariates:
        """`entries` are moments, and the rest is as for `extract_covariates`."""
        source, (every, _) = self._source, self._people
        person_ids = source.data.person_ids[every.person]
        table = pd.DataFrame({"person_id": person_ids, "index_day": every.day})
        key = digest(every, settings.model_copy(update={"exclude": []}))
        pasts = source.remember("pasts", key, lambda: Pasts(source.cdm(), table, settings))
        return pasts.covariates(every.moments.searchsorted(entries), settings.exclude, *asked)

    @remembered
    def _asked(self) -> tuple[Any, ...]:
        """All that decides the rate models' covariates: they leave out what any task does."""
        source, tasks, windows = self._source, self._tasks, self._people[1]
        ids, days, settings, _, cohorts = source.asked(tasks[0], windows.person, windows.index_day)
        arms = {arm.identity: arm.id for task in tasks for arm in task.exposure.arms}
        exclude = sorted({each for task in tasks for each in task.settings.covariates.exclude})
        exposures = [source.data.definitions[arms[identity]] for identity in sorted(arms)]
        return ids, days, settings.model_copy(update={"exclude": exclude}), exposures, cohorts

    @remembered
    def _key(self) -> str:
        return digest(self._asked)

    @remembered
    def _design(self) -> DesignMatrix:
        source, (_, rows) = self._source, self._people
        with source.progress.stage("Extracting covariates"):
            found = self.cut(rows.entries, *self._asked[2:])
        covariates = source.with_own(found, self._tasks[0], rows.person, rows.index_day)
        return Baseline(covariates, np.arange(rows.person.size)).tidied.design

    def rates(self, controls: Sequence[Cohort], own: RiskWindows, each: Map) -> dict[str, Rates]:
        """For one comparison's windows, of those controls that have events enough in them."""
        data = self._source.data
        with self._source.lock:
            rows, key = self._people[1].entries.searchsorted(own.entries), self._key
        wanted = [
            control
            for control in controls
            if control.identity not in self._rates
            and own.rate_model(data.events(control), 0).count.sum()
            >= data.controls.min_events_to_model
        ]
        with self._fitting if wanted else nullcontext():
            wanted = [control for control in wanted if control.identity not in self._rates]
            for control, fitted in zip(wanted, each(partial(self._fit, key), wanted), strict=True):
                self._rates[control.identity] = fitted
        found = {control.identity: self._rates.get(control.identity) for control in controls}
        return {name: (rates[0][rows], rates[1]) for name, rates in found.items() if rates}

    def _fit(self, key: str, control: Cohort) -> Rates | None:
        """None if there can be no model. Each comparison then tries its own."""
        source = self._source
        arms = sorted({arm.identity for task in self._tasks for arm in task.exposure.arms})
        seed = seed_from(source.data.seed, [*arms, control.identity])
        model = self._people[1].rate_model(source.data.events(control), seed)
        with source.lock:
            design = self._design
        try:
            return source.rates(model, key, design)
        except NotEstimableError:
            return None


class TaskExtraction:
    """One task's inputs, with the fits that it shares with other analyses."""

    def __init__(self, source: Extractor, task: Task) -> None:
        self._source, self._task = source, task
        self._needs = source.needs(task)
        self._together = source.together(task)
        self._rows = self._needs.person, self._needs.index_day
        self._key = digest(source.asked(task, *self._rows), self._needs.modelled)

    def inputs(self, *, diagnosed: bool = False) -> StudyData:
        """Covariates that only rate models read wait for `rates`: few controls may have one."""
        source, needs, known = self._source, self._needs, dict(self._needs.known)
        judged = needs.unused_values and self._task.of_interest and not diagnosed
        reads = needs.covariates and (needs.covariates_for_effects or not diagnosed)
        data = replace(
            source.data_of(self._task),
            baseline=self.baseline() if reads else None,
            other_drugs=source.other_drugs(self._task) if needs.other_drugs else None,
            unused_values=source.unused_values(self._task, *self._rows) if judged else None,
            supplied=source.supplied(self._task, *self._rows) if needs.supplied else None,
        )
        if pool := needs.pool:
            key = pool.key + source.people_key(self._task)
            known[pool.key] = source.remember(pool.kind, key, lambda: pool.compute(data))
        if needs.propensity:
            known[needs.propensity.key] = self._fitted(needs.propensity, data)
        if needs.refined:
            known[needs.refined.key] = self._fitted(needs.refined, replace(data, known=known))
        return replace(data, known=known)

    def shared_rates(self, each: Map = map) -> dict[str, Rates]:
        """For `StudyData.rates`. `each` may spread the models that are yet to be fitted."""
        controls = [question.outcome for question in self._task.questions if question.true_rr]
        if not (controls and self._together and self._source.data.controls.positive_effect_sizes):
            return {}
        return self._together.rates(controls, extracted(self._needs.windows), each)

    def baseline(self) -> Baseline:
        def load() -> Baseline:
            covariates = self._source.covariates(self._task, *self._rows, self._together)
            return Baseline(covariates, self._needs.modelled)

        return self._source.remember("baselines", self._key, load)

    def rates(self, model: RateModel) -> Rates:
        with self._source.lock:  # or each thread would tidy the covariates
            baseline = self.baseline()
            design = baseline.tidied.design
            # The columns of plain tables are dense, so every row is costly.
            by_row = baseline.modelled_by_row if self._source.data.is_plain else None
        return self._source.rates(model, self._key, design, by_row)

    def _fitted(self, model: Shared[Tables], data: StudyData) -> Tables:
        def fit() -> Tables:
            baseline = self.baseline() if self._needs.covariates else None
            return self._fit(model, replace(data, baseline=baseline))

        return self._source.cache.step(model.kind, (self._key, model.key), fit)

    def _fit(self, model: Shared[Tables], data: StudyData) -> Tables:
        with self._source.progress.stage("Fitting the propensity model"):
            return model.compute(data)

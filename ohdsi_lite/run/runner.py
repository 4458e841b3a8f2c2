"""Running tasks on threads, and through the cache so that each question is fitted once."""

import gc
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby
from typing import Any

import pandas as pd

from ohdsi_lite.core import Cohort, EstimateKey, Question, remembered
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.progress import Advance
from ohdsi_lite.results.rows import question_columns
from ohdsi_lite.run.extraction import Extractor, TaskExtraction
from ohdsi_lite.run.kin import Kin
from ohdsi_lite.run.tasks import Map, estimate_effects, run_task
from ohdsi_lite.store.tables import TableBuilder, Tables
from ohdsi_lite.study.plan import Plan, Task, positive_control_of

FEW_QUESTIONS = 4
# They have a row for each person or covariate, and only the stores read them. So they wait in the
# cache, and `Runner.bulky` gives them a task at a time.
BULKY = frozenset({"covariate_balance", "injected_outcome", "propensity_score"})
_DIAGNOSES = "controls and diagnostics"


@dataclass(frozen=True)
class Runner:
    source: Extractor
    pool: Executor

    def diagnose(self, tasks: Sequence[Task], analyses: Collection[str]) -> dict[str, Tables]:
        """By analysis: the diagnostics of every question, and the estimates of the controls."""
        found: dict[str, TableBuilder] = defaultdict(TableBuilder)
        total = sum(len(task.questions) for task in tasks)
        with self.source.progress.stage("Running the controls and diagnostics", total) as advance:
            for task, tables in zip(tasks, self._diagnosed(tasks, advance), strict=True):
                found[task.analysis].add(tables)
        self.source.forget()
        return {analysis: found.pop(analysis).build() for analysis in analyses}

    def bulky(self, plan: Plan, names: Collection[str]) -> Iterator[Tables]:
        """Those of the tables that `diagnose` held back, in the order of its others."""
        for analysis in plan.analyses if names else ():
            for task in (task for task in plan.tasks if task.analysis == analysis):
                yield self._once(_DIAGNOSES, task, partial(self._run, map, map), names)

    def estimate(self, task: Task, permitted: Collection[EstimateKey]) -> Tables:
        """The effects of those of the task's questions that are permitted."""
        asked = [q for q in task.of_interest if EstimateKey(task.analysis, q.id) in permitted]
        if not asked:
            return {}
        task = replace(task, questions=asked)
        return self._once("effects", task, lambda rest, _: self._effects(rest))

    def each_task(self, work: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
        """In order. Here one at a time, since the threads share the work within each."""
        return map(work, tasks)

    def pure_step(self, name: str, inputs: Any, compute: Callable[[], Tables]) -> Tables:
        """A cached step that reads no person's rows, and holds all that it does read."""
        return self.source.cache.step(name, inputs, compute)

    def _diagnosed(self, tasks: Sequence[Task], advance: Advance) -> Iterator[Tables]:
        """Threads share a task's questions, or the tasks themselves where each has only a few."""
        for few, group in groupby(tasks, lambda task: len(task.questions) < FEW_QUESTIONS):
            over_tasks, over_questions = (self.pool.map, map) if few else (map, self.pool.map)
            yield from over_tasks(partial(self._diagnose, over_questions, advance), list(group))

    def _effects(self, task: Task) -> Tables:
        inputs = TaskExtraction(self.source, task).inputs(diagnosed=True)
        return estimate_effects(task, inputs, each=self.pool.map)

    def _diagnose(self, over_questions: Map, advance: Advance, task: Task) -> Tables:
        waiting = len(task.questions)

        def each(answer: Callable[[Question], Any], questions: list[Question]) -> Iterator[Any]:
            nonlocal waiting
            for answered in over_questions(answer, questions):
                waiting -= 1
                advance(1)
                yield answered

        tables = self._once(_DIAGNOSES, task, partial(self._run, over_questions, each))
        gc.collect(1)  # an analysis refers to itself, and holds arrays as long as its people
        advance(waiting)
        return tables

    def _run(self, over_models: Map, each: Map, task: Task, first: bool) -> Tables:
        needed = TaskExtraction(self.source, task)
        inputs = replace(needed.inputs(), rates=needed.shared_rates(over_models))
        return run_task(task, inputs, shared=first, each=each, rates=needed.rates)

    def _once(
        self,
        name: str,
        task: Task,
        compute: Callable[[Task, bool], Tables],
        bulky: Collection[str] = (),
    ) -> Tables:
        """The task's tables, of which only questions that no earlier batch holds are computed.

        A batch is one cached step, so one transaction. The first also holds what outcomes share.
        If `bulky` names tables, those are given in place of the others.
        """
        data, exposure = self.source.data, task.exposure
        cohorts = [_content(c) for c in (exposure.target, exposure.comparator, exposure.nesting)]
        cohorts += map(_content, task.covariate_cohorts)
        whom = (cohorts, exposure.subgroup, self.source.one_in(task))
        common = (task.settings, whom, data.limits, data.seed, bool(task.of_interest))
        kin = self.source.kin_of(task)
        missing = {self._key(question, kin): question for question in task.questions}
        wanted, found = list(missing), TableBuilder()

        def rest(first: bool) -> Tables:
            tables = compute(replace(task, questions=list(missing.values())), first)
            return tables | {"held": pd.DataFrame({"key": list(missing)})}

        def is_read(table: str) -> bool:
            return table == "held" or (table in bulky if bulky else table not in BULKY)

        for number in count():
            step = name, (common, number), partial(rest, number == 0)
            batch = self.source.cache.step(*step, is_read)
            keys = list(batch.pop("held").key)
            if number == 0 and keys == wanted:
                break
            held = self._with_positive_controls([missing.pop(k) for k in keys if k in missing])
            found.add({table: _rows_of(rows, held) for table, rows in batch.items()})
            if not missing:
                asked = self._with_positive_controls(task.questions)
                batch = {table: _in_order(rows, asked) for table, rows in found.build().items()}
                break
        if not bulky:  # Which controls are related depends on the others, and no fit reads it.
            rows = batch["estimate"]
            cluster = {each.id: question_columns(each)["cluster"] for each in task.questions}
            rows["cluster"] = [
                cluster[parent or id_]
                for id_, parent in zip(rows.question_id, rows.parent_id, strict=True)
            ]
        for rows in batch.values():  # They are this call's own.
            rows["analysis"], rows["exposure_id"] = task.analysis, exposure.id
        return batch

    @remembered
    def _controls(self) -> str:
        return digest(self.source.data.controls)

    def _key(self, question: Question, kin: Kin | None) -> str:
        controls = self.source.data.controls
        shared = kin.key if kin and controls.positive_effect_sizes else None
        synthesis = (self._controls, shared) if question.true_rr else None
        kind = (question.control_set, question.true_rr, question.believed_effect)
        return digest(question.id, _content(question.outcome), kind, synthesis)

    def _with_positive_controls(self, questions: Sequence[Question]) -> dict[str, Question]:
        sizes = self.source.data.controls.positive_effect_sizes
        return {
            each.id: each
            for parent in questions
            for each in (
                parent,
                *(positive_control_of(parent, rr) for rr in sizes if parent.true_rr),
            )
        }


@contextmanager
def threads_for(source: Extractor, threads: int) -> Iterator[Runner]:
    import scipy.optimize  # noqa: F401  (two threads that load it can get it half made)

    pool = ThreadPoolExecutor(threads)
    try:
        yield Runner(source, pool)
    finally:
        pool.shutdown(cancel_futures=True)


def _content(cohort: Cohort | None) -> Cohort | None:
    """Without what moves when another cohort is added."""
    return cohort and replace(cohort, id=0, cluster=None)


def _rows_of(rows: pd.DataFrame, ids: Collection[str]) -> pd.DataFrame:
    """With the rows that are of no one question."""
    if "question_id" not in rows:
        return rows
    return rows[rows.question_id.isna() | rows.question_id.isin(list(ids))]


def _in_order(rows: pd.DataFrame, ids: Collection[str]) -> pd.DataFrame:
    """As one batch would have given them."""
    if "question_id" not in rows:
        return rows
    place = pd.Index(list(ids)).get_indexer(rows.question_id)
    return rows.iloc[place.argsort(kind="stable")].reset_index(drop=True)

"""Running tasks on threads, and through the cache so that each question is fitted once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ohdsi_lite.core import Cohort, EstimateKey, Question
from ohdsi_lite.designs import DESIGN_TABLES, STAND_INS
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.progress import Advance
from ohdsi_lite.results.rows import cluster_of
from ohdsi_lite.results.store import can_tell_effects
from ohdsi_lite.run.extraction import Extractor, TaskExtraction
from ohdsi_lite.run.tasks import Map, estimate_effects, run_task
from ohdsi_lite.store.tables import ArrowTables, TableBuilder, Tables, in_batches, with_columns
from ohdsi_lite.study.plan import Plan, Task, positive_control_id

FEW_QUESTIONS = 4
# Only the stores read these, and some have a row for each person or covariate. So the rows that
# `diagnose` makes wait in the cache, and `Runner.held_back` gives them a few tasks at a time.
HELD_BACK = frozenset({"injected_outcome", "propensity_score"}).union(
    name for name in DESIGN_TABLES if not (name in STAND_INS or can_tell_effects(name))
)
_DIAGNOSES = "controls and diagnostics"


class _Part(NamedTuple):
    """A question itself, or its positive controls."""

    question: Question
    ids: list[str]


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

    def held_back(self, plan: Plan, names: Collection[str]) -> Iterator[ArrowTables]:
        """Those of the tables that `diagnose` held back, in the order of its others."""
        run = partial(self._run, map, map)
        tasks = (task for name in plan.analyses for task in plan.tasks if task.analysis == name)
        return in_batches(self._once(_DIAGNOSES, task, run, names) for task in tasks if names)

    def estimate(self, task: Task, permitted: Collection[EstimateKey]) -> ArrowTables:
        """The effects of those of the task's questions that are permitted."""
        asked = [q for q in task.of_interest if EstimateKey(task.analysis, q.id) in permitted]
        if not asked:
            return {}
        task = replace(task, questions=asked)
        return self._once("effects", task, lambda rest, _: self._effects(rest))

    def each_task(self, work: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
        """In order. Here one at a time, since the threads share the work within each."""
        return map(work, tasks)

    def pure_step(self, name: str, inputs: Any, compute: Callable[[], ArrowTables]) -> ArrowTables:
        """A cached step that reads no person's rows, and holds all that it does read."""
        return self.source.cache.arrow_step(name, inputs, compute)

    def _diagnosed(self, tasks: Sequence[Task], advance: Advance) -> Iterator[ArrowTables]:
        """Threads share a task's questions, or the tasks themselves where each has only a few."""
        for few, group in groupby(tasks, lambda task: len(task.questions) < FEW_QUESTIONS):
            over_tasks, over_questions = (self.pool.map, map) if few else (map, self.pool.map)
            yield from over_tasks(partial(self._diagnose, over_questions, advance), list(group))

    def _effects(self, task: Task) -> ArrowTables:
        inputs = TaskExtraction(self.source, task).inputs(diagnosed=True)
        return estimate_effects(task, inputs, each=self.pool.map)

    def _diagnose(self, over_questions: Map, advance: Advance, task: Task) -> ArrowTables:
        waiting = len(task.questions)

        def each(answer: Callable[[Question], Any], questions: list[Question]) -> Iterator[Any]:
            nonlocal waiting
            for answered in over_questions(answer, questions):
                waiting -= 1
                advance(1)
                yield answered

        tables = self._once(_DIAGNOSES, task, partial(self._run, over_questions, each))
        advance(waiting)
        return tables

    def _run(self, over_models: Map, each: Map, task: Task, first: bool) -> ArrowTables:
        needed = TaskExtraction(self.source, task)
        inputs = replace(needed.inputs(), rates=needed.shared_rates(over_models))
        return run_task(task, inputs, shared=first, each=each, rates=needed.rates)

    def _once(
        self,
        name: str,
        task: Task,
        compute: Callable[[Task, bool], ArrowTables],
        held_back: Collection[str] = (),
    ) -> ArrowTables:
        """The task's tables, of which only the parts that no earlier batch holds are computed.

        A batch is one cached step, so one transaction. The first also holds what outcomes share.
        If `held_back` names tables, those are given in place of the others.
        """
        data, exposure = self.source.data, task.exposure
        cohorts = [_content(c) for c in (exposure.target, exposure.comparator, exposure.nesting)]
        cohorts += map(_content, task.covariate_cohorts)
        whom = (cohorts, exposure.subgroup, self.source.one_in(task))
        common = (task.settings, whom, data.limits, data.seed, bool(task.of_interest))
        parts = dict(self._parts(task))
        missing, found = dict(parts), TableBuilder()

        def rest(first: bool) -> ArrowTables:
            asked = {part.question.id: part.question for part in missing.values()}
            settled = frozenset(asked).difference(*(part.ids for part in missing.values()))
            tables = compute(replace(task, questions=[*asked.values()], settled=settled), first)
            return tables | {"held": pa.table({"key": list(missing)})}

        def is_read(table: str) -> bool:
            if held_back:
                return table == "held" or table in held_back
            return name != _DIAGNOSES or table not in HELD_BACK

        for number in count():
            step = name, (common, number), partial(rest, number == 0)
            batch = self.source.cache.arrow_step(*step, is_read)
            keys = batch.pop("held")["key"].to_pylist()
            if number == 0 and keys == list(parts):
                break
            held = [id_ for key in keys if key in missing for id_ in missing.pop(key).ids]
            found.add({table: rows_of(rows, held) for table, rows in batch.items()})
            if not missing:
                ids = [id_ for part in parts.values() for id_ in part.ids]
                batch = {table: _in_order(rows, ids) for table, rows in found.as_arrow().items()}
                break
        if not held_back:  # Which controls are related depends on the others, and no fit reads it.
            cluster = {
                id_: cluster_of(part.question) for part in parts.values() for id_ in part.ids
            }
            labels = [cluster[id_] for id_ in batch["estimate"]["question_id"].to_pylist()]
            batch["estimate"] = with_columns(batch["estimate"], cluster=pa.array(labels))
        keyed = partial(with_columns, analysis=task.analysis, exposure_id=exposure.id)
        return {table: keyed(rows) for table, rows in batch.items()}

    def _parts(self, task: Task) -> Iterator[tuple[str, _Part]]:
        """By a key of what they read. Only positive controls depend on the other comparisons."""
        controls, kin = self.source.data.controls, self.source.kin_of(task)
        synthesis, sizes = digest(controls, kin and kin.key), controls.positive_effect_sizes
        for each in task.questions:
            kind = (each.control_set, each.true_rr, each.believed_effect)
            key = digest(each.id, _content(each.outcome), kind)
            yield key, _Part(each, [each.id])
            if each.true_rr and sizes and not task.exposure.subgroup:
                yield key + synthesis, _Part(each, [positive_control_id(each, rr) for rr in sizes])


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


def rows_of(rows: pa.Table, ids: Sequence[str]) -> pa.Table:
    """With the rows that are of no one question."""
    if "question_id" not in rows.column_names:
        return rows
    return rows.filter(pc.is_in(_owners(rows), pa.array([*ids, None], pa.string())))


def _in_order(rows: pa.Table, ids: Sequence[str]) -> pa.Table:
    """As one batch would have given them."""
    if "question_id" not in rows.column_names:
        return rows
    place = pc.index_in(_owners(rows), pa.array([None, *ids], pa.string()))
    return rows.take(np.argsort(place.to_numpy(), kind="stable"))


def _owners(rows: pa.Table) -> pa.ChunkedArray:
    return rows["question_id"].cast(pa.string())

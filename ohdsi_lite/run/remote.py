"""Running a study's tasks on a cluster. Extraction, the cache and the stores stay here."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ohdsi_lite.controls.positive import RateModel, Rates
from ohdsi_lite.designs.inputs import Baseline, Shared, StudyData
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.progress import Advance
from ohdsi_lite.run.cluster import Cluster
from ohdsi_lite.run.extraction import Extractor, Fit, TaskExtraction
from ohdsi_lite.run.outbound import Outbound, by_row_only
from ohdsi_lite.run.runner import Runner, threads_for
from ohdsi_lite.run.tasks import Map, estimate_effects, run_task_given
from ohdsi_lite.store.tables import ArrowTables, Tables
from ohdsi_lite.study.plan import Task


class _RemoteExtraction(TaskExtraction):
    """Its inputs hold stand-ins for what is large, so a thread that waits holds little."""

    def __init__(self, source: Extractor, task: Task, cluster: Cluster) -> None:
        with source.lock:  # in turn, so that a comparison's analyses find its population
            super().__init__(source, task)
        self._cluster, self.stays = cluster, self._needs.reads_ids

    def baseline(self) -> Baseline:
        loaded = super().baseline

        def bare() -> Baseline:
            return replace(loaded())  # without what was worked out from it

        return self._cluster.shared(f"baseline {self._key}", bare)

    def outbound(self, data: StudyData, task: Task | None = None) -> Outbound:
        return Outbound(task or self._task, self._needs, data, self._cluster.shared)

    def _fit(self, model: Shared[Tables], data: StudyData) -> Tables:
        if model is self._needs.propensity:
            return self._cluster.call("propensity", model.compute, by_row_only(data))
        sent = self.outbound(data, replace(self._task, questions=[])).data
        return self._cluster.call("propensity", model.compute, sent)


@dataclass(frozen=True)
class ClusterRunner(Runner):
    """A thread for each task under way prepares its inputs, waits, and caches its tables."""

    cluster: Cluster
    waiting: Executor
    # Tasks wait for their rate models, so these have threads of their own.
    waiting_for_models: Executor
    _here: threading.Lock = field(default_factory=threading.Lock)

    def each_task(self, work: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
        return self.waiting.map(work, tasks)

    def pure_step(self, name: str, inputs: Any, compute: Callable[[], ArrowTables]) -> ArrowTables:
        return super().pure_step(name, inputs, partial(self.cluster.call, name, compute))

    def _diagnosed(self, tasks: Sequence[Task], advance: Advance) -> Iterator[ArrowTables]:
        return self.each_task(partial(self._diagnose, self.pool.map, advance), tasks)

    def _run(self, over_models: Map, each: Map, task: Task, first: bool) -> ArrowTables:
        needed = _RemoteExtraction(self.source, task, self.cluster)
        if needed.stays:
            with self._here:
                return super()._run(over_models, each, task, first)
        data, rates = needed.inputs(), needed.shared_rates(self.waiting_for_models.map)
        rates = self.cluster.shared(f"rates {digest(rates)}", partial(dict, rates))
        sent = needed.outbound(replace(data, rates=rates))
        run = partial(self.cluster.call, "controls", run_task_given, task, sent.data, first)
        # Only the analysis knows which rate models of its own it wants. They are fitted and
        # cached one by one, as in a local run, and then it is asked again.
        tables, wanted = run({})
        if wanted:
            predict = partial(_rates_or_refusal, TaskExtraction(self.source, task))
            found = self.waiting_for_models.map(predict, wanted.values())
            tables, wanted = run(dict(zip(wanted, found, strict=True)))
        if wanted:
            raise RuntimeError("two workers disagree on the rate models of a task")
        return sent.restored(tables)

    def _effects(self, task: Task) -> ArrowTables:
        needed = _RemoteExtraction(self.source, task, self.cluster)
        if needed.stays:
            with self._here:
                return super()._effects(task)
        sent = needed.outbound(needed.inputs(diagnosed=True))
        return sent.restored(self.cluster.call("effects", estimate_effects, task, sent.data))


def _rates_or_refusal(needed: TaskExtraction, model: RateModel) -> Rates | str:
    try:
        return needed.rates(model)
    except NotEstimableError as reason:
        return str(reason)


@contextmanager
def runner_for(source: Extractor, threads: int, cluster: Cluster | None) -> Iterator[Runner]:
    with threads_for(source, threads) as local, ExitStack() as held:
        if cluster is None:
            yield local
            return

        def there(fit: Fit, key: str, matrix: object) -> Tables:
            return cluster.call("rates", fit, cluster.shared(f"design {key}", lambda: matrix))

        pools = ThreadPoolExecutor(cluster.width), ThreadPoolExecutor(cluster.width)
        for pool in pools:
            held.callback(pool.shutdown)
        for pool in pools:  # Callbacks run last to first: nothing new starts, and waits end.
            held.callback(pool.shutdown, wait=False, cancel_futures=True)
        held.callback(cluster.stop)
        yield ClusterRunner(replace(source, fit_rates=there), local.pool, cluster, *pools)

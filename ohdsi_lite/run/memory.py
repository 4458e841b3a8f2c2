"""Keeping a run within a limit on memory, or saying early what it would need."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import pandas as pd
import psutil

from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.declaration import OutcomeLoad
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Advance, Progress
from ohdsi_lite.run.extraction import Extractor
from ohdsi_lite.run.sites import LEAST_MEMORY, gigabytes
from ohdsi_lite.stats.events import count_people
from ohdsi_lite.study.plan import Plan, Task

# In bytes. They lie above the peaks that `benchmarks.speed` measures.
_COHORT_ENTRY = 150
_PERIOD_OF_ANYONE = 500  # where non-users are fetched, and listed as candidate controls
_COMPARED_ENTRY = 350  # for each analysis: its tables are kept to the end
_ENTRY_IN_THREAD = 400
_COVARIATE_VALUE = 20
_REPORT = 100_000_000  # of LEAST_MEMORY: it is drawn once the threads are done
_SMALL_EXCESS = 100_000_000
_SAMPLED = 2_000


def room_to_fetch(limit: int | None, plan: Plan) -> Callable[[int, int], None] | None:
    """Refuses, while they are still in the engine, cohorts that alone would pass the limit."""
    if limit is None:
        return None

    def admit(people: int, entries: int) -> None:
        # A small excess can wait for the full estimate, which names a limit that will do.
        if (needed := _fetched(plan, people, entries)) > limit + _SMALL_EXCESS:
            raise InputError(
                f"This study would need over {gigabytes(needed)} of memory for its {people:,} "
                f"people, and the limit is {gigabytes(limit)}. Raise it, or study fewer outcomes."
            )

    return admit


def _fetched(plan: Plan, periods: int, entries: int) -> int:
    everybody = plan.people_needed() is None
    return LEAST_MEMORY + _COHORT_ENTRY * entries + _PERIOD_OF_ANYONE * periods * everybody


def require_room(limit: int | None, plan: Plan, source: Extractor, threads: int) -> None:
    """Judge by the cohorts and by the covariates of a sample, before any model is fitted."""
    if limit is None:
        return
    data = source.data
    analyses = Counter(task.exposure for task in plan.tasks if not task.exposure.subgroup)
    sizes = {each: sum(len(data.entries(arm)) for arm in each.arms) for each in analyses}
    shared = _fetched(plan, len(data.periods), len(data.cohorts))
    shared += _COMPARED_ENTRY * sum(sizes[each] * count for each, count in analyses.items())
    most = max(sizes.values(), default=0)
    if most:
        largest = max(sizes, key=sizes.__getitem__)
        values = max(_values_an_entry(source, t) for t in plan.tasks if t.exposure == largest)
        # Comparisons that are kin also hold the records of all their entries.
        arms = (
            {a for task in kin.tasks for a in task.exposure.arms} for kin in {*source.kin.values()}
        )
        together = max((sum(map(data.count, each)) for each in arms), default=0)
        shared += round(_COVARIATE_VALUE * (most + together) * values)
    a_thread = _ENTRY_IN_THREAD * most + round(max(_outcome_bytes(plan, data), default=0))
    needed = shared + max(a_thread * threads - _REPORT, 0)
    if needed > limit:
        alone = gigabytes(shared + max(a_thread - _REPORT, 0))
        fewer = "" if alone == gigabytes(needed) else f" ({alone} with --threads 1)"
        raise InputError(
            f"This study would need about {gigabytes(needed)} of memory{fewer}, and the limit is "
            f"{gigabytes(limit)}. Raise it, or run fewer analyses at a time."
        )


def _outcome_bytes(plan: Plan, data: StudyData) -> Iterator[float]:
    """For each question that is studied in everybody."""
    observed = data.periods.end_day - data.periods.start_day
    days, growth = observed.sum() / max(len(observed), 1), data.controls.positive_effect_sizes
    people = cache(lambda cohort: data.entries(cohort).person.to_numpy())
    for task in (each for each in plan.tasks if each.exposure.comparator is None):
        is_user = np.zeros(data.person_ids.size, bool)
        is_user[people(task.exposure.target)] = True
        periods = int(is_user[data.periods.person.to_numpy()].sum())
        for events in (people(question.outcome) for question in task.questions):
            of_users = round(np.count_nonzero(is_user[events]) * max(growth, default=1))
            load = OutcomeLoad(events.size, of_users, count_people(events), periods, days)
            yield DESIGNS[task.settings.design].outcome_bytes(task.settings, load)


def _values_an_entry(source: Extractor, task: Task) -> float:
    entries = pd.concat([source.data.entries(arm) for arm in task.exposure.arms])
    sample = entries[:: max(len(entries) // _SAMPLED, 1)]
    person, day = sample.person.to_numpy(), sample.start_day.to_numpy()
    return source.covariates(task, person, day).matrix.nnz / len(sample)


class Watched(Progress):
    """Stops the job at its next sign of progress if the estimate was too low."""

    def __init__(self, shown: Progress, limit: int | None) -> None:
        self._shown, self._limit = shown, limit

    @contextmanager
    def stage(self, label: str, total: int | None = None) -> Iterator[Advance]:
        self._check()
        with self._shown.stage(label, total) as advance:

            def watched(done: int) -> None:
                self._check()
                advance(done)

            yield watched

    def warn(self, message: str) -> None:
        self._shown.warn(message)

    def _check(self) -> None:
        if self._limit and (used := psutil.Process().memory_info().rss) > self._limit:
            raise InputError(
                f"The run has reached {gigabytes(used)} of memory, over its limit of "
                f"{gigabytes(self._limit)}. Raise it and run again: finished steps are kept."
            )

"""Which comparisons share their covariates, and their negative controls' rate models."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ohdsi_lite.io.digest import digest
from ohdsi_lite.study.plan import Task


@dataclass(frozen=True, eq=False)
class Kin:
    """Comparisons of one analysis that are linked by their arms, and alike in who is at risk when.

    Unlinked ones are of other patients, and nothing would be gained by modelling them together.
    """

    tasks: list[Task]
    # The same however the pairs are ordered, turned or named, and for all analyses that agree.
    key: str


def kin_of(tasks: Sequence[Task]) -> dict[tuple[str, str], Kin]:
    """By analysis and exposure id, for each task that has any."""
    alike: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        population = task.settings.shared_population
        if population and task.of_interest and not task.exposure.subgroup:
            alike[digest(task.analysis, population, _nesting(task))].append(task)
    found: dict[tuple[str, str], Kin] = {}
    for linked in (each for own in alike.values() for each in _linked(own)):
        if len(pairs := {digest(_arms(task), task.settings.covariates) for task in linked}) > 1:
            first = linked[0]
            cohorts = [(cohort.id, cohort.identity) for cohort in first.covariate_cohorts]
            key = digest(first.settings.shared_population, _nesting(first), cohorts, sorted(pairs))
            kin = Kin(linked, key)
            found |= {(task.analysis, task.exposure.id): kin for task in linked}
    return found


def _arms(task: Task) -> list[str]:
    return sorted(arm.identity for arm in task.exposure.arms)


def _nesting(task: Task) -> str | None:
    return task.exposure.nesting.identity if task.exposure.nesting else None


def _linked(tasks: list[Task]) -> list[list[Task]]:
    leader: dict[str, str] = {}

    def head(arm: str) -> str:
        while (above := leader.setdefault(arm, arm)) != arm:
            leader[arm] = arm = leader[above]
        return arm

    for first, *others in map(_arms, tasks):
        for arm in others:
            leader[head(arm)] = head(first)
    groups: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        groups[head(_arms(task)[0])].append(task)
    return list(groups.values())

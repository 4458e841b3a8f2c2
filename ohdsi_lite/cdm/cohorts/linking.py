"""Ties each subset to the cohorts that it names, in order of dependence."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from graphlib import CycleError, TopologicalSorter

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.steps import SubsetStep
from ohdsi_lite.io.settings import suggest

MAX_DEPTH = 20


def linked(
    sound: Mapping[str, CohortDefinition], defined: Collection[str], faults: list[str]
) -> dict[str, CohortDefinition]:
    """The cohorts that can be built. `defined` also names those whose faults are known already."""
    faults += _id_faults(sound)
    needs = {name: cohort.input_names for name, cohort in sound.items()}
    faults += [
        f"cohorts.{name}: there is no cohort {other!r}. {suggest(other, defined)}"
        for name, others in needs.items()
        for other in others
        if other not in defined
    ]
    graph = TopologicalSorter(needs)
    try:
        graph.prepare()
    except CycleError as error:
        circle = error.args[1][::-1]
        shown = " needs ".join(circle[:10]) + " ..." * (len(circle) > 10)
        faults.append(f"cohorts.{circle[0]}: it goes round in a circle ({shown}). Break it.")
    done: dict[str, CohortDefinition] = {}
    depth = 0
    while ready := graph.get_ready():
        for name in ready:
            if name not in sound or not all(other in done for other in needs[name]):
                continue
            if depth > MAX_DEPTH:
                faults.append(
                    f"cohorts.{name}: it rests on over {MAX_DEPTH} levels of cohorts. "
                    "Join the steps of some subsets into one."
                )
            else:
                done[name] = sound[name].linked_to(done)
        graph.done(*ready)
        depth += 1
    return {name: done[name] for name in sound if name in done}


def _id_faults(cohorts: Mapping[str, CohortDefinition]) -> Iterable[str]:
    owners: dict[int, str] = {}
    for name, cohort in cohorts.items():
        if cohort.cohort_id is not None and owners.setdefault(cohort.cohort_id, name) != name:
            yield f"cohorts.{name}.cohort_id: {owners[cohort.cohort_id]} has it too. Change one."


def with_inputs(names: Iterable[str], cohorts: Mapping[str, CohortDefinition]) -> list[str]:
    """These names, and then those of all that their cohorts are made from."""
    found = list(dict.fromkeys(names))
    seen = set(found)
    for name in found:  # It grows as it is read.
        new = [n for n in cohorts[name].input_names if n not in seen] if name in cohorts else []
        seen.update(new)
        found += new
    return found


def counting_events(
    cohorts: Mapping[str, CohortDefinition], pairs: Iterable[tuple[str, str]]
) -> set[str]:
    """The subsets whose sizes tell how often an outcome follows an arm, for these pairs of them."""
    if not any(step.others for each in cohorts.values() for step in each.keep):
        return set()
    roots = {name: each.root.identity for name, each in cohorts.items()}
    asked = {(roots[arm], roots[outcome]) for arm, outcome in pairs}

    def follows(own: str, step: SubsetStep, other: str) -> bool:
        held = [each for each in step.windows if not each.negate and each.since == "start"]
        earlier = any(each.last_day is not None and each.last_day <= 0 for each in held)
        later = any(
            each.other == "start" and each.first_day is not None and each.first_day >= 0
            for each in held
        )
        return ((own, other) in asked and not earlier) or ((other, own) in asked and not later)

    @cache
    def tells(name: str) -> bool:
        cohort = cohorts[name]
        return any(map(tells, cohort.input_names)) or any(
            follows(roots[name], step, roots[other])
            for step in cohort.keep
            for other in step.others
        )

    return set(filter(tells, cohorts))

"""Deaths by arm are the effect on a fatal outcome, so they wait until that is unblinded."""

from collections.abc import Collection, Sequence

import numpy as np

from ohdsi_lite.core import Cohort, EstimateKey
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.plan import Task

FATAL_WITHIN = 30  # days


def is_fatal(outcome: Cohort, data: StudyData) -> bool:
    """By the data, since a cohort of deaths can be defined in many ways."""
    entries = data.entries(outcome)
    wait = data.death_day[entries.person.to_numpy()] - entries.start_day.to_numpy()
    return bool(2 * np.count_nonzero(wait <= FATAL_WITHIN) > wait.size)


def without_telling_deaths(
    tables: Tables, tasks: Sequence[Task], data: StudyData, shown: Collection[EstimateKey]
) -> Tables:
    """Other outcomes' counts and risks of death, in arms whose fatal outcome no analysis shows."""
    if not shown:
        return tables
    asked = [
        (frozenset(arm.id for arm in task.exposure.arms), task, question)
        for task in tasks
        if DESIGNS[task.settings.design].deaths
        for question in task.of_interest
    ]
    opened = {
        (arms, question.outcome)
        for arms, task, question in asked
        if EstimateKey(task.analysis, question.id) in shown and not task.exposure.subgroup
    }
    blinded = {(arms, question.outcome) for arms, _, question in asked} - opened
    telling = {arms for arms, outcome in blinded if is_fatal(outcome, data)}
    hidden = [question.id for arms, _, question in asked if arms in telling]
    masked = {}
    for design in DESIGNS.values():
        for name in design.deaths.keys() & tables.keys() if hidden else ():
            rows = tables[name]
            hide = rows.question_id.isin(hidden)
            masked[name] = rows.assign(**{c: rows[c].mask(hide) for c in design.deaths[name]})
    return tables | masked

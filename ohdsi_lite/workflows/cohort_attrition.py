"""The rules of a question's own cohorts, as the first steps of its attrition."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from ohdsi_lite.store.tables import Record, TableBuilder, Tables
from ohdsi_lite.study.plan import Plan, Task

_SERIES = "sccs_attrition"


def with_cohort_steps(tables: Tables, plan: Plan, steps: pd.DataFrame) -> Tables:
    """`steps` is from `build_cohorts`. The designs' steps are numbered on from them."""
    ahead: dict[str, list[Record]] = defaultdict(list)
    for task in plan.tasks:
        name = _SERIES if task.settings.design == "sccs" else "attrition"
        keys = {"analysis": task.analysis, "exposure_id": task.exposure.id}
        for question in task.of_interest:
            for row in _steps_of(task, steps, name):
                ahead[name].append(row | keys | {"question_id": question.id})
    joined = TableBuilder()
    for name, rows in ahead.items():
        joined.add({name: rows})
        if name in tables:
            joined.add({name: tables[name].sort_values("step", kind="stable")})
    return tables | {name: _numbered(rows) for name, rows in joined.build().items()}


def _steps_of(task: Task, steps: pd.DataFrame, table: str) -> Iterator[Record]:
    for role, cohort in zip(("target", "comparator"), task.exposure.arms, strict=False):
        for step in steps[steps.cohort_definition_id == cohort.id].itertuples():
            counts = {f"{role}_subjects": step.persons, f"{role}_entries": step.entries}
            row = {"subjects": step.persons} if table == _SERIES else counts
            yield row | {"description": f"{cohort.name}: {step.description}"}


def _numbered(attrition: pd.DataFrame) -> pd.DataFrame:
    questions = attrition.groupby(["analysis", "exposure_id", "question_id"], dropna=False)
    return attrition.assign(step=questions.cumcount() + 1)

"""The rules of a question's own cohorts, as the first steps of its attrition."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.store.tables import Record, TableBuilder, Tables
from ohdsi_lite.study.plan import Plan, Task


def with_cohort_steps(tables: Tables, plan: Plan, cohorts: Tables) -> Tables:
    """`cohorts` is from `build_cohorts`. The designs' steps are numbered on from its steps."""
    ahead: dict[str, list[Record]] = defaultdict(list)
    for task in plan.tasks:
        name = DESIGNS[task.settings.design].attrition
        keys = {"analysis": task.analysis, "exposure_id": task.exposure.id}
        for question in task.of_interest:
            for row in _steps_of(task, cohorts, name):
                ahead[name].append(row | keys | {"question_id": question.id})
    joined = TableBuilder()
    for name, rows in ahead.items():
        joined.add({name: rows})
        if name in tables:
            joined.add({name: tables[name].sort_values("step", kind="stable")})
    return tables | {name: _numbered(rows) for name, rows in joined.build().items()}


def _steps_of(task: Task, cohorts: Tables, table: str) -> Iterator[Record]:
    """One arm's steps after the other's. An arm keeps its count while the other's rules apply."""
    arms = dict(zip(("target", "comparator"), task.exposure.arms, strict=False))
    steps, size = cohorts["steps"], cohorts["size"].set_index("cohort_definition_id")
    own = {role: steps[steps.cohort_definition_id == arm.id] for role, arm in arms.items()}
    left: Record = {}
    for role, arm in arms.items():
        left |= _counts(role, own[role].iloc[0] if len(own[role]) else size.loc[arm.id])
    for role, arm in arms.items():
        for _, step in own[role].iterrows():
            left |= _counts(role, step)
            row = left if table == "attrition" else {"subjects": left["target_subjects"]}
            yield row | {"description": f"{arm.name}: {step.description}"}


def _counts(role: str, row: pd.Series) -> Record:
    return {f"{role}_subjects": int(row.persons), f"{role}_entries": int(row.entries)}


def _numbered(attrition: pd.DataFrame) -> pd.DataFrame:
    questions = attrition.groupby(["analysis", "exposure_id", "question_id"], dropna=False)
    return attrition.assign(step=questions.cumcount() + 1)

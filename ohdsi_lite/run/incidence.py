"""A study's incidence, without the rates that would give away a blinded question."""

import pandas as pd

from ohdsi_lite.core import Question, Status
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.incidence.blinding import Blindfold
from ohdsi_lite.incidence.rates import incidence_tables
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.plan import Plan


def permitted_incidence(
    plan: Plan, data: StudyData, tables: Tables, progress: Progress, *, unblinded: bool
) -> Tables:
    """`tables` has the estimates as they will be stored."""
    if not (asked := plan.study.incidence):
        return {}
    blinded = [question for question in plan.questions if question.of_interest]
    if unblinded and blinded:
        blinded = _still_blinded(blinded, tables["estimate"])
    roots = {number: each.root.identity for number, each in plan.definitions.items()}
    hides = Blindfold(blinded, data, roots).hides
    targets = sum(len(each.targets) for each in asked.values())
    with progress.stage("Counting incidence", targets) as advance:
        return incidence_tables(asked, plan.incidence_cohorts, data, hides, advance)


def _still_blinded(questions: list[Question], estimates: pd.DataFrame) -> list[Question]:
    """Once one analysis shows a question's events by arm, its rates have nothing to give away."""
    waiting = set(estimates.question_id[estimates.status == Status.BLINDED])
    if "target_outcomes" in estimates:
        waiting -= set(estimates.question_id[estimates.target_outcomes.notna()])
    return [question for question in questions if question.id in waiting]

"""From evaluated tasks to results: calibrate, rule on each question, then open those allowed."""

import json
from collections.abc import Collection, Sequence
from enum import Enum, auto

import pandas as pd

from ohdsi_lite.calibration.control_sets import ControlSet
from ohdsi_lite.core import Status, Verdict
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.methods_benchmark.scoring import benchmark_tables, own_method_tables
from ohdsi_lite.results.multiplicity import with_q_values
from ohdsi_lite.results.verdict import rule
from ohdsi_lite.run.tasks import Evaluator, superseded
from ohdsi_lite.store.private import pool_count
from ohdsi_lite.store.tables import Record, TableBuilder, Tables
from ohdsi_lite.study.model import Benchmark
from ohdsi_lite.study.plan import Plan, Task


class Opening(Enum):
    NONE = auto()
    PASSING = auto()
    ALL = auto()

    def allows(self, verdict: Verdict) -> bool:
        return self is Opening.ALL or (self is Opening.PASSING and verdict is Verdict.OPEN)


class Answerer:
    def __init__(
        self,
        plan: Plan,
        data: StudyData,
        evaluator: Evaluator,
        opening: Opening,
        seen: Collection[tuple[str, str]] = (),
    ) -> None:
        """`seen` is each analysis and question that has been unblinded, and so stays open."""
        self._seen = seen
        self._plan, self._data, self._evaluator, self._opening = plan, data, evaluator, opening
        self._tables = TableBuilder()
        # Each analysis and question whose effect may leave the private store.
        self.revealed: set[tuple[str, str]] = set()

    def answer(self) -> Tables:
        plan, progress = self._plan, self._data.progress
        if not plan.study.analyses:
            return {}
        evaluated = {name: TableBuilder() for name in plan.study.analyses}
        questions = sum(len(task.questions) for task in plan.tasks)
        with progress.stage("Running the controls and diagnostics", questions) as advance:
            answers = self._evaluator.evaluate(plan.tasks, advance)
            for task, tables in zip(plan.tasks, answers, strict=True):
                evaluated[task.analysis].add(tables)
        with progress.stage("Calibrating", len(evaluated)) as advance:
            for analysis in plan.study.analyses:
                self._conclude(analysis, evaluated.pop(analysis).build())
                advance(1)
        if benchmark := plan.study.benchmark:
            with progress.stage("Scoring the methods"):
                return self._score(benchmark)
        tables = superseded(self._tables.build())
        analyses = json.loads(plan.study.to_json())["analyses"]
        return tables | {"estimate": with_q_values(tables["estimate"], analyses)}

    def _score(self, benchmark: Benchmark) -> Tables:
        like = benchmark.export_like or next(iter(self._plan.study.analyses))
        exported = {question_id for analysis, question_id in self.revealed if analysis == like}
        for name, given in benchmark.own_methods.items():
            self._conclude(name, own_method_tables(self._plan, name, given, exported))
        tables = self._tables.build()
        return tables | benchmark_tables(benchmark, self._plan, self._data, tables["estimate"])

    def _conclude(self, analysis: str, tables: Tables) -> None:
        study = self._plan.study
        estimates, diagnostics = tables.pop("estimate"), tables["diagnostic"]
        self._tables.add(tables)
        tasks = [task for task in self._plan.tasks if task.analysis == analysis]
        for name, rows in estimates.groupby("control_set", sort=False):
            controls = ControlSet(
                rows,
                diagnostics,
                study.calibration,
                self._data.cache,
                tables.get("likelihood_profile"),
                tables.get("positive_control"),
            )
            self._tables.add(controls.tables(), analysis=analysis, control_set=name)
            of_interest = rows.true_rr.isna() & ~rows.believed_effect
            self.revealed.update((analysis, id_) for id_ in rows.question_id[~of_interest])
            if of_interest.any():
                ease = controls.diagnostic(study.diagnostics.max_ease).as_record()
                asked = self._without_people(tasks, rows[of_interest])
                ruled = self._rule_on(asked, diagnostics, ease)
                self._tables.add({"estimate": controls.calibrated(self._open(tasks, ruled))})
            self._tables.add({"estimate": controls.calibrated(rows[rows.believed_effect])})
            self._tables.add({"estimate": controls.controls})

    def _without_people(self, tasks: Sequence[Task], rows: pd.DataFrame) -> pd.DataFrame:
        """A question with an empty cohort has no effect to hide, and says which cohort it is."""
        reasons = {
            question.id: f"None of the study's people is in the cohort {cohort.name}."
            for task in tasks
            for question in task.of_interest
            for cohort in (question.outcome, task.exposure.nesting, *task.exposure.arms[::-1])
            if cohort and self._data.entries(cohort).empty
        }
        reason = rows.question_id.map(reasons)
        return rows.assign(
            status=rows.status.where(reason.isna(), Status.NOT_ESTIMABLE.value),
            reason=rows.reason.astype(object).where(reason.isna(), reason),
        )

    def _rule_on(self, rows: pd.DataFrame, diagnostics: pd.DataFrame, ease: Record) -> pd.DataFrame:
        eases = rows[["analysis", "exposure_id", "question_id"]].assign(**ease)
        self._tables.add({"diagnostic": eases})
        every = pd.concat([diagnostics[["exposure_id", "question_id", "name", "status"]], eases])
        shared = every.question_id.isna()
        rulings = [
            rule(every[(every.question_id == q) | (shared & (every.exposure_id == exposure))])
            for q, exposure in zip(rows.question_id, rows.exposure_id, strict=True)
        ]
        return rows.assign(
            verdict=[ruling.verdict.value for ruling in rulings],
            reason=rows.reason.where(rows.status != Status.BLINDED, [r.reason for r in rulings]),
            overridden=False,
        )

    def _open(self, tasks: Sequence[Task], ruled: pd.DataFrame) -> pd.DataFrame:
        rows = {row["question_id"]: row for row in ruled.to_dict("records")}
        permitted = {
            question_id
            for question_id, row in rows.items()
            if row["status"] == Status.BLINDED
            and (
                self._opening.allows(Verdict(row["verdict"]))
                or (row["analysis"], question_id) in self._seen
            )
        }
        for_pooling = {
            question_id
            for question_id, row in rows.items()
            if (row["status"], row["verdict"]) == (Status.BLINDED, Verdict.POOL_ONLY)
            and self._opening is Opening.PASSING
            and question_id not in permitted
        }
        for task in tasks:
            if questions := [each for each in task.of_interest if each.id in for_pooling]:
                unseen = self._evaluator.reveal(task, questions)
                counts = unseen["estimate"].reindex(columns=pool_count.columns.keys())
                profiles = unseen.get("likelihood_profile", [])
                # Both are tables of the private store.
                self._tables.add({"pool_profile": profiles, "pool_count": counts})
            if questions := [question for question in task.of_interest if question.id in permitted]:
                effects = self._evaluator.reveal(task, questions)
                for revealed in effects.pop("estimate").to_dict("records"):
                    row = rows[revealed["question_id"]]
                    row |= revealed | {"overridden": row["verdict"] != Verdict.OPEN}
                self._tables.add(effects)
                self.revealed.update((task.analysis, question.id) for question in questions)
        return pd.DataFrame(rows.values())

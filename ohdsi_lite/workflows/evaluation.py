"""Running a design: diagnostics for every question, and effects for those that may have one."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial

from ohdsi_lite.controls.positive import Synthesizer
from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.core import Estimate, Question, Status
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.contract import Diagnosis, Effect, Prepared
from ohdsi_lite.designs.data import StudyData
from ohdsi_lite.digest import seed_from
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.events import Events
from ohdsi_lite.store.tables import Record, Rows, TableBuilder, Tables
from ohdsi_lite.study.plan import Task, positive_control_of

# The tables of each question, by its id.
Answers = list[tuple[str, dict[str, Rows]]]


class Evaluator:
    def __init__(self, data: StudyData, controls: ControlSettings, pool: Executor) -> None:
        self._data, self._controls, self._pool = data, controls, pool

    def evaluate(self, task: Task) -> Tables:
        """Diagnose the questions of interest, and estimate the controls."""

        def answer(prepared: Prepared, question: Question) -> Answers:
            events = self._data.events(question.outcome)
            if question.true_rr is None:
                return [_answer(prepared, question, events, reveal=False)]
            negative = _answer(prepared, question, events, reveal=True)
            return [negative, *self._positive_controls(prepared, question, events)]

        def compute() -> Tables:
            prepared, tables = self._prepare(task), TableBuilder()
            shared = prepared.diagnose(detailed=bool(task.of_interest))
            tables.add(_diagnosis_tables(shared))
            label = f"Controls and diagnostics: {task.analysis}"
            self._for_each(label, task.questions, partial(answer, prepared), tables)
            return tables.build()

        synthesis = self._controls.model_copy(update={"negative_outcomes": []})
        return self._step("controls and diagnostics", task, task.questions, synthesis, compute)

    def reveal(self, task: Task, questions: Sequence[Question]) -> Tables:
        """The one place where the effect of a question of interest is computed."""

        def answer(prepared: Prepared, question: Question) -> Answers:
            return [_answer(prepared, question, self._data.events(question.outcome), reveal=True)]

        def compute() -> Tables:
            tables, prepared = TableBuilder(), self._prepare(task)
            self._for_each(
                f"Effects: {task.analysis}", questions, partial(answer, prepared), tables
            )
            return tables.build()

        return self._step("effects", task, questions, None, compute)

    def _step(
        self,
        name: str,
        task: Task,
        questions: Sequence[Question],
        more: object,
        compute: Callable[[], Tables],
    ) -> Tables:
        # A question carries the identity of each of its cohorts' definitions.
        inputs = (task.settings, questions, self._data.limits, self._data.seed, more)
        tables = self._data.cache.step(name, inputs, compute)
        keys = {"analysis": task.analysis, "exposure_id": task.exposure.id}
        return {table: frame.assign(**keys) for table, frame in tables.items()}

    def _prepare(self, task: Task) -> Prepared:
        return DESIGNS[task.settings.design].prepare(self._data, task.settings, task.exposure)

    def _for_each(
        self,
        label: str,
        questions: Sequence[Question],
        answer: Callable[[Question], Answers],
        tables: TableBuilder,
    ) -> None:
        with self._data.progress.stage(label, len(questions)) as advance:
            for answers in self._pool.map(answer, questions):
                for question_id, rows in answers:
                    tables.add(rows, question_id=question_id)
                advance(1)

    def _positive_controls(self, prepared: Prepared, parent: Question, events: Events) -> Answers:
        settings, data = self._controls, self._data
        if not settings.positive_effect_sizes:
            return []
        cohorts = [*parent.exposure.arms, parent.outcome]
        seed = seed_from(data.seed, [cohort.identity for cohort in cohorts])
        synthesizer = Synthesizer(prepared.time_at_risk, events, settings, data.cache, seed)
        answers: Answers = []
        for rr in settings.positive_effect_sizes:
            question = positive_control_of(parent, rr)
            summary: Record = {
                "parent_id": parent.id,
                "outcome": parent.outcome.name,
                "true_rr": rr,
                "form": synthesizer.windows.form,
                "observed_events": synthesizer.observed_events,
            }
            try:
                control = synthesizer.synthesize(rr)
            except NotEstimableError as reason:
                summary["reason"] = str(reason)
                answers.append((question.id, {"positive_control": [summary]}))
                continue
            summary |= {
                "achieved_rr": control.achieved_rr,
                "injected_events": control.injected.moments.size,
                "model_covariates": control.model_covariates,
            }
            _, tables = _answer(prepared, question, events.plus(control.injected), reveal=True)
            tables |= {
                "positive_control": [summary],
                "injected_outcome": data.dated(control.injected),
            }
            answers.append((question.id, tables))
        return answers


def _answer(
    prepared: Prepared, question: Question, events: Events, *, reveal: bool
) -> tuple[str, dict[str, Rows]]:
    """Controls and questions of interest take this one path."""
    detailed = question.true_rr is None
    sample = prepared.sample(events)
    diagnosis = sample.diagnose(detailed=detailed)
    row = _question_columns(question) | dict(diagnosis.counts)
    # The diagnosis of a question of interest was stored before it could be revealed.
    tables = {} if detailed and reveal else _diagnosis_tables(diagnosis)
    if diagnosis.obstacle:
        row |= {"status": Status.NOT_ESTIMABLE.value, "reason": diagnosis.obstacle}
    elif not reveal:
        row |= {"status": Status.BLINDED.value, "reason": None}
    else:
        try:
            effect = sample.estimate(detailed=detailed)
        except NotEstimableError as reason:
            effect = Effect(Estimate(reason=str(reason)))
        row |= dict(effect.counts) | _estimate_columns(effect.estimate)
        tables |= dict(effect.tables) | {"likelihood_profile": _profile_rows(effect.estimate)}
    return question.id, tables | {"estimate": [row]}


def _diagnosis_tables(diagnosis: Diagnosis) -> dict[str, Rows]:
    return {"diagnostic": [d.as_record() for d in diagnosis.diagnostics], **diagnosis.tables}


def _question_columns(question: Question) -> Record:
    comparator, nesting = question.exposure.comparator, question.exposure.nesting
    return {
        "control_set": question.control_set,
        "target": question.exposure.target.name,
        "comparator": comparator.name if comparator else None,
        "nesting": nesting.name if nesting else None,
        "outcome": question.outcome.name,
        "outcome_concept_id": question.outcome.concept_id,
        "true_rr": math.nan if question.true_rr is None else question.true_rr,
        "parent_id": question.parent_id,
        "log_rr": math.nan,
        "se_log_rr": math.nan,
    }


def _estimate_columns(estimate: Estimate) -> Record:
    return {
        "status": (Status.NOT_ESTIMABLE if estimate.reason else Status.ESTIMATED).value,
        "reason": estimate.reason,
        "log_rr": estimate.log_rr,
        "se_log_rr": estimate.se_log_rr,
        "rr": math.exp(estimate.log_rr),
        "ci_95_lb": math.exp(estimate.log_lb),
        "ci_95_ub": math.exp(estimate.log_ub),
        "p": estimate.p,
    }


def _profile_rows(estimate: Estimate) -> list[Record]:
    if estimate.profile is None:
        return []
    columns = vars(estimate.profile)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
